//! What the daemon's helper processes run.

use std::io;
use std::os::fd::AsFd;

use anyhow::Result;
use sxn_api::keeper::Channel;
use sxn_host::options::Helper;
use sxn_tx::{keeper, recovery};

use crate::protections::{secrets, transactions};
use crate::{Options, sys};

fn channel_to_daemon() -> io::Result<Channel> {
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    Ok(Channel::new(input.into()))
}

pub fn run(helper: &Helper, options: &Options) -> Result<()> {
    // It would show as `exe` in `ps`.
    nix::sys::prctl::set_name(c"sxnd")?;
    // A commit holds the files open that it rewrites.
    sys::allow_descriptors(1 << 20)?;
    let programs = transactions::programs(&options.run_dir);
    match helper {
        Helper::TxKeep => keeper::serve(channel_to_daemon()?, &programs),
        Helper::TxRecover => {
            recovery::recover_and_sweep(&options.state_dir, &options.run_dir, &programs)
        }
        Helper::StoreLabels => secrets::leftovers::store(options),
        Helper::Trace => secrets::tracer::serve(channel_to_daemon()?),
        Helper::Scrub => sxn_twin::scrubber::built_in(),
    }
}
