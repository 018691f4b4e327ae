//! Runs a scrubber as a process with no privileges. It gets a secret as its input, and prints the
//! shadow.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use nix::libc::SIGKILL;

use crate::sys;

/// A secret that is larger has no shadow.
pub const MOST_BYTES: u64 = 64 << 20;
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// Neither Debian nor systemd gives this uid to anyone, so no other process can look into a
/// scrubber.
const NOBODY: u32 = 65533;
/// Holds the secret's path.
const PATH_VARIABLE: &str = "SXN_SECRET";

/// The whole of a process that scrubs by the built-in formats.
pub fn built_in() -> Result<()> {
    let mut content = Vec::new();
    io::stdin().read_to_end(&mut content)?;
    let shadow =
        sxn_shadow::shadow(env::var_os(PATH_VARIABLE).unwrap_or_default().as_bytes(), &content);
    let mut output = io::stdout();
    Ok(output.write_all(&shadow).and_then(|()| output.flush())?)
}

/// Only for root.
pub fn run(words: &[String], path: &OsStr, content: &[u8]) -> Result<Vec<u8>> {
    let (program, arguments) = words.split_first().context("a scrubber has no command")?;
    let (input, mut feed) = io::pipe()?;
    let (result, output) = io::pipe()?;
    // So that it may open them again as /dev/stdin, and write there even if it has been tainted.
    fchown(&input, Some(NOBODY), None).and(fchown(&output, Some(NOBODY), None))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin").env(PATH_VARIABLE, path);
    // Its complaints could quote the secret.
    command.stdin(input).stdout(output).stderr(Stdio::null()).current_dir("/").process_group(0);
    sys::isolate(&mut command, NOBODY);
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    drop(command);
    let group = -(child.id() as i32);
    let (done, waiting) = channel::<()>();
    let mut shadow = Vec::new();
    let (status, is_late) = thread::scope(|scope| {
        scope.spawn(move || feed.write_all(content));
        let watch = scope.spawn(move || {
            let is_late = waiting.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout);
            _ = sys::send_signal(group, SIGKILL);
            is_late
        });
        let read = result.take(content.len() as u64 + 1).read_to_end(&mut shadow);
        let status = read.and_then(|_| child.wait());
        drop(done);
        (status, watch.join().unwrap_or(true))
    });
    ensure!(!is_late, "{program} took more than {} seconds", TIMEOUT.as_secs());
    ensure!(
        shadow.len() <= content.len(),
        "{program} printed more than the file's {} bytes",
        content.len()
    );
    ensure!(status.as_ref().is_ok_and(|status| status.success()), "{program} failed ({})", status?);
    ensure!(
        shadow.len() == content.len(),
        "{program} printed {} bytes for a file of {}",
        shadow.len(),
        content.len()
    );
    Ok(shadow)
}
