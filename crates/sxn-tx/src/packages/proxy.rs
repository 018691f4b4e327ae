//! Stands in for systemd when a member runs `systemctl`.
//!
//! That program takes a view for a chroot, where it does nothing and exits with zero. So it is
//! stopped when it looks for one, and the keeper decides how it ends.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sxn_common::tx::note::Note;
use sxn_proc::{Fields, Start};

use super::actions::Action;
use super::systemctl::{Arguments, Meaning};
use super::{Call, Packages};
use crate::isolation::Claim;
use crate::steering;

/// As `/proc/PID/comm` has them.
const PACKAGE_MANAGERS: [&str; 11] = [
    "dpkg",
    "apt",
    "apt-get",
    "aptitude",
    "unattended-upgr",
    "rpm",
    "dnf",
    "dnf5",
    "yum",
    "zypper",
    "pacman",
];
/// What a package's script may ask for besides the actions on units.
const OTHER_ORDERS: [&str; 5] =
    ["kill", "reset-failed", "set-property", "clean", "set-environment"];
const ANCESTORS: usize = 64;
/// `systemctl` gives up on systemd sooner.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(120);
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
const SYS_ADMIN: u64 = 1 << 21;

enum Answer {
    /// It goes on as in a chroot.
    Proceed,
    /// It finds no chroot, and then no way to systemd.
    Refuse,
    /// It starts afresh, with the arguments that its memory has now.
    Again,
    Exit {
        code: u8,
        output: Vec<u8>,
        errors: Vec<u8>,
    },
}

impl Answer {
    fn exit(code: u8, message: String) -> Self {
        Self::Exit { code, output: Vec::new(), errors: message.into_bytes() }
    }
}

/// Whether a package manager in the same view has started a process.
fn is_packages(mut pid: u32) -> io::Result<bool> {
    let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/mnt"));
    let own = namespace(pid)?;
    for _ in 0..ANCESTORS {
        let status = Fields::status(pid)?;
        if status.word("Name").is_some_and(|name| PACKAGE_MANAGERS.contains(&name)) {
            return Ok(true);
        }
        pid = status.number("PPid")?;
        if namespace(pid).ok().as_ref() != Some(&own) {
            break;
        }
    }
    Ok(false)
}

/// The keeper must not lend its rights to a process that could not have asked systemd itself.
fn is_unconfined(pid: u32) -> io::Result<bool> {
    let status = Fields::status(pid)?;
    let users = |process: &str| fs::read_link(format!("/proc/{process}/ns/user"));
    Ok(status.ids("Uid")? == [0; 4]
        && status.mask("CapEff", 16)? & SYS_ADMIN != 0
        && status.word("NoNewPrivs") == Some("0")
        && users(&pid.to_string())? == users("self")?)
}

/// Whether it is in a real chroot or a container, within the view.
fn is_in_another_system(pid: u32) -> io::Result<bool> {
    let processes = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid"));
    Ok(fs::read_link(format!("/proc/{pid}/root"))? != Path::new("/")
        || processes(&pid.to_string())? != processes("self")?)
}

/// Since systemd 257, `--now` fails in a chroot. `line` is the process's command line.
fn drop_now(pid: u32, line: &str) -> io::Result<()> {
    const NOW: &str = "\0--now\0";
    // It is as long, and means nothing to these commands.
    const FILLER: &[u8] = b"\0--all\0";
    let offset = line.find(NOW).ok_or(io::ErrorKind::InvalidInput)?;
    let memory = File::options().write(true).open(format!("/proc/{pid}/mem"))?;
    memory.write_all_at(FILLER, Start::of(pid)?.command_line + offset as u64)
}

/// Writes to a process's standard output and error. A pipe's reader must not hold the keeper up.
fn write_to(pid: u32, texts: [Vec<u8>; 2]) -> io::Result<()> {
    let pid = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    let streams = [1, 2].map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()));
    let (done, waiter) = mpsc::channel::<()>();
    thread::Builder::new().spawn(move || {
        for (stream, text) in streams.into_iter().zip(texts) {
            // Nobody may be reading.
            _ = stream.map(|stream| File::from(stream).write_all(&text));
        }
        drop(done);
    })?;
    _ = waiter.recv_timeout(WRITE_TIMEOUT);
    Ok(())
}

