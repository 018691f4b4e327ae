//! Tells a refusal that looks like theft from one that every run of a tool causes.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sxn_policy::sandbox::{Endpoint, Host, Pattern};
use sxn_sandbox::journal::Need;
use sxn_sandbox::plan::names::{self, Name, within};

use super::presets::{Preset, PresetPath};
use super::project::{Project, path_of, tree};
use crate::commands::secret::kinds;

/// The ends of the names of sockets that give away a session, a key or the machine.
const SOCKETS: [&str; 5] = ["docker.sock", "podman.sock", "/bus", "/system_bus_socket", "/private"];

pub struct Judge {
    routine: Vec<Pattern>,
    routine_reads: Vec<Pattern>,
    dependencies: Vec<Pattern>,
    suspicious: Vec<Pattern>,
    home: Name,
    project: Name,
}

impl Judge {
    pub fn new(presets: &[Preset], project: &Project) -> Self {
        let all = |key: fn(&Preset) -> &Vec<PresetPath>| -> Vec<_> {
            presets.iter().flat_map(key).filter_map(|path| path.spelled(project)).collect()
        };
        let mut suspicious = all(|preset| &preset.suspicious);
        suspicious.extend([tree(&project.settings()), tree(&project.state())]);
        let home = tree(&project.home).root;
        Self {
            routine: all(|preset| &preset.routine),
            routine_reads: all(|preset| &preset.routine_reads),
            dependencies: all(|preset| &preset.dependencies),
            suspicious,
            home,
            project: tree(&project.root).root,
        }
    }

    /// Whether a grant for this directory would give a place where secrets are kept.
    pub fn holds_secrets(&self, directory: &Path) -> bool {
        let name = tree(directory).root;
        within(&self.home, &name).is_some()
            || self
                .suspicious
                .iter()
                .any(|pattern| !pattern.has_wildcards() && within(&pattern.root, &name).is_some())
    }

    pub fn is_routine(&self, need: &Need) -> bool {
        let name = match need {
            Need::Path(name, _) => name,
            Need::Connect(Endpoint::Unix(socket)) => &socket.root,
            _ => return false,
        };
        let is_in = |all: &[Pattern]| all.iter().any(|pattern| pattern.matches(name));
        // Tools look for their settings in each directory above the project.
        let is_above = within(&self.project, name).is_some();
        is_in(&self.routine) || need.key() == "read" && (is_above || is_in(&self.routine_reads))
    }

    pub fn is_dependency(&self, path: &Path) -> bool {
        self.dependencies.iter().any(|pattern| pattern.matches(path.as_os_str().as_bytes()))
    }

    fn is_suspicious_path(&self, name: &[u8], is_change: bool) -> bool {
        if within(name, &self.project).is_some() {
            return false;
        }
        let in_home = within(name, &self.home);
        // That is where programs are told what to run at their start.
        let changes_settings = is_change && in_home.is_some_and(|rest| rest.starts_with(b"/."));
        let is_cache = in_home.is_some_and(|rest| within(rest, b"/.cache").is_some());
        let last = names::split(name).1;
        changes_settings && !is_cache
            || self.suspicious.iter().any(|pattern| pattern.matches(name))
            || kinds::of_labelled(path_of(name)).is_some()
            || [&b".pem"[..], b".key", b".kdbx"].iter().any(|end| last.ends_with(end))
    }

    pub fn looks_like_theft(&self, need: &Need) -> bool {
        match need {
            _ if self.is_routine(need) => false,
            Need::Path(name, _) => self.is_suspicious_path(name, need.key() == "write"),
            Need::Connect(Endpoint::Unix(socket)) => {
                let agent = std::env::var_os("SSH_AUTH_SOCK").unwrap_or_default();
                socket.root == agent.as_bytes()
                    || self.is_suspicious_path(&socket.root, false)
                    || SOCKETS.iter().any(|end| socket.root.ends_with(end.as_bytes()))
            }
            // A cloud's machine gets its credentials from there.
            Need::Connect(Endpoint::Inet(rule)) => matches!(
                rule.host,
                Host::Network(ipnet::IpNet::V4(network)) if network.addr().is_link_local()
            ),
            Need::Resolve(name) => name.starts_with("metadata."),
            _ => false,
        }
    }

    /// Whether the user may be asked about it, or advised to allow it.
    pub fn may_offer(&self, need: &Need) -> bool {
        let is_too_wide = matches!(need, Need::Path(name, _) if self.holds_secrets(path_of(name)));
        !self.is_routine(need) && !self.looks_like_theft(need) && !is_too_wide
    }
}
