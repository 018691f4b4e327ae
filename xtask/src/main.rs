//! `cargo xtask`: sets up, tests, measures and packages sxn.

mod archive;
mod bench;
mod beside;
mod build;
mod cache;
mod conformance;
mod deb;
mod flawed;
mod fleet;
mod fuzz;
mod guest;
mod kernel;
mod machine;
mod setup;
mod suites;
mod survey;
mod timing;
mod workstation;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

use crate::kernel::Kernel;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what building and testing need
    Setup {
        /// Also build the override kernel and the root images, which tests otherwise do on first
        /// use
        #[arg(long)]
        full: bool,
    },
    /// Set up, then run the lints, the unit tests and the quick guest suites
    Test,
    /// Run the guest suites
    VmTest(suites::Selection),
    /// Check sxn's hooks, fields and calls against Debian's kernels, with no guest
    Kernels {
        /// Such as 7.3 [default: each that Debian has today]
        series: Vec<String>,
    },
    /// Measure what sxn costs
    Bench(bench::Options),
    /// Build the Debian package in target/debian, and check it with lintian
    Deb,
    /// Boot a guest, and show harm done without sxn, and each protection stop it
    Demo {
        #[arg(long, default_value = kernel::NEWEST, help = kernel::HELP)]
        kernel: Kernel,
        /// Open a shell there instead, to try them by hand
        #[arg(long)]
        shell: bool,
    },
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask has no parent")?);
    match task {
        Task::Setup { full: false } => setup::all(&sh),
        Task::Setup { full: true } => setup::ahead(&sh),
        Task::Test => timing::timed("everything", || suites::everything(&sh)),
        Task::Kernels { series } => survey::run(&sh, series),
        Task::VmTest(selection) => suites::in_guests(&sh, &selection)?.conclude(),
        Task::Bench(options) => bench::run(&sh, &options),
        Task::Deb => deb::release(&sh),
        Task::Demo { kernel, shell } => suites::demo(&sh, &kernel, shell),
        Task::Fuzz(options) => fuzz::run(&sh, &options),
    }
}
