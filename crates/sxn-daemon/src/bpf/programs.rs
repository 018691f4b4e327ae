//! Verifies programs and attaches them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io, thread};

use anyhow::{Context, Result, anyhow, bail};
use aya::programs::links::FdLink;
use aya::programs::{KProbe, Lsm, Program, ProgramError};
use aya::{Btf, BtfError, Ebpf};
use nix::libc::{EINVAL, ENOENT};
use sxn_common::hooks::{GUARD, Hook, OVERRIDE};
use sxn_host::support::Unsupported;

use super::targets::Targets;
use crate::errors::{errno, is_shortage};

const VERIFIERS: usize = 4;

/// Of the hook's pin.
pub fn name(hook: &Hook) -> String {
    format!("{}_{}", hook.role, hook.target)
}

/// Of the hook's program.
fn symbol(hook: &Hook) -> String {
    if hook.role == GUARD { GUARD.to_owned() } else { name(hook) }
}

macro_rules! with_program {
    ($found:expr, $hook:expr, $program:ident => $body:expr) => {
        match $found {
            Some(Program::Lsm($program)) => $body,
            Some(Program::FEntry($program)) => $body,
            Some(Program::FExit($program)) => $body,
            Some(Program::BtfTracePoint($program)) => $body,
            Some(Program::Iter($program)) => $body,
            _ => bail!("the BPF object has no program for {}", $hook.target),
        }
    };
}

/// The line of a verifier's log that gives the cause. Only statistics come after it.
fn cause_in(log: &str) -> Option<&str> {
    const STATISTICS: [&str; 5] =
        ["processed ", "verification time ", "stack depth ", "insns processed ", "subprog "];
    let is_statistic = |line: &str| STATISTICS.iter().any(|start| line.starts_with(start));
    log.lines().rev().map(str::trim).find(|line| !line.is_empty() && !is_statistic(line))
}

pub struct Verifier {
    btf: Btf,
    log_directory: PathBuf,
}

impl Verifier {
    pub fn new(targets: &Targets, log_directory: &Path) -> Result<Self> {
        Ok(Self { btf: targets.to_btf()?, log_directory: log_directory.to_owned() })
    }

    /// One line about a program that did not load. The verifier's own thousands go to a file.
    fn rejection(&self, hook: &Hook, error: ProgramError) -> anyhow::Error {
        let error = anyhow::Error::from(error);
        if is_shortage(&error)
            && let Some(number) = errno(&error)
        {
            let cause = anyhow!(io::Error::from_raw_os_error(number));
            return cause.context(format!("cannot load the program for {}", hook.target));
        }
        let start = format!("the kernel rejects the program for {}", hook.target);
        let Some(ProgramError::LoadError { io_error, verifier_log }) = error.downcast_ref() else {
            return Unsupported(format!("{start}: {error}")).into();
        };
        let log = verifier_log.to_string();
        let cause = cause_in(&log).map_or_else(|| io_error.to_string(), str::to_owned);
        let path = self.log_directory.join(format!("verifier-{}.log", name(hook)));
        let end = match fs::write(&path, &log) {
            Ok(()) => format!("the verifier's log is {}", path.display()),
            Err(error) => format!("cannot write the verifier's log to {}: {error}", path.display()),
        };
        Unsupported(format!("{start} ({cause}); {end}")).into()
    }

    /// Has the kernel verify the programs, on several CPUs.
    pub fn verify(&self, hooks: &[Hook], ebpf: &mut Ebpf) -> Result<()> {
        let mut programs: BTreeMap<_, _> = ebpf.programs_mut().collect();
        let jobs = hooks.iter().map(|hook| (hook, programs.remove(name(hook).as_str())));
        let queue = Mutex::new(jobs);
        let next = || queue.lock().ok()?.next();
        let work = || {
            std::iter::from_fn(next).try_for_each(|(hook, found)| {
                with_program!(found, hook, program => program.load(hook.target, &self.btf))
                    .map_err(|error| self.rejection(hook, error))
            })
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(VERIFIERS);
        thread::scope(|scope| {
            let mut workers = Vec::new();
            for _ in 0..threads {
                workers.push(thread::Builder::new().spawn_scoped(scope, work)?);
            }
            for worker in workers {
                worker.join().ok().context("a verifying thread failed")??;
            }
            Ok(())
        })
    }

    /// Has the kernel verify a copy of the guard, in place of the one before. False if it lacks the
    /// hook.
    pub fn verify_guard(&self, hook: &Hook, ebpf: &mut Ebpf) -> Result<bool> {
        let program: &mut Lsm = ebpf.program_mut(GUARD).context("no guard")?.try_into()?;
        if program.fd().is_ok() {
            program.unload()?;
        }
        match program.load(hook.target, &self.btf) {
            Ok(()) => Ok(true),
            Err(ProgramError::Btf(BtfError::UnknownBtfTypeName { .. })) => Ok(false),
            Err(error) => Err(self.rejection(hook, error)),
        }
    }
}

/// Attaches a program that has been verified.
pub fn attach(hook: &Hook, ebpf: &mut Ebpf) -> Result<FdLink> {
    let link: Result<FdLink> = with_program!(ebpf.program_mut(&symbol(hook)), hook, program => (|| {
        let id = program.attach()?;
        #[allow(clippy::unnecessary_fallible_conversions, reason = "an iterator's link needs it")]
        Ok(program.take_link(id)?.try_into()?)
    })());
    match link.with_context(|| format!("cannot attach to {}", hook.target)) {
        Err(error) if !is_shortage(&error) => Err(Unsupported(format!("{error:#}")).into()),
        outcome => outcome,
    }
}

/// Attaches the kprobe that makes a doomed call fail. `None` if the kernel leaves that call out.
pub fn attach_override(function: &str, ebpf: &mut Ebpf) -> Result<Option<FdLink>> {
    let program: &mut KProbe = ebpf.program_mut(OVERRIDE).context("no kprobe")?.try_into()?;
    if program.fd().is_err() {
        program.load().context("cannot load the kprobe that stops calls")?;
    }
    match program.attach(function, 0).map_err(anyhow::Error::from) {
        Ok(id) => Ok(Some(program.take_link(id)?.try_into()?)),
        // There is no such function, or only a stub that cannot be overridden and does nothing.
        Err(error) if matches!(errno(&error), Some(ENOENT | EINVAL)) => Ok(None),
        Err(error) => Err(error.context(format!("cannot attach a kprobe to {function}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::cause_in;

    #[test]
    fn the_cause_comes_before_the_statistics() {
        let log = "12: (85) call pc+7\nR2 is not a scalar\nverification time 90 usec\n\
                   stack depth 8+0\nprocessed 13 insns (limit 1000000)\n\n";
        assert_eq!(cause_in(log), Some("R2 is not a scalar"));
        assert_eq!(cause_in(""), None);
    }
}
