//! Every threshold, size and interval of the collectives.
//!
//! Ranks must agree on the sizes, so they are part of what [`FINGERPRINT`] covers.

use std::time::Duration;

use super::schedule::INLINE;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

// Shared slots.

/// The most ranks that share one board. A host with more has several.
pub(super) const MOST_MEMBERS: usize = 256;
/// Larger elements go by message, since a slice of a slot might not hold one.
pub(super) const LARGEST_ELEMENT: usize = 4 * KIB;
/// How many rounds a writer can be ahead of the slowest reader, with data that fits beside the flag.
pub(super) const HEADS: u64 = 32;
/// The same, with more data than that.
pub(super) const BODIES: u64 = 8;
/// How many rounds a rank posts before it reads the first. At most `BODIES / 2 - 1`.
pub(super) const ROUNDS_AHEAD: usize = 2;
/// The most bytes that one of two ranks posts in a joint entry. Four such, with their flags, fit one cache line.
pub(super) const BRIEF: usize = 8;
/// After how many rounds one of two ranks writes where it has read.
pub(super) const TRADED: u64 = ROUNDS_AHEAD as u64;
/// Two ranks fold the blocks of a reduction between these lengths, where that suits the CPU.
/// Other lengths, and blocks that are only copied, gain nothing by it.
pub(super) const SHORTEST_FOLDED: usize = KIB;
pub(super) const LONGEST_FOLDED: usize = 8 * KIB;
/// What one of two ranks posts a round: small enough to stay in its cache.
pub(super) const PAIR_FRAGMENT: usize = 64 * KIB;
/// What one of more ranks posts a round: large enough to be worth a context switch.
const CROWD_FRAGMENT: usize = 64 * KIB;
/// With many ranks a fragment grows, to leave each reader a slice of this size.
const CROWD_SLICE: usize = 16 * KIB;
/// Up to this many bytes over all ranks, each rank reduces everything, in one round.
const FLAT_REDUCTION: usize = 32 * KIB;
/// Blocking calls that post at most this much skip the schedule. At most `PAIR_FRAGMENT`.
pub(super) const DIRECT: usize = 16 * KIB;
/// While it waits, such a call fetches up to this many bytes of its next slot for writing.
pub(super) const PREFETCH: usize = 4 * KIB;
/// The same for a traded slot, where more would hold up the reading that follows.
pub(super) const TRADED_PREFETCH: usize = 2 * KIB;
/// From this length, a broadcast between two ranks is a message: a ring carries a one-way stream faster than slots.
pub(super) const PAIR_MESSAGE: usize = 32 * KIB;
/// Copies of at least this length are made side by side.
pub(super) const SHORTEST_WOVEN: usize = 8 * KIB;
/// Results bypass the caches when the ranks of a host write more than this between them.
pub(super) const STREAMING: usize = 8 * MIB;
/// A streamed reduction passes through a buffer of this size.
pub(super) const STREAMING_TILE: usize = 2 * KIB;

/// The size of a slot's body on a board of `members`.
pub(super) fn fragment(members: usize) -> usize {
    match members {
        ..=2 => PAIR_FRAGMENT,
        _ => (members * CROWD_SLICE).clamp(CROWD_FRAGMENT, MOST_MEMBERS * LARGEST_ELEMENT),
    }
}

/// Whether a reader should reduce all `len` bytes itself. Two ranks move no fewer bytes by sharing the work.
#[inline]
pub(super) fn reduces_flat(members: usize, len: usize) -> bool {
    members <= 2 || len.saturating_mul(members) <= FLAT_REDUCTION
}

// Leaders.

/// Up to this mean block, gather, scatter, reduce-scatter and alltoall go through leaders.
pub(super) const RELAYED_BLOCK: usize = 4 * KIB;
/// The most bytes that a leader sorts by host.
pub(super) const MOST_STAGED: usize = 4 * MIB;
/// The most blocks that it sorts in an alltoall, where each is a step.
pub(super) const MOST_REGROUPED: usize = 16 * 1024;

// Messages.

