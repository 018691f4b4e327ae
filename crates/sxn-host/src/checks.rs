//! What sxn needs from the machine, and the fix for each lack.

use std::fs;

use serde::Serialize;
use sxn_common::component::Component;
use sxn_common::hooks::{self, Attachment, Hook};
use sxn_common::layout::Field;

use crate::btf::{self, Btf, Files};
use crate::lsm::{self, Modules};
use crate::release::{self, Series};
use crate::support::{Cost, Support};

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

/// Everything about the running kernel.
pub fn kernel() -> Vec<Check> {
    let described = Files::of_running_kernel().and_then(|files| Ok(features(&files.parse()?)));
    let mut checks = vec![version(), lsm_list()];
    checks.extend(described.unwrap_or_else(|error| vec![unreadable_btf(error)]));
    checks.extend(landlock_is_active());
    checks.push(preemption());
    checks
}

/// What the BTF of any kernel tells.
pub fn features(btf: &Btf) -> Vec<Check> {
    let support = Support::of(btf, true);
    let mut checks = vec![fields(&support)];
    checks.extend(hooks::RACES.iter().map(|hook| race_hook(&support, *hook)));
    checks.extend([
        protection(&support, "call hooks", &[Component::Calls, Component::Recorder]),
        protection(&support, "secret hooks", &[Component::Secrets]),
        protection(&support, "transaction hooks", &[Component::Tx]),
        landlock(btf),
        hashing(btf),
        override_helper(btf),
    ]);
    checks
}

pub fn unreadable_btf(error: anyhow::Error) -> Check {
    let detail = format!("cannot read the kernel's BTF at {}: {error:#}", btf::PATH);
    let fix =
        "boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, as Debian's are, with /sys mounted";
    Check::failure("btf", detail, fix)
}

/// The fix for what only another kernel, or another sxn, can mend.
pub fn tested_kernel() -> String {
    format!("update sxn, or boot Linux {} to {}", release::OLDEST_TESTED, release::NEWEST_TESTED)
}

fn version() -> Check {
    let name = release::name();
    match Series::of(&name) {
        Some(series) if series > release::NEWEST_TESTED => Check::warning(
            "kernel",
            format!(
                "Linux {name} is newer than {}, the newest that sxn is tested on. \
                 It may have new ways to do what sxn guards",
                release::NEWEST_TESTED
            ),
            tested_kernel(),
        ),
        Some(series) if series < release::OLDEST_TESTED => Check::warning(
            "kernel",
            format!(
                "Linux {name} is older than {}, the oldest that sxn is tested on",
                release::OLDEST_TESTED
            ),
            tested_kernel(),
        ),
        _ => Check::ok("kernel", format!("Linux {name}")),
    }
}

fn fields(support: &Support) -> Check {
    let missing: Vec<Field> = support.missing_fields().collect();
    if missing.is_empty() {
        return Check::ok(
            "btf",
            format!("describes all {} fields that sxn reads", Field::ALL.len()),
        );
    }
    let names: Vec<_> = missing.iter().map(|field| field.sources()[0]).collect();
    let detail = format!("this kernel has no {}", names.join(", "));
    if missing.iter().any(|field| field.users().contains(&Component::Races)) {
        return Check::failure(
            "btf",
            format!("{detail}, so the race rules cannot run"),
            tested_kernel(),
        );
    }
    Check::warning("btf", detail, tested_kernel())
}

fn race_hook(support: &Support, hook: Hook) -> Check {
    let name = format!("hook {}", hook.target);
    let gap = match support.resolve(Component::Races, hook) {
        Ok(Some(found)) if found.target == hook.target => return Check::ok(name, "present"),
        Ok(Some(found)) => return Check::ok(name, format!("{} stands in for it", found.target)),
        Ok(None) => return Check::ok(name, "absent, and not needed on this kernel"),
        Err(gap) => gap,
    };
    let fix = match hook.attachment {
        Attachment::Lsm => {
            "boot a kernel with CONFIG_BPF_LSM=y, CONFIG_SECURITY_PATH=y and CONFIG_SECURITY_NETWORK=y".into()
        }
        _ => tested_kernel(),
    };
    match gap.cost {
        Cost::Speed => Check::warning(name, gap.to_string(), fix),
        Cost::Part(_) | Cost::Whole => Check::failure(name, gap.to_string(), fix),
    }
}

/// A protection that is off until a policy or a command asks for it.
fn protection(support: &Support, name: &str, components: &[Component]) -> Check {
    let gaps = components.iter().flat_map(|component| support.gaps(*component));
    let gaps: Vec<_> = gaps.map(|gap| gap.to_string()).collect();
    if gaps.is_empty() {
        return Check::ok(name, "present");
    }
    Check::warning(name, gaps.join("; "), tested_kernel())
}

fn landlock(btf: &Btf) -> Check {
    if btf.functions("landlock_").next().is_some() {
        return Check::ok("landlock", "present");
    }
    let detail = "this kernel has no Landlock, so no sandbox can run";
    Check::warning("landlock", detail, "boot a kernel with CONFIG_SECURITY_LANDLOCK=y")
}

fn landlock_is_active() -> Option<Check> {
    let modules = Modules::active().ok()?;
    let detail = "landlock is not among the active security modules, so no sandbox can run";
    let fix = "add landlock to lsm= on the kernel's command line, and reboot";
    (!modules.has("landlock")).then(|| Check::warning("sandbox", detail, fix))
}

fn hashing(btf: &Btf) -> Check {
    let detail = match btf.parameters("ima_collect_measurement") {
        Some(_) => "IMA hashes the objects of call profiles if it uses SHA-256, and sxnd otherwise",
        None => "sxnd hashes the objects of call profiles, since there is no IMA",
    };
    Check::ok("file hashing", detail)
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
    let is_6_1 = Series::running() == Some(Series(6, 1));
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
pub fn lsm_list() -> Check {
    match Modules::active() {
        Ok(modules) if modules.has("bpf") => Check::ok("lsm", modules.to_string()),
        Ok(modules) => Check::failure(
            "lsm",
            format!("bpf is not among the active security modules ({modules})"),
            format!(
                "add {} to the kernel's command line, as `sxnctl doctor --fix` does, and reboot",
                modules.argument_with_bpf()
            ),
        ),
        Err(error) => {
            let fix = format!("mount -t securityfs securityfs {}", lsm::SECURITYFS);
            Check::warning("lsm", format!("{error:#}"), fix)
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
