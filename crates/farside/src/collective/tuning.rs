//! Every threshold, size and interval of the collectives.
//!
//! Ranks must agree on the sizes, so they are part of what [`FINGERPRINT`] covers.

use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

// Shared slots.

/// The most ranks that share one segment. A machine with more has several.
pub(crate) const MOST_MEMBERS: usize = 256;
/// How many rounds a writer can be ahead of the slowest reader, with data that fits beside the flag.
pub(super) const HEADS: u64 = 32;
/// The same, with more data than that.
pub(super) const BODIES: u64 = 8;
/// How many rounds a rank posts before it reads the first. At most `BODIES / 2 - 1`.
pub(super) const ROUNDS_AHEAD: usize = 2;
/// The size of a slot's body: worth a context switch, and small enough to stay in a cache. It is the
/// same for any number of ranks, so that a segment grows in step with them.
pub(super) const FRAGMENT: usize = 64 * KIB;
/// Each rank reduces everything, in one round, if that reads at most this much more than sharing the work.
const FLAT_REDUCTION: usize = 24 * KIB;
/// Calls that post at most this much skip the schedule. At most `FRAGMENT`.
pub(super) const DIRECT: usize = 16 * KIB;
/// While it waits, such a call fetches up to this many bytes of its next slot for writing.
pub(super) const PREFETCH: usize = 4 * KIB;
/// Copies of at least this length are made side by side.
pub(super) const SHORTEST_INTERLEAVED: usize = 8 * KIB;
/// Results bypass the caches when the ranks of a host write more than this between them. A program
/// that reads less finds it in the last-level cache.
pub(super) const STREAMING: usize = 32 * MIB;
/// A streamed reduction passes through a buffer of this size.
pub(super) const STREAMING_TILE: usize = 2 * KIB;

/// How many fragments a long call's schedule spells out before it repeats. The pipeline drains
/// between two such batches.
pub(super) fn batch(members: usize) -> usize {
    (256 / members).max(16)
}

/// Whether a reader should reduce all `len` bytes itself. It then reads them once for each member,
/// and otherwise about twice.
#[inline]
pub(super) fn reduces_flat(members: usize, len: usize) -> bool {
    len.saturating_mul(members.saturating_sub(2)) <= FLAT_REDUCTION
}

// Leaders.

/// Up to this mean block, gather, scatter, reduce-scatter and alltoall go through leaders.
pub(super) const LEADER_BLOCK: usize = 4 * KIB;
/// The most bytes that a leader sorts by host.
pub(super) const MOST_STAGED: usize = 4 * MIB;
/// The most blocks that it sorts in an alltoall, where each is a step.
pub(super) const MOST_REGROUPED: usize = 16 * 1024;

// Messages. `simulator/predictions.rs` checks these against a model of the network.

/// Up to here a reduction takes the fewest steps; beyond, it moves the fewest bytes.
pub(super) const SMALL_REDUCTION: usize = 16 * KIB;
/// From this share for each rank, a ring beats halving unless the ranks are a power of two.
pub(super) const RING_SHARE: usize = 32 * KIB;
/// Up to here a broadcast or a rooted reduction uses one tree, and beyond it a pipeline.
pub(super) const SMALL_TREE: usize = 64 * KIB;
/// Among so few, a root's message for each rank costs no more than the log N steps of a tree.
pub(super) const FEW_RANKS: usize = 48;
/// Up to this mean block, gather and scatter among more ranks take log N steps.
pub(super) const SMALL_GATHER: usize = KIB;
/// The same for a reduce-scatter, whose ring pays a latency for each block.
pub(super) const SMALL_SHARE: usize = 8 * KIB;
/// The same for an allgather.
pub(super) const SMALL_ALLGATHER: usize = 32 * KIB;
/// The most bytes that such an allgather collects in scratch.
pub(super) const MOST_ROTATED: usize = 64 * MIB;
/// Up to this block, alltoall takes log N steps.
pub(super) const SMALL_ALLTOALL: usize = 256;
/// Data to be reduced travels in pieces of at least this size, and is reduced while still in cache.
const PIECE: usize = 256 * KIB;
/// The shortest piece of a pipeline.
const PIPELINED_PIECE: usize = 32 * KIB;
/// The pieces of a long call, which an adapter moves between the ranks' own buffers.
const LONG_PIECE: usize = MIB;
/// How many pieces are under way while one is reduced.
pub(super) const PIECES_AHEAD: usize = 2;
/// The most sends, and the most receives, that a schedule has in flight.
pub(super) const IN_FLIGHT: usize = 32;

