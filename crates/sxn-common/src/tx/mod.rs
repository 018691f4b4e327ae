//! What the kernel and the keepers share to isolate transactions.

pub mod keys;
pub mod note;
pub mod state;

use crate::limits::{RECENT_CHANGES, TRANSACTIONS};

/// The directory at the root of each filesystem in which changes wait.
pub const STORES: &str = ".sxn-tx";
/// Starts the source of a view's mounts. The transaction's id follows.
pub const SOURCE: &str = "sxn-tx-";
/// A keeper's real gid, by which the other protections know it. Its saved gid is the uid for whom
/// it commits.
pub const KEEPER_GROUP: u32 = 0xffff_ff73;

/// One map value, which the keepers map into their memory. `W` is a word, atomic for them. Times
/// are nanoseconds of `CLOCK_BOOTTIME`.
#[repr(C)]
pub struct TransactionTable<W> {
    /// Of the keys.
    pub seed: W,
    /// A [`crate::btrfs::Layout`]. It is set before any transaction covers a Btrfs.
    pub btrfs_layout: W,
    /// No slot from this index on is in use.
    pub top: W,
    /// The process that is taking a commit's steps, and its transaction. No hook looks at it.
    pub committer: W,
    pub fenced_for: W,
    /// Until when the fence holds other transactions back, and until when everyone. Zero: it is
    /// down.
    pub members_until: W,
    pub readers_until: W,
    pub slots: [Slot<W>; TRANSACTIONS],
    /// The latest changes from outside, as [`keys::stamp`] gives them. A hook runs before its
    /// change, so what a transaction then reads may be the old state or the new.
    pub recent: [W; RECENT_CHANGES],
}

/// One open transaction.
#[repr(C)]
pub struct Slot<W> {
    /// Zero while the slot is free.
    pub id: W,
    /// A [`state::State`].
    pub state: W,
    pub keeper: W,
    pub uid: W,
    pub priority: W,
    /// When its first try began.
    pub born: W,
    /// For how long outside writers wait for it before it is prepared.
    pub patience: W,
    pub is_strict: W,
    /// Set once its view may no longer be used.
    pub is_sealed: W,
    /// The id of the mount that is its view's root. A thread that makes that its own root joins it.
    pub entrance: W,
    /// The key of its latest [`Held`], how many it has, and how many it may have.
    pub last_key: W,
    pub keys: W,
    pub quota: W,
    /// Counts of the notes for which a member waits, and until when it does.
    pub asked: W,
    pub answered: W,
    pub asked_until: W,
    /// The thread whose question the keeper has refused. That thread sets it to zero again.
    pub refused: W,
    /// How often it has done what cannot be undone.
    pub effects: W,
    /// A member has read from a pipe or socket that was standard input.
    pub took_input: W,
    /// A member has mapped a file of the view so that it could write there.
    pub has_mapped: W,
    /// Someone has changed what it holds after its commit point.
    pub was_breached: W,
    /// It has lost for another cause than a change that its keeper has been told of.
    pub is_beyond_repair: W,
    /// Its keeper wants to know before a member removes what is passed through.
    pub watches_removals: W,
}

/// Something that a transaction has looked at.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Held {
    /// Bits of [`aspect`].
    pub aspects: u64,
    /// For a name: a hash of what it led to, or zero if it was missing.
    pub found: u64,
    /// The transaction's key before this one.
    pub previous: u64,
}

pub mod aspect {
    /// What a name leads to.
    pub const NAME: u64 = 1 << 0;
    /// An owner, a mode, extended attributes and flags.
    pub const RIGHTS: u64 = 1 << 1;
    /// A file's data, size and times, or a directory's listing.
    pub const CONTENT: u64 = 1 << 2;
    pub const SHARED_LOCK: u64 = 1 << 3;
    pub const EXCLUSIVE_LOCK: u64 = 1 << 4;
    pub const LOCKS: u64 = SHARED_LOCK | EXCLUSIVE_LOCK;
    /// The file has been opened, and then the keeper may have been asked to watch it.
    pub const OPENED: u64 = 1 << 5;
    pub const WATCHED: u64 = 1 << 6;
    /// The view has a copy, which the commit may write back.
    pub const COPIED: u64 = 1 << 7;
    /// The keeper has been told of a change from outside.
    pub const CHANGED: u64 = 1 << 8;
    /// A name has come or gone outside, in this directory that has been listed.
    pub const STIRRED: u64 = 1 << 9;
    /// This is the transaction's store, in which only keepers and overlayfs change anything.
    pub const STORE: u64 = 1 << 10;
    /// An outsider has opened it, or read its times.
    pub const SEEN_OUTSIDE: u64 = 1 << 11;
    /// `chattr` has been used on it.
    pub const FLAGGED: u64 = 1 << 12;
    /// The first `chattr` found a copy, and overlayfs copies only some flags.
    pub const FLAGGED_COPY: u64 = 1 << 13;
    /// The real file has been mapped, shared and for reading, through the view.
    pub const MAPPED: u64 = 1 << 14;
    /// Such a mapping was there together with a copy, whose changes it does not show.
    pub const STALE_MAPPING: u64 = 1 << 15;
    /// Root has listed its extended attributes, or asked for one that overlayfs hides.
    pub const XATTRS: u64 = 1 << 16;
}

/// One overlay, by its device number. It is listed for as long as it exists.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Overlay {
    pub id: u64,
    pub slot: u32,
    pub uid: u32,
}
