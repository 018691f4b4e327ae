//! An ordinary user's process, as `/proc` has it.

use std::fs;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, getgroups, setfsgid, setfsuid};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use sxn_proc::Fields;

use crate::node::Node;

#[derive(Clone)]
pub struct Caller {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<Gid>,
}

/// Whether a label is that of an unconfined user under SELinux, where a service has a type of its
/// own.
fn is_unconfined(label: &[u8]) -> bool {
    // An AppArmor profile can have any name, but its mode follows that after a space.
    let parts: Vec<_> = label.split(|byte| matches!(byte, b':' | 0 | b'\n')).collect();
    !label.contains(&b' ') && matches!(parts[..], [_, b"unconfined_r", b"unconfined_t", ..])
}

/// The C library's call would wait for a thread that is stuck in a filesystem.
fn set_groups(groups: &[Gid]) -> rustix::io::Result<()> {
    let groups: Vec<_> = groups.iter().map(|gid| rustix::fs::Gid::from_raw(gid.as_raw())).collect();
    rustix::thread::set_thread_groups(&groups)
}

impl Caller {
    /// Refuses one that is confined: a view, and a command that the keeper starts, would be a way
    /// out.
    pub fn new(pid: u32, uid: u32) -> Result<Self> {
        let status = Fields::status(pid)?;
        ensure!(status.ids("Uid")?.get(1) == Some(&uid), "its client has changed its user");
        let confined =
            |how: &str| format!("a confined process cannot use transactions, and this one {how}");
        for (name, how) in
            [("Seccomp", "has a seccomp filter"), ("NoNewPrivs", "has no_new_privs set")]
        {
            ensure!(status.word(name).unwrap_or("0") == "0", confined(how));
        }
        let label = |process: &str| fs::read(format!("/proc/{process}/attr/current")).ok();
        let own = label(&pid.to_string());
        ensure!(
            own == label("self") || own.as_deref().is_some_and(is_unconfined),
            confined("has a security label of its own")
        );
        for kind in ["pid", "user", "net", "ipc", "uts", "cgroup"] {
            let of = |process: &str| fs::read_link(format!("/proc/{process}/ns/{kind}")).ok();
            ensure!(
                of(&pid.to_string()) == of("self"),
                confined(&format!("has a {kind} namespace of its own"))
            );
        }
        let gid = *status.ids("Gid")?.get(1).context("its client has no group")?;
        Ok(Self {
            pid,
            uid,
            gid,
            groups: status.ids("Groups")?.into_iter().map(Gid::from).collect(),
        })
    }

    /// Does `work` with their rights to files.
    pub fn acting<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let groups = getgroups()?;
        set_groups(&self.groups)?;
        let gid = setfsgid(self.gid.into());
        let uid = setfsuid(self.uid.into());
        let result = work();
        setfsuid(uid);
        setfsgid(gid);
        Ok(set_groups(&groups).map(|()| result)?)
    }

    pub fn can(&self, access: Access, node: &Node) -> bool {
        self.acting(|| accessat(CWD, node.link(), access, AtFlags::EACCESS).is_ok())
            .unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use super::is_unconfined;

    #[test]
    fn only_selinux_s_unconfined_users_count() {
        assert!(is_unconfined(b"unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023\0"));
        assert!(is_unconfined(b"staff_u:unconfined_r:unconfined_t\0"));
        assert!(!is_unconfined(b"user_u:user_r:user_t:s0\0"));
        assert!(!is_unconfined(b"unconfined_u:unconfined_r:mozilla_plugin_t:s0\0"));
        assert!(!is_unconfined(b"a:unconfined_r:unconfined_t:b (enforce)\n"));
    }
}
