//! The functions of `include/sxn.h`, which says what each needs of its pointers.

#![allow(clippy::missing_safety_doc, reason = "the header has it")]

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_uint, c_void};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc::{
    self, AT_EACCESS, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, gid_t, mode_t, uid_t,
};

use crate::{Access, Error, OFlags, Options, Transaction};

thread_local! {
    static CAUSE: RefCell<CString> = RefCell::default();
}

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *const c_char;
}

/// Nothing in a set-id program, whose environment is its caller's.
pub fn trusted_variable(name: &CStr) -> Option<OsString> {
    // SAFETY: the result is null or a string, which is copied at once.
    unsafe { text(secure_getenv(name.as_ptr())).ok().map(Into::into) }
}

unsafe fn text<'a>(pointer: *const c_char) -> io::Result<&'a Path> {
    if pointer.is_null() {
        return Err(Errno::EFAULT.into());
    }
    // SAFETY: the caller's promise.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes()).as_ref())
}

/// A directory's descriptor stands for its path, which the transaction holds once it has used it.
unsafe fn at(directory: c_int, path: *const c_char) -> io::Result<PathBuf> {
    // SAFETY: the caller's promise.
    let path = unsafe { text(path) }?;
    if directory == AT_FDCWD || path.has_root() || path.as_os_str().is_empty() {
        return Ok(path.into());
    }
    let link = format!("/proc/thread-self/fd/{directory}");
    let start = std::fs::read_link(&link).map_err(|_| Errno::EBADF)?;
    match std::fs::metadata(link)? {
        found if !found.is_dir() => Err(Errno::ENOTDIR.into()),
        found if std::os::unix::fs::MetadataExt::nlink(&found) == 0 => Err(Errno::ENOENT.into()),
        _ => Ok(start.join(path)),
    }
}

fn only(flags: c_int, known: c_int) -> io::Result<c_int> {
    if flags & !known == 0 { Ok(flags) } else { Err(Errno::EINVAL.into()) }
}

fn options(flags: c_uint) -> Result<Options, Error> {
    if flags >= 8 {
        return Err(Error::new(Errno::EINVAL, "there is no such flag"));
    }
    Ok(Options { strict: flags & 1 != 0, no_sync: flags & 2 != 0, wait: flags & 4 != 0 })
}

fn fail(error: Error) -> c_int {
    CAUSE.set(CString::new(error.to_string()).unwrap_or_default());
    Errno::set_raw(error.errno());
    -1
}

fn status(outcome: Result<(), Error>) -> c_int {
    outcome.map_or_else(fail, |()| 0)
}

enum Failure {
    Own(Error),
    /// What a body returned, and the `errno` that it left.
    Body(c_int, c_int),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

impl Failure {
    fn of(result: c_int) -> Result<(), Self> {
        if result == 0 { Ok(()) } else { Err(Self::Body(result, Errno::last_raw())) }
    }

