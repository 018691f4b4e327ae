//! The event schema. Every text in an event is printable; see [`crate::text`].

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

pub const VERSION: u32 = 1;

pub const RACES: &str = "races";
pub const CALLS: &str = "calls";
pub const SECRETS: &str = "secrets";
pub const TX: &str = "tx";
pub const SANDBOX: &str = "sandbox";
pub const DAEMON: &str = "daemon";
pub const KINDS: [&str; 6] = [RACES, CALLS, TX, SECRETS, SANDBOX, DAEMON];

/// The endings of the names of the units that have processes.
pub const UNIT_TYPES: [&str; 5] = [".service", ".scope", ".socket", ".mount", ".swap"];

/// Each is the key of a policy that would allow what was refused.
pub const SANDBOX_RULES: [&str; 6] = ["read", "write", "exec", "connect", "listen", "accept"];

pub const AUDITED: &str = "audited";
pub const DENIED: &str = "denied";
pub const KILLED: &str = "killed";
pub const CLOSED: &str = "closed";
pub const SCRUBBED: &str = "scrubbed";
pub const SWAPPED: &str = "swapped";
pub const COMMITTED: &str = "committed";
pub const ABORTED: &str = "aborted";
/// In `would`: enforce mode would have let it through too.
pub const ALLOWED: &str = "allowed";
pub const EXPIRED: &str = "expired";
pub const CHANGED: &str = "changed";
pub const REJECTED: &str = "rejected";
pub const REPAIRED: &str = "repaired";
pub const LOST: &str = "lost";
pub const ACTIONS: [&str; 14] = [
    AUDITED, DENIED, KILLED, CLOSED, SCRUBBED, SWAPPED, COMMITTED, ABORTED, EXPIRED, CHANGED,
    REJECTED, REPAIRED, ALLOWED, LOST,
];

/// As systemd has it, the first component that is not a slice. Users can name what lies deeper.
pub fn unit_of(cgroup: &str) -> Option<&str> {
    let name = cgroup.split('/').find(|name| !name.is_empty() && !name.ends_with(".slice"))?;
    UNIT_TYPES.iter().any(|suffix| name.ends_with(suffix)).then_some(name)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub version: u32,
    pub id: String,
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub host: String,
    pub count: u64,
    pub kind: String,
    pub rule: String,
    pub action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would: Option<String>,
    pub prevented: bool,
    pub policy: Option<String>,
    pub operation: Option<String>,
    pub path: Option<String>,
    pub target: Option<String>,
    pub process: Option<Process>,
    pub culprit: Option<User>,
    /// For a race: how the culprit had a hand in it, unless that was by their own link or file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    /// For a race: the directory that the link leads to, if the target is known to lie beneath it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leads_to: Option<String>,
    /// The system call that broke a call rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<CallDetails>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<crate::tx::Transaction>,
    /// For output about a secret: why no twin has vouched for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub twin: Option<String>,
    /// For a secret: what its policy lacks, if this was honest work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<crate::secrets::Trust>,
    /// For `plant`: the process that had seen the name missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub victim: Option<Victim>,
    /// The `plant` event in which the link was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub planted: Option<Planted>,
    /// The id of the event whose repeats this one counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<String>,
    /// The fields that were too long to keep whole.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub truncated: Vec<String>,
    /// A user's own process has reported this, and only the user is known to be right.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unverified: bool,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    pub euid: u32,
    /// The name of `euid`.
    pub user: Option<String>,
    pub loginuid: Option<u32>,
    pub exe: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub argv: Option<Vec<String>>,
    pub unit: Option<String>,
    pub cgroup: String,
    pub container: Option<Container>,
    /// The inode number of the PID namespace, unless that is the host's. Policies call any
    /// process that has one a container's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid_namespace: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallDetails {
    pub name: String,
    pub number: u32,
    /// `x86_64`, `i386` or `x32`.
    pub abi: String,
    /// The registers, as C would spell them. What a pointer points to is not read.
    pub arguments: Vec<String>,
    /// What holds the instruction: `file`, `anonymous`, `vdso` or `unknown`.
    pub origin: String,
    pub address: u64,
    /// In the file, which is the event's target.
    pub offset: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    pub runtime: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub user: Option<String>,
    /// The user whose rootless containers have this id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subordinate_of: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Victim {
    pub pid: u32,
    #[serde(flatten)]
    pub user: User,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Planted {
    pub id: String,
    pub pid: u32,
    pub exe: String,
}

fn microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}

impl User {
    /// The name, or else the number.
    pub fn label(&self) -> String {
        match (&self.user, &self.subordinate_of) {
            (Some(name), _) => name.clone(),
            (None, Some(owner)) => format!("{owner}'s subordinate uid {}", self.uid),
            (None, None) => format!("uid {}", self.uid),
        }
    }
}

impl Process {
    pub fn effective_user(&self) -> User {
        User { uid: self.euid, user: self.user.clone(), subordinate_of: None }
    }

    /// The program's file name.
    pub fn program(&self) -> &str {
        self.exe.rsplit('/').next().unwrap_or_default()
    }
}

impl Event {
    pub fn hide_arguments(&mut self) {
        if let Some(process) = &mut self.process {
            process.argv = None;
        }
    }

    /// Whether sinks log it as a warning.
    pub fn is_alarming(&self) -> bool {
        self.prevented || self.action == KILLED || self.kind == DAEMON && self.action != CHANGED
    }

    /// What happened, and in audit mode what would have.
    pub fn outcome(&self) -> String {
        match self.would.as_deref() {
            None | Some(ALLOWED) => self.action.clone(),
            Some(would) => format!("{}, would be {would}", self.action),
        }
    }

    /// The event as one line for people, without its time.
    pub fn sentence(&self) -> String {
        let repeats =
            self.repeats.as_ref().map(|first| format!(" ({} more since {first})", self.count));
        let Self { id, rule, message, .. } = self;
        format!("{id} [{rule}] {}: {message}{}", self.outcome(), repeats.unwrap_or_default())
    }
}
