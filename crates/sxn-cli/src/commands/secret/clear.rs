//! `sxnctl secret clear`, and the names by which the daemon knows a user's files.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sxn_api::methods::{Changes, ClearSecret, ClearTrees, ListSecrets};
use sxn_api::text::unescape;
use walkdir::WalkDir;

use super::whole;
use crate::context::{Context, Exit};

/// The paths of one request have about so many bytes at most, which any user may send.
const REQUEST_BYTES: usize = 6 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// For a file whose name is a number, write ./NAME
    #[arg(required = true, value_name = "PATH|PID")]
    subjects: Vec<PathBuf>,
    /// Lift the derived labels of all beneath these directories
    #[arg(short, long)]
    recursive: bool,
}

fn metadata(path: &str) -> std::io::Result<Metadata> {
    fs::symlink_metadata(OsString::from_vec(unescape(path)))
}

/// The listed names of the caller's labelled files that have other names too, by device and inode.
fn linked_files(context: &Context) -> Result<HashMap<(u64, u64), String>> {
    let mut all = HashMap::new();
    for secret in context.change(&ListSecrets {})?.secrets {
        if let Some(file) = metadata(&secret.path).ok().filter(|file| file.nlink() > 1) {
            all.insert((file.dev(), file.ino()), secret.path);
        }
    }
    Ok(all)
}

/// As a path or a pid. The daemon looks up no path of an ordinary user's, so theirs is the one that
/// it lists.
pub fn subject(typed: &Path, context: &Context) -> Result<(Option<String>, Option<u32>)> {
    if let Some(pid) = typed.to_str().and_then(|text| text.parse().ok()) {
        return Ok((None, Some(pid)));
    }
    let mut path = whole(typed)?;
    let user = nix::unistd::geteuid();
    if !user.is_root() {
        let file = metadata(&path)?;
        ensure!(file.uid() == user.as_raw(), "permission denied: {path} is not yours");
        if file.nlink() > 1 {
            path = linked_files(context)?.remove(&(file.dev(), file.ino())).unwrap_or(path);
        }
    }
    Ok((Some(path), None))
}

/// The directories, and the other names under which files in them are listed.
fn trees(directories: &[PathBuf], context: &Context) -> Result<Vec<String>> {
    let tops = directories.iter().map(|path| whole(path)).collect::<Result<Vec<_>>>()?;
    let mut outside = linked_files(context)?;
    outside.retain(|_, path| !tops.iter().any(|top| Path::new(path).starts_with(top)));
    let mut paths = tops;
    for entry in directories.iter().flat_map(WalkDir::new).flatten() {
        if outside.is_empty() {
            break;
        }
        if let Ok(file) = entry.metadata() {
            paths.extend(outside.remove(&(file.dev(), file.ino())));
        }
    }
    Ok(paths)
}

pub fn run(Arguments { subjects, recursive }: &Arguments, context: &Context) -> Result<Exit> {
    let mut all = Changes::default();
    if *recursive {
        let paths = trees(subjects, context)?;
        let longest = paths.iter().map(String::len).max().unwrap_or_default();
        for paths in paths.chunks((REQUEST_BYTES / (longest + 3)).max(1)) {
            all.changes.extend(context.change(&ClearTrees { paths: paths.into() })?.changes);
        }
        return context.show(&all);
    }
    for typed in subjects {
        let (path, pid) = subject(typed, context)?;
        ensure!(
            pid.is_some() || !typed.is_dir(),
            "{} is a directory: -r clears all beneath it",
            whole(typed)?
        );
        all.changes.extend(context.change(&ClearSecret { path, pid })?.changes);
    }
    context.show(&all)
}
