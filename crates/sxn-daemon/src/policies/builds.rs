//! Notices when the files that a profile is bound to have been updated.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use nix::libc::O_NONBLOCK;
use sxn_api::text::escape;
use sxn_common::calls::NameHasher;
use sxn_policy::calls::model::Object;
use sxn_policy::model::{Containers, Path, Policy};

use crate::files;

type Stamp = (u64, u64, i64, i64);
type Known = (Stamp, Option<[u8; 32]>);

/// The digest of each file, while it stays as it was.
#[derive(Default)]
pub struct Builds(RefCell<BTreeMap<Path, Known>>);

fn digest(path: &OsStr, size: u64) -> Option<[u8; 32]> {
    let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path).ok()?;
    files::sha256(file.take(size)).ok()
}

impl Builds {
    fn is_installed(&self, object: &Object) -> bool {
        let path = OsStr::from_bytes(&object.path);
        let found =
            fs::metadata(path).ok().filter(|file| file.is_file() && file.len() == object.size);
        let Some(file) = found else { return false };
        let (stamp, mut known) =
            ((file.dev(), file.ino(), file.ctime(), file.ctime_nsec()), self.0.borrow_mut());
        if known.get(&object.path).is_none_or(|(then, _)| *then != stamp) {
            known.insert(object.path.clone(), (stamp, digest(path, object.size)));
        }
        known.get(&object.path).is_some_and(|(_, digest)| *digest == Some(object.sha256))
    }

    /// A sentence if the policy has an object of which none of its builds is installed. The files of
    /// a profile for containers are not the host's.
    pub fn changed(&self, policy: &Policy) -> Option<String> {
        let on_host = policy.scope.as_ref()?.containers != Some(Containers::Only);
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for object in &policy.calls.as_ref().filter(|_| on_host)?.objects {
            by_name.entry(NameHasher::of(0, &object.path)).or_default().push(object);
        }
        let changed =
            by_name.values().filter(|builds| !builds.iter().any(|build| self.is_installed(build)));
        let mut paths: Vec<_> = changed.map(|builds| escape(&builds[0].path)).collect();
        paths.sort();
        let fix = "run `sxnctl profile rebind` on its file in policy.d, sign it if you sign, then `policy reload`";
        (!paths.is_empty())
            .then(|| format!("its profile is stale, since {} changed; {fix}", paths.join(", ")))
    }
}
