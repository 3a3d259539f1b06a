//! Bringing a link's lanes up, taking them down when they fail, and trying them again.
//!
//! A lane that fails is destroyed at both ends before anything of it is repeated, so no late packet
//! can land. [`crate::protocol::rails`] has the rules by which the two ends agree on that.

use std::time::Instant;

use farside_verbs::Status;

use super::control::Path;
use super::fabric::Completion;
use super::link::{Arrival, VerbsLink};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::rails::{LaneEnd, Phase, Step};
use crate::protocol::receive_credit::Content;
use crate::transport::io::Io;

/// Why a lane is given up.
pub(super) enum Cause {
    /// The peer has given it up.
    Peer,
    /// A request used a grant that had just been revoked. That is no fault of the rail's.
    Revoked,
    Fault(String),
}

impl Cause {
    pub(super) fn of(completion: &Completion) -> Self {
        // Bounds and rights are checked before posting, so only a grant's end can cause these.
        match (completion.0.status(), completion.0.check()) {
            (Status::REMOTE_ACCESS | Status::LOCAL_PROTECTION, _) => Self::Revoked,
            (_, outcome) => Self::Fault(outcome.err().map(|it| it.to_string()).unwrap_or_default()),
        }
    }
}

impl VerbsLink {
    /// Does whatever the state of both ends, of the ports and of the clock asks for.
    pub(super) fn reconcile(&mut self, io: &mut Io) -> Result<()> {
        let now = io.now();
        // Taking a lane down can bring in a newer report.
        let mut version = None;
        while version.replace(self.lanes.peer.summary.version)
            != Some(self.lanes.peer.summary.version)
        {
            (0..self.lanes.lanes.len()).try_for_each(|lane| self.reconcile_lane(io, lane, now))?;
        }
        self.follow_socket(io);
        self.check_hope(io)?;
        let is_starting = self
            .lanes
            .own
            .lanes
            .iter()
            .any(|end| end.generation == 1 && end.phase() != Phase::Down);
        let may_use_socket =
            self.allows_tcp && self.side.is_open() && self.lanes.is_open() && !is_starting;
        if self.control.choose_path(&mut self.lanes, may_use_socket)? {
            self.report();
        }
        // Until frames have a lane, the socket is worth a system call in each poll.
        let is_stream = self.lanes.is_open() && !matches!(self.control.path, Path::Lane(_));
        io.streams.count = io.streams.count + usize::from(is_stream) - usize::from(self.is_stream);
        self.is_stream = is_stream;
        self.tend(io);
        Ok(())
    }

