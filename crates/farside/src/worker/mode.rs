//! The two kinds of worker: one thread's, and anybody's.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use smallbox::space::{S8, S16};
use smallbox::{SmallBox, smallbox};

use super::calls::Callback;
use super::completions::Conclude;
use crate::engine::{Core, Owner};
use crate::lend::InFlight;
use crate::message::Message;
use crate::request::{Outcome, Pending, Request};
use crate::sys::biased_lock::BiasedArc;
use crate::sys::lock;

/// Which threads may use a worker and all that comes from it: [`Local`] or [`Shared`].
pub trait Mode: sealed::Sharing + 'static {}
impl Mode for Local {}
impl Mode for Shared {}

/// The mode of handles that stay on the thread which made their worker, and take no lock.
#[derive(Debug)]
pub enum Local {}

/// The mode of handles that are `Send` and `Sync`.
#[derive(Debug)]
pub enum Shared {}

/// What a worker of mode `M` can keep and call later: anything if it is [`Local`], and what is `Send` if it is [`Shared`].
pub trait Keepable<M: Mode>: sealed::Keep<M> + 'static {}
impl<T: sealed::Keep<M> + 'static, M: Mode> Keepable<M> for T {}

pub(super) mod sealed {
    use super::*;

    /// Hides the type of a user's function, but not whether it is `Send`.
    pub trait Keep<M: Mode>: Sized {
        fn keep_handler(handler: Self) -> M::Handler<M>
        where
            Self: FnMut(Message<M>) + 'static;

        fn keep_callback<T: Outcome<M>>(callback: Self, held: InFlight<T::Held>) -> M::Callback<M>
        where
            Self: FnOnce(Result<T, T::Error>) + 'static;

        fn keep_conclusion<T: Outcome<M>, E>(
            event: Self,
            request: Request<T, M>,
        ) -> M::Conclusion<E>
        where
            Self: FnOnce(Result<T, T::Error>) -> E + 'static;
    }

    macro_rules! keep {
        ($mode:ty $(, $bound:path)?) => {
            impl<F $(: $bound)?> Keep<$mode> for F {
                fn keep_handler(handler: F) -> <$mode as Sharing>::Handler<$mode>
                where
                    F: FnMut(Message<$mode>) + 'static,
                {
                    Box::new(handler)
                }

                #[inline]
                fn keep_callback<T: Outcome<$mode>>(
                    callback: F,
                    held: InFlight<T::Held>,
                ) -> <$mode as Sharing>::Callback<$mode>
                where
                    F: FnOnce(Result<T, T::Error>) + 'static,
                {
                    smallbox!(Pending::<T, $mode, F>::new(held, callback))
                }

                #[inline]
                fn keep_conclusion<T: Outcome<$mode>, E>(
                    event: F,
                    request: Request<T, $mode>,
                ) -> <$mode as Sharing>::Conclusion<E>
                where
                    F: FnOnce(Result<T, T::Error>) -> E + 'static,
                {
                    smallbox!(Some((request, event)))
                }
            }
        };
    }
    keep!(Local);
    keep!(Shared, Send);

    pub trait Sharing: Sized {
        const IS_SHARED: bool;
        type Ptr<T>: Deref<Target = T> + Clone + From<T> + Unpin;
        /// The pointer to a worker, which each of its requests has.
        type Handle<T>: Deref<Target = T> + Clone + From<T> + Unpin;
        type Cell<T>: From<T>;
        type Owner;
        type Handler<M: Mode>: DerefMut<Target: FnMut(Message<M>)>;
        type Callback<M: Mode>: DerefMut<Target: Callback<M>>;
        type Conclusion<E>: DerefMut<Target: Conclude<E>>;

        /// The engine must be new.
        fn claim(core: &Core) -> Self::Owner;
        fn owner(owner: &Self::Owner) -> Option<&Owner>;

        /// See [`BiasedArc`].
        #[inline(always)]
        fn reuse<T>(handle: &Self::Handle<T>) -> Self::Handle<T> {
            handle.clone()
        }

        #[inline(always)]
        fn release<T>(_: Self::Handle<T>) {}

        fn end_reuse<T>(_: &Self::Handle<T>) {}

        /// Calls on one cell must not nest.
        fn with<T, R>(cell: &Self::Cell<T>, work: impl FnOnce(&mut T) -> R) -> R;
    }

    impl Sharing for Local {
        const IS_SHARED: bool = false;
        type Ptr<T> = Rc<T>;
        type Handle<T> = Rc<T>;
        type Cell<T> = RefCell<T>;
        type Owner = Owner;
        type Handler<M: Mode> = Box<dyn FnMut(Message<M>)>;
        type Callback<M: Mode> = SmallBox<dyn Callback<M>, S8>;
        type Conclusion<E> = SmallBox<dyn Conclude<E>, S16>;

        fn claim(core: &Core) -> Owner {
            core.claim().expect("a new engine has no owner")
        }

        #[inline(always)]
        fn owner(owner: &Owner) -> Option<&Owner> {
            Some(owner)
        }

        #[inline]
        fn with<T, R>(cell: &RefCell<T>, work: impl FnOnce(&mut T) -> R) -> R {
            work(&mut cell.borrow_mut())
        }
    }

    impl Sharing for Shared {
        const IS_SHARED: bool = true;
        type Ptr<T> = Arc<T>;
        type Handle<T> = BiasedArc<T>;
        type Cell<T> = Mutex<T>;
        type Owner = ();
        type Handler<M: Mode> = Box<dyn FnMut(Message<M>) + Send>;
        type Callback<M: Mode> = SmallBox<dyn Callback<M> + Send, S8>;
        type Conclusion<E> = SmallBox<dyn Conclude<E> + Send, S16>;

        fn claim(_: &Core) {}

        #[inline(always)]
        fn owner((): &()) -> Option<&Owner> {
            None
        }

        #[inline(always)]
        fn reuse<T>(handle: &BiasedArc<T>) -> BiasedArc<T> {
            handle.reuse()
        }

        #[inline(always)]
        fn release<T>(handle: BiasedArc<T>) {
            handle.release();
        }

        fn end_reuse<T>(handle: &BiasedArc<T>) {
            handle.end_reuse();
        }

        #[inline]
        fn with<T, R>(cell: &Mutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
            work(&mut lock(cell))
        }
    }
}
