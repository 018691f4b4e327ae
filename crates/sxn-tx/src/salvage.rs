//! Saves what others have written in a commit's way.
//!
//! Writers wait for a commit only until its fence expires, and not at all after a reboot. A step
//! that comes later, as those of recovery can, would destroy their work. The commit still has to be
//! whole, so their files are kept under `.sxn-tx/saved-ID`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxTimestamp, linkat, openat, renameat, syncfs};
use rustix::io::Errno;
use sxn_common::limits::TX_DEPTH;
use sxn_common::tx::STORES;
use sxn_proc::link_to;

use crate::attributes::{Attributes, set_times};
use crate::commit::SHORTEST_FENCE;
use crate::content;
use crate::node::{Node, moment};
use crate::standing::carry_label;

pub const SAVED_PREFIX: &str = "saved-";

/// For the steps on one filesystem.
pub struct Salvage<'a> {
    root: &'a Node,
    /// Under the root.
    directory: PathBuf,
    /// From then on the fence may be down, and a change can be somebody else's.
    since: SystemTime,
    /// Inodes that had not changed before the steps touched them.
    unchanged: HashSet<u64>,
}

/// Where the files of a commit are saved, under the root of their filesystem.
pub fn directory(id: &str) -> PathBuf {
    Path::new(STORES).join(format!("{SAVED_PREFIX}{id}"))
}

fn system_time(time: StatxTimestamp) -> SystemTime {
    UNIX_EPOCH + Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec)
}

pub fn change_time(node: &Node) -> SystemTime {
    system_time(node.stat.stx_ctime)
}

impl<'a> Salvage<'a> {
    pub fn new(root: &'a Node, id: &str, commit_point: SystemTime) -> Self {
        let since = commit_point + SHORTEST_FENCE;
        Self { root, directory: directory(id), since, unchanged: HashSet::new() }
    }

    /// False for the usual commit, which then looks at nothing.
    pub fn is_due(&self) -> bool {
        SystemTime::now() > self.since
    }

    /// Comes before a step changes the times of `node`.
    pub fn note(&mut self, node: &Node) {
        if change_time(node) <= self.since {
            self.unchanged.insert(node.inode());
        }
    }

    fn has_changed(&mut self, node: &Node) -> bool {
        self.note(node);
        !self.unchanged.contains(&node.inode())
    }

    /// Has `save` make a name for `path`, in a directory like the one that it was in.
    fn place(
        &self,
        path: &Path,
        save: impl FnOnce(&Node, &OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let saved = self.root.make_directories(&self.directory)?;
        let parent = saved.make_directories(path.parent().ok_or(Errno::INVAL)?)?;
        let wanted = path.file_name().ok_or(Errno::INVAL)?;
        let mut name = wanted.to_owned();
        let mut version = 1;
        // An earlier try may have saved another version.
        while parent.child(&name)?.is_some() {
            version += 1;
            name = Path::new(wanted).with_added_extension(version.to_string()).into();
        }
        save(&parent, &name)
    }

    /// What is at `path` is about to be deleted or replaced, with all beneath it.
    pub fn before_removal(&mut self, node: &Node, path: &Path) -> io::Result<()> {
        let has_changed = !node.is_directory() && self.has_changed(node);
        self.save_tree(node, path, has_changed)
    }

    /// A directory that has changed may have been moved here, so it is saved whole.
    fn save_tree(&mut self, node: &Node, path: &Path, has_changed: bool) -> io::Result<()> {
        if !node.is_directory() {
            if !has_changed {
                return Ok(());
            }
            let how = AtFlags::SYMLINK_FOLLOW;
            return self
                .place(path, |parent, name| Ok(linkat(CWD, node.link(), parent, name, how)?));
        }
        let is_on_mount = node.stat.stx_mnt_id == self.root.stat.stx_mnt_id;
        if !is_on_mount || path.iter().count() > TX_DEPTH {
            return Ok(());
        }
        for name in node.names()? {
            if let Some(child) = node.child(&name)? {
                let has_changed = has_changed || self.has_changed(&child);
                self.save_tree(&child, &path.join(name), has_changed)?;
            }
        }
        Ok(())
    }

    /// `arrival` is about to be renamed to `path`, which is in `directory`.
    pub fn before_arrival(
        &mut self,
        arrival: &Node,
        directory: &Node,
        path: &Path,
    ) -> io::Result<()> {
        self.note(arrival);
        let old = path.file_name().ok_or(Errno::INVAL)?;
        let Some(present) = directory.child(old)? else { return Ok(()) };
        if !arrival.is_directory() && !present.is_directory() {
            return self.before_removal(&present, path);
        }
        if !self.has_changed(&present) {
            return Ok(());
        }
        // The rename could not replace it.
        self.place(path, |parent, name| Ok(renameat(directory, old, parent, name)?))
    }

    /// `file` is about to be rewritten. If an editor has put another at its `path`, it takes that
    /// name back.
    pub fn restore_name(
        &mut self,
        file: &Node,
        directory: &Node,
        path: &Path,
        store: &Node,
    ) -> io::Result<()> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let Some(present) = directory.child(name)? else { return Ok(()) };
        if present.is(file) || present.is_directory() || !self.has_changed(&present) {
            return Ok(());
        }
        self.before_removal(&present, path)?;
        let link = format!("again-{}", file.inode());
        match linkat(CWD, file.link(), store, &link, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(Errno::EXIST) => Ok(renameat(store, link, directory, name)?),
            Err(error) => Err(error.into()),
        }
    }

    /// `file` is about to get the data of `new`. The time of that is left as the change time of
    /// `new`, so that a rewrite that is cut off is not taken for somebody else's.
    pub fn before_rewrite(&self, file: &Node, new: &Node, path: &Path) -> io::Result<()> {
        if self.is_due() {
            if !content::differs(file, new)? {
                return Ok(());
            }
            if system_time(file.stat.stx_mtime) > self.since.max(change_time(new) + SHORTEST_FENCE)
            {
                self.save_copy(file, path)?;
            }
        }
        set_times(new, [new.stat.stx_atime, new.stat.stx_mtime].map(moment))
    }

    fn save_copy(&self, file: &Node, path: &Path) -> io::Result<()> {
        // A file that has no name which the transaction knows goes by its number.
        let number = PathBuf::from(file.inode().to_string());
        let path = if path.file_name().is_some() { path } else { &number };
        self.place(path, |parent, name| {
            // It gets its name only when it is whole.
            let how = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            let opened = openat(parent, ".", how, Mode::RUSR)?;
            let handle =
                rustix::fs::open(link_to(&opened), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let copy = Node::new(handle)?;
            carry_label(file, &copy)?;
            content::overwrite(&copy, file)?;
            Attributes::of(file)?.give(&copy)?;
            linkat(CWD, copy.link(), parent, name, AtFlags::SYMLINK_FOLLOW)?;
            // The original is about to go.
            Ok(syncfs(opened)?)
        })
    }
}
