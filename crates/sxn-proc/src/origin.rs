//! Who has started a process: the system, or a user.

use std::{fs, io};

use crate::Fields;

pub struct Origin {
    uid: u32,
    login: Option<u32>,
    /// Whether systemd runs it for the system.
    is_service: bool,
}

/// The user whose login a process descends from.
pub fn login_of(pid: i32) -> Option<u32> {
    let text = fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?;
    text.parse().ok().filter(|uid| *uid != u32::MAX)
}

impl Origin {
    pub fn new(uid: u32, login: Option<u32>, cgroup: &str) -> Self {
        Self { uid, login, is_service: cgroup.starts_with("/system.slice/") }
    }

    pub fn of(pid: i32) -> io::Result<Self> {
        let uid = Fields::status(pid)?.number("Uid")?;
        let cgroups = fs::read(format!("/proc/{pid}/cgroup"))?;
        let cgroups = String::from_utf8_lossy(&cgroups);
        let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::"));
        Ok(Self::new(uid, login_of(pid), cgroup.unwrap_or_default()))
    }

    /// Whether a user other than root and `trusted` has chosen its environment.
    pub fn is_strangers(&self, trusted: u32) -> bool {
        let is_stranger = |uid: u32| uid != 0 && uid != trusted;
        self.login.is_some_and(is_stranger) || !self.is_service && is_stranger(self.uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_the_systems_unless_it_runs_a_users_job() {
        let service = "/system.slice/cron.service";
        assert!(!Origin::new(33, None, service).is_strangers(0));
        assert!(Origin::new(0, Some(1000), service).is_strangers(0));
        assert!(Origin::new(1000, None, "/user.slice").is_strangers(0));
        assert!(!Origin::new(1000, Some(1000), "/user.slice").is_strangers(1000));
    }
}
