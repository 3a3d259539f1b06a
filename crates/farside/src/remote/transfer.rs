//! Puts and gets.

use super::{Piece, RemoteRegion, count};
use crate::engine::{Engine, Started, Transfer};
use crate::error::{Error, ErrorKind, Result};
use crate::lend;
use crate::memory::access::{Access, check_bounds, check_word};
use crate::memory::atomic::{Operator, Signal};
use crate::memory::local::{Movable, Sink, Source};
use crate::memory::mapped::Mapped;
use crate::memory::shared::{Span, SpanMut};
use crate::protocol::frame::Terms;
use crate::request::Request;
use crate::worker::Mode;

/// A started put or get of more bytes than this is copied in slices, as its worker advances, and not
/// before its call returns.
const LONGEST_AT_ONCE: usize = 1 << 20;

impl<M: Mode> RemoteRegion<M> {
    /// Writes `data` at `offset`, and returns once `data` is free again. It has taken effect after a
    /// [`flush`](Self::flush).
    #[inline(always)]
    pub fn put(&self, offset: usize, data: &(impl Source + ?Sized)) -> Result<()> {
        let data = data.span();
        match self.put_mapped(data, &[whole(data.len(), offset)], None, usize::MAX) {
            Some(()) => Ok(()),
            None => self.put_unmapped(data, offset),
        }
    }

    /// Puts `data`, and then gives `signal`. Whoever sees the signal sees the data.
    #[inline(always)]
    pub fn put_signal(
        &self,
        offset: usize,
        data: &(impl Source + ?Sized),
        signal: Signal,
    ) -> Result<()> {
        let data = data.span();
        self.put_pieces(data, &[whole(data.len(), offset)], Some(signal))
    }

    /// Puts many pieces of `data`, in no order among them, and then gives any `signal`. If one piece
    /// is out of range, none is put.
    pub fn put_batch(
        &self,
        data: &(impl Source + ?Sized),
        pieces: &[Piece],
        signal: Option<Signal>,
    ) -> Result<()> {
        self.put_pieces(data.span(), pieces, signal)
    }

    /// Fills `buffer` with the bytes at `offset`.
    #[inline(always)]
    pub fn get(&self, offset: usize, buffer: &mut (impl Sink + ?Sized)) -> Result<()> {
        let sink = buffer.span_mut();
        self.get_pieces(sink, &[whole(sink.len(), offset)])
    }

    /// Gets many pieces into `buffer`, in no order among them.
    pub fn get_batch(&self, buffer: &mut (impl Sink + ?Sized), pieces: &[Piece]) -> Result<()> {
        self.get_pieces(buffer.span_mut(), pieces)
    }

    /// Starts a [`put`](Self::put).
    #[inline]
    pub fn start_put<B: Movable>(&self, offset: usize, data: B) -> Request<B, M> {
        let piece = whole(data.span().len(), offset);
        self.start_put_batch(data, &[piece], None)
    }

    /// Starts a [`put_signal`](Self::put_signal).
    #[inline]
    pub fn start_put_signal<B: Movable>(
        &self,
        offset: usize,
        data: B,
        signal: Signal,
    ) -> Request<B, M> {
        let piece = whole(data.span().len(), offset);
        self.start_put_batch(data, &[piece], Some(signal))
    }

    /// Starts a [`put_batch`](Self::put_batch).
    #[inline(always)]
    pub fn start_put_batch<B: Movable>(
        &self,
        data: B,
        pieces: &[Piece],
        signal: Option<Signal>,
    ) -> Request<B, M> {
        match self.put_mapped(data.span(), pieces, signal, LONGEST_AT_ONCE) {
            Some(()) => Request::ready(self.worker(), data, Ok(0)),
            None => lend::source(self.worker(), data, |engine, data| {
                self.begin_put(engine, data, pieces, signal)
            }),
        }
    }

    /// Starts a [`get`](Self::get).
    #[inline]
    pub fn start_get<B: Movable + Sink>(&self, offset: usize, buffer: B) -> Request<B, M> {
        let piece = whole(buffer.span().len(), offset);
        self.start_get_batch(buffer, &[piece])
    }

    /// Starts a [`get_batch`](Self::get_batch).
    #[inline(always)]
    pub fn start_get_batch<B: Movable + Sink>(
        &self,
        mut buffer: B,
        pieces: &[Piece],
    ) -> Request<B, M> {
        match self.get_mapped(buffer.span_mut(), pieces, LONGEST_AT_ONCE) {
            Some(()) => Request::ready(self.worker(), buffer, Ok(0)),
            None => lend::sink(self.worker(), buffer, |engine, sink| {
                self.begin_get(engine, sink, pieces)
            }),
        }
    }

    #[inline(always)]
    fn put_pieces(&self, data: Span<'_>, pieces: &[Piece], signal: Option<Signal>) -> Result<()> {
        match self.put_mapped(data, pieces, signal, usize::MAX) {
            Some(()) => Ok(()),
            None => self.put_by_engine(data, pieces, signal),
        }
    }

    #[inline(always)]
    fn get_pieces(&self, sink: SpanMut<'_>, pieces: &[Piece]) -> Result<()> {
        match self.get_mapped(sink, pieces, usize::MAX) {
            Some(()) => Ok(()),
            None => self.get_by_engine(sink, pieces),
        }
    }

