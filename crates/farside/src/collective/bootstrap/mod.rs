//! How processes become a team: who they are, where they meet, and what they tell each other.

mod card;
mod door;
mod form;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod launcher;
mod meeting;

pub(super) use card::Directory;
pub(super) use form::{split, whole_job};
pub(super) use launcher::{Launch, detect, is_launched};
pub(super) use meeting::Meeting;
