//! What a run has left in the project that could mislead later: links that lead out of it, and
//! setuid or setgid files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, clock_gettime};
use sxn_sandbox::journal::Notes;
use walkdir::WalkDir;

use super::judge::Judge;
use super::project::{Project, tidy};

#[derive(Default)]
pub struct Leftovers {
    /// Each with where it leads.
    pub links: Vec<(PathBuf, PathBuf)>,
    pub set_id: Vec<PathBuf>,
}

/// In the seconds that files are stamped with. Some filesystems keep only even ones.
pub fn now() -> i64 {
    clock_gettime(ClockId::RealtimeCoarse).tv_sec & !1
}

/// Also for a link to something that is not there yet.
fn target_of(link: &Path) -> Option<PathBuf> {
    let named = link.parent()?.join(link.read_link().ok()?);
    let resolved = named
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(named.strip_prefix(above).ok()?)));
    resolved.as_deref().map(tidy)
}

pub fn find(project: &Project, judge: &Judge, notes: &Notes, start: i64) -> Leftovers {
    let mut leftovers = Leftovers::default();
    if !notes.has_link && !notes.has_set_id {
        return leftovers;
    }
    for entry in WalkDir::new(&project.root).sort_by_file_name().into_iter().flatten() {
        let is_link = entry.path_is_symlink();
        let may_be_set_id = notes.has_set_id && entry.file_type().is_file();
        if !is_link && !may_be_set_id {
            continue;
        }
        let Some(found) = entry.metadata().ok().filter(|found| found.ctime() >= start) else {
            continue;
        };
        if is_link {
            // No guard holds among dependencies, so a link can make such a directory look like the
            // project's own.
            let is_unguarded = |target: &Path| {
                target.is_dir() && judge.is_dependency(target) && !judge.is_dependency(entry.path())
            };
            let target = target_of(entry.path())
                .filter(|target| !project.has(target) || is_unguarded(target));
            leftovers.links.extend(target.map(|target| (entry.into_path(), target)));
        } else if found.mode() & 0o6000 != 0 {
            leftovers.set_id.push(entry.into_path());
        }
    }
    leftovers
}