/// Up to here a reduction takes the fewest steps; beyond, it moves the fewest bytes.
pub(super) const SMALL_REDUCTION: usize = 8 * KIB;
/// From here two ranks halve too. They move no fewer bytes by it, but reduce half as many.
pub(super) const PAIR_REDUCTION: usize = 512 * KIB;
/// From this share for each rank, a ring beats halving unless the ranks are a power of two.
pub(super) const RING_SHARE: usize = 128 * KIB;
/// Up to here a broadcast or a rooted reduction uses a tree.
pub(super) const SMALL_TREE: usize = 64 * KIB;
/// Up to this total, gather, scatter and allgather take log N steps.
pub(super) const SMALL_GATHER: usize = 64 * KIB;
/// Up to this block, alltoall takes log N steps.
pub(super) const SMALL_ALLTOALL: usize = 256;
/// Data to be reduced travels in pieces of this size, and is reduced while still in cache.
pub(super) const PIECE: usize = 256 * KIB;
/// How many pieces are under way while one is reduced.
pub(super) const PIECES_AHEAD: usize = 2;
/// The most sends, and the most receives, that a schedule has in flight.
pub(super) const IN_FLIGHT: usize = 32;

// Schedules kept for reuse.

pub(super) const CACHED_SCHEDULES: usize = 32;
pub(super) const CACHED_STEPS: usize = 64 * 1024;
/// Scratch beyond this size goes back to the pool after its call.
pub(super) const KEPT_SCRATCH: usize = 16 * MIB;

// Waiting.

/// Looks at a slot before the first yield, when every rank has a core.
pub(super) const SPINS: u32 = 1000;
/// Yields between two readings of the clock.
pub(super) const YIELDS_PER_CLOCK: u32 = 16;
/// How long a waiter yields before it sleeps.
pub(super) const YIELD_FOR: Duration = Duration::from_millis(1);
/// The first sleep, which bounds the cost of a wake-up that crossed with falling asleep.
pub(super) const FIRST_NAP: Duration = Duration::from_micros(200);
/// Later sleeps, between which a waiter looks for bad news.
pub(super) const NAP: Duration = Duration::from_millis(50);
/// How often the progress thread looks for calls that nobody is waiting for.
pub(super) const TICK: Duration = Duration::from_micros(500);
/// After this many ticks without a new call, it sleeps until it is woken.
pub(super) const IDLE_TICKS: u32 = 20;

// Failures.

/// A rank that has waited this long compares its calls with the rank that it waits for.
pub(super) const STALL: Duration = Duration::from_secs(1);
/// How many calls a rank remembers for that.
pub(super) const HISTORY: usize = 128;
/// How many lists of counts it remembers too, and how many numbers it sends of them, lengths included.
pub(super) const LISTS: usize = 8;
pub(super) const LISTED: usize = 1025;
/// The time between hearing of a lost rank and failing. The news spreads before survivors exit and
/// are blamed in turn, and calls that need nothing more from the lost rank finish.
pub(super) const GRACE: Duration = Duration::from_millis(250);
/// How long one address of a rank is tried alone, before the next is tried as well.
pub(super) const NEXT_ADDRESS: Duration = Duration::from_secs(1);
/// For how many of the teams that it has left a rank still answers and passes news on.
pub(super) const FORMER_TEAMS: usize = 64;

/// What two builds must share for their schedules to fit together.
pub(super) const FINGERPRINT: [usize; 25] = [
    BRIEF,
    SHORTEST_FOLDED,
    LONGEST_FOLDED,
    crate::memory::fold::STRIP,
    MOST_MEMBERS,
    LARGEST_ELEMENT,
    HEADS as usize,
    BODIES as usize,
    ROUNDS_AHEAD,
    PAIR_FRAGMENT,
    PAIR_MESSAGE,
    CROWD_FRAGMENT,
    CROWD_SLICE,
    FLAT_REDUCTION,
    RELAYED_BLOCK,
    MOST_STAGED,
    MOST_REGROUPED,
    SMALL_REDUCTION,
    PAIR_REDUCTION,
    RING_SHARE,
    SMALL_TREE,
    SMALL_GATHER,
    SMALL_ALLTOALL,
    PIECE,
    PIECES_AHEAD,
];

const _: () = assert!(2 * ROUNDS_AHEAD + 2 <= BODIES as usize && BODIES <= HEADS);
const _: () = assert!(INLINE < SHORTEST_FOLDED && LONGEST_FOLDED <= PAIR_FRAGMENT);
const _: () = assert!(4 * (size_of::<u64>() + BRIEF) <= 64);
const _: () = assert!(DIRECT <= PAIR_FRAGMENT && DIRECT <= CROWD_FRAGMENT && DIRECT < PAIR_MESSAGE);
const _: () = assert!(LARGEST_ELEMENT <= PAIR_FRAGMENT && LARGEST_ELEMENT <= CROWD_SLICE);
