//! Looks through the project for what no pattern can name: files that are secrets by their
//! contents, the targets of protected links, and directories that ignore case.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use sxn_policy::sandbox::Pattern;
use sxn_sandbox::plan::case::{self, Case};
use sxn_sandbox::plan::names::{self, Name, within};
use sxn_sandbox::plan::protections::{Protection, Protections};
use walkdir::{DirEntry, WalkDir};

use super::project::Project;
use crate::commands::secret::kinds;

/// What lies in these has been fetched or built. A command can make no other name count as one.
const SKIPPED: [&str; 9] = [
    ".git",
    ".venv",
    "__pycache__",
    "build",
    "dist",
    "node_modules",
    "site-packages",
    "target",
    "vendor",
];
/// Keys in these are for tests.
const FOR_TESTS: [&str; 8] =
    ["__tests__", "examples", "fixtures", "spec", "t", "test", "testdata", "tests"];
/// Only files with one of these extensions, or none, are read.
#[rustfmt::skip]
const EXTENSIONS: [&str; 17] = [
    "asc", "bak", "cfg", "conf", "config", "ini", "jks", "json", "key", "p12", "p8", "pem", "pfx", "ppk",
    "txt", "yaml", "yml",
];

fn is_one_of(name: &OsStr, all: &[&str]) -> bool {
    name.to_str().is_some_and(|name| all.contains(&name))
}

fn may_be_secret(entry: &DirEntry, project: &Project) -> bool {
    let path = entry.path();
    let mut above = path.strip_prefix(&project.root).unwrap_or(path).iter();
    entry.file_type().is_file()
        && path.extension().is_none_or(|extension| is_one_of(extension, &EXTENSIONS))
        && !above.any(|name| is_one_of(name, &FOR_TESTS))
}

/// A file that cannot be read counts as one, since the command could change its mode.
fn is_secret(path: &Path) -> bool {
    let read = || {
        let how = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = std::fs::File::from(rustix::fs::open(path, how, Mode::empty())?);
        let mut head = Vec::with_capacity(4096);
        if file.metadata()?.len() <= kinds::HEAD_BYTES {
            file.take(kinds::HEAD_BYTES).read_to_end(&mut head)?;
        }
        Ok::<_, std::io::Error>(head)
    };
    // Documents and scripts show examples of secrets.
    let is_script = |head: &[u8]| head.starts_with(b"#!");
    read().map_or(true, |head| {
        !is_script(&head) && kinds::of_file(path, &head).is_some_and(kinds::is_credential)
    })
}

#[derive(Default)]
pub struct Scan {
    /// Paths that need a protection, and have none yet.
    pub found: Vec<(Protection, PathBuf)>,
    /// The files that read in disguise.
    pub secrets: Vec<PathBuf>,
    /// The topmost directories that ignore case.
    pub ignoring_case: Vec<Name>,
    /// Directories in those that also answer to the name of one for dependencies.
    pub respelled: Vec<Name>,
}

/// Where the project holds files that programs take their settings from, as a repository of
/// dotfiles does.
fn linked_from_home(project: &Project) -> Vec<PathBuf> {
    let directories = ["", ".ssh", ".config"].map(|name| project.home.join(name));
    let entries = directories
        .iter()
        .flat_map(|directory| directory.read_dir().into_iter().flatten().flatten());
    let links = entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()))
        .map(|entry| entry.path());
    let is_hidden = |link: &PathBuf| {
        link.strip_prefix(&project.home)
            .is_ok_and(|rest| rest.as_os_str().as_bytes().starts_with(b"."))
    };
    let targets = links.filter(is_hidden).filter_map(|link| link.canonicalize().ok());
    targets.filter(|target| project.has(target) && *target != project.root).collect()
}

/// Whether only its spelling keeps a directory such as `Vendor` from being among `dependencies`.
fn is_respelled(name: &[u8], dependencies: &[Pattern]) -> bool {
    let above = names::split(name).0;
    let folded = [above, &Case::Ignored.name(&name[above.len()..])].concat();
    let is_among = |name: &[u8]| dependencies.iter().any(|pattern| pattern.matches(name));
    is_among(&folded) && !is_among(name)
}

pub fn scan(project: &Project, known: &Protections, dependencies: &[Pattern]) -> Scan {
    let mut found: Vec<_> =
        linked_from_home(project).into_iter().map(|path| (Protection::Guard, path)).collect();
    let mut secrets = Vec::new();
    let mut ignoring_case: Vec<Name> = Vec::new();
    let mut respelled = Vec::new();
    let mut entries = WalkDir::new(&project.root).into_iter();
    while let Some(entry) = entries.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => {
                found.extend(error.path().map(|path| (Protection::Shadow, path.to_owned())));
                continue;
            }
        };
        let name = entry.path().as_os_str().as_bytes();
        let is_skipped = entry.depth() != 0 && is_one_of(entry.file_name(), &SKIPPED);
        if entry.file_type().is_dir() {
            let ignores_case = ignoring_case.last().is_some_and(|top| within(name, top).is_some());
            if ignores_case && is_respelled(name, dependencies) {
                respelled.push(name.to_vec());
            }
            if !ignores_case && case::probe(name) == Some(Case::Ignored) {
                ignoring_case.push(name.to_vec());
            }
            if is_skipped {
                entries.skip_current_dir();
            }
        } else if is_skipped {
            continue;
        } else if entry.path_is_symlink() {
            let is_guarded = !known.taken(name).is_empty();
            let protection = known.disguise(name).or(is_guarded.then_some(Protection::Guard));
            let target = protection.and_then(|_| entry.path().canonicalize().ok());
            found.extend(protection.zip(target.filter(|target| !project.root.starts_with(target))));
        } else if entry.file_type().is_file() && known.disguise(name).is_some() {
            secrets.push(entry.into_path());
        } else if may_be_secret(&entry, project) && is_secret(entry.path()) {
            secrets.push(entry.path().to_owned());
            found.push((Protection::Shadow, entry.into_path()));
        }
    }
    Scan { found, secrets, ignoring_case, respelled }
}