    fn reconcile_lane(&mut self, io: &mut Io, lane: usize, now: Instant) -> Result<()> {
        let health = io.fabric.check_health(&self.lanes.route(lane).adapter);
        let has_port = health.is_ok() && self.lanes.has_port(lane);
        let failure = self.lanes.pairs[lane].as_mut().map(|pair| pair.failure.take());
        let fault = || {
            Cause::Fault(
                health.as_ref().map_or_else(Error::to_string, |()| "its port is down".into()),
            )
        };
        match failure {
            Some(Some(error)) => self.take_down(io, lane, Cause::Fault(error.to_string()))?,
            Some(None) if !has_port => self.take_down(io, lane, fault())?,
            _ => {}
        }
        let state = &mut self.lanes.lanes[lane];
        if std::mem::replace(&mut state.had_no_port, !has_port) && has_port {
            state.backoff.forget_attempts();
        }
        loop {
            self.confirm_destruction(io, lane)?;
            let (own, peer) = (self.lanes.own.lanes[lane], self.lanes.peer.lanes[lane]);
            let step = own.next_step(&peer).or_else(|| self.next_attempt(io, lane, has_port, now));
            let outcome = match step {
                None => break,
                Some(Step::Destroy(generation)) => {
                    self.take_down(io, lane, Cause::Peer)?;
                    self.lanes.own.lanes[lane] = LaneEnd::down(generation);
                    Ok(())
                }
                Some(Step::Make(generation)) if has_port => {
                    self.lanes.make(&mut io.fabric, self.id.index, lane, generation)
                }
                Some(Step::Make(generation)) => {
                    self.lanes.own.lanes[lane] = LaneEnd::down(generation);
                    self.take_down(io, lane, fault())?;
                    Ok(())
                }
                Some(Step::Connect) => self.lanes.connect(lane),
            };
            self.report();
            self.lanes.lanes[lane].is_over_limit =
                outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::LimitExceeded);
            if let Err(error) = outcome {
                self.take_down(io, lane, Cause::Fault(error.to_string()))?;
            }
        }
        // The handshake has proved the first generation. A later one carries a ping before any data.
        if self.lanes.is_connected(lane) && self.lanes.usable >> lane & 1 == 0 {
            if self.lanes.generation(lane) == 1 || self.lanes.lanes[lane].is_proven {
                self.lanes.use_lane(lane, now, &self.peer_name);
                self.slices.striping.forget(lane);
                self.has_worked = true;
                self.report();
            } else if let Some(pair) = self.lanes.pairs[lane].as_mut().filter(|pair| pair.made == 0)
            {
                pair.wants_ping = true;
            }
        }
        Ok(())
    }

    /// Starts a lane that is wanted and has no queue pair, once its pause is over.
    fn next_attempt(
        &mut self,
        io: &mut Io,
        lane: usize,
        has_port: bool,
        now: Instant,
    ) -> Option<Step> {
        let (own, state) = (&self.lanes.own.lanes[lane], &self.lanes.lanes[lane]);
        let next = own.generation.get().checked_add(1).filter(|_| own.phase() == Phase::Down)?;
        let Some(since) = state.down_since else {
            return self.is_wanted.then_some(Step::Make(next));
        };
        if !has_port || state.unconfirmed.is_some() {
            return None;
        }
        let due = since + state.backoff.pause(!self.has_path());
        if now < due {
            io.set_alarm(self.id.token, due);
        }
        (now >= due).then_some(Step::Make(next))
    }

    /// Gives up a lane's queue pair, if it has one, and counts the failure.
    pub(super) fn take_down(&mut self, io: &mut Io, lane: usize, cause: Cause) -> Result<()> {
        let (now, generation) = (io.now(), self.lanes.generation(lane));
        let had_pair = self.lanes.pairs[lane].is_some();
        let state = &mut self.lanes.lanes[lane];
        let lasted = state.up_since.take().map(|since| now - since);
        state.down_since = Some(now);
        state.unconfirmed = Some(generation);
        if !matches!(cause, Cause::Revoked) {
            state.backoff.count_failure(lasted);
        }
        let is_own = !matches!(cause, Cause::Peer);
        let text = match cause {
            Cause::Peer => format!("at the peer, {}", self.lanes.peer.cause),
            Cause::Revoked => "a request used a key that had just been revoked".into(),
            Cause::Fault(text) => text,
        };
        if is_own {
            self.lanes.own.cause.clone_from(&text);
        }
        self.lanes.note_failure(lane, text);
        (self.lanes.own.lanes[lane], self.lanes.usable) =
            (LaneEnd::down(generation), self.lanes.usable & !(1 << lane));
        self.report();
        if had_pair { self.destroy(io, lane) } else { Ok(()) }
    }

    /// Stops a lane's queue pair, takes in all that it had received or completed, and destroys it.
    pub(super) fn destroy(&mut self, io: &mut Io, lane: usize) -> Result<()> {
        let Some(mut pair) = self.lanes.pairs[lane].take() else { return Ok(()) };
        _ = pair.queue_pair.move_to_error();
        // Some adapters erase a queue pair's completions with it.
        let completions = io.fabric.extract(pair.device, pair.queue, pair.id);
        let (mut unread, mut outcome) = (Vec::new(), Ok(()));
        for arrival in self.arrived.iter_mut() {
            unread.extend(arrival.detach_from(lane));
        }
        for completion in completions.iter().filter(|it| it.0.status() == Status::SUCCESS) {
            if let Some(number) = completion.number() {
                pair.complete(number);
                continue;
            }
            // Acknowledgements can be left out, since the peer's report will give the exact count.
            let taken = pair.receive(completion).and_then(|(buffer, content, _)| {
                let bytes = buffer.span().first(completion.0.byte_len() as usize).to_vec();
                unread.push(buffer);
                match content {
                    Content::Piece => self.add_arrival(Arrival::Copied(bytes)),
                    Content::Report => self.lanes.peer.update(&bytes)?,
                    Content::Nothing | Content::Returned => {}
                }
                Ok(())
            });
            outcome = outcome.and(taken);
        }
        self.slices.leave_lane(io, &self.id, lane, &mut pair);
        self.control.leave_lane(lane, &mut pair);
        let (place, queue, id) = (pair.device, pair.queue, pair.id);
        self.lanes.lanes[lane].counts = self.lanes.lanes[lane].counts + pair.counts();
        pair.destroy(&mut io.fabric.devices[place], unread);
        // Other adapters keep them, and the ids will be used again.
        io.fabric.extract(place, queue, id);
        outcome
    }

    /// Lets what a lane left unfinished be repeated, once the peer has destroyed its end too.
    fn confirm_destruction(&mut self, io: &mut Io, lane: usize) -> Result<()> {
        let peer = &self.lanes.peer;
        let is_confirmed = |generation: &mut u32| peer.lanes[lane].has_destroyed(*generation);
        if self.lanes.lanes[lane].unconfirmed.take_if(is_confirmed).is_none() {
            return Ok(());
        }
        if self.control.path == Path::LeavingLane(lane) {
            self.control.finish_leaving(peer.summary.received.get())?;
        }
        self.slices.release_lost(io, &self.id, lane);
        self.lanes.log_loss(lane, &self.peer_name);
        Ok(())
    }

    /// Does as the peer has done about the socket.
    fn follow_socket(&mut self, io: &mut Io) {
        let (own, peer) = (&mut self.lanes.own.summary, self.lanes.peer.summary);
        if own.socket_taking != peer.socket_sending {
            own.socket_taking = peer.socket_sending;
            self.report();
        }
        if peer.socket_is_lost != 0 && self.side.is_open() {
            self.lose_socket(io);
        }
    }

    pub(super) fn lose_socket(&mut self, io: &mut Io) {
        self.side.close(&io.poller);
        self.lanes.own.summary.socket_is_lost = 1;
        self.report();
    }

    fn has_path(&self) -> bool {
        self.lanes.usable != 0 || self.allows_tcp && self.side.is_open()
    }

    /// An error if waiting for a path would be in vain.
    fn check_hope(&mut self, io: &mut Io) -> Result<()> {
        if self.control.is_hopeless() {
            let rails = self.lanes.describe();
            let text = format!(
                "its rails pass pings and lose data: {rails} (run \"farside doctor\", and check the MTU of every link on the way)"
            );
            return Err(Error::new(ErrorKind::PeerLost, text));
        } else if self.has_path() {
            return Ok(());
        }
        let is_dead = |lane| io.fabric.check_health(&self.lanes.route(lane).adapter).is_err();
        let is_over_limit = |lane: usize| self.lanes.lanes[lane].is_over_limit && !self.has_worked;
        let mut all = 0..self.lanes.lanes.len();
        if !all.clone().all(|lane| is_dead(lane) || is_over_limit(lane)) {
            return Ok(());
        }
        let kind =
            if all.any(is_over_limit) { ErrorKind::LimitExceeded } else { ErrorKind::PeerLost };
        // The peer learns the cause before the socket closes.
        self.tend(io);
        Err(Error::new(kind, format!("no rail can work: {}", self.lanes.describe())))
    }
}
