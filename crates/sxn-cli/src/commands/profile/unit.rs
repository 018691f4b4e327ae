//! Finds the programs of a running service.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sxn_api::text::printable;
use sxn_proc::Fields;
use sxn_profile::elf::root::{Root, from_bytes};
use sxn_profile::running::{code_of, program_of};

/// What these do is up to a script or a user, and not to the service.
const LEFT_OUT: [&str; 6] = ["systemd-executor", "systemd", "sh", "dash", "bash", "sleep"];

#[derive(Default)]
pub struct Service {
    /// The unit's own name, and not an alias.
    pub name: String,
    /// It, or the units that it stands for.
    pub units: Vec<String>,
    /// The main process's comes first.
    pub programs: Vec<PathBuf>,
    /// The code that they have mapped.
    pub files: BTreeSet<PathBuf>,
    pub needs_restart: bool,
}

fn properties(unit: &str) -> Result<BTreeMap<String, String>> {
    let asked = "--property=Id,LoadState,MainPID,ControlGroup,ConsistsOf";
    let output = Command::new("systemctl").args(["show", asked, "--", unit]).output();
    let output = output.context("cannot run systemctl")?;
    ensure!(output.status.success(), "systemctl: {}", printable(output.stderr.trim_ascii()));
    let text = String::from_utf8_lossy(&output.stdout);
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

fn processes_in(cgroup: &Path) -> Vec<i32> {
    let own = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    let mut pids: Vec<_> = own.lines().filter_map(|pid| pid.parse().ok()).collect();
    for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            pids.extend(processes_in(&entry.path()));
        }
    }
    pids
}

/// A login and a job each have a user or a session of their own.
fn is_services(pid: i32, main: i32) -> bool {
    let session = |pid: i32| Fields::status(pid).and_then(|status| status.ids("NSsid")).ok();
    sxn_proc::login_of(pid).is_none() && session(pid) == session(main)
}

/// The programs that are named after one and in it, as `sshd-session` is in `sshd`. They need not
/// be running.
fn stages_of(program: &Path, root: &Root) -> Vec<PathBuf> {
    let Some(name) = program.file_name() else { return Vec::new() };
    let prefix = [name.as_encoded_bytes(), b"-"].concat();
    let is_stage = |path: &&Path| {
        path.is_absolute()
            && path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(&prefix))
            && root.elf(path).is_ok_and(|found| found.elf.is_program())
    };
    let Ok(found) = root.elf(program) else { return Vec::new() };
    let paths = found.elf.constant_strings().map(from_bytes).filter(is_stage);
    paths.filter_map(|path| root.resolve(path).ok()).collect()
}

impl Service {
    fn add(&mut self, name: &str, unit: &BTreeMap<String, String>) {
        let Some(cgroup) = unit.get("ControlGroup").filter(|path| !path.is_empty()) else { return };
        let pids = processes_in(format!("/sys/fs/cgroup{cgroup}").as_ref());
        let main =
            unit.get("MainPID").and_then(|pid| pid.parse().ok()).filter(|pid| pids.contains(pid));
        let Some(main) = main.or(pids.first().copied()) else { return };
        let before = self.programs.len();
        for pid in [main].into_iter().chain(pids) {
            let Some(program) = program_of(pid) else { continue };
            let is_own = pid == main || self.programs.contains(&program) || is_services(pid, main);
            if is_own && !LEFT_OUT.iter().any(|name| program.ends_with(name)) {
                self.programs.push(program);
                let code = code_of(pid);
                self.files.extend(code.files);
                self.needs_restart |= code.is_replaced;
            }
        }
        if self.programs.len() != before {
            self.units.push(name.to_owned());
        }
    }
}

pub fn find(unit: &str, root: &Root) -> Result<Service> {
    // `php8.4-fpm` has a dot too.
    let has_type = unit.ends_with(".service") || unit.ends_with(".scope");
    let unit = if has_type { unit.to_owned() } else { format!("{unit}.service") };
    let mut own = properties(&unit)?;
    let is_missing = own.get("LoadState").is_none_or(|state| state == "not-found");
    ensure!(!is_missing, "there is no unit {}", printable(&unit));
    let name = own.remove("Id").unwrap_or(unit);
    let mut service = Service { name: name.clone(), ..Service::default() };
    service.add(&name, &own);
    // Debian's postgresql.service only stands for the units of its clusters.
    if service.programs.is_empty() {
        for part in own.get("ConsistsOf").into_iter().flat_map(|all| all.split_whitespace()) {
            service.add(part, &properties(part)?);
        }
    }
    if service.programs.is_empty() {
        bail!(
            "{} runs no program but a shell, or is not running; start it first",
            printable(&service.name)
        );
    }
    let stages: Vec<_> =
        service.programs.iter().flat_map(|program| stages_of(program, root)).collect();
    service.programs.extend(stages);
    let mut seen = BTreeSet::new();
    service.programs.retain(|program| seen.insert(program.clone()));
    Ok(service)
}
