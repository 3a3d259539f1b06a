//! A context's service thread. It advances engines whose owners are away, runs handshakes and the
//! tasks of teams, and sleeps otherwise.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use slab::Slab;

use crate::engine::mailbox::{Mailbox, TICK, attention};
use crate::engine::{Core, Entered};
use crate::error::{Error, Result};
use crate::resources::Resources;
use crate::sys::tasks::{Task, Tasks};
use crate::sys::{EventFd, Interest, Poller, lock};

const STOP: u64 = u64::MAX;
const TASKS: u64 = STOP - 1;
/// The pause between ticks while an owner polls. Each tick takes the CPU from somebody.
const SLOW_TICK: Duration = Duration::from_millis(4);
/// How soon to come back when an owner was inside.
const RETRY: Duration = Duration::from_micros(100);
/// After serving a request, the thread polls this long for the next.
const LINGER: Duration = Duration::from_micros(30);
/// The longest visit, after which other engines get their turn.
const TURN: Duration = Duration::from_millis(1);

pub(crate) struct Service {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    poller: Arc<Poller>,
    engines: Mutex<Slab<Weak<Core>>>,
    tasks: Arc<Tasks>,
    stop: EventFd,
}

impl Service {
    pub(crate) fn start(tasks: Arc<Tasks>) -> Result<Self> {
        let mut service = Self::idle(tasks)?;
        let own = service.shared.clone();
        let thread = crate::sys::thread::spawn("farside-service", move || own.run());
        service.thread =
            Some(thread.map_err(|cause| Error::system("start the service thread", cause))?);
        Ok(service)
    }

    /// One without its thread.
    pub(crate) fn idle(tasks: Arc<Tasks>) -> Result<Self> {
        let shared = Arc::new(Shared {
            poller: Arc::new(Poller::new()?),
            engines: Mutex::default(),
            tasks,
            stop: EventFd::new()?,
        });
        shared.poller.add(&shared.stop, STOP, Interest::IN)?;
        shared.poller.add(&shared.tasks, TASKS, Interest::IN)?;
        Ok(Self { shared, thread: None })
    }

    /// Makes a task that this thread will run.
    pub(crate) fn task(&self) -> Arc<Task> {
        Task::new(self.shared.tasks.clone())
    }

    /// Makes an engine that this thread looks after.
    pub(crate) fn engine(&self, resources: Arc<Resources>) -> Result<Arc<Core>> {
        let mut engines = lock(&self.shared.engines);
        engines.retain(|_, engine| engine.strong_count() > 0);
        let mailbox = Mailbox::new(self.shared.poller.clone(), engines.vacant_key() as u64)?;
        let core = Arc::new(Core::new(resources, mailbox)?);
        engines.insert(Arc::downgrade(&core));
        Ok(core)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.shared.stop.ring();
        // A buffer that the thread drops can hold the context's last handle.
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != thread::current().id())
        {
            _ = thread.join();
        }
    }
}

impl Shared {
    fn run(&self) {
        self.tasks.thread.get_or_init(|| thread::current().id());
        let mut is_stopped = false;
        while !is_stopped {
            self.poller.poll(true, |token, _| {
                if token == TASKS {
                    return self.tasks.run_due();
                }
                is_stopped |= token == STOP;
                let core = lock(&self.engines).get((token / 2) as usize).and_then(Weak::upgrade);
                // Wakers and the destructors of buffers run here, and their panics must not end the service.
                _ = catch_unwind(AssertUnwindSafe(|| {
                    core.map(|core| look_after(&core, token % 2 == 0))
                }));
            });
        }
    }
}

fn look_after(core: &Core, is_tick: bool) {
    let mailbox = &core.mailbox;
    if !is_tick {
        mailbox.watching.store(false, Release);
    } else if !mailbox.ticking.load(Acquire) {
        return;
    }
    let ignored = mailbox.attention.fetch_or(attention::TICK | attention::DESCRIPTORS, Release)
        & attention::TICK
        != 0;
    let polls = mailbox.polls.load(Relaxed);
    let is_away = mailbox.polls_seen.swap(polls, Relaxed) == polls;
    let is_hurried = mailbox.hurried.swap(false, Relaxed);
    let next = match is_away.then(|| core.visit()) {
        Some(Some(engine)) => return serve(core, engine),
        // An owner that has not come out since the last try is in the middle of something long.
        Some(None) if !ignored => RETRY,
        None if !is_hurried => SLOW_TICK,
        _ => TICK,
    };
    mailbox.tick_in(next);
}

fn serve(core: &Core, mut engine: Entered<'_>) {
    if engine.has_sleeper() {
        engine.park();
        return;
    }
    let (start, news) = (Instant::now(), engine.news());
    let mut last_busy = engine.attend(core.mailbox.attention.swap(0, Acquire)).then_some(start);
    loop {
        let (is_busy, now) = (engine.progress(), Instant::now());
        last_busy = if is_busy { Some(now) } else { last_busy };
        // Those who wait for news hear of it only once this thread has left.
        let has_news = engine.news() != news;
        let lingers = !has_news && last_busy.is_some_and(|then| now - then < LINGER);
        if !is_busy && !lingers && engine.park() {
            return;
        }
        if core.is_wanted() {
            return core.mailbox.tick_in(RETRY);
        }
        if now - start > TURN || has_news && now - start > LINGER {
            return core.mailbox.tick_in(Duration::ZERO);
        }
    }
}
