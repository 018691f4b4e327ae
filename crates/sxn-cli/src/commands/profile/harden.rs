use std::path::Path;

use anyhow::{Context as _, Result, bail};
use serde_json::json;
use sxn_api::CONFIG_DIR;
use sxn_api::methods::{GetStatus, LoadPolicies, PolicyText};
use sxn_api::text::{printable, shown};
use sxn_common::limits::POLICY_NAME_BYTES;
use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::Calls;
use sxn_policy::signers;
use sxn_profile::Draft;
use sxn_profile::analysis::{Files, analyze};
use sxn_profile::elf::root::Root;

use super::unit::{self, Service};
use crate::context::{Context, require_root};
use crate::files::Output;
use crate::output::{self, FAINT, counted};

/// The calls that attackers like best, of which the summary names those that are refused.
const NOTABLE: [&str; 14] = [
    "execve",
    "ptrace",
    "mount",
    "bpf",
    "unshare",
    "setns",
    "chroot",
    "setuid",
    "init_module",
    "kexec_load",
    "userfaultfd",
    "perf_event_open",
    "keyctl",
    "io_uring_setup",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A service that is running; ".service" may be left out
    unit: String,
}

fn policy_name(unit: &str) -> String {
    let stem = unit.strip_suffix(".service").unwrap_or(unit);
    let plain = |c: char| if c.is_ascii_alphanumeric() || "._-+@".contains(c) { c } else { '_' };
    format!("calls-{stem}").chars().map(plain).take(POLICY_NAME_BYTES - 1).collect()
}

fn draft(service: &Service, root: &Root) -> Result<Draft> {
    let seen = service.files.iter().cloned().collect();
    let files = Files { programs: service.programs.clone(), modules: Vec::new(), seen };
    let mut draft = analyze(root, &files, &Meta::default())?;
    draft.units = service.units.clone();
    Ok(draft)
}

fn summarise(service: &Service, name: &str, calls: &Calls, mode: &str) -> Result<()> {
    let allowed = calls.listed();
    let all = sxn_syscalls::all().len();
    let sites = calls.objects.iter().map(|object| object.sites.len() as u64).sum();
    let programs: Vec<_> = service.programs.iter().map(shown).collect();
    let refused = NOTABLE.into_iter().filter(|name| allowed.iter().all(|call| call.name != *name));
    let refused: Vec<_> = refused.collect();
    say!("{} is hardened, by the policy {name}", printable(&service.name));
    say!("  programs  {}", programs.join(", "));
    say!("  allowed   {} of {all} calls, at {}", allowed.len(), counted(sites, "site"));
    say!("  refused   all other calls, {} among them", refused.join(", "));
    say!("            and any call from injected code");
    say!(
        "{FAINT}It follows updates by itself. To take it back: sxnctl policy remove {name}{FAINT:#}"
    );
    if mode != "enforce" {
        output::warn(&format!("sxn is in {mode} mode, so nothing is refused yet"));
    }
    Ok(())
}

pub fn run(arguments: Arguments, context: &Context) -> Result<()> {
    require_root()?;
    let status = context.call(&GetStatus {})?;
    let root = Root::open("/".as_ref())?;
    let service = unit::find(&arguments.unit, &root)?;
    let name = policy_name(&service.name);
    if status.policies.iter().any(|policy| policy.name == name) {
        if context.json {
            return output::json(&json!({ "policy": name, "changed": false }));
        }
        say!(
            "{} is hardened already. To start afresh: sxnctl policy remove {name}",
            printable(&service.name)
        );
        return Ok(());
    }
    let draft = draft(&service, &root)?;
    let text = draft.text();
    if Path::new(CONFIG_DIR).join(signers::FILE).exists() {
        let file = std::path::absolute(format!("{name}.toml"))?;
        Output::create(&file, false)?.fill(&text)?;
        bail!("policies are signed on this machine: sign {}, and load that", shown(&file));
    }
    let policies = vec![PolicyText { name: name.clone(), text, signature: None }];
    let loaded = context
        .change(&LoadPolicies { policies, seconds: None })
        .context("cannot load its profile")?;
    if service.needs_restart {
        output::warn(&format!(
            "{0} runs files from before an update, so calls that its profile lacks are only \
             reported until `systemctl restart {0}`",
            printable(&service.name)
        ));
    }
    if !context.json {
        loaded.warnings.iter().for_each(|warning| output::warn(warning));
        return summarise(&service, &name, &draft.calls, &status.mode);
    }
    let calls: Vec<_> = draft.calls.listed().iter().map(|call| call.name).collect();
    let programs: Vec<_> = service.programs.iter().map(shown).collect();
    output::json(&json!({
        "policy": name, "changed": true, "units": service.units, "programs": programs,
        "calls": calls, "notes": draft.notes, "warnings": loaded.warnings,
    }))
}
