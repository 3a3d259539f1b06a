//! Giving a slice its lane, and its memory a registration.

use std::sync::Arc;

use farside_verbs::raw::Registration;
use farside_verbs::{Access, RemoteAddress};

use super::super::buffers::LONGEST_PIECE;
use super::super::control::Control;
use super::super::lanes::Lanes;
use super::{Flight, Kind, Slices, Stage};
use crate::error::Result;
use crate::memory::allocator::Tracked;
use crate::memory::owned::register;
use crate::memory::registry::{Registry, WORTH_REGISTERING};
use crate::memory::shared::Span;
use crate::protocol::frame::HEADER;
use crate::protocol::striping::{Striping, members};
use crate::route::Adapter;
use crate::transport::io::{Io, LinkId};
use crate::transport::slice::{Action, Place, Slice, SliceEvent, Taken, Unflushed};

/// The most bytes that pass through one staging buffer.
const LONGEST_STAGED: usize = LONGEST_PIECE - HEADER;
/// No further slice is taken for a lane that has this many waiting for room.
const MOST_READY: usize = 32;

/// How an adapter gets at a slice's local bytes.
#[derive(Clone, Copy, PartialEq)]
enum Memory {
    /// It has a registration that covers them.
    Registered,
    /// Their registry is to get one, and keep it.
    ToKeep,
    /// They are to be registered for this slice alone.
    ToRegister,
    /// They are copied through a staging buffer, or there are none.
    Staged,
}

impl Slices {
    pub(in super::super) fn start(
        &mut self,
        io: &mut Io,
        link: &LinkId,
        lanes: &mut Lanes,
        control: &mut Control,
        slice: Slice<'_>,
    ) -> Taken {
        let Slice { id, action, total, .. } = slice;
        let is_fetch = matches!(action, Action::Fetch(..));
        let allowed = lanes.usable
            & match action {
                Action::Write(place) | Action::Read(place, _) => lanes.on_rails(place.terms.rails),
                Action::Atomic(place, ..) => lanes.on_rails(place.terms.atomic_rails),
                Action::Probe if control.unflushed == Unflushed::Writes => {
                    1u64.unbounded_shl(control.open.min(64) as u32)
                }
                Action::Probe => 0,
                Action::Expose { .. } => u64::MAX,
                Action::Fetch(key, _) => {
                    let lane = members(lanes.usable).find(|&lane| lane == key.lane.get() as usize);
                    lane.filter(|&lane| lanes.generation(lane) == key.generation.get())
                        .map_or(0, |lane| 1 << lane)
                }
            };
        if allowed == 0 && is_fetch {
            self.events.push_back((id, SliceEvent::Lost));
            return Taken::Started(slice.local.len());
        } else if allowed == 0 {
            return if control.is_open() { Taken::Unable } else { Taken::Busy };
        }
        // A short transfer on its own is better copied than waited for.
        let is_long = total.max(slice.backlog) > LONGEST_STAGED && slice.local.registry().is_none();
        let mut tracked = is_long.then(|| Tracked::find(slice.local)).flatten();
        let mut local = Tracked::cover(&tracked, slice.local);
        let is_staged = local.registry().is_none() && total < WORTH_REGISTERING;
        if let Action::Write(place) = action
            && (is_staged || control.pair(lanes).is_some_and(|pair| total <= pair.inline))
        {
            return write_staged(lanes, control, allowed, place, slice.local);
        }

        if !is_fetch {
            let least = if local.registry().is_some() { 0 } else { WORTH_REGISTERING };
            let len = if is_staged {
                LONGEST_STAGED
            } else {
                Striping::slice_len(total, allowed).max(least)
            };
            local = local.first(len);
            local = local.registry().map_or(local, |registry| registry.within_part(local));
        }
        let is_counted =
            matches!(action, Action::Write(_) | Action::Read(..) | Action::Expose { early: false });
        let lane = match action {
            Action::Expose { early: true } => {
                self.early = self.early.wrapping_add(1);
                members(allowed).nth(self.early % allowed.count_ones() as usize)
            }
            _ if is_counted => self.striping.choose(allowed, local.len(), slice.backlog),
            _ => members(allowed).next(),
        };
        let Some(lane) = lane.filter(|&lane| self.queues[lane].ready.len() < MOST_READY) else {
            return Taken::Busy;
        };
        let (route, Some(pair)) =
            (&lanes.rails[lane % lanes.rails.len()].route, &mut lanes.pairs[lane])
        else {
            return Taken::Busy;
        };
        if is_fetch && local.len() > route.max_message {
            return Taken::Unable;
        }
        local = local.first(route.max_message.max(8));

        let memory = memory_for(&route.adapter, action, local, total);
        match (memory, action) {
            (Memory::Staged, Action::Write(place)) => {
                return write_staged(lanes, control, allowed, place, local);
            }
            (Memory::Staged, Action::Expose { .. } | Action::Fetch(..)) => return Taken::Unable,
            (Memory::Staged, _) => local = local.first(LONGEST_STAGED),
            _ => {}
        }
        let mut local = slice.local.first(local.len());
        if memory == Memory::ToRegister {
            (local, tracked) = (local.registered(None), None);
        }
        let kind = match action {
            Action::Write(place) => Kind::Write(pair.address_of(place)),
            Action::Read(place, sink) => {
                Kind::Read(pair.address_of(place), sink.first(local.len()))
            }
            Action::Fetch(key, sink) => {
                Kind::Read(RemoteAddress { address: key.address.get(), key: key.rkey.get() }, sink)
            }
            Action::Atomic(place, operand, expected) => {
                Kind::Atomic(pair.address_of(place), operand, expected)
            }
            Action::Probe => Kind::Probe,
            Action::Expose { .. } => Kind::Expose,
        };
        let needs_buffer = memory == Memory::Staged && !matches!(kind, Kind::Probe);
        let buffer = needs_buffer.then(|| pair.take_buffer());
        if matches!(buffer, Some(None)) {
            return Taken::Busy;
        }
        let stage = if matches!(memory, Memory::ToKeep | Memory::ToRegister) {
            let (adapter, tracked, shift) = (route.adapter.clone(), tracked.clone(), self.shift);
            self.with_jobs.push(id);
            Stage::Registering(io.registrar.start(link.waker.clone(), move || {
                register_for(&adapter, kind, local, &tracked, shift)
            }))
        } else {
            self.queues[lane].ready.push_back(id);
            Stage::Ready
        };
        if is_counted {
            self.striping.start(lane, local.len(), || io.now());
        }
        if matches!(kind, Kind::Probe) {
            control.unflushed = Unflushed::Nothing;
        }
        self.flights.resize_with(self.flights.len().max(id as usize + 1), || None);
        let (window, registration, buffer) = (None, None, buffer.flatten());
        self.flights[id as usize] = Some(Flight {
            lane,
            kind,
            local,
            is_counted,
            stage,
            window,
            registration,
            buffer,
            tracked,
        });
        self.post_ready(io, lanes, control, lane);
        Taken::Started(local.len())
    }
}

