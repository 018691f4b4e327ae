//! The compiled policies, as rows of one hash map.
//!
//! Each selector is one bit. A value's row holds the selectors that list it, so matching costs a
//! lookup per fact about the process, however many policies there are. Keys carry a generation:
//! the daemon writes a new one beside the old and then replaces the header, in one step.

use bytemuck::{Pod, Zeroable};

use crate::control::{Mode, ModeOverride};
use crate::limits::{EXCEPTIONS, NAME_BYTES, POLICIES, POLICY_NAME_BYTES};

/// Each policy and each exception has a selector, and an `exclude` selector in the next bit.
pub const ROW_WORDS: usize = 2 * (POLICIES + EXCEPTIONS) / 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Row(pub [u64; ROW_WORDS]);

#[inline(always)]
pub const fn scope_bit(policy: u32) -> u32 {
    2 * policy
}

#[inline(always)]
pub const fn exception_bit(exception: u32) -> u32 {
    2 * (POLICIES as u32 + exception)
}

impl Row {
    pub const EMPTY: Self = Self([0; ROW_WORDS]);

    pub fn set(&mut self, bit: u32) {
        if let Some(word) = self.0.get_mut(bit as usize / 64) {
            *word |= 1 << (bit % 64);
        }
    }

    /// Whether the selector at `bit` is set, and its `exclude` is not. `clamp` keeps an index
    /// within a limit, in a way that the verifier can follow.
    #[inline(always)]
    pub fn selects(&self, bit: u32, clamp: impl Fn(u32, usize) -> usize) -> bool {
        self.0.get(clamp(bit / 64, ROW_WORDS - 1)).is_some_and(|word| word >> (bit % 64) & 3 == 1)
    }

    /// Sets every selector.
    #[inline(always)]
    pub fn fill(&mut self) {
        self.0 = [u64::MAX; ROW_WORDS];
    }

    #[inline(always)]
    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    #[inline(always)]
    pub fn keep(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word &= other);
    }

    /// The value that [`Self::holding`] put there.
    #[inline(always)]
    pub fn held<T: Pod>(&self) -> Option<&T> {
        const { assert!(size_of::<T>().is_multiple_of(8)) };
        let words = self.0.get(..size_of::<T>() / 8)?;
        bytemuck::try_cast_slice(words).ok()?.first()
    }

    /// A row that holds `value` in place of selectors.
    pub fn holding<T: Pod>(value: &T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>()) };
        let mut row = Self::EMPTY;
        bytemuck::bytes_of_mut(&mut row)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(value));
        row
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Kind {
    // Facts that selectors ask about. The key's value is a number or the hash of a text.
    User = 1,
    Program = 2,
    Unit = 3,
    Cgroup = 4,
    /// 1 inside a container, 0 on the host.
    Container = 5,
    Rule = 6,
    Culprit = 7,
    Under = 8,
    Target = 9,
    /// By its index.
    Call = 10,
    /// The selectors that do not ask about a fact. No row means that none asks.
    Indifferent = 16,
    /// The scopes of the policies that trust a user.
    Trusted = 17,
    /// A [`UnitPattern`], by its index.
    UnitPattern = 18,
    /// The selectors that list the unit pattern of an index.
    UnitPatternSelectors = 19,
    /// A [`Policy`], by its index.
    Policy = 20,
    /// An [`Exception`], by its index.
    Exception = 21,
    Header = 22,
    /// By its [`crate::secrets::rows::place`].
    Secret = 23,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    pub generation: u32,
    pub kind: u32,
    pub value: u64,
}

impl Key {
    /// The one row outside the generations, which start at 1.
    pub const HEADER: Self = Self { generation: 0, kind: Kind::Header as u32, value: 0 };
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub generation: u32,
    pub policies: u32,
    pub exceptions: u32,
    pub unit_patterns: u32,
    /// The length of each [`crate::secrets::rows::List`].
    pub secrets: [u32; crate::secrets::rows::LISTS],
    /// The length of the list of policies with secrets, once the daemon has moved it here from
    /// `secrets`. Programs of version 1 report every audit, even beside their successors. They do
    /// not know this field, so the move stops them at the very moment at which the others start.
    pub secret_policies: u32,
    pub padding: u32,
}

/// Times are nanoseconds of `CLOCK_BOOTTIME`, so timed changes end without the daemon.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Policy {
    pub from: u64,
    pub until: u64,
    pub mode_override: u64,
    pub mode: u32,
    /// Four bits for each rule: the number of its action.
    pub race_actions: u32,
    pub trusts_in_containers: u32,
    /// Whether the file has a `[scope]`, which then confines its exceptions too.
    pub scoped: u32,
    pub name: [u8; POLICY_NAME_BYTES],
    /// The identity of its call rules, or zero; see [`crate::calls::rows`].
    pub profile: u64,
    pub call_needs: u32,
    pub call_action: u32,
}

const _: () = assert!(
    4 * crate::races::Rule::ALL.len() <= u32::BITS as usize,
    "`race_actions` has no room for another race rule"
);

impl Policy {
    #[inline(always)]
    pub const fn in_force(&self, now: u64) -> bool {
        self.from <= now && now < self.until
    }

    #[inline(always)]
    pub const fn enforcing(&self, now: u64) -> bool {
        ModeOverride(self.mode_override).over(self.mode, now) == Mode::Enforce as u32
    }

    #[inline(always)]
    pub const fn race_action(&self, rule: u32) -> u32 {
        self.race_actions >> (4 * (rule & 7)) & 0xf
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Exception {
    pub until: u64,
    pub policy: u64,
}

/// Ends at its first zero byte.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct UnitPattern(pub [u8; NAME_BYTES]);

/// In the map of memberships, the "group" that says that a user is known at all.
pub const KNOWN_USER: u32 = u32::MAX;

/// The key that says that `uid` is in `gid`.
#[inline(always)]
pub const fn membership(uid: u32, gid: u32) -> u64 {
    (uid as u64) << 32 | gid as u64
}
