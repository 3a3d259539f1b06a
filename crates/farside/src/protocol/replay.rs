//! What a sender repeats after the lane of its control frames has failed.
//!
//! Pieces of frames are counted at both ends. Once the lane is gone at both, the receiver's count says
//! which have arrived, so each arrives exactly once.

use std::collections::VecDeque;

/// A piece of a frame that was not acknowledged, or a short put that had not completed.
#[derive(Debug)]
pub(crate) struct Unconfirmed {
    /// A piece's number, from 1. A put that the adapter was to make has none, and is repeated as a frame.
    pub(crate) number: Option<u64>,
    pub(crate) bytes: Vec<u8>,
}

/// Drops what is known to have arrived. A put lands before the pieces that follow it, and must not be
/// repeated after one of them: the receiver may have acted on that.
pub(crate) fn drop_arrived(records: &mut VecDeque<Unconfirmed>, received: u64) {
    let has_arrived = |record: &Unconfirmed| record.number.is_some_and(|it| it <= received);
    records.drain(..records.iter().rposition(has_arrived).map_or(0, |last| last + 1));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_put_is_repeated_only_if_no_later_piece_has_arrived() {
        let left = |received| {
            let numbers = [None, Some(5), None, Some(6), None];
            let mut records = numbers.map(|number| Unconfirmed { number, bytes: vec![] }).into();
            drop_arrived(&mut records, received);
            records.len()
        };
        assert_eq!([4, 5, 6].map(left), [5, 3, 1]);
    }
}
