//! The process between the agent and the command. It outlives the agent just long enough to end the
//! rest.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use libc::{SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU};
use nix::sys::signal::{SigSet, Signal as Named};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, DumpableBehavior, Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use rustix::termios::tcsetpgrp;
use rustix::thread::CapabilitySet;

use super::channel::{Channel, Message};
use super::identity::{self, Identity};
use super::terminal::Inner;
use super::{Way, confine, view};
use crate::agent::Brief;
use crate::plan::names;
use crate::sys::process::{close_all_but, fork, signal, wait};
use crate::{filter, sys};

pub struct Orders {
    pub brief: Arc<Brief>,
    pub way: Way,
    pub ids: Identity,
    pub command: Vec<OsString>,
    pub environment: BTreeMap<OsString, OsString>,
    pub terminal: Option<Inner>,
    /// The file through which the command joins its cgroup.
    pub cgroup: Option<Arc<OwnedFd>>,
}

/// Kills and reaps every descendant of this process, which must be a subreaper. Only children are
/// signalled, whose numbers stay theirs until they are reaped.
pub fn end_descendants() {
    while wait(-1, libc::WNOHANG).is_ok() {
        let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let lists: Vec<_> = threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
            .collect();
        let children: Vec<i32> = lists
            .iter()
            .flat_map(|list| list.split(' '))
            .filter_map(|pid| pid.parse().ok())
            .collect();
        for child in &children {
            // Its group goes at once, which no chain of forks can outrun.
            let group = process::getpgid(Pid::from_raw(*child))
                .ok()
                .filter(|group| *group != process::getpgrp());
            _ = group.map(|group| process::kill_process_group(group, Signal::KILL));
            _ = signal(*child, SIGKILL);
        }
        children.iter().for_each(|child| _ = wait(*child, 0));
    }
}

impl Orders {
    fn prepare(&self, channel: &Channel) -> Result<()> {
        SigSet::all().thread_block()?;
        process::setsid()?;
        if let Some(terminal) = &self.terminal {
            terminal.adopt().context("cannot take the terminal")?;
        }
        let kept = self.terminal.as_ref().map(|terminal| terminal.file.as_raw_fd());
        let cgroup = self.cgroup.as_ref().map(|cgroup| cgroup.as_raw_fd());
        close_all_but(
            [Some(std::os::fd::AsFd::as_fd(channel).as_raw_fd()), kept, cgroup]
                .into_iter()
                .flatten()
                .collect(),
        )?;
        for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
            let is_directory =
                rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode).is_dir();
            ensure!(
                !is_directory,
                "a standard stream is a directory, which would lead out of the sandbox"
            );
        }
        let plan = &self.brief.plan;
        let dir = match &self.way {
            Way::View(layout) => view::enter(plan, layout, &self.ids).map(|()| plan.dir.clone())?,
            Way::Delegate(_) => {
                let lists_children = std::fs::exists("/proc/thread-self/children").unwrap_or(false);
                ensure!(
                    lists_children,
                    "the delegate engine needs a kernel with CONFIG_PROC_CHILDREN"
                );
                process::set_child_subreaper(Some(process::getpid()))?;
                process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
                self.brief.rules.host(&plan.dir)
            }
        };
        process::chdir(names::path(&dir))
            .with_context(|| format!("cannot start in {}", names::shown(&plan.dir)))
    }

    /// It shares the reaper's descriptors until `execve`, so the listener's number is all that it
    /// has to tell.
    fn become_command(&self, reaper: Pid, telling: &OwnedFd) -> Result<std::io::Error> {
        process::setpgid(None, None)?;
        if let Some(cgroup) = &self.cgroup {
            rustix::io::write(cgroup, b"0")
                .context("cannot join the cgroup that has the limits")?;
        }
        if let Some(terminal) = self.terminal.as_ref().filter(|terminal| terminal.is_interactive) {
            tcsetpgrp(&terminal.file, process::getpid())?;
        }
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        identity::keep_only(CapabilitySet::empty())?;
        confine::command(&self.way)?;
        let program = filter::program(&self.brief.duties, reaper.as_raw_nonzero().get());
        let mut command = Command::new(self.command.first().context("there is no command")?);
        command.args(&self.command[1..]).env_clear().envs(&self.environment);
        let listener =
            sys::seccomp::install(&program).context("cannot turn the seccomp filter on")?;
        rustix::io::write(telling, &listener.into_raw_fd().to_ne_bytes())?;
        SigSet::empty().thread_set_mask()?;
        Ok(command.exec())
    }

    /// Gives whether the command has ended.
    fn reap(&self, command: i32, channel: &Channel, has_input: &mut bool) -> bool {
        while let Ok(Some((pid, status))) = wait(-1, libc::WNOHANG | libc::WUNTRACED) {
            let waits_for_input =
                matches!(libc::WSTOPSIG(status), SIGTTIN | SIGTTOU) && !*has_input;
            let terminal = if waits_for_input { self.terminal.as_ref() } else { None };
            match terminal {
                _ if pid != command => {}
                _ if !libc::WIFSTOPPED(status) => {
                    channel.send(Message::Ended(status));
                    return true;
                }
                Some(terminal) => {
                    *has_input = true;
                    _ = Pid::from_raw(command).map(|group| tcsetpgrp(&terminal.file, group));
                    channel.send(Message::Reads);
                    _ = signal(-command, SIGCONT);
                }
                None => channel.send(Message::Stopped),
            }
        }
        false
    }

    fn watch(&self, channel: &Channel) -> Result<()> {
        self.prepare(channel)?;
        let children = SignalFd::with_flags(&Named::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC)?;
        let (told, telling) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let reaper = process::getpid();
        let command = fork(libc::CLONE_FILES, || {
            channel.send(match self.become_command(reaper, &telling) {
                Ok(error) => Message::NotRun(error.raw_os_error().unwrap_or(libc::EINVAL)),
                Err(error) => Message::Unbuilt(format!("{error:#}")),
            });
            125
        })?;
        let mut has_input = self.terminal.as_ref().is_some_and(|terminal| terminal.is_interactive);
        loop {
            let mut waits = [
                PollFd::new(&told, PollFlags::IN),
                PollFd::new(&children, PollFlags::IN),
                PollFd::new(channel, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
            let [is_told, has_child, has_message] = waits.map(|wait| !wait.revents().is_empty());
            if is_told {
                let mut number = [0; 4];
                rustix::io::read(&told, &mut number)?;
                let own = process::pidfd_open(reaper, PidfdFlags::empty())?;
                channel.send(Message::Listener(process::pidfd_getfd(
                    own,
                    i32::from_ne_bytes(number),
                    PidfdGetfdFlags::empty(),
                )?));
            }
            if has_child
                && children.read_signal().is_ok()
                && self.reap(command, channel, &mut has_input)
            {
                return Ok(());
            }
            if has_message {
                let Some(Message::Signal(number)) = channel.receive() else { return Ok(()) };
                // A terminal sends these to the whole job. The command may have left its group.
                let is_for_job = matches!(number, SIGINT | SIGQUIT | SIGTSTP | SIGCONT);
                if !is_for_job || signal(-command, number).is_err() {
                    _ = signal(command, number);
                }
            }
        }
    }

    /// The whole life of the reaper.
    pub fn carry_out(&self, channel: &Channel) -> i32 {
        if let Err(error) = self.watch(channel) {
            channel.send(Message::Unbuilt(format!("{error:#}")));
        }
        // A PID namespace ends with its first process.
        if matches!(self.way, Way::Delegate(_)) {
            end_descendants();
        }
        0
    }
}
