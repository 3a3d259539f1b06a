//! Starting operations on a peer's regions, as far as they are not one copy through a mapping.

use std::sync::Arc;

use super::operations::{OperationId, Purpose};
use super::peer::keys::UnpackedKey;
use super::peer::one_sided::Starting;
use super::peer::{Peer, PeerId};
use super::{Engine, Started};
use crate::error::Result;
use crate::memory::atomic::{Signal, Update};
use crate::memory::key::Key;
use crate::memory::shared::Span;

/// Local bytes, and the offset in the region that they go to or come from.
pub(crate) type Transfer<const WRITE: bool> = (Span<'static, WRITE>, usize);

impl Engine {
    /// Does a short put within this call, if nothing is in its way.
    #[inline(always)]
    pub(crate) fn put_at_once(
        &mut self,
        key: &UnpackedKey,
        data: Span<'_>,
        offset: usize,
    ) -> Option<Result<()>> {
        let (is_gathering, peer) = (self.peers.io.gathering > 0, &mut self.peers[key.peer]);
        match key.holds() {
            true if !is_gathering && peer.write_now(key, data, offset) => Some(Ok(())),
            true => self.put_and_submit(key, data, offset),
            false => None,
        }
    }

    #[inline(never)]
    fn put_and_submit(
        &mut self,
        key: &UnpackedKey,
        data: Span<'_>,
        offset: usize,
    ) -> Option<Result<()>> {
        self.peers[key.peer].put_at_once(key, data, offset).then(|| self.submit(key.peer))
    }

    #[inline]
    pub(crate) fn put(
        &mut self,
        key: &Arc<UnpackedKey>,
        pieces: impl Iterator<Item = Transfer<false>>,
        signal: Option<Signal>,
    ) -> Started {
        self.start(key.peer, Purpose::Put, |peer, starting| {
            peer.check_key(key)?;
            pieces.for_each(|(data, offset)| peer.put(starting, key, data, offset));
            signal.into_iter().for_each(|signal| peer.signal(starting, key, signal));
            Ok(())
        })
    }

    pub(crate) fn get(
        &mut self,
        key: &Arc<UnpackedKey>,
        pieces: impl Iterator<Item = Transfer<true>>,
    ) -> Started {
        self.start(key.peer, Purpose::Get, |peer, starting| {
            peer.check_key(key)
                .map(|()| pieces.for_each(|(sink, offset)| peer.get(starting, key, sink, offset)))
        })
    }

    pub(crate) fn atomic(
        &mut self,
        key: &Arc<UnpackedKey>,
        offset: usize,
        update: Update,
        fetch: bool,
    ) -> Started {
        self.start(key.peer, Purpose::Atomic, |peer, starting| {
            peer.check_key(key).map(|()| peer.atomic(starting, key, offset, update, fetch))
        })
    }

    /// With a key, it fails only for what was refused of that key.
    pub(crate) fn flush(&mut self, id: PeerId, key: Option<&Arc<UnpackedKey>>) -> Started {
        let mut starting =
            Starting { id: None, purpose: Purpose::Flush, operations: &mut self.operations };
        self.peers[id].check()?;
        self.peers[id].flush(&mut starting, key)?;
        let started = starting.id.map(|operation| self.launch(id, operation));
        self.take_turns();
        Ok(started)
    }

    /// Orders what has started before what will. That takes a flush where the link does not keep order.
    pub(crate) fn fence(&mut self, id: PeerId, key: Option<&Arc<UnpackedKey>>) -> Started {
        if self.peers[id].is_in_order() {
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            return Ok(None);
        }
        self.flush(id, key)
    }

    /// `begin` may fail only before it has added anything.
    #[inline(always)]
    fn start(
        &mut self,
        id: PeerId,
        purpose: Purpose,
        begin: impl FnOnce(&mut Peer, &mut Starting<'_>) -> Result<()>,
    ) -> Started {
        let mut starting = Starting { id: None, purpose, operations: &mut self.operations };
        begin(&mut self.peers[id], &mut starting)?;
        match starting.id {
            Some(operation) => Ok(Some(self.launch(id, operation))),
            None => self.submit(id).map(|()| None),
        }
    }

    /// Tells a mapped region's owner, who sleeps, of a signal.
    pub(crate) fn notify(&mut self, key: &UnpackedKey, offset: usize) {
        if self.peers[key.peer].check_key(key).is_ok() {
            self.peers[key.peer].notify(key, offset);
            self.launch(key.peer, OperationId::NONE);
        }
    }

    pub(crate) fn unpack(&mut self, id: PeerId, key: &Key) -> Result<OperationId> {
        self.peers[id].check()?;
        let operation = self.operations.begin(id, Purpose::Unpack);
        self.peers[id].unpack(operation, key, &mut self.operations);
        Ok(self.launch(id, operation))
    }

    pub(crate) fn release_key(&mut self, key: &UnpackedKey) {
        self.peers.tell(key.peer, |peer| peer.drop_key(key));
        self.take_turns();
    }
}
