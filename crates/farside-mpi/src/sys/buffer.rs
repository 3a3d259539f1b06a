//! The program's buffers, as the runs of bytes that a team takes.

use std::ops::Range;
use std::{ptr, slice};

use super::calls::{Datatype, Mpi};
use crate::{Failure, Result};

/// Where a buffer's blocks are, in elements.
pub enum Layout {
    /// Blocks of one length, with no gaps.
    Even { blocks: usize, count: usize },
    /// Each block's displacement and length.
    Varied(Vec<(isize, usize)>),
}

/// A buffer of the call that is running.
pub struct Buffer<'a> {
    mpi: &'a Mpi,
    start: *mut u8,
    pub datatype: Datatype,
    layout: Layout,
    /// The bytes of all blocks.
    len: usize,
}

impl<'a> Buffer<'a> {
    /// `None` for what the MPI should refuse.
    ///
    /// # Safety
    /// The elements must be readable, and writable if they are made an output, while it lives.
    pub(super) unsafe fn new(
        mpi: &'a Mpi,
        start: *mut u8,
        datatype: Datatype,
        layout: Layout,
    ) -> Option<Self> {
        let count = match &layout {
            Layout::Even { blocks, count } => blocks.checked_mul(*count)?,
            Layout::Varied(blocks) => {
                blocks.iter().try_fold(0usize, |sum, (_, count)| sum.checked_add(*count))?
            }
        };
        let len = count.checked_mul(datatype.size).filter(|len| *len <= isize::MAX as usize)?;
        // Only a derived type can hold the absolute addresses that `MPI_BOTTOM` needs.
        let is_missing = len > 0 && start.is_null() && datatype.class.is_some();
        (!is_missing && !mpi.is_in_place(start)).then_some(Self {
            mpi,
            start,
            datatype,
            layout,
            len,
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes of each block.
    pub fn lens(&self) -> Vec<usize> {
        (0..self.blocks()).map(|index| self.place(index).1 * self.datatype.size).collect()
    }

    /// One block, as a buffer.
    pub fn block(&self, index: usize) -> Self {
        assert!(index < self.blocks());
        let (start, count) = self.place(index);
        let (layout, len) = (Layout::Even { blocks: 1, count }, count * self.datatype.size);
        Self { start, layout, len, ..*self }
    }

    fn blocks(&self) -> usize {
        match &self.layout {
            Layout::Even { blocks, .. } => *blocks,
            Layout::Varied(blocks) => blocks.len(),
        }
    }

    /// A block's address and its number of elements.
    fn place(&self, index: usize) -> (*mut u8, usize) {
        let (displacement, count) = match &self.layout {
            Layout::Even { count, .. } => ((index * count) as isize, *count),
            Layout::Varied(blocks) => blocks[index],
        };
        (self.start.wrapping_offset(displacement.wrapping_mul(self.datatype.extent)), count)
    }

    /// Its bytes, if they lie in order and without gaps.
    fn contiguous(&self) -> Option<Range<*mut u8>> {
        let mut start = self.start;
        if self.len == 0 {
            return Some(ptr::dangling_mut()..ptr::dangling_mut());
        }
        self.datatype.class?;
        if let Layout::Varied(blocks) = &self.layout {
            let mut used = (0..blocks.len()).filter(|index| blocks[*index].1 > 0);
            let first = used.next()?;
            let follows = |end: isize, index: usize| {
                (blocks[index].0 == end).then(|| end.wrapping_add_unsigned(blocks[index].1))
            };
            used.try_fold(follows(blocks[first].0, first)?, follows)?;
            start = self.place(first).0;
        }
        Some(start..start.wrapping_add(self.len))
    }

    fn packed(&self) -> Result<Vec<u8>> {
        let mut bytes = zeros(self.len)?;
        self.convert(false, &mut bytes).map(|()| bytes)
    }

    fn convert(&self, unpack: bool, mut packed: &mut [u8]) -> Result {
        for (start, count) in (0..self.blocks()).map(|index| self.place(index)) {
            let part;
            (part, packed) = packed.split_at_mut(count * self.datatype.size);
            // SAFETY: the promise of `new`. Elements of a class have no gaps, and `part` is private.
            unsafe {
                match (self.datatype.class, unpack) {
                    _ if part.is_empty() => {}
                    (Some(_), false) => start.copy_to_nonoverlapping(part.as_mut_ptr(), part.len()),
                    (Some(_), true) => start.copy_from_nonoverlapping(part.as_ptr(), part.len()),
                    (None, _) => self.mpi.convert(unpack, start, &self.datatype, part)?,
                }
            }
        }
        Ok(())
    }
}

pub fn zeros(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let no_room = |_| Failure::Other(format!("cannot allocate {len} bytes to pack a buffer in"));
    bytes.try_reserve_exact(len).map_err(no_room)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Has `work` make the bytes of `output` from those of `input`. The two may overlap.
pub fn transfer(
    input: Option<&Buffer>,
    output: Option<&Buffer>,
    work: impl FnOnce(&[u8], &mut [u8]) -> Result,
) -> Result {
    let target = output.and_then(Buffer::contiguous);
    let is_apart = |source: &Range<*mut u8>| {
        target
            .as_ref()
            .is_none_or(|target| source.end <= target.start || target.end <= source.start)
    };
    let copy;
    let source = match input.map(|input| (input, input.contiguous().filter(is_apart))) {
        None => &[][..],
        // SAFETY: the promise of `new`, and nothing writes these bytes until `work` has returned.
        Some((input, Some(bytes))) => unsafe { slice::from_raw_parts(bytes.start, input.len) },
        Some((input, None)) => {
            copy = input.packed()?;
            &copy
        }
    };
    match (output, target) {
        (None, _) => work(source, &mut []),
        (Some(output), Some(bytes)) => {
            // SAFETY: the promise of `new`, and `source` lies elsewhere.
            work(source, unsafe { slice::from_raw_parts_mut(bytes.start, output.len) })
        }
        (Some(output), None) => {
            let mut bytes = zeros(output.len)?;
            work(source, &mut bytes).and_then(|()| output.convert(true, &mut bytes))
        }
    }
}

/// Has `work` use the bytes of `buffer`, and change them if `is_output`.
pub fn update(buffer: &Buffer, is_output: bool, work: impl FnOnce(&mut [u8]) -> Result) -> Result {
    if let Some(bytes) = buffer.contiguous() {
        // SAFETY: the promise of `new`. MPI declares a buffer that is used in place as writable.
        return work(unsafe { slice::from_raw_parts_mut(bytes.start, buffer.len) });
    }
    let mut bytes = buffer.packed()?;
    work(&mut bytes)?;
    if is_output { buffer.convert(true, &mut bytes) } else { Ok(()) }
}
