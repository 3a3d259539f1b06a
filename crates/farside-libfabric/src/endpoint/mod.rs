//! An endpoint: a shared worker, whose requests all end in one farside completion queue.
//!
//! Tagged messages are farside's own. Untagged ones are active messages, and RMA and atomics are
//! calls. Handlers only queue what arrives, so that one lock guards all the rest.

mod background;
mod bindings;
mod peers;
mod rma;
mod send;
mod serve;
mod tagged;
mod untagged;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use farside::{CompletionQueue, Message, Outcome, Request, Shared, Worker};

use crate::completion::{Completion, Failure};
use crate::domain::Domain;
use crate::error::{Result, logged};
use crate::lock;
use crate::name::Name;
use crate::sys::constants::*;
use background::Background;
pub use bindings::Binding;
use bindings::{Bindings, Report};
pub use rma::{Access, Action};
pub use send::Send;
pub use tagged::Receive;

/// How many this process has opened.
pub static OPENED: AtomicUsize = AtomicUsize::new(0);

type Link = farside::Endpoint<Shared>;

/// The ids of active messages.
mod handler {
    pub const UNTAGGED: u16 = 0;
    /// Gives a flush something to confirm.
    pub const MARK: u16 = 1;
    pub const READ: u16 = 2;
    pub const WRITE: u16 = 3;
    pub const ATOMIC: u16 = 4;
}

pub struct Endpoint {
    pub name: Name,
    /// For calls that take none.
    pub tx_flags: u64,
    pub rx_flags: u64,
    /// `None` once it is closed.
    state: Mutex<Option<State>>,
    /// Whether the program has polled since the background thread last looked.
    was_polled: AtomicBool,
    background: Mutex<Option<Background>>,
}

/// The fields are dropped in order, so the worker goes last and ends what is still in flight.
pub struct State {
    is_enabled: bool,
    is_directed: bool,
    /// Whether a send that asks for it waits until the peer has it.
    confirms_sends: bool,
    /// Whether a peek at any source may be put off until the next poll. See [`tagged::Tagged`].
    defers_peeks: bool,
    peers: peers::Peers,
    tagged: tagged::Tagged,
    untagged: untagged::Untagged,
    atomics: serve::Atomics,
    /// The bytes that are held for injected operations.
    copied: Cell<usize>,
    arrivals: Arc<Arrivals>,
    events: CompletionQueue<Event, Shared>,
    bindings: Bindings,
    domain: Arc<Domain>,
    worker: Worker<Shared>,
}

#[derive(Default)]
struct Arrivals {
    messages: Mutex<VecDeque<(u16, Message<Shared>)>>,
    /// Spares an idle poll the lock.
    may_have_any: AtomicBool,
}

/// A request has ended. This is small, since the commonest is moved several times.
enum Event {
    /// The index of a tagged receive.
    Matched(usize),
    /// An atomic of this peer's has its operands.
    OperandsCame(farside::EndpointId),
    /// Any other, with what follows from it.
    Ended(Box<dyn FnOnce(&mut State) + std::marker::Send>),
}

impl Endpoint {
    pub fn open(
        domain: &Arc<Domain>,
        caps: u64,
        (tx_flags, rx_flags): (u64, u64),
        source: Option<Name>,
    ) -> Result<Arc<Self>> {
        let (worker, arrivals) =
            (domain.context.shared_worker().map_err(logged)?, Arc::<Arrivals>::default());
        for id in [handler::UNTAGGED, handler::READ, handler::WRITE, handler::ATOMIC] {
            let arrivals = arrivals.clone();
            let keep = move |message| {
                let mut messages = lock(&arrivals.messages);
                messages.push_back((id, message));
                arrivals.may_have_any.store(true, Relaxed);
            };
            worker.on_message(id, keep).map_err(logged)?;
        }
        worker.on_message(handler::MARK, drop).map_err(logged)?;
        let listener = background::listen(domain, source)?;
        let name = domain.host.name(listener.local_addr())?;
        let state = State {
            is_enabled: false,
            is_directed: caps & FI_DIRECTED_RECV != 0,
            confirms_sends: std::env::var_os("FI_FARSIDE_CONFIRM_SENDS").is_none_or(|it| it != "0"),
            defers_peeks: std::env::var_os("FI_FARSIDE_DEFER_PEEKS").is_some_and(|it| it == "1"),
            peers: peers::Peers::new(name),
            tagged: Default::default(),
            untagged: Default::default(),
            atomics: Default::default(),
            copied: Cell::new(0),
            arrivals,
            events: worker.completion_queue().map_err(logged)?,
            bindings: Bindings::default(),
            domain: domain.clone(),
            worker,
        };
        let (state, was_polled, background) = (Mutex::new(Some(state)), false.into(), None.into());
        let endpoint = Arc::new(Self { name, tx_flags, rx_flags, state, was_polled, background });
        *lock(&endpoint.background) = Some(Background::start(&endpoint, domain, listener)?);
        OPENED.fetch_add(1, Relaxed);
        tracing::info!("the libfabric provider opened {name}");
        Ok(endpoint)
    }

