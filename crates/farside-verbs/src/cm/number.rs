//! Queue pair numbers for connections that carry only a handshake.
//!
//! RDMA-CM tells connections apart by queue pair number, so even one without data needs its own.

use crate::sys::{self, Handle, Mlx5};
use crate::{CompletionQueue, Context, Error, ErrorKind, ProtectionDomain, Result};

/// Whether to have the adapter reserve numbers, which only NVIDIA's mlx5 can. The other way is a
/// tiny queue pair that is never used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reservation {
    /// Reserve, or fail.
    Yes,
    /// Always make a dummy queue pair.
    No,
    /// Reserve if the device can, and otherwise make a dummy queue pair.
    #[default]
    Try,
}

/// A device's source of [`HandshakeNumber`]s.
#[derive(Clone, Debug)]
pub struct HandshakeNumbers(Source);

#[derive(Clone, Debug)]
enum Source {
    Reserved(Context, &'static Mlx5),
    Dummy(ProtectionDomain, CompletionQueue),
}

/// A queue pair number that nothing else on the device has, until this is dropped.
#[derive(Debug)]
pub struct HandshakeNumber {
    number: u32,
    dummy: Option<Handle<sys::ibv_qp>>,
    source: Source,
}

impl HandshakeNumbers {
    /// Finds out how the device can give numbers under this policy.
    pub fn new(context: &Context, policy: Reservation) -> Result<Self> {
        context.device().check_supported()?;
        if policy != Reservation::No {
            let reserving = Mlx5::get().map(|mlx5| Self(Source::Reserved(context.clone(), mlx5)));
            match reserving.and_then(|numbers| numbers.take().map(|_| numbers)) {
                Ok(numbers) => return Ok(numbers),
                Err(cause) if policy == Reservation::Yes => {
                    let text = format!(
                        "{} cannot reserve queue pair numbers, which takes an mlx5 adapter with recent \
                         firmware (choose \"try\" or \"no\" to use a dummy queue pair): {cause}",
                        context.name()
                    );
                    return Err(Error::new(ErrorKind::Unsupported, text));
                }
                Err(_) => {}
            }
        }
        Ok(Self(Source::Dummy(context.protection_domain()?, context.completion_queue(1)?)))
    }

    /// Whether its numbers are reserved ones.
    pub fn reserves(&self) -> bool {
        matches!(self.0, Source::Reserved(..))
    }

    /// A number for one connection.
    pub fn take(&self) -> Result<HandshakeNumber> {
        let (context, source) = (self.0.context(), self.0.clone());
        context.creator().check()?;
        match &self.0 {
            Source::Reserved(_, mlx5) => {
                let mut number = 0;
                // SAFETY: the context is open, and libmlx5 refuses those of other providers.
                sys::check(unsafe {
                    (mlx5.mlx5dv_reserved_qpn_alloc)(context.raw(), &raw mut number)
                })
                .map_err(|errno| context.error("reserve a queue pair number", errno))?;
                Ok(HandshakeNumber { number, dummy: None, source })
            }
            Source::Dummy(domain, completions) => {
                let mut request = sys::ibv_qp_init_attr {
                    send_cq: completions.raw(),
                    recv_cq: completions.raw(),
                    cap: sys::ibv_qp_cap {
                        max_send_wr: 1,
                        max_recv_wr: 1,
                        max_send_sge: 1,
                        max_recv_sge: 1,
                        max_inline_data: 0,
                    },
                    qp_type: sys::IBV_QPT_UD,
                    ..Default::default()
                };
                // SAFETY: the domain and queue are alive and of one context, and `request` is writable.
                let dummy = sys::created(unsafe {
                    (context.verbs().ibv_create_qp)(domain.raw(), &raw mut request)
                })
                .map_err(|errno| context.error("create a dummy queue pair", errno))?;
                // SAFETY: the queue pair was just created.
                let number = unsafe { (*dummy.as_ptr()).qp_num };
                Ok(HandshakeNumber { number, dummy: Some(dummy), source })
            }
        }
    }
}

impl Source {
    fn context(&self) -> &Context {
        match self {
            Self::Reserved(context, _) => context,
            Self::Dummy(domain, _) => domain.context(),
        }
    }
}

impl HandshakeNumber {
    /// The number.
    pub fn get(&self) -> u32 {
        self.number
    }

    pub(super) fn context(&self) -> &Context {
        self.source.context()
    }
}

impl Drop for HandshakeNumber {
    fn drop(&mut self) {
        let context = self.context();
        if !context.creator().is_current() {
            return;
        }
        if let Some(dummy) = &self.dummy {
            // SAFETY: the queue pair is alive, and nothing else refers to it.
            unsafe { (context.verbs().ibv_destroy_qp)(dummy.as_ptr()) };
        } else if let Source::Reserved(_, mlx5) = self.source {
            // SAFETY: the number was reserved on this context, which is still open.
            unsafe { (mlx5.mlx5dv_reserved_qpn_dealloc)(context.raw(), self.number) };
        }
    }
}
