//! Transactions, as clients see them. Every text is printable.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// From `Committed` on, a transaction can only go forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Active,
    /// Its processes have ended.
    Sealed,
    /// Nothing stands in the commit's way, and its space is reserved.
    Prepared,
    /// Its journal is in place.
    Committed,
    Applied,
    Aborted,
}

impl State {
    pub fn may_become(self, next: Self) -> bool {
        match next {
            Self::Aborted => self < Self::Committed,
            _ => next as u8 == self as u8 + 1,
        }
    }

    pub fn word(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Transaction {
    pub id: String,
    /// `None` for one of `tx run`.
    pub name: Option<String>,
    /// The name of the program that `tx run` runs.
    pub program: Option<String>,
    pub state: State,
    pub began: Timestamp,
    /// Of its owner.
    pub uid: u32,
    pub priority: i32,
    /// Until when no conflict can stop its commit, after `tx prepare`.
    pub prepared_until: Option<Timestamp>,
    /// Of the process that began it, and of the one that keeps and commits it.
    pub client_pid: u32,
    pub keeper_pid: u32,
    /// The id of the mount that is its view's root.
    pub root_mount: u64,
    /// The writable mounts that it cannot cover, and so can only read.
    pub read_only: Vec<String>,
    pub changes: Counts,
    /// Why it was aborted, or why its commit cannot be finished yet.
    pub cause: Option<String>,
    /// Whether that cause is a change from outside.
    pub conflict: bool,
    pub conflict_with: Option<Rival>,
    /// What it has done that cannot be undone.
    pub irreversible: Vec<String>,
    /// Whether it has read from a pipe or socket that was its standard input.
    pub took_input: bool,
    /// Whether others were let through before its commit had ended.
    pub fence_expired: bool,
    /// The directories that hold what others had written in its way after that.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub saved: BTreeSet<String>,
    /// Whether it was ended by recovery, since its keeper had gone.
    pub recovered: bool,
    /// The commit that it takes back.
    pub undoes: Option<String>,
    /// The `systemctl` commands that wait for its commit.
    pub deferred: Vec<String>,
}

/// A transaction that has been committed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Commit {
    pub id: String,
    pub name: Option<String>,
    pub program: Option<String>,
    pub uid: u32,
    pub time: Timestamp,
    pub changes: Counts,
    /// The commit that it has taken back, and the one that has taken it back.
    pub undoes: Option<String>,
    pub undone_by: Option<String>,
    /// Why it cannot be undone, if it cannot.
    pub no_undo: Option<String>,
    /// How much is kept for its undo.
    pub kept_bytes: u64,
    /// The directories in which it has saved what others had written in its way.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub saved: BTreeSet<String>,
}

/// Where a transaction has lost, and to which process or other transaction, as far as that is
/// known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rival {
    pub path: String,
    pub pid: Option<u32>,
    pub exe: Option<String>,
    pub uid: Option<u32>,
    pub transaction: Option<String>,
}

/// For how long outside writers wait for a transaction that asks for it, unless it says otherwise.
pub const WAIT_SECONDS: u64 = 30;
pub const LONGEST_WAIT_SECONDS: u64 = 600;

impl Transaction {
    pub fn label(&self) -> String {
        match (&self.name, &self.program) {
            (Some(name), _) => name.clone(),
            (None, Some(program)) => format!("{} ({program})", self.id),
            (None, None) => self.id.clone(),
        }
    }

    /// Whether to run it again may work, and would repeat nothing.
    pub fn can_be_retried(&self) -> bool {
        self.conflict && self.irreversible.is_empty() && !self.took_input
    }

    /// What became of it.
    pub fn sentence(&self) -> String {
        let label = self.label();
        let by = if self.recovered { " by recovery" } else { "" };
        match (self.state, &self.cause) {
            (State::Applied, _) if !self.saved.is_empty() => format!(
                "transaction {label} committed{by}: {}; files that others had changed in its way \
                 are saved in {}",
                self.changes,
                Vec::from_iter(self.saved.iter().cloned()).join(" and ")
            ),
            (State::Applied, _) => format!("transaction {label} committed{by}: {}", self.changes),
            (State::Aborted, Some(cause)) => format!("transaction {label} aborted{by}: {cause}"),
            (State::Committed, Some(cause)) => {
                format!("transaction {label} is committed, but only partly applied: {cause}")
            }
            (State::Prepared, _) if let Some(until) = self.prepared_until => {
                format!(
                    "transaction {label} is prepared: no conflict stops its commit until {until:.0}"
                )
            }
            (state, _) => format!("transaction {label} is {}", state.word()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub added: u64,
    pub changed: u64,
    pub moved: u64,
    pub deleted: u64,
}

impl<'a> FromIterator<&'a Change> for Counts {
    fn from_iter<I: IntoIterator<Item = &'a Change>>(changes: I) -> Self {
        let mut counts = Self::default();
        for change in changes {
            *match change.change {
                How::Added => &mut counts.added,
                How::Changed => &mut counts.changed,
                How::Moved => &mut counts.moved,
                How::Deleted => &mut counts.deleted,
            } += 1;
        }
        counts
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { added, changed, moved, deleted } = self;
        write!(f, "{added} added, {changed} changed, {moved} moved, {deleted} deleted")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum How {
    Deleted,
    Added,
    Moved,
    Changed,
}

/// A pair holds the old value and the new.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub change: How,
    pub path: String,
    /// `file`, `directory`, `symlink`, `fifo`, `socket` or `device`.
    pub r#type: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// As `uid:gid`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<[String; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<[String; 2]>,
    /// What else differs: `content`, `xattrs`, `flags`, `times`, or `inode` for a file that is
    /// replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub differs: Vec<String>,
    /// A unified diff, for a text of at most 1 MiB or a link's target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}
