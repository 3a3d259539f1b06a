//! Creates queue pairs.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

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

/// The inline limits that have been found on a device, by the sends and pieces of the queue pair.
pub(crate) type InlineLimits = Mutex<HashMap<(u32, u32), u32>>;

type Created = (Handle<sys::ibv_qp>, sys::ibv_qp_cap);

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

    /// The inline size to try for; a device that allows less gives all it can. The default is 64 bytes.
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

    fn create(&self) -> Result<Created> {
        let context = self.domain.context();
        let limits = || context.inline_limits().lock().unwrap_or_else(PoisonError::into_inner);
        let shape = (self.wanted.sends, self.wanted.send_pieces);
        let inline = self.wanted.inline.min(limits().get(&shape).copied().unwrap_or(u32::MAX));
        let made = match self.create_with(inline) {
            Err(errno @ (libc::EINVAL | libc::ENOMEM)) if inline > 0 => {
                self.inline_limit(inline, errno).and_then(|(limit, errno)| {
                    // A lack of memory may pass.
                    if errno == libc::EINVAL {
                        limits().insert(shape, limit);
                    }
                    self.create_with(limit)
                })
            }
            made => made,
        };
        made.map_err(|errno| {
            context.ring_error(
                format_args!("create a queue pair of {} sends", self.wanted.sends),
                errno,
            )
        })
    }

    /// No attribute tells the inline limit, so it is found by bisection. It comes with the reason
    /// why one byte more is refused.
    #[cold]
    fn inline_limit(&self, mut refused: u32, mut reason: i32) -> Result<(u32, i32), i32> {
        let destroy = self.domain.context().verbs().ibv_destroy_qp;
        let try_size = |inline| {
            let (raw, _) = self.create_with(inline)?;
            // SAFETY: the queue pair was just created, and nothing else knows of it.
            sys::check(unsafe { destroy(raw.as_ptr()) })
        };
        let mut accepted = 0;
        try_size(accepted)?;
        while refused - accepted > 1 {
            let middle = accepted.midpoint(refused);
            match try_size(middle) {
                Ok(()) => accepted = middle,
                Err(errno @ (libc::EINVAL | libc::ENOMEM)) => (refused, reason) = (middle, errno),
                Err(errno) => return Err(errno),
            }
        }
        Ok((accepted, reason))
    }

    fn create_with(&self, inline: u32) -> Result<Created, i32> {
        let own_receives = self.shared.is_none();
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
        let create = self.domain.context().verbs().ibv_create_qp;
        // SAFETY: the domain and queues are alive and of one context, and `request` is writable.
        let raw = sys::created(unsafe { create(self.domain.raw(), &raw mut request) })?;
        Ok((raw, request.cap))
    }
}
