//! Starts the daemon's helper processes.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{io, thread};

use sxn_api::keeper::Channel;

/// For each connection to `socket`, systemd starts the helper outside the daemon's sandbox. Without
/// systemd it is the daemon's child. This can wait for systemd, so it is not for the main thread.
pub fn start(socket: &Path, subcommand: &str) -> io::Result<Channel> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("sxnd").arg(subcommand);
    start_command(socket, command)
}

/// The same for a helper that is another program.
pub fn start_command(socket: &Path, command: Command) -> io::Result<Channel> {
    let stream = UnixStream::connect(socket).or_else(|_| spawn(command))?;
    Ok(Channel::new(stream))
}

fn spawn(mut command: Command) -> io::Result<UnixStream> {
    let (own, theirs) = UnixStream::pair()?;
    command.current_dir("/").process_group(0);
    let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
    thread::Builder::new().spawn(move || child.wait())?;
    Ok(own)
}
