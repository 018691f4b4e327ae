//! The methods of the control socket, and their replies.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::event::Event;
use crate::filter::Filter;
use crate::secrets::{Scrubbing, Secrets, Twin, Why};
use crate::tx::{Change, Commit, Transaction};

/// Who may call a method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    /// Anyone, who then sees only their own events, transactions and secrets.
    Own,
    /// Members of the group `sxn`.
    Look,
    /// Root.
    Change,
}

pub trait Method: Serialize + DeserializeOwned {
    const NAME: &str;
    const RIGHT: Right;
    type Reply: Serialize + DeserializeOwned;
}

macro_rules! methods {
    ($($(#[$meta:meta])* $right:ident $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? } -> $reply:ty;)+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl Method for $name {
            const NAME: &str = stringify!($name);
            const RIGHT: Right = Right::$right;
            type Reply = $reply;
        }
    )+};
}

methods! {
    Look GetStatus {} -> Status;
    /// Needs `more`. Replies until the history ends, or with `follow` for good.
    Own GetEvents {
        #[serde(default)] filter: Filter,
        /// Of the events so far, only this many of the newest.
        last: Option<u64>,
        #[serde(default)] follow: bool,
    } -> Events;
    Own GetEvent { id: String } -> OneEvent;
    /// Overrides the global mode for `seconds`, or until reboot.
    Change SetMode { mode: Mode, seconds: Option<u64> } -> Changes;
    Look ListPolicies {} -> Policies;
    Look GetPolicy { name: String } -> PolicyText;
    /// Loads all or none. With `seconds` they are not put in the policy directory.
    Change LoadPolicies { policies: Vec<PolicyText>, seconds: Option<u64> } -> Changes;
    Change Reload { #[serde(default)] dry_run: bool } -> Changes;
    Change RemovePolicy { name: String } -> Changes;
    Change SetPolicyMode { name: String, mode: Mode, seconds: Option<u64> } -> Changes;
    /// Needs `more`. The recording lasts until the client hangs up.
    Change Record {
        /// Without this or a unit: the processes that the client goes on to start.
        pid: Option<u32>,
        unit: Option<String>,
        buffer_bytes: u32,
    } -> Recording;
    /// Without a name, the transaction is aborted when the client's process ends.
    Own BeginTransaction {
        name: Option<String>,
        program: Option<String>,
        /// Escaped as in events, absolute, and without links.
        #[serde(default)] passthrough: Vec<String>,
        #[serde(default)] no_sync: bool,
        #[serde(default)] no_undo: bool,
        /// Aborts on what cannot be undone.
        #[serde(default)] strict: bool,
        /// These two are for root.
        #[serde(default)] priority: i32,
        wait_seconds: Option<u64>,
        /// The id of the try before, whose age it takes over.
        again: Option<String>,
        /// The client is going to use a descriptor of the view, and to start no command.
        #[serde(default)] library: bool,
        /// The client's thread whose root and mounts count, if that is not its first.
        thread: Option<u32>,
    } -> OneTransaction;
    Own ListTransactions {} -> Transactions;
    Own ListCommits {} -> Commits;
    /// `from` is the `next` of the reply before.
    Own GetCommit { id: String, from: Option<u64> } -> OneCommit;
    Own ForgetCommit { id: String } -> Changes;
    /// Stores what the client's sandbox has refused, as an unverified event.
    Own ReportRefusal {
        /// The key of the policy that would allow it.
        rule: String,
        operation: String,
        /// A path or an address.
        object: String,
        policy: Option<String>,
        pid: u32,
        exe: String,
    } -> Changes;
    /// Here and below, paths are escaped as in events, absolute, and without links.
    Change AddSecrets { paths: Vec<String>, policy: Option<String> } -> Changes;
    Change RemoveSecrets { paths: Vec<String> } -> Changes;
    Change FindScrubber { path: String } -> Scrubbing;
    /// In this and the next three, other users than root reach only what is from their own secrets,
    /// and a file only by the path that this gives.
    Own ListSecrets {} -> Secrets;
    /// This and the next take one of the two.
    Own ExplainSecret { path: Option<String>, pid: Option<u32> } -> Why;
    Own ClearSecret { path: Option<String>, pid: Option<u32> } -> Changes;
    /// Lifts the derived labels at and beneath the paths.
    Own ClearTrees { paths: Vec<String> } -> Changes;
    /// Detaches everything and stops the daemon.
    Change Unload {} -> Changes;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Audit,
}

impl Mode {
    pub const fn word(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Events {
    pub events: Vec<Event>,
}

/// What a call changed, in sentences.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

/// The ids of the BPF maps that the client reads, and the version of what they hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Recording {
    pub version: u32,
    pub ring: u32,
    pub counters: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PolicyText {
    pub name: String,
    pub text: String,
    /// As `ssh-keygen -Y sign` writes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policies {
    pub policies: Vec<PolicyInfo>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    BuiltIn,
    File,
    /// The file has become invalid, so the version before stays in force.
    LastGood,
    Timed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyInfo {
    pub name: String,
    pub source: Source,
    /// The mode in force, an override included.
    pub mode: Mode,
    /// The action of each race rule; empty without a `[races]` table.
    pub races: BTreeMap<String, String>,
    /// What the `[calls]` table holds, by kind; empty without one.
    #[serde(default)]
    pub calls: BTreeMap<String, u64>,
    /// What it does on a leak; `None` without a `[secrets]` table.
    #[serde(default)]
    pub on_leak: Option<String>,
    /// What it does when a program that is not trusted reads a secret.
    #[serde(default)]
    pub on_read: Option<String>,
    pub scoped: bool,
    pub exceptions: u64,
    /// When a timed policy ends.
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Override {
    pub description: String,
    /// None: until reboot.
    pub until: Option<Timestamp>,
}

impl Override {
    /// Of the whole machine's mode.
    pub fn of_mode(word: &str, until: Option<Timestamp>) -> Self {
        Self { description: format!("{word} mode"), until }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Protection {
    pub name: String,
    /// Whether a policy asks for it.
    pub wanted: bool,
    /// Whether the kernel has just refused a test attack.
    pub proven: bool,
    /// How it refuses.
    pub lever: String,
    pub hooks: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// False in what `sxnctl status` prints when no daemon answers.
    pub running: bool,
    pub version: String,
    pub kernel: String,
    /// `enforce`, `audit` or `off`.
    pub mode: String,
    pub protections: Vec<Protection>,
    pub policies: Vec<PolicyInfo>,
    pub overrides: Vec<Override>,
    /// Since the programs were first loaded: `hits`, `delivered`, `folded` and `lost`.
    pub events: BTreeMap<String, u64>,
    /// How often a hook could not tell, by cause.
    pub blind_spots: BTreeMap<String, u64>,
    #[serde(default)]
    pub twins: Vec<Twin>,
    /// How many are open, of all users.
    #[serde(default)]
    pub transactions: u64,
    /// What a policy asks for and does not get.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OneEvent {
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OneTransaction {
    pub transaction: Transaction,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commits {
    /// The oldest first.
    pub commits: Vec<Commit>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OneCommit {
    pub commit: Commit,
    pub changes: Vec<Change>,
    /// Where more changes follow.
    pub next: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transactions {
    pub transactions: Vec<Transaction>,
}
