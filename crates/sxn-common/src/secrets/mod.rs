//! What the kernel and the daemon share to keep secrets on the machine.
//!
//! A set of policies is a word with one bit for each. A policy keeps its bit for as long as any
//! label has it.

pub mod pair;
pub mod rows;
pub mod spread;

use bytemuck::{Pod, Zeroable};

use crate::hash::mix;
use crate::limits::LABEL_FILTER;

crate::words! {
    /// Numbered after the call rules.
    Rule {
        /// It would leave the machine, or go where no label can follow.
        Leak = 32 "leak",
        /// It would taint another user's file or process.
        Spread = 33 "spread",
        /// It would take a way that the kernel cannot follow.
        Route = 34 "route",
        /// There is no room for its label or taint.
        Quota = 35 "quota",
        /// Only trusted programs may open it.
        Guard = 36 "guard",
        /// It would go into a history, and from there taint each later run of the program.
        History = 37 "history",
        /// The process has had a shadow, which would take the real file's place.
        Shadow = 38 "shadow",
    }
}

crate::words! {
    Operation {
        Send = 0 "send",
        Write = 1 "write",
        Read = 2 "read",
        Trace = 3 "trace",
        Open = 4 "open",
        /// To overwrite, empty, rename or delete.
        Replace = 5 "replace",
    }
}

crate::words! {
    /// What a label is on, or a step is about.
    Object {
        File = 0 "file",
        Pipe = 1 "pipe",
        Socket = 2 "socket",
        /// A name in a directory, or a message queue. Whatever is put there is labelled.
        Name = 3 "name",
        Process = 4 "process",
    }
}

crate::words! {
    Deed {
        /// A process has been tainted.
        Read = 0 "read",
        Wrote = 1 "wrote",
        /// A file has been found at a path that a policy names.
        Matched = 2 "matched",
        Moved = 3 "moved",
        /// A file has been deleted, or emptied.
        Dropped = 4 "dropped",
        /// A file on Btrfs has got the label that is under the key [`Mark::secret`].
        Inherited = 5 "inherited",
        /// A file that is about to lose its label has left a [relic](Identity::relic).
        Preserved = 6 "preserved",
        /// The [`crate::btrfs::Origin`] of the subvolume [`Identity::filesystem`] has become known.
        Traced = 7 "traced",
        /// That subvolume has been deleted. [`Identity::generation`] is its last snapshot's, or zero.
        Destroyed = 8 "destroyed",
    }
}

/// The indexes of single words that both sides use.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Word {
    /// The daemon's pid.
    Daemon,
    HasNames,
    /// Rises when a file that someone has mapped is labelled.
    MappingEpoch,
    /// Rises when a directory may have come to hold secrets, and when one was last renamed, in
    /// ticks.
    DirectoryEpoch,
    RenamedAt,
    /// Steps for which the ring had no room.
    LostSteps,
    /// The pid of the twins' tracer.
    Tracer,
    /// Set once a sandbox's agent has served a tainted process.
    HasAgents,
    /// Rises when a pipe or a socket is labelled, or loses its label.
    ChannelEpoch,
    /// Set once a child has been left its taint in its own storage.
    HasHeirs,
    /// A [`crate::btrfs::Layout`].
    BtrfsLayout,
    /// Set once a process has been served a shadow.
    HasShadows,
}

pub const WORDS: usize = 16;

/// An open by root with these flags is refused with [`PROBED`], which proves that the programs run.
/// The daemon's also fills in the [`Probe`]. They are `O_NOCTTY`, `O_NONBLOCK`, `O_DSYNC`,
/// `O_ASYNC` and `O_DIRECT`.
pub const PROBE_FLAGS: u32 = 0o400 | 0o4000 | 0o10000 | 0o20000 | 0o40000;
/// `ENOANO`.
pub const PROBED: u32 = 55;

/// Tells a file from every other, those before and after it with its inode number included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Identity {
    /// From its UUID or its subvolume's if it is lasting, and otherwise its device number, which
    /// holds until a reboot.
    pub filesystem: u64,
    pub inode: u64,
    pub generation: u32,
    pub is_lasting: u32,
}

impl Identity {
    /// No filesystem with lasting identities has inode numbers this high.
    const RELIC: u64 = 1 << 63;

    /// A *relic* is the label that a file on Btrfs had when it was deleted or emptied. The file's
    /// copies in earlier snapshots inherit that, and the file itself inherits no more. This is the
    /// identity under which it is kept.
    #[inline(always)]
    pub const fn relic(self) -> Self {
        Self { inode: self.inode | Self::RELIC, ..self }
    }

    pub const fn is_relic(&self) -> bool {
        self.is_lasting != 0 && self.inode & Self::RELIC != 0
    }

    /// That of the file that has left this relic.
    pub const fn file(self) -> Self {
        Self { inode: self.inode & !Self::RELIC, ..self }
    }

    #[inline(always)]
    pub const fn key(&self, seed: u64) -> u64 {
        mix(mix(seed ^ self.filesystem, self.inode), self.generation as u64)
    }
}

/// A file's word and bit in the filter. The bit is set before the file gets a label, and is never
/// cleared, so a full filter costs time and nothing else.
#[inline(always)]
pub const fn filter_place(inode: u64, generation: u32) -> (u32, u64) {
    let number = inode as u32 ^ generation;
    (number / 64 % LABEL_FILTER as u32, 1 << (number % 64))
}

