//! Runs the benchmarks of `benches/`.

use std::time::Instant;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::guest::{Guest, kvm_works, quote};
use crate::kernel::Kernel;
use crate::setup::unpack;
use crate::{build, cache, setup, workstation};

/// The workloads run from an ext4 disk with these on it: the host's files, over 9p, would make
/// every baseline slow and sxn's share small.
const PACKAGES: &str = "dash,coreutils,dpkg,diffutils,findutils,gzip,tar,strace,libc-bin,gcc,libc6-dev,make,zlib1g-dev,nginx,apparmor,bubblewrap";

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value = "6.12", help = crate::kernel::HELP)]
    kernel: Kernel,
    /// Measure wall time even without KVM, where it means little
    #[arg(long)]
    wall: bool,
    /// Which benchmarks to run
    #[arg(value_parser = PARTS, default_values = PARTS)]
    parts: Vec<String>,
}

const PARTS: [&str; 12] = [
    "calls",
    "programs",
    "profiles",
    "transactions",
    "secrets",
    "twins",
    "sandbox",
    "run",
    "together",
    "scale",
    "analysis",
    "daemon",
];

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    setup::all(sh)?;
    let (on_host, in_guest): (Vec<_>, Vec<_>) = options
        .parts
        .iter()
        .map(String::as_str)
        .filter(|part| *part != "run")
        .partition(|part| ["analysis", "daemon"].contains(part));
    let programs = build::for_guests(sh)?;
    let files = cache::entry(sh, &cache::keyed("bench", PACKAGES), |directory| {
        unpack(sh, PACKAGES, directory)
    })?;
    if !in_guest.is_empty() {
        let program = programs.join("guest-bench");
        let guest = || Guest::new(sh, &options.kernel, "bench".into(), 90)?.with_files(sh, &files);
        let script = |unit| format!("{} {unit} {}", quote(&program), in_guest.join(" "));
        guest()?.counting_instructions().run(&script("instructions"), |line| println!("{line}"))?;
        if options.wall || kvm_works() {
            guest()?.run(&script("nanoseconds"), |line| println!("{line}"))?;
        }
    }
    if options.parts.iter().any(|part| part == "run") {
        let [nono, runtime] = workstation::peers(sh)?.map(quote);
        let guest = Guest::new(sh, &options.kernel, "bench-run".into(), 90)?;
        let guest = guest.with_disk(sh, &workstation::disk(sh)?)?.counting_instructions();
        let program = quote(programs.join("guest-bench"));
        guest.run(&format!("{program} instructions run {nono} {runtime}"), |line| {
            println!("{line}")
        })?;
    }
    if on_host.contains(&"analysis") {
        let sxnctl = programs.join("sxnctl");
        let start = Instant::now();
        cmd!(sh, "{sxnctl} profile analyze --root {files} /usr/sbin/nginx -o /dev/null").run()?;
        println!("Analysing nginx took {:.2} s", start.elapsed().as_secs_f64());
    }
    if on_host.contains(&"daemon") {
        build::cargo(sh, "bench --locked --package sxn-benches --bench daemon").run()?;
    }
    Ok(())
}