    pub fn bind(self: &Arc<Self>, binding: Binding, flags: u64) -> Result {
        self.with(|state| match state.is_enabled {
            true => Err(FI_EOPBADSTATE),
            false => state.bindings.add(&binding, flags),
        })?;
        binding.endpoints().add(self);
        Ok(())
    }

    pub fn enable(&self) -> Result {
        self.with(|state| {
            state.bindings.check()?;
            state.is_enabled = true;
            Ok(())
        })
    }

    /// Delivers what was sent. After that, nothing touches a buffer of the program's.
    pub fn close(self: &Arc<Self>) {
        lock(&self.background).take().into_iter().for_each(Background::stop);
        let Some(state) = lock(&self.state).take() else { return };
        state.bindings.all().for_each(|binding| binding.endpoints().remove(self));
        let arrivals = state.arrivals.clone();
        drop(state);
        lock(&arrivals.messages).clear();
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        work(lock(&self.state).as_mut().ok_or(FI_EOPBADSTATE)?)
    }

    /// Starts an operation. A program that is told to try again may do nothing else, so that
    /// advances the endpoint.
    pub fn post(&self, start: impl FnOnce(&mut State) -> Result) -> Result {
        let started =
            self.with(|state| if state.is_enabled { start(state) } else { Err(FI_EOPBADSTATE) });
        if started == Err(FI_EAGAIN) && !self.poll() {
            std::thread::yield_now();
        }
        started
    }

    /// Takes one step, for the program. True if there was one to take.
    pub fn poll(&self) -> bool {
        self.was_polled.store(true, Relaxed);
        lock(&self.state).as_mut().is_some_and(State::poll)
    }

    fn step(&self) -> bool {
        lock(&self.state).as_mut().is_some_and(State::step)
    }

    pub fn worker(&self) -> Option<Worker<Shared>> {
        lock(&self.state).as_ref().map(|state| state.worker.clone())
    }

    pub fn forget(&self, address: u64, name: &Name) {
        lock(&self.state).iter_mut().for_each(|state| state.peers.forget(address, name));
    }
}

impl State {
    /// A step that the program has asked for.
    fn poll(&mut self) -> bool {
        self.tagged.has_just_sent = false;
        self.step()
    }

    fn step(&mut self) -> bool {
        let event = self.events.try_next().ok().flatten();
        // A short untagged message must not complete after a tagged one that was sent later.
        let is_busy = self.take_arrivals() | event.is_some();
        match event {
            None => {}
            Some(Event::Matched(index)) => self.on_matched(index),
            Some(Event::OperandsCame(source)) => self.apply_atomics(source),
            Some(Event::Ended(go_on)) => go_on(self),
        }
        is_busy
    }

    /// True if there were any.
    fn take_arrivals(&mut self) -> bool {
        let mut is_busy = false;
        while self.is_enabled
            && let Some((id, message)) = self.arrivals.next()
        {
            is_busy = true;
            match id {
                handler::UNTAGGED => self.on_untagged(message),
                _ => self.serve(id, message),
            }
        }
        is_busy
    }

    /// Has a later step call `go_on` with a request's outcome.
    fn track<T: Outcome<Shared> + std::marker::Send>(
        &self,
        request: Request<T, Shared>,
        go_on: impl FnOnce(&mut Self, farside::Result<T>) + std::marker::Send + 'static,
    ) {
        // It is refused only in a forked child, where nothing completes.
        _ = self.events.push(request, |outcome| {
            let outcome = outcome.map_err(Into::into);
            Event::Ended(Box::new(|state| go_on(state, outcome)))
        });
    }

    /// Completes an operation that has received nothing.
    #[inline]
    fn end(&self, report: Report, result: farside::Result<()>) {
        let failure = result.err().map(|error| self.peers.explain(&error));
        self.bindings.complete(report, Completion { failure, ..Default::default() });
    }

    fn fail(&self, report: Report, failure: Box<Failure>) {
        self.bindings.complete(report, Completion::failed(failure));
    }

    /// Only a receive that no message has matched can be cancelled.
    pub fn cancel(&mut self, context: usize) -> Result {
        (self.cancel_tagged(context) || self.cancel_untagged(context))
            .then_some(())
            .ok_or(FI_ENOENT)
    }
}

impl Arrivals {
    fn next(&self) -> Option<(u16, Message<Shared>)> {
        self.may_have_any.load(Relaxed).then(|| {
            let mut messages = lock(&self.messages);
            self.may_have_any.store(messages.len() > 1, Relaxed);
            messages.pop_front()
        })?
    }
}
