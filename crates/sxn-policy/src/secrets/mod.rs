//! The `[secrets]` table.

pub(crate) mod compile;
pub(crate) mod parse;
mod pattern;
pub mod trust;

use ipnet::IpNet;

pub use self::pattern::{Pattern, matches};

/// What everything writes to. A label there would soon taint the whole machine.
pub const SINKS: [&str; 18] = [
    "/run/dbus/system_bus_socket",
    "/run/nscd/socket",
    "/run/sxn",
    "/run/systemd/io.system*",
    "/run/systemd/journal",
    "/run/systemd/notify",
    "/run/systemd/private",
    "/run/systemd/userdb",
    "/run/user/*/bus",
    "/run/user/*/systemd",
    "/run/user/*/wayland-*",
    "/run/utmp",
    "/tmp/.X11-unix/X*",
    "@/tmp/.X11-unix/X*",
    "/dev/log",
    "/var/lib/sxn",
    "/var/log/?tmp",
    "/var/log/lastlog",
];

/// What programs read at each start, and their drafts of that. A label there would taint every
/// later run, so a tainted write is refused.
pub const HISTORIES: [&str; 19] = [
    "**/.*_history",
    "**/.*_history-*.tmp",
    "**/.*_history.new",
    "**/.histfile*",
    "**/.zhistory*",
    "**/fish/fish_history*",
    "**/.viminf*",
    "**/nvim/shada/*",
    "**/.nano/*_history",
    "**/nano/*_history",
    "**/.emacs.d/history",
    "**/.emacs.d/places",
    "**/.emacs.d/recentf",
    "**/mc/history",
    "**/mc/filepos*",
    "**/.lesshs?",
    "**/state/lesshs?",
    "**/.wget-hsts",
    "**/recently-used.xbel*",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnRead {
    /// Taints the reader.
    #[default]
    Follow,
    /// Refuses a reader that is not trusted.
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnLeak {
    Audit,
    #[default]
    Deny,
    /// Refuses, and shuts the connection down.
    Close,
    Kill,
    /// Sends what the twin would.
    Scrub,
    /// Goes on as the twin.
    Swap,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secrets {
    pub paths: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
    pub on_read: OnRead,
    pub on_leak: OnLeak,
    pub twin: bool,
    /// With [`OnLeak::Swap`]: at the first read, not at the first leak.
    pub swaps_at_read: bool,
    /// The first whose pattern matches a secret makes its shadow.
    pub scrubbers: Vec<(Pattern, Vec<String>)>,
    pub trusted_hosts: Vec<IpNet>,
    /// Programs and scripts.
    pub trusted_programs: Vec<Pattern>,
    /// Programs that are trusted while they run as root.
    pub trusted_root_programs: Vec<Pattern>,
    /// Scripts that are trusted with the programs that they start.
    pub trusted_jobs: Vec<Pattern>,
    pub trusted_units: Vec<String>,
    /// Besides [`SINKS`].
    pub sinks: Vec<Pattern>,
    /// A program and its arguments.
    pub notify: Vec<String>,
}

/// What a policy with secrets has on one machine.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    pub bit: u64,
    /// The directories that have been added to it.
    pub directories: Vec<Pattern>,
}

impl OnRead {
    pub const WORDS: [(&str, Self); 2] = [("follow", Self::Follow), ("deny", Self::Deny)];

    pub fn word(self) -> &'static str {
        Self::WORDS[self as usize].0
    }
}

impl Secrets {
    /// Whether a tainted process can send nothing to anyone.
    pub fn cuts_off(&self) -> bool {
        matches!(self.on_leak, OnLeak::Deny | OnLeak::Close) && self.trusted_hosts.is_empty()
    }
}

impl OnLeak {
    pub const WORDS: [(&str, Self); 6] = [
        ("audit", Self::Audit),
        ("deny", Self::Deny),
        ("close", Self::Close),
        ("kill", Self::Kill),
        ("scrub", Self::Scrub),
        ("swap", Self::Swap),
    ];

    pub fn word(self) -> &'static str {
        Self::WORDS[self as usize].0
    }
}
