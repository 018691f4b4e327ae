//! Makes a thread's plain calls transactional, by giving it the view for its root.

use std::cell::RefCell;
use std::env;
use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{chroot, fchdir};

use crate::session::{Session, Tries, repeat};
use crate::{Error, Options};

thread_local! {
    static CURRENT: RefCell<Option<Current>> = const { RefCell::new(None) };
}

struct Current {
    session: Session,
    /// The root and the working directory to go back to.
    home: Option<[OwnedFd; 2]>,
    /// How many inner transactions are open, and whether one has been aborted.
    depth: u32,
    has_failed: bool,
    is_strict: bool,
}

fn make_root(directory: impl AsFd) -> std::io::Result<()> {
    Ok(fchdir(directory).and_then(|()| chroot("."))?)
}

fn enter(view: OwnedFd) -> Result<[OwnedFd; 2], Error> {
    let here = |path| {
        open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(std::io::Error::from)
    };
    let home = [here("/")?, here(".")?];
    let directory = env::current_dir()?;
    unshare(CloneFlags::CLONE_FS).map_err(std::io::Error::from)?;
    if let Err(error) = make_root(view).and_then(|()| env::set_current_dir(directory)) {
        _ = make_root(&home[0]);
        _ = fchdir(&home[1]);
        let hint = if error.raw_os_error() == Some(Errno::EPERM as i32) {
            "; without CAP_SYS_CHROOT, use a handle"
        } else {
            ""
        };
        let cause = format!("cannot enter the transaction: {error}{hint}");
        return Err(Error::new(error.raw_os_error().map_or(Errno::EIO, Errno::from_raw), cause));
    }
    Ok(home)
}

fn begin(options: Options, tries: &mut Tries) -> Result<(), Error> {
    CURRENT.with_borrow_mut(|current| {
        match current {
            Some(outer) if options.strict && !outer.is_strict => {
                return Err(crate::session::strict_inside());
            }
            Some(outer) => outer.depth += 1,
            None => {
                let (session, view) = Session::begin(options, tries)?;
                *current = Some(Current {
                    session,
                    home: view.map(enter).transpose()?,
                    depth: 0,
                    has_failed: false,
                    is_strict: options.strict,
                });
            }
        }
        Ok(())
    })
}

/// After an abort, gives the conflict that it had lost anyway.
fn end(commits: bool, tries: &mut Tries) -> Result<Option<Error>, Error> {
    let outermost = CURRENT.with_borrow_mut(|current| {
        let open = current
            .as_mut()
            .ok_or(Error::new(Errno::EINVAL, "this thread is in no transaction"))?;
        open.has_failed |= !commits;
        if open.depth != 0 {
            open.depth -= 1;
            return Ok(None);
        }
        open.session.check_owner().map(|()| current.take())
    })?;
    let Some(Current { session, home, has_failed, .. }) = outermost else { return Ok(None) };
    let directory = if home.is_some() { env::current_dir().ok() } else { None };
    if let Some([root, directory]) = home {
        let stuck = |error| {
            Error::new(
                Errno::EPERM,
                format!("cannot leave the transaction, which is aborted: {error}"),
            )
        };
        make_root(root).map_err(stuck)?;
        _ = fchdir(directory);
    }
    if has_failed {
        let conflict = session.abort(tries);
        let inner = || Error::new(Errno::ECANCELED, "a transaction inside it was aborted");
        return if commits { Err(conflict.unwrap_or_else(inner)) } else { Ok(conflict) };
    }
    session.commit(tries)?;
    // The transaction may have made that directory, or replaced it.
    _ = directory.map(env::set_current_dir);
    Ok(None)
}

pub(crate) fn is_inside() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// Makes this thread's file calls, and those of the threads and children that it starts, a
/// transaction. Inside another, it becomes a part of that.
///
/// From then on the thread no longer shares its root, working directory and umask with older ones.
pub fn xbegin(options: Options) -> Result<(), Error> {
    begin(options, &mut Tries::default())
}

/// Commits. Either way the thread is outside afterwards, and what it opened inside can only be
/// closed.
pub fn xend() -> Result<(), Error> {
    end(true, &mut Tries::default()).map(drop)
}

/// Drops the changes. Inside another transaction, it makes that one's [`xend`] fail.
pub fn xabort() -> Result<(), Error> {
    end(false, &mut Tries::default()).map(drop)
}

/// Aborts when a body panics.
struct Unwinding;

impl Drop for Unwinding {
    fn drop(&mut self) {
        _ = xabort();
    }
}

/// Runs `body` between [`xbegin`] and [`xend`], and aborts if it fails. After a conflict it runs
/// again, at most `retries` times, unless it has done what cannot be undone.
pub fn xrun<T, E: From<Error>>(
    options: Options,
    retries: u32,
    mut body: impl FnMut() -> Result<T, E>,
) -> Result<T, E> {
    repeat(retries, |tries| {
        begin(options, tries)?;
        let unwinding = Unwinding;
        let outcome = body();
        std::mem::forget(unwinding);
        end(outcome.is_ok(), tries)?.map_or(outcome, |conflict| Err(conflict.into()))
    })
}