    /// Does all of it if that is at `most` so many bytes, or nothing.
    #[inline(always)]
    fn put_mapped(
        &self,
        data: Span<'_>,
        pieces: &[Piece],
        signal: Option<Signal>,
        most: usize,
    ) -> Option<()> {
        let mapped = self.key.direct()?;
        let target = mapped.for_put();
        if let Some(signal) = signal {
            target.word(signal.offset).filter(|_| self.allows(signal))?;
        }
        let bytes = fit(pieces, data.len(), target.len()).filter(|&bytes| bytes <= most)?;
        for piece in pieces {
            target.get(piece.remote, piece.len)?.copy_from(data.get(piece.local, piece.len)?);
        }
        if let Some(signal) = signal {
            signal.give(target);
            self.wake_owner(mapped, signal);
        }
        count(&self.info.mapped.puts, pieces.len());
        count(&self.info.mapped.bytes_put, bytes);
        Some(())
    }

    #[inline(always)]
    fn get_mapped(&self, sink: SpanMut<'_>, pieces: &[Piece], most: usize) -> Option<()> {
        let source = self.key.direct()?.for_get();
        let bytes = fit(pieces, sink.len(), source.len()).filter(|&bytes| bytes <= most)?;
        for piece in pieces {
            sink.get(piece.local, piece.len)?.copy_from(source.get(piece.remote, piece.len)?);
        }
        // A later get must not see older bytes than this one.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        count(&self.info.mapped.gets, pieces.len());
        count(&self.info.mapped.bytes_got, bytes);
        Some(())
    }

    #[inline(always)]
    fn wake_owner(&self, mapped: &Mapped, signal: Signal) {
        if mapped.has_sleepers() {
            self.notify(signal.offset);
        }
    }

    #[cold]
    fn notify(&self, offset: usize) {
        _ = self.worker().enter().map(|mut engine| engine.notify(&self.key, offset));
    }

    /// A signal is given by a CPU, whose add does not exclude an adapter's atomics.
    #[inline(always)]
    fn allows(&self, signal: Signal) -> bool {
        signal.update.operator != Operator::Add
            || self.key.terms.flags & Terms::ADAPTER_ATOMICS == 0
    }

    #[inline(never)]
    fn put_unmapped(&self, data: Span<'_>, offset: usize) -> Result<()> {
        let piece = whole(data.len(), offset);
        let is_allowed = !data.is_empty()
            && self.access().contains(Access::WRITE)
            && fit(&[piece], data.len(), self.len()).is_some();
        if is_allowed
            && let Some(mut engine) = self.worker().step_in()
            && let Some(result) = engine.put_at_once(&self.key, data, offset)
        {
            return result;
        }
        self.put_by_engine(data, &[piece], None)
    }

    #[inline(never)]
    fn put_by_engine(
        &self,
        data: Span<'_>,
        pieces: &[Piece],
        signal: Option<Signal>,
    ) -> Result<()> {
        lend::borrowed::<M, false>(self.worker(), data, |engine, data| {
            self.begin_put(engine, data, pieces, signal)
        })
        .map(drop)
    }

    #[inline(never)]
    fn get_by_engine(&self, sink: SpanMut<'_>, pieces: &[Piece]) -> Result<()> {
        lend::borrowed::<M, true>(self.worker(), sink, |engine, sink| {
            self.begin_get(engine, sink, pieces)
        })
        .map(drop)
    }

    #[inline(always)]
    fn begin_put(
        &self,
        engine: &mut Engine,
        data: Span<'static>,
        pieces: &[Piece],
        signal: Option<Signal>,
    ) -> Started {
        let transfers = self.transfers(Access::WRITE, data, pieces)?;
        if let Some(signal) = signal {
            check_word(self.key.terms.address.get(), self.len(), signal.offset, 8)?;
            if !self.allows(signal) {
                let text = "a signal cannot add in a region whose atomics an adapter runs (use Signal::set, or a fence and an atomic)";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        }
        engine.put(&self.key, transfers, signal)
    }

    #[inline(always)]
    fn begin_get(&self, engine: &mut Engine, sink: SpanMut<'static>, pieces: &[Piece]) -> Started {
        engine.get(&self.key, self.transfers(Access::READ, sink, pieces)?)
    }

    #[inline(always)]
    fn transfers<const WRITE: bool>(
        &self,
        right: Access,
        local: Span<'static, WRITE>,
        pieces: &[Piece],
    ) -> Result<impl Iterator<Item = Transfer<WRITE>>> {
        self.access().require(right)?;
        for piece in pieces {
            check_bounds("local buffer", local.len(), piece.local, piece.len)?;
            check_bounds("region", self.len(), piece.remote, piece.len)?;
        }
        Ok(pieces.iter().map(move |piece| (local.skip(piece.local).first(piece.len), piece.remote)))
    }
}

#[inline(always)]
fn whole(len: usize, remote: usize) -> Piece {
    Piece { local: 0, remote, len }
}

/// The bytes of all pieces, if each fits both sides. A mapping without the right has no bytes, and fits nothing.
#[inline(always)]
fn fit(pieces: &[Piece], local: usize, remote: usize) -> Option<usize> {
    let fits = |offset: usize, len, size| offset.checked_add(len).is_some_and(|end| end <= size);
    let add = |sum: usize, piece: &Piece| {
        (fits(piece.local, piece.len, local) && fits(piece.remote, piece.len, remote))
            .then(|| sum.wrapping_add(piece.len))
    };
    pieces.iter().try_fold(0, add).filter(|_| remote > 0)
}
