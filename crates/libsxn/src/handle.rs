//! A transaction that a program works in through a descriptor of its view, which takes no
//! privilege.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{getegid, geteuid, getgid, getuid, setfsgid, setfsuid};
use rustix::fs::{Access, AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::session::{Session, Tries, repeat};
use crate::{Error, Options, thread};

/// Only what is done through this, and through the files that it opens, is a part of the
/// transaction. A relative path starts at the working directory. Threads may share it. Dropping it
/// aborts.
pub struct Transaction {
    root: OwnedFd,
    /// Without one, it is a part of this thread's [`crate::xbegin`].
    session: Option<Session>,
    nesting: Option<Nesting>,
}

/// Fails the transaction around it, unless it is ended.
struct Nesting(std::thread::ThreadId);

impl Drop for Nesting {
    fn drop(&mut self) {
        if self.0 == std::thread::current().id() {
            _ = crate::xabort();
        }
    }
}

/// Runs `body` in a transaction, which commits if it succeeds. After a conflict it runs again, at
/// most `retries` times.
pub fn run<T, E: From<Error>>(
    options: Options,
    retries: u32,
    mut body: impl FnMut(&Transaction) -> Result<T, E>,
) -> Result<T, E> {
    repeat(retries, |tries| {
        let transaction = Transaction::begin_try(options, tries)?;
        let outcome = body(&transaction);
        transaction.end(outcome.is_ok(), tries)?.map_or(outcome, |conflict| Err(conflict.into()))
    })
}

/// A path that leads to the very file. The caller's thread may have descriptors of its own, or
/// outlive the first.
fn link_to(file: &File) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

impl Transaction {
    pub fn begin(options: Options) -> Result<Self, Error> {
        Self::begin_try(options, &mut Tries::default())
    }

    fn begin_try(options: Options, tries: &mut Tries) -> Result<Self, Error> {
        if options.strict {
            return Err(Error::new(
                nix::errno::Errno::EINVAL,
                "a handle sees only its own calls, so it cannot be strict",
            ));
        }
        let (session, root, nesting) = if thread::is_inside() {
            crate::xbegin(options)
                .map(|()| (None, None, Some(Nesting(std::thread::current().id()))))?
        } else {
            Session::begin(options, tries).map(|(session, root)| (Some(session), root, None))?
        };
        let own = || {
            rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                .map_err(io::Error::from)
        };
        Ok(Self { root: root.map_or_else(own, Ok)?, session, nesting })
    }

    /// Afterwards the files that it has opened can only be closed. An ordinary user's commit fails
    /// while one is still open for writing.
    pub fn commit(self) -> Result<(), Error> {
        self.end(true, &mut Tries::default()).map(drop)
    }

    pub fn abort(self) {
        _ = self.end(false, &mut Tries::default());
    }

    fn end(self, commits: bool, tries: &mut Tries) -> Result<Option<Error>, Error> {
        let Self { root, session, nesting } = self;
        drop(root);
        match (session, commits) {
            (Some(session), true) => session.commit(tries).map(|()| None),
            (Some(session), false) => Ok(session.abort(tries)),
            (None, true) => {
                std::mem::forget(nesting);
                crate::xend().map(|()| None)
            }
            (None, false) => Ok(None),
        }
    }

    /// As `open`, with `O_CLOEXEC` only if `flags` has it. `mode` is for a file that it creates.
    pub fn open(&self, path: impl AsRef<Path>, flags: OFlags, mode: u32) -> io::Result<File> {
        let path = path.as_ref();
        if path.as_os_str().is_empty() {
            return Err(Errno::NOENT.into());
        }
        let path =
            if path.has_root() { path.to_owned() } else { std::env::current_dir()?.join(path) };
        // `openat` ignores the others then, and `openat2` refuses them.
        let with_path = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let flags = if flags.contains(OFlags::PATH) { flags & with_path } else { flags };
        let creates = flags.contains(OFlags::CREATE) || flags.contains(OFlags::TMPFILE);
        let mode = Mode::from_raw_mode(if creates { mode & 0o7777 } else { 0 });
        loop {
            match rustix::fs::openat2(&self.root, &path, flags, mode, ResolveFlags::IN_ROOT) {
                // Some rename, anywhere, has met a `..`.
                Err(Errno::AGAIN) if !flags.contains(OFlags::NONBLOCK) => {}
                opened => return Ok(opened?.into()),
            }
        }
    }

    pub(crate) fn find(&self, path: &Path, follows: bool) -> io::Result<File> {
        let last = if follows { OFlags::empty() } else { OFlags::NOFOLLOW };
        self.open(path, OFlags::PATH | OFlags::CLOEXEC | last, 0)
    }

    /// The directory that holds `path`, and its last name with any slashes after that.
    pub(crate) fn locate<'a>(&self, path: &'a Path) -> io::Result<(File, &'a OsStr)> {
        let bytes = path.as_os_str().as_bytes();
        let end = bytes.iter().rposition(|byte| *byte != b'/').ok_or(if bytes.is_empty() {
            Errno::NOENT
        } else {
            Errno::BUSY
        })?;
        let (directory, name) = bytes.split_at(
            bytes[..end].iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1),
        );
        let directory =
            if directory.is_empty() { ".".as_ref() } else { OsStr::from_bytes(directory) };
        Ok((self.find(directory.as_ref(), true)?, OsStr::from_bytes(name)))
    }

    pub(crate) fn check(
        &self,
        path: &Path,
        access: Access,
        follows: bool,
        as_real_user: bool,
    ) -> io::Result<()> {
        let check = || {
            let file = self.find(path, follows)?;
            Ok(rustix::fs::accessat(CWD, link_to(&file), access, AtFlags::EACCESS)?)
        };
        if !as_real_user || (getuid(), getgid()) == (geteuid(), getegid()) {
            return check();
        }
        // These two are the thread's own, and hold for the way there too.
        let gid = setfsgid(getgid());
        let uid = setfsuid(getuid());
        let outcome = check();
        setfsuid(uid);
        setfsgid(gid);
        outcome
    }

    /// As `access`: whether the real user may do that.
    pub fn access(&self, path: impl AsRef<Path>, access: Access) -> io::Result<()> {
        self.check(path.as_ref(), access, true, true)
    }

    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        let mut data = Vec::new();
        self.open(path, OFlags::RDONLY | OFlags::CLOEXEC, 0)?.read_to_end(&mut data).map(|_| data)
    }

    pub fn write(&self, path: impl AsRef<Path>, data: impl AsRef<[u8]>) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        self.open(path, flags, 0o666)?.write_all(data.as_ref())
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        self.find(path.as_ref(), true)?.metadata()
    }

    pub fn symlink_metadata(&self, path: impl AsRef<Path>) -> io::Result<Metadata> {
        self.find(path.as_ref(), false)?.metadata()
    }

    /// The names in a directory, in no order.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> io::Result<Vec<std::ffi::OsString>> {
        let directory =
            Dir::new(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, 0)?)?;
        let names =
            directory.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
        names.filter(|name| !name.as_ref().is_ok_and(|name| name == "." || name == "..")).collect()
    }

    pub fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let link = self.find(path.as_ref(), false)?;
        if !link.metadata()?.is_symlink() {
            return Err(Errno::INVAL.into());
        }
        Ok(std::ffi::OsString::from_vec(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes())
            .into())
    }

    pub fn create_dir(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        let (directory, name) = self.locate(path.as_ref())?;
        Ok(rustix::fs::mkdirat(directory, name, Mode::from_raw_mode(mode))?)
    }

    pub fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (directory, name) = self.locate(path.as_ref())?;
        Ok(rustix::fs::unlinkat(directory, name, AtFlags::empty())?)
    }

    pub fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (directory, name) = self.locate(path.as_ref())?;
        Ok(rustix::fs::unlinkat(directory, name, AtFlags::REMOVEDIR)?)
    }

    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let from = self.locate(from.as_ref())?;
        let to = self.locate(to.as_ref())?;
        Ok(rustix::fs::renameat(from.0, from.1, to.0, to.1)?)
    }

    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let original = self.find(original.as_ref(), false)?;
        let link = self.locate(link.as_ref())?;
        Ok(rustix::fs::linkat(CWD, link_to(&original), link.0, link.1, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
        let (directory, name) = self.locate(link.as_ref())?;
        Ok(rustix::fs::symlinkat(target.as_ref(), directory, name)?)
    }

    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        let file = self.find(path.as_ref(), true)?;
        fs::set_permissions(link_to(&file), fs::Permissions::from_mode(mode))
    }

    pub fn set_owner(
        &self,
        path: impl AsRef<Path>,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> io::Result<()> {
        self.chown(path.as_ref(), true, uid, gid)
    }

    pub(crate) fn chown(
        &self,
        path: &Path,
        follows: bool,
        uid: Option<u32>,
        gid: Option<u32>,
    ) -> io::Result<()> {
        std::os::unix::fs::chown(link_to(&self.find(path, follows)?), uid, gid)
    }
}
