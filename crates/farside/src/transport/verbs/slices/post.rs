//! Turning slices into work requests.

use farside_verbs::Access;
use farside_verbs::raw::Piece;

use super::super::control::Control;
use super::super::lanes::Lanes;
use super::super::pair::Pair;
use super::start::parts;
use super::{Flight, Kind, Slices, Stage};
use crate::memory::allocator::Tracked;
use crate::protocol::frame::SliceKey;
use crate::transport::io::Io;
use crate::transport::slice::{SliceEvent, Unflushed};

impl Slices {
    /// Adds a flight's requests to its lane's chain. False if there is no room.
    pub(super) fn post(
        &mut self,
        io: &mut Io,
        lanes: &mut Lanes,
        control: &mut Control,
        id: u32,
    ) -> bool {
        let Some(flight) = self.flights[id as usize].as_mut() else { return true };
        let tracked = flight.tracked.clone();
        let (lane, local) = (flight.lane, Tracked::cover(&tracked, flight.local));
        let (probe, is_control) = (lanes.probe(lane), lane == control.open);
        let Some(pair) = lanes.pairs[lane].as_mut() else { return true };
        let device = &mut io.fabric.devices[pair.device];
        if !(pair.has_room() || pair.grow(device) && pair.has_room()) {
            return false;
        }
        flight.stage = Stage::Posted;
        let (staged, adapter) =
            (flight.buffer.as_ref().map(|it| it.piece(0, local.len().max(8))), &device.adapter);
        let own = flight.registration.as_ref().map(|it| Piece {
            address: local.address(),
            len: local.len() as u32,
            key: it.local_key(),
        });
        match flight.kind {
            Kind::Write(mut remote) | Kind::Read(mut remote, _) => {
                let reads = matches!(flight.kind, Kind::Read(..));
                let whole = own.or(staged.map(|piece| Piece { len: local.len() as u32, ..piece }));
                let kept = local.registry().filter(|_| whole.is_none());
                let in_parts = kept.into_iter().flat_map(|registry| {
                    parts(registry, local).map(move |part| registry.piece(adapter, part, reads))
                });
                let pieces = whole.map(Some).into_iter().chain(in_parts);
                for piece in pieces {
                    // The grant whose registration it was to use has ended.
                    let Some(piece) = piece else { return self.give_up(id) };
                    let (chain, request, flags) = pair.next(false);
                    match reads {
                        true => chain.read(request, piece, remote, flags),
                        false => chain.write(request, piece, remote, flags),
                    }
                    remote.address = remote.address.wrapping_add(piece.len.into());
                }
                pair.counts.bytes_sent += if reads { 0 } else { local.len() as u64 };
                if !reads && is_control {
                    control.unflushed = control.unflushed.max(Unflushed::Writes);
                } else if !reads {
                    self.queues[lane].unprobed.push(id);
                    return true;
                }
            }
            Kind::Atomic(word, operand, expected) => {
                let (result, (chain, request, flags)) =
                    (staged.unwrap_or_default(), pair.next(false));
                match expected {
                    Some(expected) => {
                        chain.compare_swap(request, result, word, expected, operand, flags)
                    }
                    None => chain.fetch_add(request, result, word, operand, flags),
                }
            }
            Kind::Probe | Kind::GivenUp => pair.read_probe(device, probe),
            Kind::Expose if own.is_some() => {
                self.announce(id, pair);
                return true;
            }
            Kind::Expose => {
                let registration =
                    local.registry().and_then(|registry| registry.part(adapter, local));
                let window = device.windows.pop().or_else(|| adapter.domain.window().ok());
                let (Some(registration), Some(mut window)) = (registration, window) else {
                    return self.give_up(id);
                };
                let ((chain, request, flags), len) = (pair.next(false), local.len() as u64);
                let key = chain.bind(
                    request,
                    &mut window,
                    registration,
                    local.address(),
                    len,
                    Access::REMOTE_READ,
                    flags,
                );
                flight.window = Some((window, key));
                // The frame that tells the peer follows on this queue pair, and so after the bind.
                if is_control {
                    self.announce(id, pair);
                    return true;
                }
            }
            Kind::Invalidate => {
                let (chain, request, flags) = pair.next(false);
                chain.invalidate(request, flight.window.as_ref().map_or(0, |(_, key)| *key), flags);
            }
        }
        self.queues[lane].posted.push_back((pair.made, id));
        pair.wants_signal = true;
        true
    }

    /// Has a flight end as unregistered, once a probe shows that any requests it has added are done.
    #[cold]
    fn give_up(&mut self, id: u32) -> bool {
        let Some(flight) = self.flight(id) else { return true };
        flight.kind = Kind::GivenUp;
        let lane = flight.lane;
        self.queues[lane].unprobed.push(id);
        true
    }

    /// A write's completion does not prove that it has landed, and no frame follows on this lane. A read does.
    pub(in super::super) fn probe_writes(&mut self, io: &Io, lanes: &mut Lanes, lane: usize) {
        let (queues, probe) = (&mut self.queues[lane], lanes.probe(lane));
        if let Some(pair) = lanes.pairs[lane].as_mut().filter(|_| !queues.unprobed.is_empty())
            && pair.has_any_room()
        {
            pair.read_probe(&io.fabric.devices[pair.device], probe);
            queues.posted.extend(queues.unprobed.drain(..).map(|id| (pair.made, id)));
            pair.wants_signal = true;
        }
    }

    /// Tells the engine that the peer may now read a slice.
    pub(super) fn announce(&mut self, id: u32, pair: &mut Pair) {
        let Some(Flight { stage, local, window, registration, lane, .. }) = self.flight(id) else {
            return;
        };
        let (address, rkey) = match (window, registration) {
            (Some((_, key)), _) => (local.address(), *key),
            (_, Some(own)) => (own.remote_address().address, own.remote_key()),
            _ => return,
        };
        let (lane, generation) = ((*lane as u32).into(), pair.generation.into());
        let key = SliceKey { address: address.into(), rkey: rkey.into(), lane, generation };
        pair.counts.bytes_sent += local.len() as u64;
        *stage = Stage::Exposed;
        self.events.push_back((id, SliceEvent::Exposed(key)));
    }
}
