//! Every size and time limit of the kernel side. `docs/guarantees.md` states them for users.

/// Bytes of a path or an argument list that an event carries. A longer path keeps its end.
pub const TEXT_BYTES: usize = 1024;
/// Bytes in one file name, with the slash before it.
pub const NAME_BYTES: usize = 256;
/// Directories and ACL entries examined between an object and the root.
pub const DEPTH: u32 = 4096;

/// Policies in force at once, built-in and timed ones included.
pub const POLICIES: usize = 256;
/// Exceptions in all policies together.
pub const EXCEPTIONS: usize = 1024;
/// Distinct users, programs, units, cgroups and paths in all policies together.
pub const VALUES: usize = 8192;
/// Distinct unit patterns with a wildcard, in all policies together.
pub const UNIT_PATTERNS: usize = 64;
/// Bytes in a policy's name.
pub const POLICY_NAME_BYTES: usize = 64;
/// Rows of the policy table, which holds two generations during a replacement.
pub const TABLE_ROWS: usize = 32768;
/// Pairs of a user and one of their groups.
pub const MEMBERSHIPS: usize = 65536;

/// Buckets of the name memory; a power of two.
pub const NAME_BUCKETS: usize = 8192;
/// Names in one bucket.
pub const NAME_WAYS: usize = 16;
/// A process and its ancestors, whose probes count as its own.
pub const LINEAGE: usize = 5;
/// For how long a child's probe counts for its parent.
pub const PARENT_SECONDS: u32 = 600;
/// For how long after a probe a new link at that name counts as planted.
pub const PLANT_SECONDS: u32 = 60;
/// For how long it counts that a process has resolved a link itself, and for how many links.
pub const RESOLVED_SECONDS: u32 = 60;
pub const RESOLVED_LINKS: usize = 32;
/// Room for the links, and for the directories, that users have moved.
pub const MOVES: usize = 1024;

/// Links and swaps remembered for one path walk; a power of two.
pub const SUSPECTS: usize = 8;
/// Open files that carry a mark: for root, and again for all other users together.
pub const MARKED_FILES: u64 = 4096;
/// Open files of one user other than root that carry a mark.
pub const MARKED_FILES_PER_USER: u64 = 256;

/// Policies with call rules that apply to one process.
pub const BINDINGS: usize = 8;
/// Rows of the call rules of all policies together: sites, calls, values and paths.
pub const CALL_ROWS: usize = 60_000;
/// Path patterns with a wildcard: for one argument, and in all policies together.
pub const WILDCARDS: usize = 64;
pub const ALL_WILDCARDS: usize = 2048;
/// State machines in one policy, and states in one machine.
pub const MACHINES: usize = 4;
pub const STATES: usize = 14;
/// Ranges of code that are remembered for a process. Others are looked up when they make a call.
pub const RANGES: usize = 32;
/// Starts of programs that are remembered to be in no policy's scope.
pub const UNSCOPED_STARTS: usize = 1024;
/// Files whose digests are remembered.
pub const KNOWN_FILES: usize = 4096;

/// Open transactions, and the overlays that they and those that have ended still have.
pub const TRANSACTIONS: usize = 32;
pub const OVERLAYS: usize = 4096;
/// Of a directory that a transaction changes.
pub const TX_DEPTH: usize = 1000;
/// Names and files that all transactions together hold.
pub const HELD: usize = 1 << 20;
/// Changes from outside that are remembered, and for how long one counts as possibly under way.
pub const RECENT_CHANGES: usize = 4096;
pub const RECENT_SECONDS: u32 = 2;
/// Bytes of notes that wait for one keeper, and how long a member waits for it to answer one.
pub const NOTE_BYTES: usize = 256 << 10;
pub const ANSWER_SECONDS: u64 = 20;
/// What cannot be undone is noted this often in a transaction, and after that only counted.
pub const EFFECTS: u64 = 64;

/// Policies with secrets, and their patterns and networks in all.
pub const SECRET_POLICIES: usize = 64;
pub const SECRET_ROWS: usize = 6144;
/// Labels on files, pipes and sockets: in all, for ordinary users together, and for one.
pub const LABELS: usize = 1 << 18;
pub const USERS_LABELS: u64 = 1 << 17;
pub const USER_LABELS: u64 = 1 << 15;
/// So many of a user's labels can be relics.
pub const USER_RELICS: usize = 1 << 13;
/// The latest Btrfs snapshots whose origins are remembered, and how far back one is traced.
pub const SNAPSHOTS: usize = 2048;
pub const SNAPSHOT_DEPTH: u32 = 16;
/// Questions about files that the daemon's threads have open at one time.
pub const PROBES: usize = 256;
/// Tainted processes, in the same way.
pub const TAINTS: usize = 1 << 16;
pub const USERS_TAINTS: u64 = 1 << 15;
pub const USER_TAINTS: u64 = 1 << 13;
/// Words of bits, and counters, that tell most files and processes from those with a label or a
/// taint.
pub const LABEL_FILTER: usize = 1 << 16;
pub const TAINT_FILTER: usize = 1 << 12;
/// The descriptors of a process that are looked at to see whether it accepts connections.
pub const SERVER_DESCRIPTORS: u32 = 4096;
/// The latest files and pipes that are remembered to hold a copy of a shadow, and the latest
/// files whose labels are remembered to be newer than one.
pub const SHADOW_COPIES: usize = 1024;
/// Directories that are remembered to hold no secret by their paths.
pub const DULL_DIRECTORIES: usize = 1 << 14;
/// Processes that have a twin at once, and for one ordinary user.
pub const PAIRS: usize = 64;
pub const USER_PAIRS: usize = 16;
/// The areas of nameless shared memory whose labels a pair's end can lift.
pub const PAIR_AREAS: usize = 4;
/// Bytes of steps that wait for the daemon.
pub const STEP_BYTES: usize = 1 << 20;

/// Bytes of events that wait for the daemon.
pub const RING_BYTES: usize = 2 << 20;
/// Distinct events whose repeats are being counted.
pub const TALLIES: usize = 8192;
/// Pairs of culprit and victim that have a budget of their own; further pairs share one.
pub const BUDGETS: usize = 4096;
/// Distinct events that one budget allows in a burst.
pub const BUDGET_BURST: u64 = 4000;
/// Distinct events a second that one budget allows after its burst.
pub const BUDGET_RATE: u64 = 20;
/// Events that one budget may add once the ring is half full, until the daemon reads again.
pub const BUDGET_WHEN_CROWDED: u64 = 16;

const _: () =
    assert!(2 * (VALUES + POLICIES + EXCEPTIONS + UNIT_PATTERNS + SECRET_ROWS + 32) <= TABLE_ROWS);
