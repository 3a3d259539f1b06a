//! Creates queue pairs.

use std::ptr;
use std::sync::Arc;

use super::{Capacities, Inner, QueuePair};
use crate::sys::{self, Handle};
use crate::{CompletionQueue, Error, ProtectionDomain, Result, SharedReceiveQueue};

/// The choices for a new [`QueuePair`]. It may build any number of them.
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairBuilder {
    domain: ProtectionDomain,
    send_queue: CompletionQueue,
    receive_queue: CompletionQueue,
    shared: Option<SharedReceiveQueue>,
    wanted: Capacities,
    port: u8,
}

impl ProtectionDomain {
    /// Starts a queue pair whose work completes on `completions`.
    pub fn queue_pair(&self, completions: &CompletionQueue) -> QueuePairBuilder {
        QueuePairBuilder {
            domain: self.clone(),
            send_queue: completions.clone(),
            receive_queue: completions.clone(),
            shared: None,
            wanted: Capacities { sends: 64, receives: 64, send_pieces: 1, inline: 64 },
            port: 1,
        }
    }
}

impl QueuePairBuilder {
    /// Lets receives complete on a queue of their own.
    pub fn receive_completions(mut self, completions: &CompletionQueue) -> Self {
        self.receive_queue = completions.clone();
        self
    }

    /// Takes receives from a shared queue.
    pub fn shared_receive_queue(mut self, queue: &SharedReceiveQueue) -> Self {
        self.shared = Some(queue.clone());
        self
    }

    /// How many sends, writes, reads and atomics may be outstanding. The default is 64.
    pub fn sends(mut self, count: u32) -> Self {
        self.wanted.sends = count;
        self
    }

    /// How many receives may be outstanding. The default is 64.
    pub fn receives(mut self, count: u32) -> Self {
        self.wanted.receives = count;
        self
    }

    /// How many pieces a [raw](crate::raw::SendChain::extend_last) send or write may have. The default is 1.
    pub fn send_pieces(mut self, count: u32) -> Self {
        self.wanted.send_pieces = count;
        self
    }

    /// The inline size to try for; a device that allows less gets less. The default is 64 bytes.
    pub fn inline(mut self, bytes: u32) -> Self {
        self.wanted.inline = bytes;
        self
    }

    /// The port that it starts on. The default is 1, and connecting moves it to the path's.
    pub fn port(mut self, port: u8) -> Self {
        self.port = port;
        self
    }

    /// Makes the queue pair. See `ibv_create_qp(3)`.
    pub fn build(&self) -> Result<QueuePair> {
        self.check()?;
        let context = self.domain.context();
        let post_send = context.operation(|table| table.post_send)?;
        let post_receive = context.operation(|table| table.post_recv)?;
        let (raw, got) = self.create()?;
        let inner = Inner {
            // SAFETY: the queue pair was just created.
            number: unsafe { (*raw.as_ptr()).qp_num },
            raw,
            post_send,
            post_receive,
            capacities: Capacities {
                sends: got.max_send_wr,
                receives: if self.shared.is_some() { 0 } else { got.max_recv_wr },
                send_pieces: got.max_send_sge,
                inline: got.max_inline_data,
            },
            max_message: 0.into(),
            send_slots: Default::default(),
            receive_slots: Default::default(),
            send_queue: self.send_queue.clone(),
            receive_queue: self.receive_queue.clone(),
            shared: self.shared.clone(),
            domain: self.domain.clone(),
            destroyed: false,
        };
        inner.initialise(self.port, 0)?;
        if let Some(shared) = &self.shared {
            self.receive_queue.ledger().attach(shared.posted());
        }
        Ok(QueuePair(Arc::new(inner)))
    }

    fn check(&self) -> Result<()> {
        let context = self.domain.context();
        context.creator().check()?;
        context.device().check_supported()?;
        if self.send_queue.context() != context
            || self.receive_queue.context() != context
            || self.shared.as_ref().is_some_and(|shared| *shared.domain() != self.domain)
        {
            return Err(Error::invalid(
                "cannot create a queue pair: its completion queues must come from its context, \
                 and its shared receive queue from its protection domain",
            ));
        }
        let (limits, wanted) = (context.attributes(), self.wanted);
        context.check_size("sends in a queue pair", wanted.sends, limits.max_qp_wr)?;
        context.check_size("pieces in a send", wanted.send_pieces, limits.max_sge)?;
        if self.shared.is_none() {
            context.check_size("receives in a queue pair", wanted.receives, limits.max_qp_wr)?;
        }
        Ok(())
    }

    /// No attribute tells the inline limit, so smaller sizes are tried until one is accepted.
    fn create(&self) -> Result<(Handle<sys::ibv_qp>, sys::ibv_qp_cap)> {
        let context = self.domain.context();
        let own_receives = self.shared.is_none();
        let mut inline = self.wanted.inline;
        loop {
            let mut request = sys::ibv_qp_init_attr {
                send_cq: self.send_queue.raw(),
                recv_cq: self.receive_queue.raw(),
                srq: self.shared.as_ref().map_or(ptr::null_mut(), |shared| shared.raw()),
                cap: sys::ibv_qp_cap {
                    max_send_wr: self.wanted.sends,
                    max_recv_wr: if own_receives { self.wanted.receives } else { 0 },
                    max_send_sge: self.wanted.send_pieces,
                    max_recv_sge: own_receives.into(),
                    max_inline_data: inline,
                },
                qp_type: sys::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the domain and queues are alive and of one context, and `request` is writable.
            let made =
                unsafe { (context.verbs().ibv_create_qp)(self.domain.raw(), &raw mut request) };
            match sys::created(made) {
                Ok(raw) => return Ok((raw, request.cap)),
                Err(libc::EINVAL | libc::ENOMEM) if inline > 0 => inline = smaller_inline(inline),
                Err(errno) => {
                    let attempt =
                        format_args!("create a queue pair of {} sends", self.wanted.sends);
                    return Err(context.error(attempt, errno));
                }
            }
        }
    }
}

/// Halves down to 256, then steps by 16 so as to land near the small limits that devices have.
fn smaller_inline(refused: u32) -> u32 {
    match refused {
        257.. => refused.div_ceil(2).next_power_of_two(),
        _ => (refused - 1) / 16 * 16,
    }
}
