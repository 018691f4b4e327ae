//! `secret scan`. It says what kind of secret a file seems to be, and never anything that the file
//! holds.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use nix::libc::{O_NOCTTY, O_NOFOLLOW, O_NONBLOCK};
use serde_json::json;
use sxn_api::methods::ListSecrets;
use sxn_api::secrets::Secret;
use sxn_api::text::shown;
use sxn_common::secrets::spread::may_match;
use walkdir::{DirEntry, WalkDir};

use super::kinds::{self, HEAD_BYTES};
use super::plan::Plan;
use super::terms;
use crate::context::{Context, Exit, require_root};
use crate::output::{self, FAINT, counted};

const KERNELS_OWN: [&str; 3] = ["/proc", "/sys", "/dev"];
const DERIVED: &str = "derived";
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Label what is found, under policies that trust its rightful readers
    #[arg(long)]
    apply: bool,
    /// Give all of it the terms of this policy, and trust nobody else
    #[arg(long, value_name = "NAME", requires = "apply")]
    policy: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    New,
    Labelled,
    /// A user may have linked it there.
    Foreign,
    Sample,
}

struct Finding {
    path: String,
    /// With a slash after a directory.
    listed: String,
    kind: &'static str,
    state: State,
    /// The one that it has or is to get.
    policy: Option<String>,
}

struct Scan<'a> {
    arguments: &'a Arguments,
    /// By their paths. These are not read, which would taint the scan and its output.
    labelled: HashMap<String, Secret>,
    found: Vec<Finding>,
    files: u64,
    unreadable: u64,
    shown: Option<Instant>,
}

pub fn head(path: &Path) -> io::Result<Vec<u8>> {
    let file =
        File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK | O_NOCTTY).open(path)?;
    let mut head = Vec::new();
    file.take(HEAD_BYTES).read_to_end(&mut head).map(|_| head)
}

/// A user could otherwise have root label a system file, by a hard link with a telling name.
fn is_where_it_belongs(entry: &DirEntry) -> bool {
    let directory = entry.path().parent().and_then(|directory| fs::metadata(directory).ok());
    let facts = entry.metadata().ok().zip(directory);
    facts.is_some_and(|(file, directory)| {
        may_match(file.uid(), file.nlink() as u32, directory.uid(), directory.mode())
    })
}

impl Scan<'_> {
    fn progress(&mut self) {
        if let Some(shown) = self.shown.as_mut().filter(|shown| shown.elapsed() >= PAUSE) {
            *shown = Instant::now();
            _ = write!(
                io::stderr(),
                "\r\x1b[K{} looked at, {} found",
                counted(self.files, "file"),
                self.found.len()
            );
        }
    }

    fn wipe_progress(&self) {
        _ = self.shown.map(|_| write!(io::stderr(), "\r\x1b[K"));
    }

    fn report(&mut self, entry: &DirEntry, kind: &'static str, context: &Context) -> Result<()> {
        let path = shown(entry.path());
        let listed = if entry.file_type().is_dir() { format!("{path}/") } else { path.clone() };
        // A copy of a secret that is one by its name too becomes one, so that its readers are trusted.
        let known = self.labelled.get(&listed).filter(|known| known.source != DERIVED);
        let (state, policy) = if let Some(known) = known {
            (State::Labelled, known.policies.first().cloned())
        } else if entry.file_type().is_file() && !is_where_it_belongs(entry) {
            (State::Foreign, None)
        } else if kinds::is_sample(&path) {
            (State::Sample, None)
        } else {
            let usual = || kinds::policy_for(kind, &path).to_owned();
            (State::New, Some(self.arguments.policy.clone().unwrap_or_else(usual)))
        };
        self.wipe_progress();
        match state {
            _ if context.json => {}
            State::New => say!("{kind:22}{listed}"),
            State::Labelled => say!("{kind:22}{listed}{FAINT}  (labelled){FAINT:#}"),
            State::Foreign => {
                say!(
                    "{kind:22}{listed}  (a user may have linked it here, so only `secret add` labels it)"
                );
            }
            State::Sample => {
                say!("{kind:22}{listed}  (likely a public sample, so only `secret add` labels it)");
            }
        }
        self.found.push(Finding { path, listed, kind, state, policy });
        Ok(())
    }

    /// The paths of the findings that `counts`, by their policy.
    fn by_policy(&self, counts: impl Fn(&Finding, &str) -> bool) -> BTreeMap<String, Vec<String>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for finding in &self.found {
            if let Some(policy) = finding.policy.as_ref().filter(|policy| counts(finding, policy)) {
                all.entry(policy.clone()).or_default().push(finding.path.clone());
            }
        }
        all
    }

    fn print_json(&self, plan: &Plan) -> Result<()> {
        for Finding { listed, kind, state, policy, .. } in &self.found {
            let part = policy.as_ref().and_then(|policy| plan.0.get(policy));
            output::json(&json!({
                "path": listed,
                "kind": kind,
                "labelled": *state == State::Labelled,
                "foreign": *state == State::Foreign,
                "sample": *state == State::Sample,
                "policy": policy,
                "on_read": part.map(|part| part.on_read.word()),
                "trusted": part.map(|part| part.terms.trusted()),
            }))?;
        }
        Ok(())
    }

    fn directory(&mut self, top: &Path, context: &Context) -> Result<()> {
        let is_wanted = |entry: &DirEntry| {
            entry.depth() == 0 || !KERNELS_OWN.iter().any(|own| entry.path() == Path::new(own))
        };
        let mut entries = WalkDir::new(top).sort_by_file_name().into_iter().filter_entry(is_wanted);
        while let Some(entry) = entries.next() {
            let Ok(entry) = entry.inspect_err(|_| self.unreadable += 1) else { continue };
            let path = entry.path();
            let mut kind = None;
            if entry.file_type().is_dir() {
                kind = kinds::of_directory(path).inspect(|_| entries.skip_current_dir());
            } else if entry.file_type().is_file() {
                self.files += 1;
                kind = if let Some(known) = self.labelled.get(&shown(path)) {
                    kinds::of_labelled(path).or((known.source != DERIVED).then_some("secret"))
                } else {
                    head(path)
                        .inspect_err(|_| self.unreadable += 1)
                        .map_or(kinds::by_name(path), |head| kinds::of_file(path, &head))
                };
            }
            kind.map_or(Ok(()), |kind| self.report(&entry, kind, context))?;
            self.progress();
        }
        Ok(())
    }
}

