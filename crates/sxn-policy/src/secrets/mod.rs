//! The `[secrets]` table.

pub(crate) mod compile;
pub(crate) mod parse;
mod pattern;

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
    pub on_leak: OnLeak,
    pub twin: bool,
    /// With [`OnLeak::Swap`]: at the first read, not at the first leak.
    pub swaps_at_read: bool,
    /// The first whose pattern matches a secret makes its shadow.
    pub scrubbers: Vec<(Pattern, Vec<String>)>,
    pub trusted_hosts: Vec<IpNet>,
    pub trusted_programs: Vec<Pattern>,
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
