//! From a caller's path to a name, the verdict on that name, and then the object that has it.
//!
//! The verdict and the open use the same name, and the open follows no link. So whatever is swapped
//! meanwhile, the result is something that had an allowed name.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::{Pattern, Rights};
use sxn_proc::link_to;

use super::call::{Failure, Notification, Result, fail};
use super::retrace::is_same_file;
use crate::Engine;
use crate::journal::Need;
use crate::plan::PROC;
use crate::plan::names::{self, Name, Then, within};

/// How often a path is walked while others keep putting links in it.
const TRIES: usize = 8;

pub struct Path {
    directory: i32,
    /// `None` stands for the descriptor `directory` itself.
    text: Option<Vec<u8>>,
    pub follows: bool,
}

pub enum Place<'a> {
    Named(&'a [u8]),
    /// A copy of one of the caller's descriptors.
    Held(OwnedFd),
}

/// A name, and its directory held open.
pub struct Entry {
    pub name: Name,
    pub directory: OwnedFd,
    pub last: Vec<u8>,
}

impl Path {
    pub fn new(directory: i32, text: Vec<u8>, flags: i32) -> Result<Self> {
        let follows = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        let text = match (text.is_empty(), flags & libc::AT_EMPTY_PATH != 0) {
            (false, _) => Some(text),
            (true, false) => return fail(Errno::NOENT),
            (true, true) => (directory == libc::AT_FDCWD).then(|| b".".to_vec()),
        };
        Ok(Self { directory, text, follows })
    }

    pub fn held(descriptor: i32) -> Self {
        Self { directory: descriptor, text: None, follows: true }
    }

    pub fn is_held(&self) -> bool {
        self.text.is_none()
    }

    pub fn wants_directory(&self) -> bool {
        self.text.as_ref().is_some_and(|text| text.ends_with(b"/") || text.ends_with(b"/."))
    }

    /// Its name, if it is absolute and none of it is a link.
    pub fn plain(&self) -> Option<Name> {
        names::plain(self.text.as_ref().filter(|text| text.starts_with(b"/"))?)
    }

    /// Whether it ends in `.` or `..`, which cannot be made, moved or removed.
    fn ends_in_dots(&self) -> bool {
        let mut parts = self.text.iter().flat_map(|text| text.rsplit(|byte| *byte == b'/'));
        matches!(parts.find(|part| !part.is_empty()), None | Some(b"." | b".."))
    }
}

fn number(digits: &[u8]) -> Option<i32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The process or thread in whose part of /proc a name lies.
pub fn process_of(name: &[u8]) -> Option<i32> {
    number(names::parts(within(name, PROC)?).next()?)
}

pub fn kind_of(file: &OwnedFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode))
}

/// What a descriptor was opened for.
pub fn rights_of(file: impl AsFd) -> Result<Rights, Errno> {
    Ok(match fs::fcntl_getfl(file)? & (OFlags::ACCMODE | OFlags::PATH) {
        OFlags::RDONLY => Rights::READ,
        OFlags::WRONLY => Rights::WRITE,
        OFlags::RDWR => Rights::READ | Rights::WRITE,
        _ => Rights::NONE,
    })
}

