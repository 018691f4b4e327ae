//! What a sandbox is given. The `[sandbox]` table, Ostia's language and the flags all compile to
//! this.

mod endpoint;
mod ostia;
pub(crate) mod parse;
mod pattern;
mod web;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{BitAnd, BitOr, Sub};

use ipnet::IpNet;
use sxn_api::methods::Mode;

pub use self::endpoint::{Endpoint, Host, Inet, Protocol};
pub use self::parse::{peers, place, variable};
pub use self::pattern::{Anchor, Pattern, Reach};
pub use self::web::{READ, Web};
use crate::diagnostic::Diagnostic;
use crate::model::Account;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rights(u8);

impl Rights {
    pub const NONE: Self = Self(0);
    pub const READ: Self = Self(1);
    /// To create and to change.
    pub const WRITE: Self = Self(2);
    pub const UNLINK: Self = Self(4);
    pub const EXEC: Self = Self(8);
    pub const CHANGE: Self = Self(2 | 4);
    pub const ALL: Self = Self(15);
    /// The keys of the table that grant rights. The kernel has to read what it runs.
    pub const KEYS: [(&str, Self); 5] = [
        ("exec", Self(8 | 1)),
        ("write", Self(1 | 2 | 4)),
        ("read", Self::READ),
        ("modify", Self::WRITE),
        ("unlink", Self::UNLINK),
    ];

    pub fn has(self, other: Self) -> bool {
        self & other == other
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// The fewest keys that grant just these rights.
    pub fn keys(self) -> impl Iterator<Item = &'static str> {
        let mut left = self;
        Self::KEYS.into_iter().filter_map(move |(key, rights)| {
            let adds = self.has(rights) && !(left & rights).is_empty();
            adds.then(|| left = left - rights).map(|()| key)
        })
    }
}

impl BitOr for Rights {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Rights {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Rights {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sandbox {
    pub grants: BTreeMap<Pattern, Rights>,
    pub readonly: BTreeSet<Pattern>,
    pub hide: BTreeSet<Pattern>,
    /// Files that read as their shadows, and cannot be changed.
    pub shadow: BTreeSet<Pattern>,
    /// From the name inside to the real one. Neither has wildcards.
    pub remap: BTreeMap<Pattern, Pattern>,
    pub connect: BTreeSet<Endpoint>,
    pub listen: BTreeSet<Endpoint>,
    /// Whose TCP connections are accepted. If it is empty, everyone's.
    pub accept: BTreeSet<IpNet>,
    /// `NAME`, `PREFIX*` or `NAME=value`.
    pub env: Vec<String>,
    pub user: Option<Account>,
    pub group: Option<Account>,
    pub dir: Option<Pattern>,
    pub tmpdir: bool,
    /// Where the policy is kept. The sandbox must not change that.
    pub file: Option<Pattern>,
}

impl Sandbox {
    pub fn grant(&mut self, pattern: Pattern, rights: Rights) {
        let granted = self.grants.entry(pattern).or_default();
        *granted = *granted | rights;
    }

    /// Reads a policy in either language.
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        if ostia::is_meant(text) {
            return ostia::parse(text);
        }
        let policy = crate::parse(text)?;
        if policy.mode == Mode::Audit {
            let help = "remove `mode`; `sxnctl sandbox learn` runs a command without refusing it";
            return Err(Diagnostic::new("a sandbox has no audit mode").help(help));
        }
        policy.sandbox.ok_or_else(|| Diagnostic::new("this policy has no [sandbox] table"))
    }
}