/// The shortest piece of a reduction of `len` bytes.
pub(super) fn piece_for(len: usize) -> usize {
    (len / 16).clamp(PIECE, LONG_PIECE) / (4 * KIB) * (4 * KIB)
}

/// The pieces in which `len` bytes flow through trees of `ranks`. A deeper tree needs more to stay busy.
pub(super) fn pipelined_piece(len: usize, ranks: usize) -> usize {
    (len / (8 * ranks.ilog2().max(1) as usize)).clamp(PIPELINED_PIECE, LONG_PIECE)
}

// Schedules kept for reuse.

pub(super) const CACHED_SCHEDULES: usize = 32;
pub(super) const CACHED_STEPS: usize = 64 * 1024;
/// Scratch beyond this size goes back to the pool after its call.
pub(super) const KEPT_SCRATCH: usize = 16 * MIB;
/// How many lists of counts a thread keeps to fill again, and how many of displacements.
pub(super) const RECYCLED_LISTS: usize = 16;

// Waiting.

/// The longest sleep, after which a waiter looks for a reason to give up.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// How long a waiter goes without calling its team's hook. Another library's round trips wait this long.
pub(super) const HOOK_PERIOD: Duration = Duration::from_micros(2);
/// The looks at a slot that take about as long.
pub(super) const HOOKED_LOOKS: u32 = 64;
/// The first sleep on a slot, which bounds the cost of a wake-up that crossed with falling asleep.
pub(super) const FIRST_SLEEP: Duration = Duration::from_micros(200);
/// How soon the service thread takes over a call that nobody is waiting for.
pub(super) const TAKEOVER: Duration = Duration::from_micros(500);
/// The same, after many calls in a row that were waited for at once.
pub(super) const SLOWEST_TAKEOVER: Duration = Duration::from_millis(2);
/// Its longest turn with one team.
pub(super) const TURN: Duration = Duration::from_millis(1);
/// How long it polls for a step before it turns to other work.
pub(super) const LINGER: Duration = Duration::from_micros(50);
/// No descriptor tells it of a slot, so it looks again: after an eighth of the wait so far, and at most this.
pub(super) const SLOWEST_LOOK: Duration = Duration::from_millis(10);

// Disagreements.

/// How many calls a rank remembers, to compare them with another's.
pub(crate) const HISTORY: usize = 128;
/// How many lists of counts it remembers too, and how many numbers it sends of them, lengths included.
pub(super) const LISTS: usize = 8;
pub(crate) const LISTED: usize = 1025;

/// Goes up when an algorithm changes what it posts or sends.
const REVISION: usize = 3;

/// What two builds must share for their schedules to fit together.
pub(crate) const FINGERPRINT: [usize; 23] = [
    REVISION,
    MOST_MEMBERS,
    HEADS as usize,
    BODIES as usize,
    ROUNDS_AHEAD,
    FRAGMENT,
    FLAT_REDUCTION,
    LEADER_BLOCK,
    MOST_STAGED,
    MOST_REGROUPED,
    SMALL_REDUCTION,
    RING_SHARE,
    SMALL_TREE,
    FEW_RANKS,
    SMALL_GATHER,
    SMALL_SHARE,
    SMALL_ALLGATHER,
    MOST_ROTATED,
    SMALL_ALLTOALL,
    PIECE,
    PIPELINED_PIECE,
    LONG_PIECE,
    PIECES_AHEAD,
];

const _: () = assert!(2 * ROUNDS_AHEAD + 2 <= BODIES as usize && BODIES <= HEADS);
const _: () = assert!(DIRECT + 4 * MOST_MEMBERS <= FRAGMENT);
const _: () = assert!(MOST_MEMBERS * super::schedule::INLINE <= FRAGMENT);
