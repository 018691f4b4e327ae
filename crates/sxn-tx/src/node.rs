//! Files by their descriptors. Users choose the names that root applies, so no link is ever
//! followed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, StatxTimestamp,
};
use rustix::io::Errno;
use sxn_proc::link_to;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub struct Node {
    handle: File,
    /// Whether the handle can be read, which is cheaper than a way through `/proc`.
    is_readable: bool,
    /// As it was when it was opened.
    pub stat: Statx,
}

pub fn moment(time: StatxTimestamp) -> (i64, u32) {
    (time.tv_sec, time.tv_nsec)
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Node {
    pub fn new(handle: OwnedFd) -> io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let stat =
            rustix::fs::statx(&handle, "", flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
        Ok(Self { handle: handle.into(), is_readable: false, stat })
    }

    /// An absolute path that has no links.
    pub fn at(path: &Path) -> io::Result<Self> {
        let path = Path::new("/").join(path);
        let how = ResolveFlags::NO_SYMLINKS;
        Self::new(rustix::fs::openat2(CWD, path, HANDLE, Mode::empty(), how)?)
    }

    /// A path that has no links, with this directory as its root.
    pub fn beneath(&self, path: &Path) -> io::Result<Self> {
        let path = Path::new("/").join(path);
        let how = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        Self::new(rustix::fs::openat2(self, path, HANDLE, Mode::empty(), how)?)
    }

    pub fn child(&self, name: impl AsRef<OsStr>) -> io::Result<Option<Self>> {
        match rustix::fs::openat(self, name.as_ref(), HANDLE, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            opened => Self::new(opened?).map(Some),
        }
    }

    /// For a name that is known to be a regular file's, which is going to be read.
    pub fn readable_child(&self, name: &OsStr) -> io::Result<Self> {
        let how = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOATIME;
        let handle = rustix::fs::openat(self, name, how | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { is_readable: true, ..Self::new(handle)? })
    }

    pub fn reader(&self) -> Option<&File> {
        self.is_readable.then_some(&self.handle)
    }

    /// A relative path of any length, on this mount.
    pub fn descendant(&self, path: &Path) -> io::Result<Option<Self>> {
        let mut node = self.again()?;
        for name in path {
            let Some(next) = node.child(name)? else { return Ok(None) };
            if next.stat.stx_mnt_id != self.stat.stx_mnt_id {
                return Err(io::Error::other("something is mounted on its way"));
            }
            node = next;
        }
        Ok(Some(node))
    }

    /// The same, where each directory that is missing is made for its owner alone.
    pub fn make_directories(&self, path: &Path) -> io::Result<Self> {
        let mut node = self.again()?;
        for name in path {
            match rustix::fs::mkdirat(&node, name, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            node = node.descendant(name.as_ref())?.ok_or(Errno::NOENT)?;
        }
        Ok(node)
    }

    pub fn again(&self) -> io::Result<Self> {
        Self::new(self.handle.try_clone()?.into())
    }

    pub fn link(&self) -> PathBuf {
        link_to(self)
    }

    /// The names in a directory, sorted, with their types if the filesystem lists those.
    pub fn entries(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut entries = Vec::new();
        for entry in Dir::new(rustix::fs::openat(self, ".", flags, Mode::empty())?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                entries.push((name.to_owned(), entry.file_type()));
            }
        }
        entries.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        Ok(entries)
    }

    /// Sorted.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        Ok(self.entries()?.into_iter().map(|(name, _)| name).collect())
    }

    /// The names that can be those of character devices.
    pub fn possible_devices(&self) -> io::Result<Vec<OsString>> {
        let mut entries = self.entries()?;
        entries.retain(|(_, kind)| matches!(kind, FileType::CharacterDevice | FileType::Unknown));
        Ok(entries.into_iter().map(|(name, _)| name).collect())
    }

    /// Only for a regular file or a directory.
    pub fn open(&self, access: OFlags) -> io::Result<File> {
        Ok(rustix::fs::open(
            self.link(),
            access | OFlags::NOATIME | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.stx_mode.into())
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileType::RegularFile
    }

    /// How overlayfs marks a deleted name.
    pub fn is_whiteout(&self) -> bool {
        self.kind() == FileType::CharacterDevice
            && self.stat.stx_rdev_major | self.stat.stx_rdev_minor == 0
    }

    pub fn inode(&self) -> u64 {
        self.stat.stx_ino
    }

    pub fn device(&self) -> (u32, u32) {
        (self.stat.stx_dev_major, self.stat.stx_dev_minor)
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.device(), self.inode()) == (other.device(), other.inode())
    }
}

/// Finds the directories of paths under a root, and keeps the last, which is usually the next too.
pub struct Cursor<'a> {
    root: &'a Node,
    last: Option<(PathBuf, Node)>,
}

impl<'a> Cursor<'a> {
    pub fn new(root: &'a Node) -> Self {
        Self { root, last: None }
    }

    /// The directory that holds `path`, and the name in it.
    pub fn locate<'p>(&mut self, path: &'p Path) -> io::Result<Option<(&Node, &'p OsStr)>> {
        let (directory, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        if self.last.as_ref().is_none_or(|(last, _)| last != directory) {
            self.last = self.root.descendant(directory)?.map(|node| (directory.to_owned(), node));
        }
        Ok(self.last.as_ref().map(|(_, node)| (node, name)))
    }

    pub fn find(&mut self, path: &Path) -> io::Result<Option<Node>> {
        if path.as_os_str().is_empty() {
            return self.root.again().map(Some);
        }
        self.locate(path)?.map_or(Ok(None), |(directory, name)| directory.child(name))
    }
}
