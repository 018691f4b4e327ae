//! Starts an ordinary user's command in a view, which they have no right to enter themselves.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, anyhow, ensure};
use nix::libc::RLIMIT_RTTIME;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, chroot, setgroups, setresgid, setresuid, setsid};
use rustix::process::{getpriority_process, setpriority_process};
use sxn_api::keeper::Launch;
use sxn_api::text::unescape;
use sxn_proc::Fields;

use super::Caller;
use crate::sys;
use sxn_host::mounts;

/// What a child would have from the caller, and is kept in a file of `/proc`.
const SETTINGS: [&str; 2] = ["loginuid", "oom_score_adj"];

/// The file through which a process joins the caller's cgroup, unless the keeper is in that too.
fn cgroup(pid: u32) -> Result<Option<File>> {
    let [theirs, own] = [pid.to_string(), "self".into()]
        .map(|process| fs::read_to_string(format!("/proc/{process}/cgroup")));
    let theirs = theirs?;
    let own = own?;
    if theirs == own {
        return Ok(None);
    }
    let path = theirs.lines().find_map(|line| line.strip_prefix("0::/"));
    let mount = mounts::of("self")?.into_iter().find(|mount| mount.kind == "cgroup2");
    let (path, mount) = path.zip(mount).context("the machine has no cgroup2")?;
    Ok(Some(File::options().write(true).open(mount.path.join(path).join("cgroup.procs"))?))
}

/// It gets the caller's ids, cgroup, limits and umask, and a session of its own. The inner error is
/// that of a command that cannot be run.
pub fn spawn(
    caller: &Caller,
    launch: Launch,
    streams: Vec<OwnedFd>,
    view: &File,
) -> Result<io::Result<Child>> {
    let Caller { pid, uid, gid, groups } = caller.clone();
    let status = Fields::status(caller.pid)?;
    ensure!(
        status.ids("Uid")? == [uid; 4] && status.ids("Gid")? == [gid; 4],
        "a set-id program cannot run a command in a transaction"
    );
    let bytes = |text: &String| OsString::from_vec(unescape(text));
    let (program, arguments) = launch.command.split_first().context("there is no command")?;
    let [input, output, errors] =
        <[OwnedFd; 3]>::try_from(streams).map_err(|_| anyhow!("it has no standard streams"))?;
    let mut command = Command::new(bytes(program));
    command.args(arguments.iter().map(bytes)).stdin(input).stdout(output).stderr(errors);
    command
        .env_clear()
        .envs(launch.environment.iter().map(|(name, value)| (bytes(name), bytes(value))));

    let cgroup = cgroup(pid)?;
    let view = view.try_clone()?;
    let directory = bytes(&launch.directory);
    let mask = Mode::from_bits_truncate(status.mask("Umask", 8)? as u32);
    let niceness = getpriority_process(rustix::process::Pid::from_raw(pid as i32))?;
    let limits =
        (0..=RLIMIT_RTTIME).map(|resource| sys::limit(Pid::from_raw(pid as i32), resource, None));
    let limits = limits.collect::<io::Result<Vec<_>>>()?;
    let settings = SETTINGS.map(|name| (name, fs::read(format!("/proc/{pid}/{name}")).ok()));
    sys::before_exec(&mut command, move || {
        cgroup.as_ref().map_or(Ok(()), |mut cgroup| cgroup.write_all(b"0"))?;
        for (name, value) in &settings {
            let own = format!("/proc/self/{name}");
            value
                .as_ref()
                .filter(|value| fs::read(&own).ok().as_ref() != Some(value))
                .map_or(Ok(()), |value| fs::write(&own, value))?;
        }
        setpriority_process(None, niceness)?;
        setsid()?;
        setns(&view, CloneFlags::CLONE_NEWNS)?;
        // This makes it a member.
        chroot("/")?;
        (0..).zip(&limits).try_for_each(|(resource, limit)| {
            sys::limit(Pid::from_raw(0), resource, Some(limit)).map(drop)
        })?;
        setgroups(&groups)?;
        setresgid(gid.into(), gid.into(), gid.into())?;
        setresuid(uid.into(), uid.into(), uid.into())?;
        // Until its program starts, it has the keeper's descriptors.
        prctl::set_dumpable(false)?;
        prctl::set_no_new_privs()?;
        sys::leave_keyring()?;
        umask(mask);
        SigSet::empty().thread_set_mask()?;
        std::env::set_current_dir(&directory)
    });
    Ok(command.spawn())
}
