//! What `/proc` says of a tainted process. None of it waits for a filesystem.

use std::fs;

use sxn_api::event::unit_of;
use sxn_api::secrets::Reader;
use sxn_api::text::{printable, shown};
use sxn_common::NO_USER;
use sxn_proc::Fields;

/// Without its script. `None` once it has ended.
pub fn describe(pid: u32) -> Option<Reader> {
    let exe = shown(fs::read_link(format!("/proc/{pid}/exe")).ok()?);
    let groups = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    let unified = groups.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"0::"));
    let status = Fields::status(pid).ok()?;
    Some(Reader {
        in_container: status.ids("NSpid").ok()?.len() > 1,
        uid: *status.ids("Uid").ok()?.get(1)?,
        exe: exe.trim_end_matches(" (deleted)").into(),
        unit: unit_of(&printable(unified.unwrap_or_default())).map(str::to_owned),
        ..Reader::default()
    })
}

/// Whether it belongs to a login session, or to a user's own job.
pub fn has_login(pid: u32) -> bool {
    let login = fs::read_to_string(format!("/proc/{pid}/loginuid")).unwrap_or_default();
    login.parse().is_ok_and(|uid: u32| uid != NO_USER)
}

pub fn has_network_socket(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.map(|entry| entry.path()).any(|path| {
        let mut protocol = [0; 32];
        fs::read_link(&path).is_ok_and(|name| name.to_string_lossy().starts_with("socket:["))
            && rustix::fs::getxattr(&path, "system.sockprotoname", &mut protocol).is_ok()
            && (protocol.starts_with(b"TCP") || protocol.starts_with(b"UDP"))
    })
}