impl Notification<'_> {
    /// The path in an argument, beneath the descriptor in the one before.
    pub fn path_at(&self, at: usize, flags: i32) -> Result<Path> {
        Path::new(self.int(at - 1), self.text(at)?, flags)
    }

    pub fn path(&self, at: usize, flags: i32) -> Result<Path> {
        Path::new(libc::AT_FDCWD, self.text(at)?, flags)
    }

    /// The name of one of the caller's directories. It is only a hint of where to start.
    pub fn start(&self, directory: i32) -> Result<Name> {
        let link = match directory {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread),
            _ => format!("/proc/{}/fd/{directory}", self.thread),
        };
        let text = match names::read_link(link.as_bytes()) {
            // Root owns that directory for a process that is not dumpable.
            Err(Errno::ACCESS) if directory != libc::AT_FDCWD => names::read_link(
                link_to(&self.descriptor(directory)?).as_os_str().as_encoded_bytes(),
            )?,
            text => text.map_err(|_| Errno::BADF)?,
        };
        let name = text.filter(|text| text.starts_with(b"/")).and_then(|text| names::plain(&text));
        Ok(self.rules().inside(name.ok_or(Errno::NOTDIR)?))
    }

    pub fn is_foreign(&self, name: &[u8]) -> bool {
        match process_of(name) {
            // The reaper, which is a copy of the agent, is the first process of a view.
            Some(pid) if self.rules().is_in_view => pid == 1,
            Some(pid) => !self.agent.is_inside(pid),
            None => false,
        }
    }

    /// Without `rights`, the name only has to be visible.
    pub fn permits(&self, name: &[u8], rights: Rights) -> bool {
        let rules = self.rules();
        let changes = rights & Rights::CHANGE;
        let is_granted =
            if rights.is_empty() { rules.is_visible(name) } else { rules.rights(name).has(rights) };
        if is_granted
            && (changes.is_empty() || (changes & self.protections().taken(name)).is_empty())
        {
            return true;
        }
        self.has_consent(name, rights) || self.agent.terminals.permits(name, rights)
    }

    /// The user's answer about a directory lifts no limit and no shadow in it.
    pub fn has_consent(&self, name: &[u8], rights: Rights) -> bool {
        let Some((consent, _)) = &self.agent.brief.consent else { return false };
        let is_limited =
            || !(self.rules().taken(&Pattern::tree(""), name) & (rights | Rights::READ)).is_empty();
        let changes_secret = || {
            !(rights & Rights::CHANGE).is_empty()
                && self.protections().disguise(name).is_some()
                && names::kind(&self.rules().real(name)).is_some()
        };
        consent.covers(name, rights) && !is_limited() && !changes_secret()
    }

    pub fn judge(&self, name: &[u8], rights: Rights) -> Result<()> {
        let rules = self.rules();
        if self.is_foreign(name) {
            return fail(Errno::NOENT);
        }
        if self.permits(name, rights) {
            return Ok(());
        }
        // As in a view, what was not given is not there.
        let is_change = !(rights & Rights::CHANGE).is_empty();
        let errno = if is_change || rules.is_visible(name) { Errno::ACCESS } else { Errno::NOENT };
        let would_help = rights.has(Rights::WRITE) || names::kind(&rules.real(name)).is_some();
        if would_help && within(name, PROC).is_none() {
            Err(Failure::Refused(Need::Path(name.to_vec(), rights), errno))
        } else {
            fail(errno)
        }
    }

    pub fn used_path(&self, name: &[u8], rights: Rights, is_new: bool) {
        self.agent.brief.journal.used(|| Need::Path(name.to_vec(), rights), is_new);
    }

    /// The text of a link as the caller would see it. `None` for what is no link.
    pub fn link(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let text = match within(name, PROC) {
            Some(b"/self") => self.ids_in_proc()?[0].to_string().into_bytes(),
            Some(b"/thread-self") => {
                let [process, thread] = self.ids_in_proc()?;
                format!("{process}/task/{thread}").into_bytes()
            }
            _ => match names::read_link(&self.rules().host(name)) {
                Ok(Some(text)) => text,
                _ => return Ok(None),
            },
        };
        self.judge(name, Rights::NONE)?;
        self.used_path(name, Rights::NONE, false);
        Ok(Some(text))
    }

    /// Which of the caller's own descriptors a name in /proc stands for.
    fn own_descriptor(&self, name: &[u8]) -> Option<i32> {
        let (directory, last) = names::split(name);
        let is_own =
            directory.ends_with(b"/fd") && process_of(name)? == self.ids_in_proc().ok()?[0];
        if is_own { number(last) } else { None }
    }

    fn walk(&self, path: &[u8], follows: bool) -> Result<Name> {
        names::walk(path, |name, then, left| {
            if then == Then::Ends && (!follows || self.own_descriptor(name).is_some()) {
                return Ok(None);
            }
            let text = self.link(name)?;
            if text.is_some() && within(name, PROC).is_none() {
                self.trail.follows(&self.rules().host(name), left);
            }
            if text.is_some() || then != Then::Climbs {
                return Ok(text);
            }
            // A view does not show what lies outside it.
            let is_there =
                self.agent.brief.duties.engine != Engine::View || self.rules().is_visible(name);
            let kind = if is_there { names::kind(&self.rules().host(name)) } else { None };
            match kind {
                Some(FileType::Directory) => Ok(None),
                Some(_) => fail(Errno::NOTDIR),
                None => fail(Errno::NOENT),
            }
        })
    }

    /// The name of a path with `..` in it, if one call shows that there is no link up to the last
    /// of those.
    fn climb(&self, path: &[u8]) -> Option<Name> {
        let end = path.windows(4).rposition(|part| part == b"/../")? + 4;
        let rules = self.rules();
        // The real directories on the way must be those that the caller sees.
        let is_as_seen = |name: &[u8]| {
            rules.is_in_view
                || self.agent.brief.duties.engine == Engine::Delegate && rules.host(name) == name
        };
        let name = names::walk(
            path,
            |name, _, _| if is_as_seen(name) { Ok(None) } else { Err(Errno::XDEV) },
        );
        let name = name.ok()?;
        let way = if rules.is_in_view { rules.host(&path[..end]) } else { path[..end].to_vec() };
        let is_whole = names::plain(&path[end..]).is_some() && names::pin(&way).is_ok();
        is_whole.then_some(name)
    }

    /// Gives `act` what the path leads to. It must follow no link, and have no effect if it meets
    /// one.
    pub fn reach<T>(&self, path: &Path, mut act: impl FnMut(Place) -> Result<T>) -> Result<T> {
        let Some(text) = &path.text else {
            return act(Place::Held(self.descriptor(path.directory)?));
        };
        self.trail.forget();
        let joined;
        let whole = if text.starts_with(b"/") {
            text
        } else {
            joined = [&self.start(path.directory)?, &b"/"[..], text].concat();
            &joined
        };
        let mut attempt = |name: &[u8]| match self.own_descriptor(name) {
            Some(number) if path.follows => {
                act(Place::Held(self.descriptor(number).map_err(|_| Errno::NOENT)?))
            }
            _ => {
                self.consider_spelling(name);
                act(Place::Named(name))
            }
        };
        // Most paths hold no link. The walk is for the rest, and for those that look forbidden.
        let plain = names::plain(whole).or_else(|| self.climb(whole));
        if let Some(name) = plain.filter(|name| within(name, PROC).is_none()) {
            match attempt(&name) {
                result if self.trail.was_refused() && self.rules().is_visible(&name) => {
                    return result;
                }
                Err(Failure::Plain(Errno::LOOP | Errno::ACCESS) | Failure::Refused(..)) => {}
                Err(_) if !self.rules().is_visible(&name) => {}
                result => return result,
            }
        }
        for _ in 0..TRIES {
            self.trail.forget();
            match attempt(&self.walk(whole, path.follows)?) {
                Err(Failure::Plain(Errno::LOOP)) => {}
                result => return result,
            }
        }
        fail(Errno::LOOP)
    }

    /// The name that an open file has now.
    pub fn name_of(&self, file: &OwnedFd) -> Option<Name> {
        let text = names::read_link(link_to(file).as_os_str().as_encoded_bytes())
            .ok()?
            .filter(|text| text.starts_with(b"/"))?;
        let name = self.rules().inside(names::plain(&text)?);
        self.consider_spelling(&name);
        // A descriptor of what a remap covers has no name inside.
        let how = OFlags::PATH | OFlags::NOFOLLOW;
        let named = self.trail.open_directly(&self.rules().host(&name), how, Mode::empty()).ok()?;
        is_same_file(file, &named).ok()?.then_some(name)
    }

    /// Holds what the path leads to, if the caller has these rights to it.
    pub fn object(&self, path: &mut Path, rights: Rights) -> Result<OwnedFd> {
        path.follows |= path.wants_directory();
        let mut flags = OFlags::PATH;
        flags.set(OFlags::NOFOLLOW, !path.follows);
        flags.set(OFlags::DIRECTORY, path.wants_directory());
        self.reach(path, |place| match place {
            Place::Named(name) => {
                self.judge(name, rights)?;
                let file = self.trail.open(&self.rules().host(name), flags, Mode::empty())?;
                self.used_path(name, rights, false);
                Ok(file)
            }
            Place::Held(file) => {
                let has = rights_of(&file)?;
                if has.is_empty() || !has.has(rights) {
                    let name = self.name_of(&file).ok_or(Errno::ACCESS)?;
                    self.judge(&name, rights)?;
                    self.used_path(&name, rights, false);
                }
                Ok(file)
            }
        })
    }

    /// Holds the directory of a name that is to be made, moved or removed, if `judge` agrees.
    pub fn entry(&self, path: &Path, judge: impl Fn(&[u8]) -> Result<()>) -> Result<Entry> {
        if path.ends_in_dots() {
            return fail(if self.number == libc::SYS_mkdir || self.number == libc::SYS_mkdirat {
                Errno::EXIST
            } else {
                Errno::INVAL
            });
        }
        self.reach(path, |place| {
            let Place::Named(name) = place else { return fail(Errno::INVAL) };
            let real = self.rules().host(name);
            let last = names::split(&real).1;
            // The directory comes first, so that no verdict is about a name with a link in it.
            let directory = self.trail.directory_of(&real);
            if directory.as_ref().err() != Some(&Errno::LOOP) {
                judge(name)?;
            }
            let slash = if path.wants_directory() { &b"/"[..] } else { b"" };
            Ok(Entry { name: name.to_vec(), directory: directory?, last: [last, slash].concat() })
        })
    }
}
