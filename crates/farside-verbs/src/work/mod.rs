//! Safe posting: a request owns its buffer, and its completion hands the buffer back.

mod completion;
mod ledger;
mod post;
mod request;

pub use completion::{Completion, Operation};
pub(crate) use ledger::{Ledger, Posted, Slots};
pub use post::Refused;
pub use request::Work;
