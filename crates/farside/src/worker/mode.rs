//! The two kinds of worker: one thread's, and anybody's.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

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

    pub trait Keep<M> {}
    impl<T> Keep<Local> for T {}
    impl<T: Send> Keep<Shared> for T {}

    pub trait Sharing: Sized {
        const IS_SHARED: bool;
        type Ptr<T>: Deref<Target = T> + Clone + From<T> + Unpin;
        type Cell<T>: From<T>;

        /// Calls on one cell must not nest.
        fn with<T, R>(cell: &Self::Cell<T>, work: impl FnOnce(&mut T) -> R) -> R;
    }

    impl Sharing for Local {
        const IS_SHARED: bool = false;
        type Ptr<T> = Rc<T>;
        type Cell<T> = RefCell<T>;

        #[inline]
        fn with<T, R>(cell: &RefCell<T>, work: impl FnOnce(&mut T) -> R) -> R {
            work(&mut cell.borrow_mut())
        }
    }

    impl Sharing for Shared {
        const IS_SHARED: bool = true;
        type Ptr<T> = Arc<T>;
        type Cell<T> = Mutex<T>;

        #[inline]
        fn with<T, R>(cell: &Mutex<T>, work: impl FnOnce(&mut T) -> R) -> R {
            work(&mut lock(cell))
        }
    }
}
