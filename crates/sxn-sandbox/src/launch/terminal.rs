//! The sandbox gets a terminal of its own and never holds the user's, so it can neither type into
//! that nor read from it later.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes, Termios, isatty, tcgetattr, tcsetattr};

use crate::locked;
use crate::plan::names::Name;

/// How soon a job notices that it has come to the foreground.
const GLANCE: Duration = Duration::from_millis(100);

/// The side that the command gets.
pub struct Inner {
    pub file: OwnedFd,
    /// Otherwise the command is part of a pipeline, and gets the keyboard only when it asks for it.
    pub is_interactive: bool,
}

impl Inner {
    /// For the leader of a new session.
    pub fn adopt(&self) -> rustix::io::Result<()> {
        rustix::process::ioctl_tiocsctty(&self.file)?;
        for (stream, replace) in
            [stdin(), stdout(), stderr()].into_iter().zip([dup2_stdin, dup2_stdout, dup2_stderr])
        {
            if isatty(stream) {
                replace(&self.file)?;
            }
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Modes {
    /// The user's modes, while their terminal is raw.
    saved: Option<Termios>,
    is_released: bool,
}

#[derive(Clone)]
struct Ends {
    master: Arc<File>,
    input: BorrowedFd<'static>,
    keyboard: Arc<Mutex<Modes>>,
    is_interactive: bool,
}

/// The user's terminal, for a thread that has to ask them something.
pub struct Keyboard(Ends);

/// Also true once the sandbox has closed its terminal.
fn has_output(master: &File, timeout: Option<&Timespec>) -> bool {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(master, PollFlags::IN)], timeout)) == Ok(1)
}

impl Keyboard {
    /// Gives the user's terminal its modes back, and keeps the sandbox from it, for as long as the
    /// result is held.
    pub fn pause(&self) -> MutexGuard<'_, Modes> {
        // What the sandbox has written so far comes first, unless it goes on writing.
        let start = Instant::now();
        while has_output(&self.0.master, Some(&Timespec::default())) && start.elapsed() < 5 * GLANCE
        {
            thread::sleep(Duration::from_millis(1));
        }
        self.0.pause()
    }
}

pub struct Terminal {
    pub name: Name,
    ends: Ends,
    output: BorrowedFd<'static>,
}

/// `None` if no standard stream is a terminal.
pub fn open() -> io::Result<Option<(Terminal, Inner)>> {
    let Some(input) = [stdin(), stdout(), stderr()].into_iter().find(|stream| isatty(stream))
    else {
        return Ok(None);
    };
    let output = [stdout(), stderr()].into_iter().find(|stream| isatty(stream)).unwrap_or(input);
    let is_interactive = isatty(stdin()) && isatty(stdout());
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let file = pty::ioctl_tiocgptpeer(&master, flags)?;
    let name = pty::ptsname(&master, Vec::new())?.into_bytes();
    let mut modes = tcgetattr(input)?;
    // In a pipeline the user's terminal goes on processing output, for the other commands.
    if !is_interactive {
        modes.output_modes -= OutputModes::OPOST;
    }
    tcsetattr(&file, OptionalActions::Now, &modes)?;
    let ends =
        Ends { master: Arc::new(master.into()), input, keyboard: Arc::default(), is_interactive };
    ends.resize();
    Ok(Some((Terminal { name, ends, output }, Inner { file, is_interactive })))
}

impl Ends {
    fn resize(&self) {
        _ = termios::tcgetwinsize(self.input)
            .and_then(|size| termios::tcsetwinsize(&*self.master, size));
    }

    fn pause(&self) -> MutexGuard<'_, Modes> {
        let mut keyboard = locked(&self.keyboard);
        if let Some(saved) = keyboard.saved.take() {
            _ = tcsetattr(self.input, OptionalActions::Drain, &saved);
        }
        keyboard
    }

    /// Makes the user's terminal raw, if this job is in the foreground. `None` once the sandbox has
    /// ended.
    fn claim(&self) -> Option<bool> {
        let mut keyboard = Some(locked(&self.keyboard)).filter(|keyboard| !keyboard.is_released)?;
        let is_foreground = termios::tcgetpgrp(self.input)
            .map_or(true, |group| group == rustix::process::getpgrp());
        if is_foreground && keyboard.saved.is_none() {
            let saved = tcgetattr(self.input).ok()?;
            let mut raw = saved.clone();
            raw.make_raw();
            if !self.is_interactive {
                raw.output_modes = saved.output_modes;
            }
            tcsetattr(self.input, OptionalActions::Drain, &raw).ok()?;
            keyboard.saved = Some(saved);
            self.resize();
        }
        Some(is_foreground)
    }

    /// A question may have taken what was typed, and a read that waited would take its next answer.
    fn read_keys(&self, bytes: &mut [u8]) -> rustix::io::Result<usize> {
        let _no_question = locked(&self.keyboard);
        match poll(&mut [PollFd::new(&self.input, PollFlags::IN)], Some(&Timespec::default()))? {
            0 => Ok(0),
            _ => rustix::io::read(self.input, bytes),
        }
    }

    fn copy_input(&self) {
        let mut bytes = [0; 4096];
        while let Some(is_foreground) = self.claim() {
            let patience = Timespec { tv_sec: 0, tv_nsec: GLANCE.as_nanos() as i64 };
            if !is_foreground {
                thread::sleep(GLANCE);
            } else if poll(&mut [PollFd::new(&self.input, PollFlags::IN)], Some(&patience)) == Ok(1)
                && self.claim() == Some(true)
            {
                match self.read_keys(&mut bytes) {
                    Ok(length @ 1..) => {
                        _ = io::Write::write_all(&mut &*self.master, &bytes[..length])
                    }
                    _ => thread::sleep(GLANCE),
                }
            }
        }
    }
}

impl Terminal {
    pub fn resize(&self) {
        self.ends.resize();
    }

    /// The thread ends when all that the sandbox wrote has been shown.
    pub fn relay(&self) -> io::Result<JoinHandle<()>> {
        if self.ends.is_interactive {
            self.relay_input()?;
        }
        let Ends { master, keyboard, .. } = self.ends.clone();
        let mut output = File::from(self.output.try_clone_to_owned()?);
        thread::Builder::new().spawn(move || {
            let mut bytes = [0; 4096];
            while has_output(&master, None) {
                // Nothing may overwrite a question to the user.
                let _no_question = locked(&keyboard);
                let read = rustix::io::retry_on_intr(|| rustix::io::read(&*master, &mut bytes));
                let Ok(length @ 1..) = read else { break };
                _ = io::Write::write_all(&mut output, &bytes[..length]);
            }
        })
    }

    pub fn relay_input(&self) -> io::Result<()> {
        let ends = self.ends.clone();
        ends.claim();
        thread::Builder::new().spawn(move || ends.copy_input()).map(drop)
    }

    /// Gives the user's terminal its modes back, for as long as the result is held.
    pub fn pause(&self) -> MutexGuard<'_, Modes> {
        self.ends.pause()
    }

    pub fn keyboard(&self) -> Keyboard {
        Keyboard(self.ends.clone())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.pause().is_released = true;
    }
}
