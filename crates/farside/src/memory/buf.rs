//! Private buffers that are registered once and used many times.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

use foldhash::HashMap;

use super::local::sealed::{Read, Write};
use super::owned::Exclusive;
use super::shared::{Span, SpanMut};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{Creator, HUGE_PAGE, Pages, lock};

const SMALLEST_CLASS: usize = 64;
const SMALLEST_BLOCK: usize = 64 << 10;

/// The locked-memory limit is the process's, so any context's idle buffers may have to make room.
static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());

/// Bytes that an adapter reads and writes in place, with no copy and no registration per call.
///
/// One comes from [`Context::buf`](crate::Context::buf), and returns to the pool when it is dropped,
/// or from [`Context::register`](crate::Context::register).
pub struct Buf {
    /// As long as its size class.
    piece: Exclusive,
    len: usize,
    /// The pool that it returns to.
    origin: Option<Arc<Pool>>,
}

/// Buffers in size classes, cut from blocks that are mapped on demand.
pub(crate) struct Pool {
    lists: Mutex<FreeLists>,
    limit: usize,
    node: Option<u32>,
    creator: Creator,
}

#[derive(Default)]
struct FreeLists {
    /// Free pieces, by their size.
    free: HashMap<usize, Vec<Exclusive>>,
    /// The bytes of all blocks.
    total: usize,
}

impl Pool {
    pub(crate) fn new(limit: usize, node: Option<u32>) -> Arc<Self> {
        let pool = Arc::new(Self { lists: Mutex::default(), limit, node, creator: Creator::now() });
        // In a forked child the lock may be held for good.
        if let Some(mut pools) =
            (0..1000).find_map(|_| POOLS.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
        {
            pools.retain(|pool| pool.strong_count() > 0);
            pools.push(Arc::downgrade(&pool));
        }
        pool
    }

    pub(crate) fn take(self: &Arc<Self>, len: usize) -> Result<Buf> {
        self.creator.check()?;
        let class = class(len).ok_or_else(|| self.exhausted(len))?;
        let mut lists = lock(&self.lists);
        let piece = match lists.free.get_mut(&class).and_then(Vec::pop) {
            Some(piece) => piece,
            None => self.grow(&mut lists, class, len)?,
        };
        Ok(Buf { piece, len, origin: Some(self.clone()) })
    }

    #[cold]
    fn grow(&self, lists: &mut FreeLists, class: usize, len: usize) -> Result<Exclusive> {
        let usual = class.saturating_mul(64).clamp(SMALLEST_BLOCK, HUGE_PAGE).max(class);
        if self.limit - lists.total < usual {
            lists.trim();
        }
        let size = usual.min((self.limit - lists.total) / class * class);
        if size == 0 {
            return Err(self.exhausted(len));
        }
        let mut block = Exclusive::map(size, Pages { huge: size >= HUGE_PAGE, node: self.node })?;
        let others = (1..size / class).rev().map(|index| block.split_off(index * class));
        lists.free.entry(class).or_default().extend(others);
        lists.total += size;
        Ok(block)
    }

    fn exhausted(&self, len: usize) -> Error {
        let text = format!(
            "cannot take a buffer of {len} bytes: the pool may hold {} bytes in all (drop other buffers, or raise FARSIDE_POOL_LIMIT)",
            self.limit
        );
        Error::new(ErrorKind::LimitExceeded, text)
    }
}

impl FreeLists {
    /// Gives up the blocks that no buffer is using. True if there was one.
    fn trim(&mut self) -> bool {
        let before = self.total;
        for (class, pieces) in &mut self.free {
            let mut idle = HashMap::<_, usize>::default();
            pieces.iter().for_each(|piece| *idle.entry(piece.whole()).or_default() += class);
            pieces.retain(|piece| {
                let is_idle = idle[&piece.whole()] == piece.whole().1;
                self.total -= if is_idle { *class } else { 0 };
                !is_idle
            });
        }
        self.total < before
    }
}

/// Gives up every pool's idle blocks, and their registrations with them. True if there was one.
pub(super) fn trim_all() -> bool {
    let pools: Vec<_> = POOLS
        .try_lock()
        .map_or(Vec::new(), |pools| pools.iter().filter_map(Weak::upgrade).collect());
    pools.iter().filter(|pool| pool.creator.is_here() && lock(&pool.lists).trim()).count() > 0
}

/// Powers of two up to a huge page, and then steps of an eighth.
fn class(len: usize) -> Option<usize> {
    let power = len.max(SMALLEST_CLASS).checked_next_power_of_two()?;
    if power <= HUGE_PAGE {
        Some(power)
    } else {
        len.checked_next_multiple_of((power / 8).max(HUGE_PAGE))
    }
}

impl Buf {
    pub(crate) fn adopt(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len(), piece: Exclusive::adopt(bytes), origin: None }
    }

    /// Shortens the buffer to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.piece[..self.len]
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.piece[..self.len]
    }
}

impl Read for Buf {
    #[inline(always)]
    fn span(&self) -> Span<'_> {
        self.piece.span().first(self.len)
    }
}

impl Write for Buf {
    #[inline(always)]
    fn span_mut(&mut self) -> SpanMut<'_> {
        self.piece.span_mut().first(self.len)
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        if let Some(pool) = self.origin.take().filter(|pool| pool.creator.is_here()) {
            let piece = std::mem::replace(&mut self.piece, Exclusive::EMPTY);
            lock(&pool.lists).free.entry(piece.len()).or_default().push(piece);
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len).finish_non_exhaustive()
    }
}
