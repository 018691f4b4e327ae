//! Installing and removing the package.

use std::os::unix::fs::MetadataExt;

use super::system::*;
use crate::harness::prelude::*;

pub fn installation() -> Vec<Trial> {
    trials![untouched:
        slow_starts_nothing_when_policy_forbids_it,
        installs_in_audit_mode_and_goes_on_to_enforce,
    ]
}

pub fn removal() -> Vec<Trial> {
    trials![untouched: removal_detaches_and_purge_forgets]
}

pub fn without_lsm() -> Vec<Trial> {
    trials![untouched: slow_installs_on_an_unfit_kernel_and_points_to_doctor]
}

/// sxn's BPF links in the kernel. Those of systemd are at cgroups, or at one LSM hook.
pub fn links() -> usize {
    let list = |what| -> Vec<serde_json::Value> {
        serde_json::from_str(&must(&format!("bpftool --json {what} list"))).unwrap()
    };
    let mut programs = list("prog");
    let is_systemds = |name: &str| {
        name.starts_with("sd_") || ["restrict_filesystems", "sysctl_monitor"].contains(&name)
    };
    programs.retain(|program| !program["name"].as_str().is_some_and(is_systemds));
    let is_own =
        |link: &&serde_json::Value| programs.iter().any(|program| program["id"] == link["prog_id"]);
    list("link").iter().filter(is_own).count()
}

fn slow_starts_nothing_when_policy_forbids_it() {
    file("/usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", ROOT, 0o755);
    let said = must(&format!("trap 'rm /usr/sbin/policy-rc.d' EXIT; dpkg --install {PACKAGE}"));
    assert!(said.contains("systemctl start sxn"), "{said}");
    assert_eq!(property("sxn", "UnitFileState"), "enabled");
    assert_eq!(property("sxn", "ActiveState"), "inactive");
    assert_eq!(links(), 0);
    must("dpkg --purge sxn");
}

fn installs_in_audit_mode_and_goes_on_to_enforce() {
    assert!(!is_installed() && simple_attack());

    let said = must(&format!("dpkg --install {PACKAGE}"));
    for advice in ["audit mode", "sxnctl status", "sxnctl report", "systemctl reload sxn"] {
        assert!(said.contains(advice), "{said}{}", must("journalctl -u sxn"));
    }
    assert_eq!(must("dpkg --verify sxn; ls /etc/sxn/policy.d"), "");
    must("getent group sxn; sxnctl policy check /usr/share/doc/sxn/examples/*.toml");
    assert_eq!(metadata("/var/lib/sxn").mode() & 0o777, 0o700);
    sxnctl("status").exits(0).says("audit");
    assert_eq!(sxnd::status().warnings, [""; 0]);
    assert_eq!(links() as u64, sxnd::status().protections[0].hooks);
    let events = Events::from_now();
    assert!(simple_attack());
    assert_eq!(events.only().would.as_deref(), Some("denied"));
    sxnctl("report").exits(0).says("symlink");

    edit_configuration(r#"s/^mode = .*/mode = "enforce"/"#);
    enter_stage();
    plant("etc/config", "home/bait");
    assert!(!sh(ROOT, "sh -c 'echo harm > home/bait' hunter2"));
    assert!(!config_changed());
    let wanted = format!("SXN_RULE=symlink SXN_ACTION=denied SXN_PATH={}", full("home/bait"));
    let entries = || must(&format!("journalctl --quiet --output=export {wanted}"));
    eventually("the denial is in the journal", || !entries().is_empty());
    assert!(entries().contains("SXN_CULPRIT=mallory\n"), "{}", entries());
    sxnctl("tail --no-follow --json").exits(0).says("hunter2");
    assert!(!must("journalctl --output=export SYSLOG_IDENTIFIER=sxnd").contains("hunter2"));
}

fn removal_detaches_and_purge_forgets() {
    assert!(!simple_attack() && links() != 0);
    must("dpkg --remove sxn");
    assert_eq!(links(), 0);
    assert!(simple_attack() && !exists("/sys/fs/bpf/sxn") && !sh(ROOT, "pgrep -x sxnd"));
    assert!(exists(sxnd::CONFIG) && exists("/var/lib/sxn/events.db"));

    // Earlier tests may have left policies, which are the administrator's to remove.
    must("rm -f /etc/sxn/policy.d/*; dpkg --purge sxn");
    assert_eq!(must("find /etc /var/lib /var/log /run/sxn* -name '*sxn*' || true"), "");
}

fn slow_installs_on_an_unfit_kernel_and_points_to_doctor() {
    let said = must(&format!("dpkg --purge sxn; dpkg --install {PACKAGE}"));
    assert!(said.contains("sxnctl doctor") && !said.contains("audit mode"), "{said}");
    sxnctl("doctor").exits(4).says("add lsm=");
    // Not "activating", as it would be between tries.
    assert_eq!(property("sxn", "ActiveState"), "failed");
    assert_eq!(links(), 0);
    must("dpkg --purge sxn");
}
