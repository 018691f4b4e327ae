//! Notices when the files that a profile is bound to have been updated. Not for the main thread.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use sxn_api::text::escape;
use sxn_common::calls::NameHasher;
use sxn_policy::calls::model::Object;
use sxn_policy::model::{Containers, Policy};

use crate::files;
use crate::stall::{self, RemoteMounts, lock};

struct Known {
    /// The device, the inode and the change time.
    version: (u64, u64, i64, i64),
    digest: [u8; 32],
}

/// The digest of each file, while it stays as it was.
#[derive(Clone, Default)]
pub struct Builds(Arc<Mutex<BTreeMap<PathBuf, Known>>>);

impl Builds {
    /// `None` unless it is a file of this size.
    fn digest(&self, path: &Path, size: u64) -> Option<[u8; 32]> {
        let found = fs::metadata(path).ok()?;
        if !found.is_file() || found.len() != size {
            return None;
        }
        let version = (found.dev(), found.ino(), found.ctime(), found.ctime_nsec());
        if let Some(known) = lock(&self.0).get(path)
            && known.version == version
        {
            return Some(known.digest);
        }
        let digest = files::sha256(files::open(path).ok()?.take(size)).ok()?;
        lock(&self.0).insert(path.to_owned(), Known { version, digest });
        Some(digest)
    }

    /// A file that does not answer is not known to have changed.
    fn may_be_installed(&self, object: &Object, mounts: &RemoteMounts) -> bool {
        let path = Path::new(OsStr::from_bytes(&object.path));
        let builds = self.clone();
        let owned = path.to_owned();
        let size = object.size;
        match mounts.limit(path, stall::TIMEOUT, move || builds.digest(&owned, size)) {
            Ok(digest) => digest == Some(object.sha256),
            Err(_) => true,
        }
    }

    /// The paths of the policy's objects of which none of its builds is installed, sorted.
    pub fn changed(&self, policy: &Policy) -> Vec<String> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for object in objects_on_host(policy) {
            by_name.entry(NameHasher::of(0, &object.path)).or_default().push(object);
        }
        let mounts = RemoteMounts::read();
        by_name
            .retain(|_, builds| !builds.iter().any(|build| self.may_be_installed(build, &mounts)));
        let mut paths: Vec<_> = by_name.values().map(|builds| escape(&builds[0].path)).collect();
        paths.sort();
        paths
    }
}

/// The files of a profile for containers are not the host's.
pub fn objects_on_host(policy: &Policy) -> &[Object] {
    match (&policy.calls, &policy.scope) {
        (Some(calls), Some(scope)) if scope.containers != Some(Containers::Only) => &calls.objects,
        _ => &[],
    }
}

/// Names the first few.
pub fn some_of<'a>(paths: impl ExactSizeIterator<Item = &'a String>) -> String {
    const NAMED: usize = 4;
    let more = paths.len().saturating_sub(NAMED);
    let named: Vec<_> = paths.take(NAMED).map(String::as_str).collect();
    let more = if more == 0 { String::new() } else { format!(" and {more} more") };
    format!("{}{more}", named.join(", "))
}
