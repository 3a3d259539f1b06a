//! Receives to post in one call.

use super::Piece;
use super::list::{List, chain_methods};
use crate::sys;

/// A reusable list of receives.
#[derive(Debug)]
pub struct ReceiveChain(List<sys::ibv_recv_wr, 1>);

impl ReceiveChain {
    chain_methods!(sys::ibv_recv_wr);

    /// Adds a receive into `target`.
    ///
    /// # Panics
    ///
    /// If the chain [is full](Self::is_full).
    #[inline(always)]
    pub fn push(&mut self, id: u64, target: Piece) {
        let slot = self.0.push();
        slot.pieces[0] = target.entry();
        slot.request.wr_id = id;
        slot.request.num_sge = (target.len != 0).into();
    }
}
