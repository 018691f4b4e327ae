//! The daemon's command line. It lives here so that `sxnctl` can write the manual page for it.

use std::path::PathBuf;

/// Enforce sxn's policies in the kernel, and report what they stop
///
/// Runs in the foreground. Stopping it leaves the kernel enforcing; `sxnctl unload` detaches.
/// SIGHUP reloads the configuration and the policies. RUST_LOG=debug shows more, including the
/// kernel programs' own messages.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "sxnd", version, disable_help_subcommand = true)]
pub struct DaemonOptions {
    /// Holds sxnd.toml and policy.d/
    #[arg(long, value_name = "DIR", default_value = sxn_api::CONFIG_DIR)]
    pub config_dir: PathBuf,
    /// Holds the event history and the last good policies
    #[arg(long, value_name = "DIR", default_value = "/var/lib/sxn")]
    pub state_dir: PathBuf,
    /// Holds the control socket and what ends at reboot
    #[arg(long, value_name = "DIR", default_value = "/run/sxn")]
    pub run_dir: PathBuf,
    #[command(subcommand)]
    pub helper: Option<Helper>,
}

/// The daemon's helper processes, which its unit's sandbox must not hold.
#[derive(Clone, Debug, clap::Subcommand)]
pub enum Helper {
    /// Keep the transaction that is ordered over standard input
    #[command(hide = true)]
    TxKeep,
    /// Finish or drop the transactions whose keepers have gone
    #[command(hide = true)]
    TxRecover,
    /// Store the labels that the kernel has made since sxnd stopped
    #[command(hide = true)]
    StoreLabels,
    /// Run the twins, as ordered over standard input
    #[command(hide = true)]
    Trace,
    /// Print the shadow of standard input
    #[command(hide = true)]
    Scrub,
}
