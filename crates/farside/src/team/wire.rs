//! The encoding of what ranks tell each other outside collectives: numbers, and bytes with a length.

use crate::error::{Error, ErrorKind, Result, printable};

/// The kinds of error that keep their meaning on another rank. Any other arrives as the first.
const KINDS: [ErrorKind; 12] = {
    use ErrorKind::*;
    [
        PeerLost,
        Mismatch,
        Cancelled,
        Closed,
        TimedOut,
        InvalidInput,
        InvalidSetting,
        Unreachable,
        Protocol,
        LimitExceeded,
        Authentication,
        System,
    ]
};

#[derive(Default)]
pub(super) struct Writer(pub Vec<u8>);

impl Writer {
    pub fn number(mut self, number: u64) -> Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    pub fn bytes(self, bytes: &[u8]) -> Self {
        let mut writer = self.number(bytes.len() as u64);
        writer.0.extend(bytes);
        writer
    }

    pub fn list<T>(self, items: &[T], item: impl Fn(Self, &T) -> Self) -> Self {
        items.iter().fold(self.number(items.len() as u64), item)
    }

    pub fn outcome(self, outcome: Result<impl AsRef<[u8]>, &Error>) -> Self {
        match outcome {
            Ok(bytes) => self.number(0).bytes(bytes.as_ref()),
            Err(error) => self.number(1).error(error),
        }
    }

    pub fn error(self, error: &Error) -> Self {
        let kind = KINDS.iter().position(|kind| *kind == error.kind()).unwrap_or(0);
        let text = error.to_string();
        // 0 stands for none.
        let rank = error.rank().map_or(0, |rank| rank as u64 + 1);
        let writer =
            self.number(kind as u64).number(rank).number(error.raw_os_error().unwrap_or(0) as u64);
        writer.bytes(&text.as_bytes()[..text.len().min(2048)])
    }
}

/// Every method gives `None` for bytes that are cut short or make no sense.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn number(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(self.0.split_off(..8)?.try_into().ok()?))
    }

    pub fn index(&mut self) -> Option<usize> {
        self.number()?.try_into().ok()
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.index()?;
        self.0.split_off(..len)
    }

    /// `item` must consume bytes, which is what bounds the list.
    pub fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }

    pub fn outcome(&mut self) -> Option<Result<&'a [u8]>> {
        match self.number()? {
            0 => self.bytes().map(Ok),
            _ => self.error().map(Err),
        }
    }

    pub fn error(&mut self) -> Option<Error> {
        let (kind, rank) = (*KINDS.get(self.index()?)?, self.index()?.checked_sub(1));
        let os_error = Some(self.number()? as i32).filter(|number| *number != 0);
        Some(Error::new(kind, printable(self.bytes()?)).with_rank(rank).with_os_error(os_error))
    }
}

pub(super) fn malformed(rank: usize) -> Error {
    let text = format!(
        "rank {rank} sent what this rank cannot read (run the same farside version on all ranks)"
    );
    Error::new(ErrorKind::Protocol, text)
}
