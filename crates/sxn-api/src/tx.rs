//! Transactions, as clients see them. Every text is printable.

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
    /// Of the process that began it, and of the one that keeps and commits it.
    pub client_pid: u32,
    pub keeper_pid: u32,
    /// The writable mounts that it cannot cover, and so can only read.
    pub read_only: Vec<String>,
    pub changes: Counts,
    /// Why it was aborted, or why its commit cannot be finished yet.
    pub cause: Option<String>,
    /// Whether that cause is a change from outside.
    pub conflict: bool,
    /// Whether it was ended by recovery, since its keeper had gone.
    pub recovered: bool,
}

impl Transaction {
    pub fn label(&self) -> String {
        match (&self.name, &self.program) {
            (Some(name), _) => name.clone(),
            (None, Some(program)) => format!("{} ({program})", self.id),
            (None, None) => self.id.clone(),
        }
    }

    /// What became of it.
    pub fn sentence(&self) -> String {
        let (label, by) = (self.label(), if self.recovered { " by recovery" } else { "" });
        match (self.state, &self.cause) {
            (State::Applied, _) => format!("transaction {label} committed{by}: {}", self.changes),
            (State::Aborted, Some(cause)) => format!("transaction {label} aborted{by}: {cause}"),
            (State::Committed, Some(cause)) => {
                format!("transaction {label} is committed, but only partly applied: {cause}")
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
    /// What else differs: `content`, `xattrs`, `times`, or `inode` for a file that is replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub differs: Vec<String>,
    /// A unified diff, for a text of at most 1 MiB or a link's target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}