/// Copies the start of a put into the control lane, where it is kept until it has landed.
fn write_staged(
    lanes: &mut Lanes,
    control: &mut Control,
    allowed: u64,
    place: Place<'_>,
    data: Span<'_>,
) -> Taken {
    if !control.is_open() {
        return Taken::Busy;
    } else if members(allowed).all(|lane| lane != control.open) {
        return Taken::Unable;
    }
    let data = data.first(LONGEST_STAGED.min(lanes.route(control.open).max_message));
    if !control.pair(lanes).is_some_and(|pair| pair.write(place, data, data.len() <= pair.inline)) {
        return Taken::Busy;
    }
    control.unflushed = control.unflushed.max(Unflushed::Writes);
    Taken::Copied(data.len())
}

fn memory_for(adapter: &Arc<Adapter>, action: Action<'_>, local: Span<'_>, total: usize) -> Memory {
    let is_registered = |registry: &Registry| match action {
        Action::Expose { .. } => registry.part(adapter, local).is_some(),
        _ => {
            let writes = !matches!(action, Action::Write(_));
            parts(registry, local).all(|part| registry.piece(adapter, part, writes).is_some())
        }
    };
    // Without a window, only a registration of its own can give the peer this slice and no more.
    let can_keep = adapter.has_windows || !matches!(action, Action::Expose { .. });
    match local.registry() {
        _ if local.is_empty() => Memory::Staged,
        Some(_) if !can_keep => Memory::ToRegister,
        Some(registry) if is_registered(registry) => Memory::Registered,
        Some(registry) if registry.may_grow() => Memory::ToKeep,
        _ if total >= WORTH_REGISTERING => Memory::ToRegister,
        _ => Memory::Staged,
    }
}

/// A span, cut where its registry's parts end. A slice is shorter than a part, so there are at most two.
pub(super) fn parts<'a>(
    registry: &Registry,
    span: Span<'a>,
) -> impl Iterator<Item = Span<'a>> + use<'a> {
    let first = registry.within_part(span);
    [first, span.skip(first.len())].into_iter().filter(|part| !part.is_empty())
}

/// Runs on one of the registrar's threads.
fn register_for(
    adapter: &Arc<Adapter>,
    kind: Kind,
    local: Span<'static>,
    tracked: &Option<Tracked>,
    shift: u64,
) -> Result<Option<Registration>> {
    if let Some(registry) = Tracked::cover(tracked, local).registry() {
        return parts(registry, local)
            .try_for_each(|part| registry.register_part(adapter, part))
            .map(|()| None);
    }
    let (access, shift) = match kind {
        Kind::Read(..) => (Access::LOCAL_WRITE, 0),
        Kind::Expose => (Access::REMOTE_READ, shift),
        _ => (Access::empty(), 0),
    };
    register(adapter, local, local.address() + shift, access | Access::RELAXED_ORDERING).map(Some)
}
