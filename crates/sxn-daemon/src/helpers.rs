//! The daemon's helper processes: how one is started, and what it then runs.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::Result;
use sxn_api::keeper::Channel;
use sxn_host::options::Helper;
use sxn_tx::record::Records;
use sxn_tx::{keeper, recovery};

use crate::{Options, bpf, secrets};

pub fn run(helper: &Helper, options: &Options) -> Result<()> {
    _ = nix::sys::prctl::set_name(c"sxnd");
    // A commit holds the files open that it rewrites.
    crate::sys::allow_descriptors(1 << 20)?;
    let daemon =
        || io::stdin().as_fd().try_clone_to_owned().map(|input| Channel::new(input.into()));
    match helper {
        Helper::TxKeep => keeper::serve(daemon()?, &bpf::tx::programs(&options.run_dir)),
        Helper::TxRecover => recovery::recover_and_sweep(
            &Records::new(&options.state_dir),
            &bpf::tx::programs(&options.run_dir),
        ),
        Helper::Trace => secrets::tracer::serve(daemon()?),
        Helper::Scrub => sxn_twin::scrubber::built_in(),
    }
}

/// `launcher` is a socket in the run folder, for each connection to which systemd starts the helper
/// outside the daemon's sandbox. Without systemd it is the daemon's child.
pub fn start(options: &Options, launcher: &str, subcommand: &str) -> io::Result<Channel> {
    let spawn = || {
        let (own, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sxnd").arg(subcommand).current_dir("/").process_group(0);
        let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
        thread::Builder::new().spawn(move || child.wait()).map(|_| own)
    };
    UnixStream::connect(options.run_dir.join(launcher)).or_else(|_| spawn()).map(Channel::new)
}
