//! Sends, writes, reads, atomics and changes of windows to post in one call.

use super::list::{List, chain_methods};
use super::{Piece, Registration, Window};
use crate::{Access, RemoteAddress, sys};

bitflags::bitflags! {
    /// Options of one request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct SendFlags: u32 {
        /// Start only when earlier reads and atomics have finished.
        const FENCE = sys::IBV_SEND_FENCE;
        /// Report a completion on success too.
        const SIGNALED = sys::IBV_SEND_SIGNALED;
        /// Wake a receiver that waits for solicited messages only.
        const SOLICITED = sys::IBV_SEND_SOLICITED;
        /// Copy the data while posting. Only for sends and writes within the queue pair's
        /// [inline capacity](crate::Capacities::inline).
        const INLINE = sys::IBV_SEND_INLINE;
    }
}

/// A reusable list of requests for a send queue. Adding to one that [is full](Self::is_full) panics.
#[derive(Debug)]
pub struct SendChain(List<sys::ibv_send_wr, 2>);

impl SendChain {
    chain_methods!(sys::ibv_send_wr);

    /// Adds a message, which uses up one of the peer's receives.
    #[inline]
    pub fn send(&mut self, id: u64, source: Piece, flags: SendFlags) {
        self.push(sys::IBV_WR_SEND, id, source, flags);
    }

    /// Adds a message that carries an immediate.
    #[inline(always)]
    pub fn send_with_immediate(
        &mut self,
        id: u64,
        source: Piece,
        immediate: u32,
        flags: SendFlags,
    ) {
        self.push(sys::IBV_WR_SEND_WITH_IMM, id, source, flags).imm_data = immediate.to_be();
    }

    /// Adds a write.
    #[inline(always)]
    pub fn write(&mut self, id: u64, source: Piece, target: RemoteAddress, flags: SendFlags) {
        self.push(sys::IBV_WR_RDMA_WRITE, id, source, flags).wr.rdma = rdma(target);
    }

    /// Adds a write that then uses up one of the peer's receives to deliver an immediate.
    #[inline]
    pub fn write_with_immediate(
        &mut self,
        id: u64,
        source: Piece,
        target: RemoteAddress,
        immediate: u32,
        flags: SendFlags,
    ) {
        let request = self.push(sys::IBV_WR_RDMA_WRITE_WITH_IMM, id, source, flags);
        request.wr.rdma = rdma(target);
        request.imm_data = immediate.to_be();
    }

    /// Adds a read.
    #[inline]
    pub fn read(&mut self, id: u64, target: Piece, source: RemoteAddress, flags: SendFlags) {
        self.push(sys::IBV_WR_RDMA_READ, id, target, flags).wr.rdma = rdma(source);
    }

    /// Adds an addition to an aligned 8-byte word. Its old value arrives in the 8 bytes of `result`.
    #[inline]
    pub fn fetch_add(
        &mut self,
        id: u64,
        result: Piece,
        word: RemoteAddress,
        add: u64,
        flags: SendFlags,
    ) {
        self.push(sys::IBV_WR_ATOMIC_FETCH_AND_ADD, id, result, flags).wr.atomic =
            atomic(word, add, 0);
    }

    /// Adds a compare-and-swap of an aligned 8-byte word. Its old value arrives in the 8 bytes of `result`.
    #[inline]
    pub fn compare_swap(
        &mut self,
        id: u64,
        result: Piece,
        word: RemoteAddress,
        expected: u64,
        new: u64,
        flags: SendFlags,
    ) {
        self.push(sys::IBV_WR_ATOMIC_CMP_AND_SWP, id, result, flags).wr.atomic =
            atomic(word, expected, new);
    }

    /// Adds the binding of `window` to `len` bytes of `registration` from `address`, and returns the
    /// key under which this queue pair's peer can then use them as `access` says. The peer may have
    /// the key from a later request of this queue pair.
    ///
    /// The registration needs [`Access::WINDOW_BIND`], and [`Access::LOCAL_WRITE`] if the peer may
    /// change it. The window must be new or invalidated by then. Post the chain once, and before
    /// adding another bind of this window to any chain.
    #[inline]
    #[expect(clippy::too_many_arguments)]
    pub fn bind(
        &mut self,
        id: u64,
        window: &mut Window,
        registration: &Registration,
        address: u64,
        len: u64,
        access: Access,
        flags: SendFlags,
    ) -> u32 {
        let rights = access & (Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let request = self.push(sys::IBV_WR_BIND_MW, id, Piece::default(), flags);
        // Soft-RoCE refuses a bind that has the immediate of the slot's last request.
        request.imm_data = 0;
        (request.mw, request.mw_rkey) = window.next_bind();
        request.bind_info = sys::ibv_mw_bind_info {
            mr: registration.raw(),
            addr: address,
            length: len,
            mw_access_flags: rights.bits(),
        };
        request.mw_rkey
    }

    /// Adds the end of the binding that has this key. It must go to the queue pair that made the
    /// binding. Once it has completed, the key reaches nothing.
    #[inline]
    pub fn invalidate(&mut self, id: u64, rkey: u32, flags: SendFlags) {
        // In C the immediate shares its place with `invalidate_rkey`.
        self.push(sys::IBV_WR_LOCAL_INV, id, Piece::default(), flags).imm_data = rkey;
    }

    /// Gives the last send or write a second piece, such as a payload after its header. The queue
    /// pair needs [room for it](crate::QueuePairBuilder::send_pieces).
    ///
    /// # Panics
    ///
    /// If the chain is empty, or its last request already has two pieces.
    #[inline]
    pub fn extend_last(&mut self, piece: Piece) {
        let slot = self.0.last().expect("the chain is empty");
        slot.pieces[slot.request.num_sge as usize] = piece.entry();
        slot.request.num_sge += i32::from(piece.len != 0);
    }

    /// Makes the last request, if there is one, report its completion.
    #[inline]
    pub fn signal_last(&mut self) {
        if let Some(slot) = self.0.last() {
            slot.request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
    }

    /// Changes the id of the last request, if there is one.
    #[inline]
    pub fn set_last_id(&mut self, id: u64) {
        if let Some(slot) = self.0.last() {
            slot.request.wr_id = id;
        }
    }

    #[inline(always)]
    fn push(
        &mut self,
        opcode: u32,
        id: u64,
        local: Piece,
        flags: SendFlags,
    ) -> &mut sys::ibv_send_wr {
        let slot = self.0.push();
        slot.pieces[0] = local.entry();
        let request = &mut slot.request;
        request.wr_id = id;
        // Some devices read a piece of length zero as 2 GiB.
        request.num_sge = (local.len != 0).into();
        request.opcode = opcode;
        request.send_flags = flags.bits();
        request
    }
}

#[inline]
fn rdma(remote: RemoteAddress) -> sys::RdmaTarget {
    sys::RdmaTarget { remote_addr: remote.address, rkey: remote.key }
}

#[inline]
fn atomic(word: RemoteAddress, compare_add: u64, swap: u64) -> sys::AtomicTarget {
    sys::AtomicTarget { remote_addr: word.address, compare_add, swap, rkey: word.key }
}
