//! Saves what others have written in a commit's way.
//!
//! Writers wait for a commit only until its fence expires, and not at all after a reboot. A step
//! that comes later, as those of recovery can, would destroy their work. The commit still has to be
//! whole, so their files are kept under `.sxn-tx/saved-ID`.
//!
//! The journal has a fingerprint of each file that the steps are meant to destroy. Any other is
//! somebody else's, whatever their clock said.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxTimestamp, linkat, openat, renameat, syncfs};
use rustix::io::Errno;
use sxn_common::limits::TX_DEPTH;
use sxn_common::tx::STORES;
use sxn_proc::link_to;
use twox_hash::XxHash3_64;

use crate::attributes::{Attributes, set_times};
use crate::content;
use crate::journal::{NAMELESS, Steps};
use crate::node::{Node, moment};
use crate::standing::carry_label;

pub const SAVED_PREFIX: &str = "saved-";
/// How long after its last mark a rewrite can still be writing.
const REWRITE_TIME: Duration = Duration::from_secs(5);
/// The access time of a rewrite's new data while it is being copied, and once it has been. Any
/// two times would do. The copy leaves them alone, since [`Node::open`] uses `O_NOATIME`.
const REWRITING: (i64, u32) = (2, 0);
const REWRITTEN: (i64, u32) = (1, 0);

#[derive(Clone, Copy)]
pub struct Timing {
    pub commit_point: SystemTime,
    /// Until then other writers wait.
    pub guarded_until: Instant,
}

/// For the steps on one filesystem.
pub struct Salvage<'a> {
    root: &'a Node,
    /// Under the root.
    directory: PathBuf,
    originals: Option<&'a HashSet<u64>>,
    timing: Timing,
}

/// Of a file that is to lose the name `path`. It leaves out the change time, which the commit's own
/// links and renames move.
pub fn fingerprint(file: &Node, path: &Path) -> u64 {
    let (seconds, nanoseconds) = moment(file.stat.stx_mtime);
    let facts = [file.inode(), file.stat.stx_size, seconds.cast_unsigned(), nanoseconds.into()];
    let seed = XxHash3_64::oneshot(path.as_os_str().as_encoded_bytes());
    XxHash3_64::oneshot_with_seed(seed, facts.map(u64::to_le_bytes).as_flattened())
}

/// Of a file that is to get new data, under whichever name.
pub fn data_fingerprint(file: &Node) -> u64 {
    fingerprint(file, Path::new(""))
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

/// Marks a rewrite as under way, and leaves the present time as the change time of its `new` data.
/// By these, a rewrite that is cut off is not taken for somebody else's.
pub fn mark_rewrite(new: &Node) -> io::Result<()> {
    set_times(new, [REWRITING, moment(new.stat.stx_mtime)])
}

/// The file has got its final time, so any other from now on is somebody else's.
pub fn mark_rewritten(new: &Node) -> io::Result<()> {
    set_times(new, [REWRITTEN, moment(new.stat.stx_mtime)])
}

impl<'a> Salvage<'a> {
    pub fn new(root: &'a Node, id: &str, steps: &'a Steps, timing: Timing) -> Self {
        Self { root, directory: directory(id), originals: steps.originals.as_ref(), timing }
    }

    /// False for the usual commit, which then looks at nothing.
    pub fn is_due(&self) -> bool {
        self.originals.is_some() && Instant::now() >= self.timing.guarded_until
    }

    fn is_original(&self, fingerprint: u64) -> bool {
        self.originals.is_some_and(|originals| originals.contains(&fingerprint))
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
    pub fn before_removal(&self, node: &Node, path: &Path) -> io::Result<()> {
        if !node.is_directory() {
            if self.is_original(fingerprint(node, path)) {
                return Ok(());
            }
            // A later step may rewrite it under another name.
            if node.is_file() && node.stat.stx_nlink > 1 {
                return self.save_copy(node, path);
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
                self.before_removal(&child, &path.join(name))?;
            }
        }
        Ok(())
    }

    /// `arrival` is about to be renamed to `path`, which is in `directory`.
    pub fn before_arrival(&self, arrival: &Node, directory: &Node, path: &Path) -> io::Result<()> {
        let old = path.file_name().ok_or(Errno::INVAL)?;
        let Some(present) = directory.child(old)? else { return Ok(()) };
        if !arrival.is_directory() && !present.is_directory() {
            return self.before_removal(&present, path);
        }
        // The rename could not replace it.
        self.place(path, |parent, name| Ok(renameat(directory, old, parent, name)?))
    }

    /// `file` is about to be rewritten. If an editor has put another at its `path`, it takes that
    /// name back.
    pub fn restore_name(
        &self,
        file: &Node,
        directory: &Node,
        path: &Path,
        store: &Node,
    ) -> io::Result<()> {
        let name = path.file_name().ok_or(Errno::INVAL)?;
        let Some(present) = directory.child(name)? else { return Ok(()) };
        if present.is(file) || present.is_directory() || path == NAMELESS {
            return Ok(());
        }
        self.before_removal(&present, path)?;
        let link = format!("again-{}", file.inode());
        match linkat(CWD, file.link(), store, &link, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) | Err(Errno::EXIST) => Ok(renameat(store, link, directory, name)?),
            Err(error) => Err(error.into()),
        }
    }

    /// `file` is about to get the data of `new`.
    pub fn before_rewrite(&self, file: &Node, new: &Node, path: &Path) -> io::Result<()> {
        let is_others = self.is_due()
            && !self.is_original(data_fingerprint(file))
            && !self.was_cut_off(file, new)
            && content::differs(file, new)?;
        if is_others { self.save_copy(file, path) } else { Ok(()) }
    }

    /// Whether the last write to `file` was that of an earlier try.
    fn was_cut_off(&self, file: &Node, new: &Node) -> bool {
        let commit_point = self.timing.commit_point;
        let last_try = change_time(new);
        let written = system_time(file.stat.stx_mtime);
        // A power cut can keep the time that a finished try has set, and lose its data. `new` has
        // that time too.
        let has_final_time = written == system_time(new.stat.stx_mtime);
        let is_during_tries = (commit_point..=last_try + REWRITE_TIME).contains(&written);
        let is_finished = moment(new.stat.stx_atime) == REWRITTEN;
        let is_half_done = is_during_tries && !is_finished;
        last_try >= commit_point && (has_final_time || is_half_done)
    }

    fn save_copy(&self, file: &Node, path: &Path) -> io::Result<()> {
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
