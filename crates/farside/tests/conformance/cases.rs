//! The sizes and kinds of region that take different ways through the library.

use std::time::Duration;

use farside::{Access, Context, Foreign, Region, RemoteRegion};

use crate::support::{Side, in_lab};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Longer than any transport sends before the receive is posted.
pub const LONG: usize = MIB + 100;

/// How long to watch something that must not happen.
pub const MOMENT: Duration = Duration::from_millis(50);

/// The lengths at which a copy, a frame or a protocol changes, each with its two neighbours.
pub fn sizes() -> Vec<usize> {
    let cells_and_inline = [1, 4, 8, 16, 24, 32, 64, 96, 128];
    let frames = [KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB];
    let less_a_header = frames.map(|len| len - 32);
    let protocols = [128 * KIB, 256 * KIB, MIB];
    let limits = [&cells_and_inline[..], &frames, &less_a_header, &protocols].concat();
    limits.into_iter().flat_map(|len| [len - 1, len, len + 1]).collect()
}

/// Fewer repetitions where the CPU is emulated.
pub fn rounds(count: usize) -> usize {
    if in_lab() { count / 20 } else { count }
}

/// A region that a peer on this host maps, and one that it is served.
pub fn mapped_and_served(context: &Context, len: usize) -> [Region; 2] {
    [false, true]
        .map(|served| context.region_builder(Access::ALL).revocable(served).build(len).unwrap())
}

impl Side<'_> {
    pub fn offer_each(&self, len: usize) -> [Region; 2] {
        mapped_and_served(&self.context, len).map(|region| self.offer_region(region))
    }

    pub fn unpack_each(&self) -> [RemoteRegion; 2] {
        [self.unpack(), self.unpack()]
    }
}

pub fn foreign(mut bytes: Vec<u8>) -> Foreign {
    let (start, len) = (bytes.as_mut_ptr(), bytes.len());
    // SAFETY: the vector is the owner, and nothing else can reach its elements.
    unsafe { Foreign::new(start, len, bytes) }
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}
