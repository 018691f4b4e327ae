//! All that there is to know of a tree, in a form that can be compared.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The tests give files only times before this, and any later one is the clock's.
const SET_BY_HAND: i64 = 1_500_000_000;

#[derive(Debug, PartialEq)]
pub struct Tree(BTreeMap<PathBuf, String>);

impl Tree {
    pub fn of(root: impl AsRef<Path>) -> Self {
        let mut tree = Self(BTreeMap::new());
        tree.add(root.as_ref(), Path::new(""), &mut HashMap::new());
        tree
    }

    /// `names` has the first name of each file, which tells its hard links.
    fn add(&mut self, whole: &Path, path: &Path, names: &mut HashMap<u64, PathBuf>) {
        let found = fs::symlink_metadata(whole).unwrap();
        let mut content = DefaultHasher::new();
        found.is_file().then(|| fs::read(whole).unwrap()).hash(&mut content);
        let value = |name| (xattr::get(whole, &name).unwrap(), name);
        let mut xattrs: Vec<_> = xattr::list(whole).unwrap().map(value).collect();
        xattrs.sort();
        let facts = (
            (found.uid(), found.gid(), format!("{:o}", found.mode()), found.rdev()),
            (!found.is_dir()).then(|| (found.len(), found.nlink(), content.finish())),
            (found.mtime() < SET_BY_HAND).then(|| (found.mtime(), found.mtime_nsec())),
            (fs::read_link(whole).ok(), xattrs, names.entry(found.ino()).or_insert(path.into())),
        );
        self.0.insert(path.into(), format!("{facts:?}"));
        if found.is_dir() {
            let mut entries: Vec<_> =
                fs::read_dir(whole).unwrap().map(|one| one.unwrap().file_name()).collect();
            entries.sort();
            entries.iter().for_each(|name| self.add(&whole.join(name), &path.join(name), names));
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.keys()
    }

    #[track_caller]
    pub fn assert_is(&self, expected: &Self, what: &str) {
        let paths = self.paths().chain(expected.paths());
        let sides = paths.map(|path| (path, self.0.get(path), expected.0.get(path)));
        let differences: Vec<_> = sides.filter(|(_, own, other)| own != other).take(5).collect();
        assert!(differences.is_empty(), "{what}: found, and expected: {differences:#?}");
    }
}