    fn report(run: impl FnOnce() -> Result<(), Self>) -> c_int {
        match run() {
            Ok(()) => 0,
            Err(Self::Own(error)) => fail(error),
            Err(Self::Body(result, errno)) => {
                Errno::set_raw(errno);
                result
            }
        }
    }
}

fn missing() -> Error {
    Error::new(Errno::EINVAL, "a pointer is null")
}

#[unsafe(no_mangle)]
extern "C" fn sxn_cause() -> *const c_char {
    CAUSE.with_borrow(|cause| cause.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn sxn_xbegin(flags: c_uint) -> c_int {
    status(options(flags).and_then(crate::xbegin))
}

#[unsafe(no_mangle)]
extern "C" fn sxn_xend() -> c_int {
    status(crate::xend())
}

#[unsafe(no_mangle)]
extern "C" fn sxn_xabort() -> c_int {
    status(crate::xabort())
}

#[unsafe(no_mangle)]
extern "C" fn sxn_xrun(
    flags: c_uint,
    retries: c_uint,
    body: Option<extern "C" fn(*mut c_void) -> c_int>,
    argument: *mut c_void,
) -> c_int {
    Failure::report(|| {
        let body = body.ok_or_else(missing)?;
        crate::xrun(options(flags)?, retries, || Failure::of(body(argument)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sxn_begin(flags: c_uint) -> Option<Box<Transaction>> {
    options(flags).and_then(Transaction::begin).map(Box::new).map_err(fail).ok()
}

#[unsafe(no_mangle)]
extern "C" fn sxn_commit(transaction: Option<Box<Transaction>>) -> c_int {
    status(transaction.ok_or_else(missing).and_then(|transaction| transaction.commit()))
}

#[unsafe(no_mangle)]
extern "C" fn sxn_abort(transaction: Option<Box<Transaction>>) -> c_int {
    status(transaction.ok_or_else(missing).map(|transaction| transaction.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn sxn_run(
    flags: c_uint,
    retries: c_uint,
    body: Option<extern "C" fn(&Transaction, *mut c_void) -> c_int>,
    argument: *mut c_void,
) -> c_int {
    Failure::report(|| {
        let body = body.ok_or_else(missing)?;
        crate::run(options(flags)?, retries, |transaction| Failure::of(body(transaction, argument)))
    })
}

/// Declares calls on a handle, which return as system calls do.
macro_rules! calls {
    ($($name:ident($tx:ident, $($parameter:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($tx: Option<&Transaction>, $($parameter: $type),*) -> $result {
            let call = || -> io::Result<$result> {
                let $tx = $tx.ok_or(Errno::EINVAL)?;
                // SAFETY: each pointer is what the call of the same name without `sxn_` takes.
                unsafe { $body }
            };
            call().unwrap_or_else(|error| {
                Errno::set_raw(error.raw_os_error().unwrap_or(libc::EINVAL));
                -1
            })
        }
    )+};
}

calls! {
    sxn_openat(tx, directory: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
        Ok(tx.open(at(directory, path)?, OFlags::from_bits_retain(flags as u32), mode)?.into_raw_fd())
    }
    sxn_faccessat(tx, directory: c_int, path: *const c_char, mode: c_int, flags: c_int) -> c_int {
        let access = Access::from_bits_retain(only(mode, 7)? as u32);
        let flags = only(flags, AT_EACCESS | AT_SYMLINK_NOFOLLOW)?;
        tx.check(&at(directory, path)?, access, flags & AT_SYMLINK_NOFOLLOW == 0, flags & AT_EACCESS == 0).map(|()| 0)
    }
    sxn_fstatat(tx, directory: c_int, path: *const c_char, status: *mut libc::stat, flags: c_int) -> c_int {
        let file = tx.find(&at(directory, path)?, only(flags, AT_SYMLINK_NOFOLLOW)? == 0)?;
        Ok(Errno::result(libc::fstat(file.as_raw_fd(), status))?)
    }
    sxn_readlinkat(tx, directory: c_int, path: *const c_char, buffer: *mut c_char, size: usize) -> isize {
        let target = tx.read_link(at(directory, path)?)?;
        let target = target.as_os_str().as_bytes();
        let buffer = std::ptr::NonNull::new(buffer).ok_or(Errno::EFAULT)?;
        buffer.as_ptr().copy_from(target.as_ptr().cast(), target.len().min(size));
        Ok(target.len().min(size) as isize)
    }
    sxn_mkdirat(tx, directory: c_int, path: *const c_char, mode: mode_t) -> c_int {
        tx.create_dir(at(directory, path)?, mode).map(|()| 0)
    }
    sxn_unlinkat(tx, directory: c_int, path: *const c_char, flags: c_int) -> c_int {
        let path = at(directory, path)?;
        if only(flags, AT_REMOVEDIR)? == 0 { tx.remove_file(path) } else { tx.remove_dir(path) }.map(|()| 0)
    }
    sxn_renameat(tx, old_directory: c_int, old: *const c_char, new_directory: c_int, new: *const c_char) -> c_int {
        tx.rename(at(old_directory, old)?, at(new_directory, new)?).map(|()| 0)
    }
    sxn_linkat(tx, old_directory: c_int, old: *const c_char, new_directory: c_int, new: *const c_char) -> c_int {
        tx.hard_link(at(old_directory, old)?, at(new_directory, new)?).map(|()| 0)
    }
    sxn_symlinkat(tx, target: *const c_char, directory: c_int, path: *const c_char) -> c_int {
        tx.symlink(text(target)?, at(directory, path)?).map(|()| 0)
    }
    sxn_fchmodat(tx, directory: c_int, path: *const c_char, mode: mode_t) -> c_int {
        tx.set_mode(at(directory, path)?, mode).map(|()| 0)
    }
    sxn_fchownat(tx, directory: c_int, path: *const c_char, uid: uid_t, gid: gid_t, flags: c_int) -> c_int {
        tx.chown(&at(directory, path)?, only(flags, AT_SYMLINK_NOFOLLOW)? == 0, Some(uid), Some(gid)).map(|()| 0)
    }
}
