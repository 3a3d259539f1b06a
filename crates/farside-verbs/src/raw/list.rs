//! A preallocated, prelinked list of C work requests.

use std::{fmt, ptr};

use crate::{Error, ProtectionDomain, sys};

/// A post that failed part of the way through its chain.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PostError {
    /// How many requests from the front of the chain were posted, or may have been.
    pub posted: usize,
    /// Why the next one was not.
    pub error: Error,
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(failed: PostError) -> Self {
        failed.error
    }
}

/// The two links of a C work request.
pub(super) trait Request: Copy + Default {
    fn next(&mut self) -> &mut *mut Self;
    fn pieces(&mut self) -> &mut *mut sys::ibv_sge;
}

macro_rules! request {
    ($($type:ty),*) => {$(
        impl Request for $type {
            #[inline]
            fn next(&mut self) -> &mut *mut Self {
                &mut self.next
            }

            #[inline]
            fn pieces(&mut self) -> &mut *mut sys::ibv_sge {
                &mut self.sg_list
            }
        }
    )*};
}

request!(sys::ibv_send_wr, sys::ibv_recv_wr);

/// The request comes first, so that a pointer to it is a pointer to the slot.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Slot<R, const PIECES: usize> {
    pub(super) request: R,
    pub(super) pieces: [sys::ibv_sge; PIECES],
}

/// Every slot points at its own pieces and at the next slot. The slots are held by a raw pointer,
/// since moving a `Box` would invalidate those links.
pub(super) struct List<R, const PIECES: usize> {
    slots: *mut Slot<R, PIECES>,
    capacity: usize,
    len: usize,
}

// SAFETY: the list owns its slots, whose pointers lead into the list itself, or to objects of
// libibverbs, which ties none to a thread.
unsafe impl<R, const PIECES: usize> Send for List<R, PIECES> {}
// SAFETY: `&List` reads only the two counts.
unsafe impl<R, const PIECES: usize> Sync for List<R, PIECES> {}

impl<R: Request, const PIECES: usize> List<R, PIECES> {
    pub(super) fn new(capacity: usize) -> Self {
        let empty = Slot { request: R::default(), pieces: [sys::ibv_sge::default(); PIECES] };
        let slots: *mut Slot<R, PIECES> =
            Box::into_raw(vec![empty; capacity].into_boxed_slice()).cast();
        for index in 0..capacity {
            // SAFETY: the slot is within the allocation. The last one points just past the end,
            // and `post` cuts that link before anything follows it.
            unsafe {
                let slot = slots.add(index);
                *(*slot).request.pieces() = (&raw mut (*slot).pieces).cast();
                *(*slot).request.next() = slot.add(1).cast();
            }
        }
        Self { slots, capacity, len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The next slot, with whatever it held before. Its links must be left alone.
    #[inline(always)]
    pub(super) fn push(&mut self) -> &mut Slot<R, PIECES> {
        assert!(self.len < self.capacity, "the chain is full");
        self.len += 1;
        // SAFETY: the slot is within the allocation, which `&mut self` holds exclusively.
        unsafe { &mut *self.slots.add(self.len - 1) }
    }

    #[inline]
    pub(super) fn last(&mut self) -> Option<&mut Slot<R, PIECES>> {
        let index = self.len.checked_sub(1)?;
        // SAFETY: the slot is within the allocation, which `&mut self` holds exclusively.
        Some(unsafe { &mut *self.slots.add(index) })
    }

    /// # Safety
    ///
    /// `queue` is alive, `post` is its provider's call, and the rules of [`super`] are kept.
    #[inline(always)]
    pub(super) unsafe fn post<Q>(
        &mut self,
        post: sys::Post<Q, R>,
        queue: *mut Q,
        domain: &ProtectionDomain,
    ) -> Result<(), PostError> {
        let Some(index) = self.len.checked_sub(1) else {
            return Ok(());
        };
        let mut refused = ptr::null_mut();
        // SAFETY: the first `len` slots form a list, which ends in null for the length of the
        // call. Providers copy the requests and keep no pointer to them.
        let returned = unsafe {
            let last = self.slots.add(index);
            *(*last).request.next() = ptr::null_mut();
            let returned = post(queue, self.slots.cast(), &raw mut refused);
            *(*last).request.next() = last.add(1).cast();
            returned
        };
        // Some providers name a refused request and still return zero.
        if returned == 0 && refused.is_null() {
            return Ok(());
        }
        Err(self.failure(returned, refused, domain))
    }

    #[cold]
    fn failure(&self, returned: i32, refused: *mut R, domain: &ProtectionDomain) -> PostError {
        let errno = sys::check(returned).err().unwrap_or(libc::EINVAL);
        // When ringing the doorbell fails, no request is named and all of them are queued.
        let distance = refused.addr().wrapping_sub(self.slots.addr());
        let posted = (distance / size_of::<Slot<R, PIECES>>()).min(self.len);
        let context = domain.context();
        let error = match errno {
            libc::ENOMEM => {
                let text = format!(
                    "cannot post work on {}: the queue is full, or the request has too many pieces or inline bytes",
                    context.name()
                );
                Error::explained(crate::ErrorKind::QueueFull, errno, text)
            }
            _ => context.error("post work", errno),
        };
        PostError { posted, error }
    }
}

impl<R, const PIECES: usize> fmt::Debug for List<R, PIECES> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} requests", self.len, self.capacity)
    }
}

impl<R, const PIECES: usize> Drop for List<R, PIECES> {
    fn drop(&mut self) {
        // SAFETY: this is the boxed slice that `new` gave up.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.slots, self.capacity)) });
    }
}

/// The methods that both kinds of chain have.
macro_rules! chain_methods {
    ($request:ty) => {
        /// An empty chain with room for `capacity` requests. This is its only allocation.
        pub fn with_capacity(capacity: usize) -> Self {
            Self(List::new(capacity))
        }

        /// How many requests it holds.
        #[inline]
        pub fn len(&self) -> usize {
            self.0.len()
        }

        /// Whether it holds none.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Whether adding a request would panic.
        #[inline]
        pub fn is_full(&self) -> bool {
            self.len() == self.0.capacity()
        }

        /// Forgets all requests.
        #[inline]
        pub fn clear(&mut self) {
            self.0.truncate(0);
        }

        /// # Safety
        ///
        /// `queue` is alive, `post` is its provider's call, and the rules of [`super`] are kept.
        #[inline]
        pub(crate) unsafe fn post<Q>(
            &mut self,
            post: sys::Post<Q, $request>,
            queue: *mut Q,
            domain: &crate::ProtectionDomain,
        ) -> Result<(), super::PostError> {
            // SAFETY: the caller makes the same promises.
            unsafe { self.0.post(post, queue, domain) }
        }
    };
}

pub(super) use chain_methods;
