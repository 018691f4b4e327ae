//! What sxn needs from the machine, and the fix for each lack.

use std::fs;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::utsname::uname;
use serde::Serialize;
use sxn_common::hooks;

use crate::btf::{self, Btf};

const SECURITYFS: &str = "/sys/kernel/security";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Worth fixing, but sxn runs all the same.
    Warning,
    Failure,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub level: Level,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    pub fn ok(name: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { name: name.into(), level: Level::Ok, detail: detail.into(), fix: None }
    }

    pub fn warning(
        name: impl Into<String>,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { level: Level::Warning, fix: Some(fix.into()), ..Self::ok(name, detail) }
    }

    pub fn failure(
        name: impl Into<String>,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { level: Level::Failure, ..Self::warning(name, detail, fix) }
    }
}

/// The checks that decide whether the programs can run, and those of what only call rules need.
pub fn kernel() -> Vec<Check> {
    let bytes = fs::read(btf::PATH).map_err(anyhow::Error::from);
    let parsed = bytes.as_ref().map_err(|error| error.to_string());
    match parsed.and_then(|bytes| Btf::parse(bytes).map_err(|error| error.to_string())) {
        Ok(btf) => {
            let mut checks = vec![fields(&btf), lsm_list()];
            checks.extend(hooks::RACES.iter().map(|hook| self::hook(&btf, hook)));
            checks.extend([call_hooks(&btf), hashing(&btf), override_helper(&btf), preemption()]);
            checks
        }
        Err(error) => {
            let detail = format!("cannot read the kernel's BTF at {}: {error}", btf::PATH);
            let fix = "boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, as Debian's are, with /sys mounted";
            vec![Check::failure("btf", detail, fix), lsm_list()]
        }
    }
}

fn fields(btf: &Btf) -> Check {
    match btf.offsets() {
        Ok(offsets) => {
            Check::ok("btf", format!("describes all {} fields that sxn reads", offsets.len()))
        }
        Err(error) => Check::failure(
            "btf",
            error.to_string(),
            "boot an x86-64 kernel, 6.1 or later, with CONFIG_BPF_LSM=y",
        ),
    }
}

fn hook(btf: &Btf, hook: &hooks::Hook) -> Check {
    let name = format!("hook {}", hook.target);
    match btf.has(hook) {
        Ok(true) => Check::ok(name, "present"),
        Ok(false) => Check::ok(name, "absent, and not needed on this kernel"),
        Err(error) if hook.attachment == hooks::Attachment::Lsm => {
            let fix = "boot a kernel with CONFIG_BPF_LSM=y, CONFIG_SECURITY_PATH=y and CONFIG_SECURITY_NETWORK=y";
            Check::failure(name, error.to_string(), fix)
        }
        Err(error) => {
            let fix = "boot a kernel whose compiler left this function whole, such as Debian's 6.1 or 6.12";
            Check::failure(name, error.to_string(), fix)
        }
    }
}

fn call_hooks(btf: &Btf) -> Check {
    use hooks::{CALLS, MACHINES, ORDER, PATHS, RECORDER, SITES};
    let mut all = [CALLS, SITES, ORDER, MACHINES, PATHS, RECORDER].into_iter().flatten();
    match all.try_for_each(|hook| btf.has(hook).map(drop)) {
        Ok(()) => Check::ok("call hooks", "present"),
        Err(error) => Check::warning(
            "call hooks",
            format!("{error}, so it can neither record calls nor enforce call rules"),
            "boot a kernel with CONFIG_FTRACE_SYSCALLS=y and CONFIG_CGROUPS=y",
        ),
    }
}

fn hashing(btf: &Btf) -> Check {
    if btf.parameters("ima_collect_measurement").is_some() {
        return Check::ok("file hashing", "IMA is there to hash the objects of call profiles");
    }
    Check::warning(
        "file hashing",
        "the kernel cannot hash files, so every call profile will count as stale",
        "boot a kernel with CONFIG_IMA=y and CONFIG_IMA_DEFAULT_HASH_SHA256=y",
    )
}

const OVERRIDE_HELPER: &str = "override helper";

fn override_helper(btf: &Btf) -> Check {
    if btf.can_override() {
        return Check::ok(OVERRIDE_HELPER, "bpf_override_return is available");
    }
    Check::warning(
        OVERRIDE_HELPER,
        "bpf_override_return is not available, so a forbidden call that no LSM hook sees still runs, \
         and its process is killed",
        "boot a kernel with CONFIG_BPF_KPROBE_OVERRIDE=y, or add the filter from `sxnctl profile export`",
    )
}

/// On 6.1, while one task is preempted inside its storage, no other on that CPU gets at its own.
fn preemption() -> Check {
    let is_6_1 = uname().is_ok_and(|name| name.release().as_encoded_bytes().starts_with(b"6.1."));
    if !(is_6_1 && crate::preemption::is_full() == Some(true)) {
        return Check::ok("preemption", "no sign of a fully preemptible 6.1");
    }
    Check::warning(
        "preemption",
        "on a fully preemptible 6.1, hooks are blind for moments under load: some attacks then pass, \
         and under a policy for secrets some honest calls fail",
        "boot a later kernel, or a PREEMPT_DYNAMIC one with preempt=voluntary",
    )
}

/// Without `bpf` in this list, LSM programs attach without an error and never run.
fn lsm_list() -> Check {
    let path = Path::new(SECURITYFS).join("lsm");
    if !path.exists() {
        // Fails for anyone but root, and the read below then says so.
        let _ = mount(
            Some("securityfs"),
            SECURITYFS,
            Some("securityfs"),
            MsFlags::empty(),
            None::<&str>,
        );
    }
    match fs::read_to_string(&path) {
        Ok(list) if list.trim().split(',').any(|module| module == "bpf") => {
            Check::ok("lsm", list.trim())
        }
        Ok(list) => {
            let mut wanted: Vec<_> =
                list.trim().split(',').filter(|name| *name != "capability").collect();
            wanted.push("bpf");
            let fix = format!(
                "add lsm={} to the kernel's command line (GRUB_CMDLINE_LINUX in /etc/default/grub, then update-grub) and reboot",
                wanted.join(",")
            );
            Check::failure(
                "lsm",
                format!("bpf is not among the active security modules ({})", list.trim()),
                fix,
            )
        }
        Err(error) => {
            let fix = format!("mount -t securityfs securityfs {SECURITYFS}");
            Check::warning("lsm", format!("cannot read {}: {error}", path.display()), fix)
        }
    }
}

/// The kernel's own defences, which work alongside sxn and before it starts.
pub fn sysctls() -> Vec<Check> {
    let check = |(name, wanted): (&str, u32)| {
        let setting = format!("fs.protected_{name}");
        match fs::read_to_string(format!("/proc/sys/fs/protected_{name}")) {
            Ok(value) if value.trim() != "0" => Check::ok(setting, value.trim()),
            Ok(_) => {
                let fix = format!("sysctl -w {setting}={wanted}, and keep it in /etc/sysctl.d");
                Check::warning(setting, "is off", fix)
            }
            Err(error) => {
                Check::warning(setting, format!("cannot be read: {error}"), "run this as root")
            }
        }
    };
    [("symlinks", 1), ("hardlinks", 1), ("fifos", 1), ("regular", 2)].map(check).into()
}
