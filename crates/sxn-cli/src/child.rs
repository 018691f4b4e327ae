//! A command that sxnctl runs for its user.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{fmt, io};

use sxn_api::client;
use sxn_api::text::shown;
use sxn_api::varlink::Refusal;

pub const OWN_FAILURE: u8 = 125;

/// The command could not be started.
#[derive(Debug)]
pub struct NotRun {
    pub code: u8,
    message: String,
}

impl fmt::Display for NotRun {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for NotRun {}

impl NotRun {
    pub fn new(program: &OsString, error: &io::Error) -> Self {
        Self {
            code: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 },
            message: format!("cannot run {}: {error}", shown(program)),
        }
    }
}

/// For the commands that exit as another does: their own failures must not look like that other's.
pub fn own_failure(error: anyhow::Error) -> anyhow::Error {
    let is_absence = error.downcast_ref().is_some_and(client::Error::is_absence);
    if is_absence || error.is::<Refusal>() || error.is::<NotRun>() {
        error
    } else {
        NotRun { code: OWN_FAILURE, message: format!("{error:#}") }.into()
    }
}

/// `command` has at least the program.
pub fn spawn(command: &[OsString], output: Stdio) -> Result<Child, NotRun> {
    let started = Command::new(&command[0]).args(&command[1..]).stdout(output).spawn();
    started.map_err(|error| NotRun::new(&command[0], &error))
}

/// As a shell gives it.
pub fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