impl Packages {
    /// Gives whether it can wait for the commit.
    fn defer(&mut self, arguments: &Arguments, words: &[String], is_packages: bool) -> bool {
        let verb = arguments.verb.as_str();
        let is_own = arguments.meaning() == Meaning::Order;
        if is_own && verb == "daemon-reload" {
            self.actions.reloads = true;
        } else if !is_packages || self.actions.is_full() {
            return false;
        } else if is_own && verb == "daemon-reexec" {
            self.actions.reexecutes = true;
        } else if is_own && let Some(action) = Action::of(verb) {
            arguments.operands.iter().for_each(|unit| self.actions.add(unit, action));
        } else if is_own && OTHER_ORDERS.contains(&verb)
            || arguments.is_for_user()
                && (Action::of(verb).is_some() || verb.starts_with("daemon-"))
        {
            self.actions.add_other(Call(words.to_vec()));
        } else {
            return false;
        }
        true
    }

    fn decide(&mut self, pid: u32, claim: &Claim) -> io::Result<Answer> {
        if !Path::new("/run/systemd/system").exists() || is_in_another_system(pid)? {
            return Ok(Answer::Proceed);
        }
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline"))?;
        let mut words = line.split_terminator('\0').map(str::to_owned);
        // Under the name `reboot`, say, it takes other arguments.
        if !words.next().is_some_and(|name| name.ends_with("systemctl")) {
            return Ok(Answer::Refuse);
        }
        let words: Vec<_> = words.collect();
        let arguments = Arguments::parse(&words);
        let call = Call(words.clone());
        match arguments.meaning() {
            Meaning::OnFiles => return Ok(Answer::Proceed),
            _ if !is_unconfined(pid)? => return Ok(Answer::Refuse),
            Meaning::Question => {
                claim.delay_answer(QUESTION_TIMEOUT);
                let done = call.run()?;
                let code = done.status.code().unwrap_or(1) as u8;
                return Ok(Answer::Exit { code, output: done.stdout, errors: done.stderr });
            }
            Meaning::OnFilesAndNow(verb) if is_packages(pid)? && !self.actions.is_full() => {
                let action = Action::of(verb).unwrap_or_default();
                drop_now(pid, &line)?;
                arguments.operands.iter().for_each(|unit| self.actions.add_now(unit, action));
                return Ok(Answer::Again);
            }
            Meaning::OnFilesAndNow(_) => {}
            _ if self.defer(&arguments, &words, is_packages(pid)?) => {
                return Ok(Answer::exit(0, String::new()));
            }
            _ => {}
        }
        let message = format!(
            "sxn: `{}` is refused in a transaction, whose files no service can see yet. Run it \
             before the transaction, or give it to --after.\n",
            call.show()
        );
        Ok(Answer::exit(1, message))
    }

    /// A member that runs `program` is about to look at init's root, and waits.
    pub fn serve_systemctl(&mut self, note: &Note, program: &str, claim: &Claim) {
        let is_systemctl = program.trim_end_matches(" (deleted)").ends_with("/systemctl");
        let answer = if is_systemctl { self.decide(note.pid, claim) } else { Ok(Answer::Proceed) };
        match answer.unwrap_or(Answer::Refuse) {
            Answer::Proceed => claim.answer(None),
            Answer::Refuse => claim.answer(Some(note.tid)),
            Answer::Again => steering::execute_again(note.tid, |starts| {
                claim.answer((!starts).then_some(note.tid));
            }),
            Answer::Exit { code, output, errors } => {
                steering::exit(note.tid, code, |exits| {
                    if exits {
                        _ = write_to(note.pid, [output, errors]);
                    }
                    claim.answer((!exits).then_some(note.tid));
                });
            }
        }
    }
}
