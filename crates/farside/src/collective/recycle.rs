//! Lists of counts and displacements that a thread fills again, so that describing a call allocates nothing.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::LocalKey;

use super::shape::{Counts, Displacements};
use super::tuning::RECYCLED_LISTS;

/// The latest that the thread has made, oldest first.
type Made<T> = RefCell<Vec<Arc<T>>>;

thread_local! {
    static COUNTS: Made<Counts> = const { RefCell::new(Vec::new()) };
    static DISPLACEMENTS: Made<Displacements> = const { RefCell::new(Vec::new()) };
}

pub(super) fn counts(blocks: &[usize], received: Option<&[usize]>) -> Arc<Counts> {
    refilled(&COUNTS, |counts| {
        blocks.clone_into(&mut counts.blocks);
        counts.received.assign(received);
    })
}

pub(super) fn displacements(
    input: Option<&[usize]>,
    output: Option<&[usize]>,
) -> Arc<Displacements> {
    refilled(&DISPLACEMENTS, |displacements| {
        displacements.input.assign(input);
        displacements.output.assign(output);
    })
}

/// One that nothing else holds any more, or else a new one, after `fill`.
fn refilled<T: Default>(made: &'static LocalKey<Made<T>>, fill: impl Fn(&mut T)) -> Arc<T> {
    let new = || {
        let mut value = T::default();
        fill(&mut value);
        Arc::new(value)
    };
    let reuse = |made: &Made<T>| {
        let made = &mut *made.try_borrow_mut().ok()?;
        for each in made.iter_mut().filter(|each| Arc::strong_count(each) == 1) {
            if let Some(value) = Arc::get_mut(each) {
                fill(value);
                return Some(each.clone());
            }
        }
        made.drain(..made.len().saturating_sub(RECYCLED_LISTS - 1));
        made.push(new());
        made.last().cloned()
    };
    made.try_with(reuse).ok().flatten().unwrap_or_else(new)
}
