//! The terminals that a sandbox makes for itself.
//!
//! Under the delegate engine they lie in the machine's /dev/pts, where a number passes to another
//! user once its terminal has gone. So the agent holds each one, and opens it by that descriptor.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;
use sxn_proc::link_to;

use crate::agent::Brief;
use crate::agent::call::{Notification, Result, fail};
use crate::plan::names::{self, Name, is_beneath};
use crate::plan::{PTMX, PTS};
use crate::{Engine, locked};

pub struct Terminals(Mutex<BTreeMap<Name, OwnedFd>>);

fn is_alive(terminal: &OwnedFd) -> bool {
    fs::fstat(terminal).is_ok_and(|status| status.st_nlink != 0)
}

/// The caller's session, and the minor number of its controlling terminal.
fn controlling(thread: i32) -> Option<(i32, u32)> {
    let status = std::fs::read(format!("/proc/{thread}/stat")).ok()?;
    let after_name = str::from_utf8(status.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut fields = after_name.split_whitespace().skip(3);
    let session = fields.next()?.parse().ok()?;
    let device = fields.next()?.parse::<i32>().ok().filter(|device| *device != 0)?;
    Some((session, fs::minor(u64::from(device as u32))))
}

impl Terminals {
    pub fn new(brief: &Brief) -> Self {
        let given = brief.terminal.iter().filter(|_| brief.duties.engine == Engine::Delegate);
        let held = given.filter_map(|name| Some((name.clone(), names::pin(name).ok()?)));
        Self(Mutex::new(held.collect()))
    }

    pub fn permits(&self, name: &[u8], rights: Rights) -> bool {
        is_beneath(name, PTS)
            && (Rights::READ | Rights::WRITE).has(rights)
            && locked(&self.0).get(name).is_some_and(is_alive)
    }

    fn make(&self, flags: OFlags) -> Result<OwnedFd> {
        let master = fs::open(PTMX, flags, Mode::empty())?;
        let name = rustix::pty::ptsname(&master, Vec::new())?.into_bytes();
        let terminal = names::pin(&name)?;
        let mut all = locked(&self.0);
        all.retain(|_, terminal| is_alive(terminal));
        all.insert(name, terminal);
        Ok(master)
    }

    /// Opens a name that has been allowed, if it is a terminal that needs the agent's help.
    pub fn open(&self, call: &Notification, name: &[u8], flags: OFlags) -> Result<Option<OwnedFd>> {
        let rules = call.rules();
        let flags = (flags - OFlags::CREATE - OFlags::NOFOLLOW) | OFlags::CLOEXEC;
        let mut name = name.to_vec();
        // For the agent, /dev/tty is the terminal outside.
        if rules.real(&name) == b"/dev/tty" {
            let (session, number) = controlling(call.thread).ok_or(Errno::NXIO)?;
            if session == call.agent.reaper {
                let given = call.agent.brief.terminal.as_ref().ok_or(Errno::NXIO)?;
                return Ok(Some(names::open(given, flags, Mode::empty())?));
            }
            name = [PTS, format!("/{number}").as_bytes()].concat();
            call.judge(&name, Rights::READ | Rights::WRITE)?;
        }
        if name == PTMX && !rules.is_in_view {
            return self.make(flags).map(Some);
        }
        if !is_beneath(&name, PTS) {
            return Ok(None);
        }
        let held = locked(&self.0).get(&name).filter(|one| is_alive(one)).map(OwnedFd::try_clone);
        match held {
            Some(Ok(terminal)) => Ok(Some(fs::open(link_to(&terminal), flags, Mode::empty())?)),
            _ if rules.rights(&name).is_empty() => fail(Errno::NOENT),
            _ => Ok(Some(names::open(&rules.host(&name), flags, Mode::empty())?)),
        }
    }
}