/// What a process, or something that it has written, has from secrets.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Mark {
    pub policies: u64,
    /// The latest [`Step`] on the way here, and the key of the file with which that way began.
    pub step: u64,
    pub secret: u64,
    /// The ordinary user who is behind it, or zero.
    pub by: u32,
    /// Whether every secret behind it is that user's, who may then clear it.
    pub is_own: u16,
    /// Whether it began with a program that has since been trusted. The daemon sets this.
    pub is_from_trusted: u16,
}

impl Mark {
    /// Whether it has nothing from a secret that is not `user`'s.
    #[inline(always)]
    pub const fn belongs_to(&self, user: u32) -> bool {
        self.policies == 0 || self.is_own != 0 && self.by == user
    }

    /// Whether what it says of its origin stays true when data with `other` is added.
    #[inline(always)]
    pub const fn accounts_for(&self, other: &Self) -> bool {
        self.is_from_trusted == 0 && (self.is_own == 0 || other.belongs_to(self.by))
    }

    /// Adds what `other` has of `policies`.
    #[inline(always)]
    pub const fn absorb(&mut self, other: &Self, policies: u64) {
        if other.policies & policies == 0 {
            return;
        }
        let was_trusted = self.policies == 0 || self.is_from_trusted != 0;
        self.is_own = other.is_own & self.belongs_to(other.by) as u16;
        self.is_from_trusted = other.is_from_trusted & was_trusted as u16;
        self.policies |= other.policies & policies;
        self.step = other.step;
        self.secret = other.secret;
        self.by = other.by;
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    /// The policies whose own secret it is.
    pub own: u64,
    pub derived: Mark,
    pub identity: Identity,
    /// The number of an [`Object`].
    pub object: u32,
    /// Whose quota it counts against.
    pub account: u32,
    /// A process takes data out of this pipe or socket with `splice`, which no hook sees.
    pub is_spliced: u32,
    /// On Btrfs: the generation of the last snapshot from before `derived` began, or zero.
    pub clean_snapshot: u32,
    /// For shared memory: the paired process that has labelled it, while no other may have stored
    /// there.
    pub sole: u32,
    /// For a relic: the generation of the last snapshot that it is for.
    pub last_snapshot: u32,
}

impl Label {
    /// Whether a snapshot that was taken in this generation can hold derived data.
    #[inline(always)]
    pub const fn was_derived_at(&self, taken: u64) -> bool {
        self.derived.policies != 0
            && (self.clean_snapshot == 0 || taken > self.clean_snapshot as u64)
    }

    /// Makes this relic stand for `label` too, which is a later one of its file.
    #[inline(always)]
    pub const fn merge(&mut self, label: &Self) {
        if self.derived.policies == 0 {
            self.clean_snapshot = label.clean_snapshot;
        }
        self.own |= label.own;
        self.derived.absorb(&label.derived, u64::MAX);
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Taint {
    pub mark: Mark,
    /// When the process began, which tells it from another with its pid.
    pub started: u64,
    pub account: u64,
    /// The number of a [`pair::Obstacle`].
    pub obstacle: u64,
}

/// How much one account has. [`crate::NO_USER`] has that of all ordinary users together.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Usage {
    pub labels: u64,
    pub taints: u64,
}

/// What a step says of its process.
pub mod traits {
    /// It is its script itself.
    pub const RUNS_SCRIPT: u8 = 1;
    pub const IN_CONTAINER: u8 = 2;
}

/// How a label or a taint came to be. A path and a program's path follow it. Then come the path of
/// the process's script, a zero, a byte of [`traits`], and its cgroup.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    pub id: u64,
    /// Where the data came from. It has no step if this is the secret itself.
    pub from: Mark,
    pub time: u64,
    pub identity: Identity,
    pub deed: u32,
    pub object: u32,
    pub pid: u32,
    pub uid: u32,
    pub path_bytes: u32,
    pub program_bytes: u32,
}

/// A question about the file that one of the daemon's threads opens next, and the answer.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Probe {
    /// The set of programs that is to answer. During an upgrade there are two.
    pub instance: u64,
    /// The policies to make it a secret of, besides those that name it.
    pub add: u64,
    pub matched: u64,
    pub identity: Identity,
    /// Whether its filesystem can hold labels at all.
    pub is_holdable: u64,
}

/// The rest of a record about a secret, in place of a [`crate::record::RawCall`]. The record's path
/// is the destination, if that has one, and its target is the script that has started the process.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Leak {
    pub from: Mark,
    /// As IPv6, in network order.
    pub address: [u64; 2],
    /// The inode number of the socket or pipe, or a pid.
    pub number: u64,
    /// The number of an [`Object`].
    pub object: u32,
    pub family: u32,
    pub socket_type: u16,
    pub port: u16,
    /// The number of a [`pair::Obstacle`], and a bit of [`pair::ticket`] if the tracer is to make
    /// up for it.
    pub obstacle: u16,
    pub remedy: u16,
    /// The daemon is to shut the socket down.
    pub closes: u32,
    pub has_address: u16,
    /// The process is that script itself.
    pub runs_script: u16,
}

const _: () = assert!(size_of::<Leak>() == size_of::<crate::record::RawCall>());
const _: () =
    assert!(size_of::<Label>() == 88 && size_of::<Step>() == 96 && size_of::<Taint>() == 56);
