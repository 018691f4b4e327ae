//! Unix sockets. Their paths are resolved by the agent, so a view needs no mount for them.

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::{Endpoint, Pattern, Rights};
use sxn_proc::link_to;

use super::Route;
use super::address::{self, Address};
use crate::Engine;
use crate::agent::call::{Failure, Notification, Result, fail};
use crate::agent::resolve::{Entry, Path, Place};
use crate::journal::Need;
use crate::plan::names;
use crate::plan::network::has_abstract;
use crate::sys::landlock::{self, Ruleset};
use crate::sys::socket as raw;

fn covering<'a>(
    call: &'a Notification,
    rules: &'a [Endpoint],
    name: &'a [u8],
) -> impl Iterator<Item = &'a Pattern> {
    let patterns = rules.iter().filter_map(Endpoint::path);
    patterns
        .filter(|pattern| pattern.matches(name) && call.rules().taken(pattern, name) != Rights::ALL)
}

fn named(name: &[u8]) -> Endpoint {
    Endpoint::Unix(Pattern::tree(name))
}

fn judge_abstract(
    call: &Notification,
    rules: &[Endpoint],
    name: Vec<u8>,
    need: fn(Endpoint) -> Need,
) -> Result<Vec<u8>> {
    // A view makes its own sockets then, in a network namespace that holds no others.
    let duties = &call.agent.brief.duties;
    let is_private = duties.has_loopback && duties.engine == Engine::View && !duties.has_abstract;
    let is_allowed = is_private || has_abstract(rules, &name);
    let bytes = address::unix(&[&[0], &name[..]].concat());
    let need = need(Endpoint::Abstract(name));
    if !is_allowed {
        return Err(Failure::Refused(need, Errno::ACCESS));
    }
    call.used(|| need);
    Ok(bytes)
}

pub fn route(call: &Notification, to: Address) -> Result<Route> {
    let rules = &call.network().connect;
    let path = match to {
        Address::Abstract(name) => {
            return Ok(Route(judge_abstract(call, rules, name, Need::Connect)?, None));
        }
        Address::Path(text) => Path::new(libc::AT_FDCWD, text, 0)?,
        _ => return fail(Errno::INVAL),
    };
    let reached = call.reach(&path, |place| {
        let Place::Named(name) = place else { return fail(Errno::ACCESS) };
        let socket = call.trail.open(&call.rules().host(name), OFlags::PATH, Mode::empty());
        if covering(call, rules, name).next().is_none() {
            // What was not given looks missing, whether or not it is.
            let is_visible = call.rules().is_visible(name);
            let errno = if is_visible { Errno::ACCESS } else { Errno::NOENT };
            return match socket {
                Ok(_) => Err(Failure::Refused(Need::Connect(named(name)), errno)),
                Err(error) if is_visible || error == Errno::LOOP => fail(error),
                Err(_) => fail(errno),
            };
        }
        let socket = socket?;
        call.used(|| Need::Connect(named(name)));
        Ok(socket)
    });
    // libc tries nscd's socket by way of /var/run, which is not worth a note.
    let socket = reached.map_err(|failure| match failure {
        Failure::Refused(Need::Path(..), errno) => errno.into(),
        failure => failure,
    })?;
    Ok(Route(address::unix(link_to(&socket).as_os_str().as_encoded_bytes()), Some(socket)))
}

/// A socket keeps the path that it was bound with, and programs ask for it. So the whole path is
/// used, in a thread that Landlock lets make sockets only beneath the directory that was judged.
fn bind_in_full(socket: &OwnedFd, entry: &Entry) -> Result<i64, Errno> {
    let bind = || {
        let ruleset = Ruleset::new(landlock::MAKE_SOCK, 0)?;
        ruleset.allow(&entry.directory, landlock::MAKE_SOCK)?;
        ruleset.enforce()?;
        raw::bind(socket, &address::unix(&entry.name))
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, bind);
        thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(Err(Errno::AGAIN))
    })
}

pub fn bind(call: &Notification, socket: &OwnedFd, at: Address) -> Result<()> {
    let rules = &call.network().listen;
    let text = match at {
        Address::Path(text) => text,
        Address::Abstract(name) => {
            return Ok(
                raw::bind(socket, &judge_abstract(call, rules, name, Need::Listen)?).map(drop)?
            );
        }
        Address::Unnamed => {
            judge_abstract(call, rules, b"*".to_vec(), Need::Listen)?;
            return Ok(raw::bind(socket, &address::unix(b"")).map(drop)?);
        }
        _ => return fail(Errno::INVAL),
    };
    let path = Path::new(libc::AT_FDCWD, text.clone(), libc::AT_SYMLINK_NOFOLLOW)?;
    let entry = call.entry(&path, |name| match covering(call, rules, name).next() {
        Some(_) => Ok(()),
        None => Err(Failure::Refused(Need::Listen(named(name)), Errno::ACCESS)),
    })?;
    call.adopt_umask()?;
    let directory = names::split(&entry.name).0;
    let is_whole = covering(call, rules, directory).any(|pattern| pattern.beneath)
        && call
            .rules()
            .limits
            .iter()
            .all(|(limit, _)| limit.reach(directory) == Default::default());
    if is_whole && text == entry.name && call.rules().host(&entry.name) == entry.name {
        bind_in_full(socket, &entry)?;
    } else {
        // This thread has a working directory of its own.
        rustix::process::fchdir(&entry.directory)?;
        let bound = raw::bind(socket, &address::unix(&entry.last));
        call.agent.enter_view()?;
        bound?;
    }
    call.used(|| Need::Listen(named(&entry.name)));
    call.used_path(&entry.name, Rights::NONE, true);
    Ok(())
}
