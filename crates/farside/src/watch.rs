//! Waits on words of local regions.

use crate::engine::peer::PeerId;
use crate::error::Result;
use crate::memory::atomic::Until;
use crate::region::Region;
use crate::request::Request;
use crate::worker::wait::{Abandon, Pace, poll_until};
use crate::worker::{Handle, Mode};

#[inline]
pub(crate) fn wait<M: Mode>(
    worker: &Handle<M>,
    peer: PeerId,
    region: &Region,
    offset: usize,
    until: Until,
) -> Result<u64> {
    region.check_word(offset, 8)?;
    let look = || region.memory.load(offset).filter(|&word| until.holds(word));
    let (mut pace, looks) = (Pace::until(None), worker.quick_looks().min(16));
    // A peer that maps the region writes the word with no help from the engine.
    if let Some(word) = poll_until::<M, _>(worker, &mut pace, |_| (0..looks).find_map(|_| look()))?
    {
        return Ok(word);
    }
    let operation = worker.enter()?.watch(peer, &region.memory, offset, until)?;
    Abandon::<M>::new(worker, operation).finish(None, pace).map(|completion| completion.value)
}

pub(crate) fn start<M: Mode>(
    worker: &Handle<M>,
    peer: PeerId,
    region: &Region,
    offset: usize,
    until: Until,
) -> Request<u64, M> {
    Request::start(worker, (), |engine, ()| {
        region.check_word(offset, 8)?;
        engine.watch(peer, &region.memory, offset, until).map(Some)
    })
}
