//! The thread that advances a team's started calls when no caller does.
//!
//! While calls keep coming it looks in at every tick, so starting one costs no wake-up, and a caller
//! that waits at once does the work itself. When they stop, it sleeps until the next.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::patience::Patience;
use super::state::State;
use super::tuning::{IDLE_TICKS, TICK};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Progress {
    thread: Option<JoinHandle<()>>,
    /// Ticks until the thread goes to sleep for good. At 0 it needs waking.
    ticks: u32,
    stopping: bool,
}

impl Progress {
    /// Starts the thread, if this is the team's first started call.
    pub fn prepare(&mut self, state: &Arc<State>) -> Result<()> {
        if self.thread.is_none() {
            let state = state.clone();
            let started =
                thread::Builder::new().name("farside-team".into()).spawn(move || run(&state));
            self.thread = Some(
                started.map_err(|cause| Error::system("start a team's progress thread", cause))?,
            );
        }
        Ok(())
    }

    /// Makes sure that the thread looks in soon, for a call that is left unfinished.
    pub fn take_over(&mut self) {
        if std::mem::replace(&mut self.ticks, IDLE_TICKS) == 0 {
            self.hurry();
        }
    }

    /// Makes the thread look in now, for a caller that will not wait.
    pub fn hurry(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

/// Ends the thread, once it has emptied the queue.
pub(super) fn stop(state: &State) {
    let mut lane = state.lane();
    lane.progress.stopping = true;
    lane.progress.hurry();
    let running = lane.progress.thread.take();
    drop(lane);
    // A user's function or buffer can hold the team's last handle.
    if let Some(running) = running.filter(|running| running.thread().id() != thread::current().id())
    {
        _ = running.join();
    }
}

fn run(state: &State) {
    loop {
        let mut lane = state.advance(state.lane(), Patience::Forever, |lane| !lane.is_neglected());
        if lane.progress.stopping {
            return;
        }
        lane.progress.ticks = lane.progress.ticks.saturating_sub(1);
        let idle = lane.progress.ticks == 0;
        drop(lane);
        if idle {
            thread::park();
            // The call that woke the thread gets its tick too, in which its caller may come to wait.
            if state.lane().progress.stopping {
                continue;
            }
        }
        thread::park_timeout(TICK);
    }
}
