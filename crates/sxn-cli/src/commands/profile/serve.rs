//! Rebinds one profile for the daemon, which talks to it on standard input. It parses files that
//! anyone may have built, so it has no privileges.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result, anyhow, ensure};
use nix::libc::O_NONBLOCK;
use nix::unistd::{geteuid, setgroups, setresgid, setresuid};
use sxn_api::keeper::Channel;
use sxn_api::rebind::{Answer, Request};
use sxn_api::text::{shown, unescape};
use sxn_profile::elf::root::{Root, from_bytes};
use sxn_profile::rebind::{Options, rebind};

const NOBODY: u32 = 65_534;

fn drop_privileges() -> nix::Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    setgroups(&[])?;
    setresgid(NOBODY.into(), NOBODY.into(), NOBODY.into())?;
    setresuid(NOBODY.into(), NOBODY.into(), NOBODY.into())
}

fn is_denied(error: io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

fn answer(request: Request) -> Result<String> {
    drop_privileges().context("the helper cannot give up its privileges")?;
    let policy = sxn_policy::parse(&request.text).map_err(|_| anyhow!("it is no valid policy"))?;
    let calls = policy.calls.context("it has no [calls] table")?;
    let root = Root::open("/".as_ref())?;
    let mut seen: Vec<_> =
        request.seen.iter().map(|path| from_bytes(&unescape(path)).to_owned()).collect();
    // A file that the helper cannot even look at may be root's.
    seen.retain(|path| root.is_roots(path) || fs::metadata(path).is_err_and(is_denied));
    for path in &seen {
        let opened = File::options().read(true).custom_flags(O_NONBLOCK).open(path);
        ensure!(!opened.is_err_and(is_denied), "its helper may not read {}", shown(path));
    }
    Ok(rebind(&root, &request.text, &calls, &Options { seen, is_unattended: true })?.text)
}

pub fn run() -> Result<()> {
    let mut daemon = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let answer: Answer = answer(daemon.receive()?).map_err(|error| format!("{error:#}"));
    Ok(daemon.send(&answer)?)
}
