//! `secret scan`. It says what kind of secret a file seems to be, and never anything that the file
//! holds.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use nix::libc::{O_NOCTTY, O_NOFOLLOW, O_NONBLOCK};
use serde_json::json;
use sxn_api::methods::ListSecrets;
use sxn_api::text::shown;
use sxn_common::secrets::spread::may_match;
use walkdir::{DirEntry, WalkDir};

use super::kinds::{self, HEAD_BYTES};
use crate::context::{Context, Exit, require_root};
use crate::output::{self, FAINT, counted};

const KERNELS_OWN: [&str; 3] = ["/proc", "/sys", "/dev"];
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Label what is found, as `secret add` does
    #[arg(long)]
    apply: bool,
    /// The policy whose terms it gets
    #[arg(long, value_name = "NAME", requires = "apply")]
    policy: Option<String>,
}

struct Scan {
    /// These are not read, which would taint the scan and its output.
    labelled: HashSet<String>,
    found: Vec<String>,
    files: u64,
    unreadable: u64,
    shown: Option<Instant>,
}

fn head(path: &Path) -> io::Result<Vec<u8>> {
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

impl Scan {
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

    fn report(&mut self, entry: &DirEntry, kind: &str, context: &Context) -> Result<()> {
        let path = shown(entry.path());
        let listed = if entry.file_type().is_dir() { format!("{path}/") } else { path.clone() };
        let is_labelled = self.labelled.contains(&listed);
        let is_strangers =
            !is_labelled && entry.file_type().is_file() && !is_where_it_belongs(entry);
        self.wipe_progress();
        match (context.json, is_labelled, is_strangers) {
            (true, ..) => output::json(
                &json!({ "path": listed, "kind": kind, "labelled": is_labelled, "foreign": is_strangers }),
            )?,
            (_, true, _) => say!("{kind:22}{listed}{FAINT}  (labelled){FAINT:#}"),
            (_, _, true) => say!(
                "{kind:22}{listed}  (not its directory's owner's, so only `secret add` labels it)"
            ),
            _ => say!("{kind:22}{listed}"),
        }
        self.found.extend((!is_labelled && !is_strangers).then_some(path));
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
                kind = if self.labelled.contains(&shown(path)) {
                    Some(kinds::by_name(path).unwrap_or("secret"))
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
    let labelled = match require_root().and_then(|()| context.change(&ListSecrets {})) {
        Err(error) if arguments.apply => return Err(error),
        all => all.unwrap_or_default().secrets.into_iter().map(|one| one.path).collect(),
    };
    let mut scan = Scan {
        labelled,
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
    let outcome = match (arguments.apply, scan.found.is_empty()) {
        (_, true) => "",
        (false, _) => "; --apply labels them",
        (true, _) => {
            label(&scan.found, &arguments.policy, context)?;
            ", and labelled"
        }
    };
    let [files, found] =
        [counted(scan.files, "file"), counted(scan.found.len() as u64, "new secret")];
    output::complain(FAINT, "note", &format!("{files} looked at, {found} found{outcome}"));
    Ok(Exit::Success)
}
