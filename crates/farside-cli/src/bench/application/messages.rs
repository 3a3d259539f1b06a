//! Patterns of messages, on the team's own endpoints and worker.

use std::collections::VecDeque;

use farside::{Endpoint, Error, Received, Request, Shared};

use super::Application;
use super::data::{buffer, check, fill, read, write};
use crate::bench::timing::Timing;
use crate::failure::Result;

const WINDOW: usize = 32;
/// How many requests a client makes in a round, and how many of them are unanswered at a time.
const REQUESTS: u64 = 32;
const UNANSWERED: u64 = 8;

const RIGHTWARD: u64 = 10;
const LEFTWARD: u64 = 11;
const REQUEST: u64 = 12;
const REPLY: u64 = 13;

type Sending = Request<Vec<f32>, Shared>;
type Receiving = Request<Received<Vec<f32>>, Shared>;

impl Application<'_> {
    /// The ranks form a ring, and each exchanges a message with both of its neighbours.
    pub(super) fn halo(&self) -> Result<Timing> {
        let (rank, [(left, to_left), (right, to_right)]) = (self.team.rank(), self.neighbours()?);
        let mut buffers = [self.buffer()?, self.buffer()?, self.buffer()?, self.buffer()?];
        self.time(|round| {
            let [from_left, from_right, mut for_right, mut for_left] = std::mem::take(&mut buffers);
            self.produce(&mut for_right, 2 * round, rank);
            self.produce(&mut for_left, 2 * round + 1, rank);
            let from_left = to_left.start_recv(RIGHTWARD, from_left);
            let from_right = to_right.start_recv(LEFTWARD, from_right);
            let for_right = to_right.start_send(RIGHTWARD, for_right);
            let for_left = to_left.start_send(LEFTWARD, for_left);
            buffers =
                [received(from_left)?, received(from_right)?, sent(for_right)?, sent(for_left)?];
            self.consume(&buffers[0], 2 * round, left)?;
            self.consume(&buffers[1], 2 * round + 1, right)
        })
    }

    /// Each rank starts a window of receives from its left and of sends to its right.
    pub(super) fn window(&self) -> Result<Timing> {
        let (rank, [(left, to_left), (_, to_right)]) = (self.team.rank(), self.neighbours()?);
        let (mut inputs, mut outputs) = (self.buffers(WINDOW)?, self.buffers(WINDOW)?);
        let (mut receives, mut sends) = (Vec::new(), Vec::new());
        self.time(|round| {
            let first = round * WINDOW as u64;
            (first..).zip(&mut inputs).for_each(|(number, data)| self.produce(data, number, rank));
            receives.extend(outputs.drain(..).map(|data| to_left.start_recv(RIGHTWARD, data)));
            sends.extend(inputs.drain(..).map(|data| to_right.start_send(RIGHTWARD, data)));
            for request in receives.drain(..) {
                outputs.push(received(request)?);
            }
            for request in sends.drain(..) {
                inputs.push(sent(request)?);
            }
            (first..).zip(&outputs).try_for_each(|(number, data)| self.consume(data, number, left))
        })
    }

    /// Answers the requests of all other ranks, in the order in which they come.
    pub(super) fn serve(&self) -> Result<Timing> {
        let (worker, size) = (self.team.worker(), self.team.size());
        let clients: Vec<_> =
            (1..size).map(|rank| self.team.endpoint(rank)).collect::<Result<_, _>>()?;
        let (mut request, mut reply) = (self.buffer()?, self.buffer()?);
        self.time(|round| {
            for _ in 0..REQUESTS * clients.len() as u64 {
                let source = worker.recv(REQUEST, &mut request)?.source;
                if self.options.verify {
                    // The client checks both directions at once.
                    reply.copy_from_slice(&request);
                } else {
                    read(&request);
                    write(&mut reply, round);
                }
                match clients.iter().find(|client| client.id() == source) {
                    Some(client) => client.send(REPLY, &reply)?,
                    None => worker.endpoint(source)?.send(REPLY, &reply)?,
                }
            }
            Ok(())
        })
    }

    /// Makes a new request of rank 0 for each reply that comes.
    pub(super) fn ask(&self) -> Result<Timing> {
        let (rank, server) = (self.team.rank(), self.team.endpoint(0)?);
        let pairs = (0..UNANSWERED).map(|_| Ok([self.buffer()?, self.buffer()?]));
        let mut free: Vec<_> = pairs.collect::<Result<_>>()?;
        let mut asked = VecDeque::new();
        self.time(|round| {
            let mut numbers = round * REQUESTS..(round + 1) * REQUESTS;
            loop {
                while !numbers.is_empty()
                    && let Some([mut request, reply]) = free.pop()
                {
                    let number = numbers.start;
                    numbers.start += 1;
                    self.produce(&mut request, number, rank);
                    let reply = server.start_recv(REPLY, reply);
                    asked.push_back((number, reply, server.start_send(REQUEST, request)));
                }
                let Some((number, reply, request)) = asked.pop_front() else { return Ok(()) };
                let (reply, request) = (received(reply)?, sent(request)?);
                self.consume(&reply, number, rank)?;
                free.push([request, reply]);
            }
        })
    }

    /// The ranks to the left and to the right, with their endpoints.
    fn neighbours(&self) -> Result<[(usize, Endpoint<Shared>); 2]> {
        let (rank, size) = (self.team.rank(), self.team.size());
        let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
        Ok([(left, self.team.endpoint(left)?), (right, self.team.endpoint(right)?)])
    }

    fn buffer(&self) -> Result<Vec<f32>> {
        buffer(self.count)
    }

    fn buffers(&self, count: usize) -> Result<Vec<Vec<f32>>> {
        (0..count).map(|_| self.buffer()).collect()
    }

    /// Writes the message `number` of the rank `from`.
    #[inline(always)]
    fn produce(&self, data: &mut [f32], number: u64, from: usize) {
        if self.options.verify {
            fill(data, self.name(number, from, 0))
        } else {
            write(data, number)
        }
    }

    #[inline(always)]
    fn consume(&self, data: &[f32], number: u64, from: usize) -> Result {
        if self.options.verify {
            return check(data, self.name(number, from, 0));
        }
        read(data);
        Ok(())
    }
}

#[inline(always)]
fn received(request: Receiving) -> Result<Vec<f32>> {
    Ok(request.wait().map_err(Error::from)?.buffer)
}

#[inline(always)]
fn sent(request: Sending) -> Result<Vec<f32>> {
    Ok(request.wait().map_err(Error::from)?)
}
