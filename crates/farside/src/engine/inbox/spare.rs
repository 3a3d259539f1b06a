//! Storage of messages that came before their receives, kept so that a steady pattern of traffic
//! allocates nothing.

use std::collections::{TryReserveError, VecDeque};

const MOST_BUFFERS: usize = 16;
const MOST_BYTES: usize = 4 << 20;

/// The oldest is first.
#[derive(Default)]
pub(super) struct Spare {
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Whether a buffer was asked for since the last heartbeat.
    is_in_use: bool,
}

impl Spare {
    /// An empty vector with room for exactly `len` bytes, which is what its message is charged for.
    pub(super) fn take(&mut self, len: usize) -> Result<Vec<u8>, TryReserveError> {
        self.is_in_use = true;
        let found = self.buffers.iter().rposition(|buffer| buffer.capacity() == len);
        let mut buffer = found.and_then(|index| self.buffers.remove(index)).unwrap_or_default();
        self.bytes -= buffer.capacity();
        buffer.try_reserve_exact(len).map(|()| buffer)
    }

    pub(super) fn free_if_idle(&mut self) {
        if !std::mem::take(&mut self.is_in_use) {
            *self = Self::default();
        }
    }

    pub(super) fn keep(&mut self, mut buffer: Vec<u8>) {
        buffer.clear();
        self.bytes += buffer.capacity();
        self.buffers.push_back(buffer);
        while self.buffers.len() > MOST_BUFFERS || self.bytes > MOST_BYTES {
            self.bytes -= self.buffers.pop_front().map_or(0, |oldest| oldest.capacity());
        }
    }
}
