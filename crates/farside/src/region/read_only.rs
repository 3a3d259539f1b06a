//! Memory that peers may read, and that the library never writes.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::RangeBounds;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Region, RegionBuilder};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::access::Access;
use crate::memory::backing::{Memory, Storage, UserMemory};
use crate::memory::key::Key;
use crate::memory::local::{InRegion, Movable, Sink};
use crate::sys::Mapping;

/// Memory that peers may get from. Nothing writes it, so its pages may be read-only.
///
/// Clones share it, and its keys go stale when the last is dropped. It is also a [`Source`](crate::Source).
///
/// ```
/// use farside::{Access, Context};
///
/// let weights: std::sync::Arc<[f32]> = vec![0.5; 1024].into();
/// let region = Context::new()?.region_builder(Access::READ).expose_read_only(weights.clone())?;
/// let first_row = region.grant(..4 * 32)?;
/// assert_eq!(weights[0], 0.5); // the program goes on reading it
/// # Ok::<(), farside::Error>(())
/// ```
#[derive(Clone)]
pub struct ReadOnlyRegion(Region);

impl RegionBuilder {
    /// Makes a region of bytes that are only read. The builder's rights must be no more than [`Access::READ`].
    ///
    /// [`Foreign`](crate::Foreign) memory need not be writable here, and `&` references may cover it. So it can be a
    /// mapping of any file. That takes `unsafe` for a reason: if anyone shortens the file, or its disk
    /// fails, a peer's get ends this process with `SIGBUS`. [`Self::expose_file`] has no such risk.
    pub fn expose_read_only(self, memory: impl Movable + Sync) -> Result<ReadOnlyRegion> {
        self.check_read_only()?;
        self.expose_any(UserMemory::ReadOnly(Box::new(memory))).map(ReadOnlyRegion)
    }

    /// As [`Self::expose_read_only`], for what a file holds.
    ///
    /// A memfd with `F_SEAL_SHRINK` is mapped. Any other file could be shortened under a mapping, so it
    /// is read into memory now, and peers do not see later changes.
    pub fn expose_file(self, file: &File) -> Result<ReadOnlyRegion> {
        self.check_read_only()?;
        let failed = |cause| Error::system("read a file into a region", cause);
        let metadata = file.metadata().map_err(failed)?;
        let Some(len) = usize::try_from(metadata.len()).ok().filter(|_| metadata.is_file()) else {
            let text = "cannot expose what is no regular file (read it, and expose the bytes)";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        };
        if let Ok(mapping) = Mapping::attach(file, len, false) {
            let storage = Storage::Private(mapping);
            return self.revocable(true).finish(storage, len).map(ReadOnlyRegion);
        }
        let region = self.revocable(true).build(len)?;
        copy_in(file, &region).map_err(failed)?;
        Ok(ReadOnlyRegion(region))
    }

    fn check_read_only(&self) -> Result<()> {
        self.resources.creator.check()?;
        if Access::READ.contains(self.access) && !self.adapter_atomics {
            return Ok(());
        }
        let text =
            "a read-only region takes no puts or atomics (make its builder with Access::READ)";
        Err(Error::new(ErrorKind::InvalidInput, text))
    }
}

fn copy_in(file: &File, region: &Region) -> io::Result<()> {
    let mut chunk = vec![0u8; 256 << 10];
    for offset in (0..region.len()).step_by(chunk.len()) {
        chunk.truncate(region.len() - offset);
        file.read_exact_at(&mut chunk, offset as u64)?;
        region.write(offset, &chunk)?;
    }
    Ok(())
}

impl ReadOnlyRegion {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The key to all of it. It is the same at every call.
    pub fn key(&self) -> Key {
        self.0.key()
    }

    /// A new key to a range. Its holder's offsets count from the range's start.
    pub fn grant(&self, range: impl RangeBounds<usize>) -> Result<Key> {
        self.0.grant(range, self.0.access())
    }

    /// Makes a key stale. Once it returns, no peer reads another byte through it.
    pub fn revoke(&self, key: &Key) -> Result<()> {
        self.0.revoke(key)
    }

    /// Copies out as many bytes from `offset` as `buffer` holds.
    pub fn read(&self, offset: usize, buffer: &mut (impl Sink + ?Sized)) -> Result<()> {
        self.0.read(offset, buffer)
    }
}

impl InRegion for ReadOnlyRegion {
    #[inline(always)]
    fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }
}

impl fmt::Debug for ReadOnlyRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadOnlyRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}