/// A path that cannot be added, or has gone since, keeps no other from its label.
fn label(paths: &[String], policy: &Option<String>, context: &Context) -> Result<()> {
    match (super::add(paths, policy, context), paths) {
        (Ok(done), _) => {
            done.warnings.iter().for_each(|warning| output::warn(warning));
            Ok(())
        }
        (Err(error), [path]) => Err(error.context(format!("cannot label {path}"))),
        (Err(_), _) => {
            let (first, second) = paths.split_at(paths.len() / 2);
            let outcome = label(first, policy, context);
            label(second, policy, context).and(outcome)
        }
    }
}

pub fn run(arguments: &Arguments, context: &Context) -> Result<Exit> {
    let find = |directory: &PathBuf| {
        directory.canonicalize().with_context(|| format!("cannot find {}", shown(directory)))
    };
    let mut directories = arguments.directories.iter().map(find).collect::<Result<Vec<_>>>()?;
    directories.sort();
    directories.dedup_by(|later, earlier| later.starts_with(earlier));
    if arguments.apply {
        require_root()?;
    }
    let secrets = match context.change(&ListSecrets {}) {
        Err(error) if arguments.apply => return Err(error),
        all => all.unwrap_or_default().secrets,
    };
    let mut scan = Scan {
        arguments,
        labelled: secrets.into_iter().map(|one| (one.path.clone(), one)).collect(),
        found: Vec::new(),
        files: 0,
        unreadable: 0,
        shown: io::stderr().is_terminal().then(Instant::now),
    };
    directories.iter().try_for_each(|directory| scan.directory(directory, context))?;
    scan.wipe_progress();
    if scan.unreadable != 0 {
        output::warn(&format!(
            "{} of the files and directories could not be read",
            scan.unreadable
        ));
    }
    let planned =
        scan.by_policy(|_, policy| arguments.policy.is_none() && terms::is_scans_own(policy));
    let plan = Plan::new(&planned, &scan.labelled.keys().cloned().collect(), context)?;
    if context.json { scan.print_json(&plan) } else { plan.show() }?;

    let new = scan.by_policy(|finding, _| finding.state == State::New);
    if arguments.apply {
        plan.load(context)?;
        let mut outcome = Ok(());
        for (policy, paths) in &new {
            outcome = outcome.and(label(paths, &Some(policy.clone()), context));
        }
        outcome?;
    }
    let outcome = match (arguments.apply, new.is_empty()) {
        (_, true) => "",
        (false, _) => "; --apply labels them",
        (true, _) => ", and labelled",
    };
    let files = counted(scan.files, "file");
    let found = counted(new.values().flatten().count() as u64, "new secret");
    output::complain(FAINT, "note", &format!("{files} looked at, {found} found{outcome}"));
    Ok(Exit::Success)
}
