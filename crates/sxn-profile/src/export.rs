//! A profile as a seccomp filter, which stops any call by its number before it starts.

use serde_json::{Value, json};
use sxn_policy::calls::model::{CallSet, Calls};
use sxn_syscalls::{by_name, groups};

/// Whether the calls are the allowed ones, and their names.
fn filter(calls: &Calls) -> (bool, Vec<&'static str>) {
    let names = |calls: CallSet| {
        calls.iter().filter(|call| call.is_named()).map(|call| call.name).collect()
    };
    if !calls.is_closed() {
        return (false, names(calls.denied()));
    }
    // A filter cannot tell the vDSO from other code, and it is in force when the program is
    // started.
    let implied: CallSet = groups::VDSO.iter().filter_map(|name| by_name(name)).collect();
    let mut allowed = &(&calls.listed() | &implied) - &calls.denied();
    allowed.extend(by_name("execve"));
    (true, names(allowed))
}

/// Sentences about the rules that a filter cannot hold.
pub fn omissions(calls: &Calls) -> Vec<String> {
    let watched: Vec<_> = calls.watched().iter().map(|call| call.name).collect();
    let loses_execve = calls.is_closed() && calls.deny.iter().any(|call| call.name == "execve");
    let unnamed = &calls.listed() | &calls.deny;
    let unnamed: Vec<_> =
        unnamed.iter().filter(|call| !call.is_named()).map(|call| call.name).collect();
    let omissions = [
        (
            !unnamed.is_empty(),
            format!("a filter takes only names, so it lacks {}", unnamed.join(", ")),
        ),
        (
            !watched.is_empty(),
            format!(
                "a filter has only numbers, so it lacks the other rules for {}",
                watched.join(", ")
            ),
        ),
        (loses_execve, "it allows execve, without which the program could not be started".into()),
    ];
    omissions.into_iter().filter(|(applies, _)| *applies).map(|(_, sentence)| sentence).collect()
}

/// A drop-in for a service.
pub fn systemd(calls: &Calls) -> String {
    let (allows, names) = filter(calls);
    let line = |names: &[&str]| {
        format!("SystemCallFilter={}{}\n", if allows { "" } else { "~" }, names.join(" "))
    };
    let lines: String = names.chunks(8).map(line).collect();
    format!("[Service]\nSystemCallArchitectures=native\nSystemCallErrorNumber=EPERM\n{lines}")
}

/// The `linux.seccomp` object of an OCI runtime's configuration, which Docker and Podman take too.
pub fn oci(calls: &Calls) -> Value {
    const EPERM: u32 = 1;
    let (allows, names) = filter(calls);
    let architectures = ["SCMP_ARCH_X86_64"];
    if allows {
        let rule = json!({ "names": names, "action": "SCMP_ACT_ALLOW" });
        json!({ "defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": EPERM, "architectures": architectures, "syscalls": [rule] })
    } else {
        let rules = (!names.is_empty())
            .then(|| json!({ "names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": EPERM }));
        json!({ "defaultAction": "SCMP_ACT_ALLOW", "architectures": architectures, "syscalls": rules.as_slice() })
    }
}
