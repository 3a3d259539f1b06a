//! A send and a receive in one call.

use super::Team;
use crate::error::Result;
use crate::lend;
use crate::memory::local::{Sink, Source};
use crate::message::{Envelope, Tag};
use crate::protocol::matching::USER_SPACE;
use crate::worker::Shared;

impl Team {
    /// Sends `data` to rank `to` while it receives from rank `from` into `buffer`, both with `tag`.
    /// Returns the length of the message received, in bytes.
    ///
    /// Ranks that all do this, as in a halo exchange, cannot deadlock at any length. A rank at an edge
    /// gives `None` for the side that it lacks. It is no collective call: the messages are those of
    /// [`Self::endpoint`], and match its sends and receives.
    ///
    /// ```
    /// let team = farside::Team::from_env()?;
    /// let (rank, size) = (team.rank(), team.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// let mut halo = [0usize];
    /// team.send_recv(7, next, &[rank], previous, &mut halo)?;
    /// assert_eq!(halo, [previous]);
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn send_recv(
        &self,
        tag: u64,
        to: impl Into<Option<usize>>,
        data: &(impl Source + ?Sized),
        from: impl Into<Option<usize>>,
        buffer: &mut (impl Sink + ?Sized),
    ) -> Result<usize> {
        let (to, from) = (to.into().map(|rank| self.endpoint(rank)).transpose()?, from.into());
        let send = || to.map_or(Ok(()), |to| to.send(tag, data));
        let Some(rank) = from else { return send().map(|()| 0) };
        let mut from = self.endpoint(rank)?;
        if rank == self.rank() {
            from = self.member().connections.loopback().unwrap_or(from);
        }
        let pattern = Tag::from(tag).pattern(USER_SPACE, from.0.id);
        let received = lend::borrowed_during::<Shared, true>(
            &self.worker().0,
            buffer.span_mut(),
            |engine, buffer| engine.receive(pattern, buffer).map(Some),
            send,
        );
        Ok(Envelope::of(received?).len)
    }
}
