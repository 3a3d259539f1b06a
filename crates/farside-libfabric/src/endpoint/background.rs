//! An endpoint's thread. While the program computes, it accepts callers and serves RMA and atomics.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use farside::{Listener, Shared};

use super::Endpoint;
use crate::domain::Domain;
use crate::error::{Result, logged, system};
use crate::name::Name;
use crate::sys::with_signals_blocked;
use crate::wait::WakeUp;

/// A program that has registered memory, and has not polled for this long, is served by the thread.
const PATIENCE: Duration = Duration::from_millis(10);
/// How soon the first registration is noticed.
const IDLE: Duration = Duration::from_millis(200);

pub struct Background {
    thread: JoinHandle<()>,
    wake_up: Arc<WakeUp>,
    is_stopped: Arc<AtomicBool>,
}

/// The listener has a worker of its own, so that awaiting it does not disturb the endpoint's.
pub fn listen(domain: &Domain, source: Option<Name>) -> Result<Listener<Shared>> {
    let worker = domain.context.shared_worker().map_err(logged)?;
    let places = domain.host.places(source);
    let first = worker.listen(places[0]);
    let listener =
        places[1..].iter().fold(first, |so_far, place| so_far.or_else(|_| worker.listen(place)));
    listener.map_err(logged)
}

impl Background {
    pub fn start(
        endpoint: &Arc<Endpoint>,
        domain: &Arc<Domain>,
        listener: Listener<Shared>,
    ) -> Result<Self> {
        let (wake_up, is_stopped) = (Arc::new(WakeUp::new()?), Arc::new(AtomicBool::new(false)));
        let own = (endpoint.clone(), domain.clone(), wake_up.clone(), is_stopped.clone());
        let work = move || run(&own.0, &own.1, &listener, &own.2, &own.3);
        let thread = with_signals_blocked(|| {
            std::thread::Builder::new().name("farside-fi".into()).spawn(work)
        });
        Ok(Self {
            thread: thread.map_err(|cause| system("start a thread", cause))?,
            wake_up,
            is_stopped,
        })
    }

    pub fn stop(self) {
        self.is_stopped.store(true, Relaxed);
        self.wake_up.ring();
        _ = self.thread.join();
    }
}

fn run(
    endpoint: &Endpoint,
    domain: &Domain,
    listener: &Listener<Shared>,
    wake_up: &Arc<WakeUp>,
    is_stopped: &AtomicBool,
) {
    let (waker, mut incoming) = (Waker::from(wake_up.clone()), listener.start_incoming());
    while !is_stopped.load(Relaxed) {
        if let Poll::Ready(caller) = Pin::new(&mut incoming).poll(&mut Context::from_waker(&waker))
        {
            match caller {
                Ok(caller) => crate::lock(&endpoint.state)
                    .as_mut()
                    .map_or((), |state| state.on_caller(caller)),
                Err(error) => {
                    return tracing::error!("{} accepts no more callers: {error}", endpoint.name);
                }
            }
            incoming = listener.start_incoming();
        } else if domain.registrations().is_empty() {
            wake_up.sleep(&[], IDLE, || false);
        } else if endpoint.was_polled.swap(false, Relaxed) {
            wake_up.sleep(&[], PATIENCE, || false);
        } else {
            wake_up.sleep(endpoint.worker().as_slice(), IDLE, || endpoint.step());
        }
    }
}
