//! `cargo xtask fuzz`: runs the targets in `fuzz/` under cargo-fuzz.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{build, setup};

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.1";
/// Each target, and the directories of inputs that it starts from besides its own in `fuzz/inputs`.
const TARGETS: [(&str, &[&str]); 9] = [
    ("policy", &["policies", "crates/sxn-profile/tests/released"]),
    ("ostia", &[]),
    ("control", &[]),
    ("recording", &["crates/sxn-profile/tests/released"]),
    ("journal", &["crates/sxn-tx/tests/released"]),
    ("elf", &[]),
    ("scrubber", &[]),
    ("settings", &[]),
    ("request", &[]),
];

#[derive(clap::Args)]
pub struct Options {
    /// For each target
    #[arg(long, default_value_t = 300)]
    seconds: u32,
    /// [default: all]
    #[arg(value_parser = TARGETS.map(|(name, _)| name))]
    targets: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    setup::packages(sh, &["gcc", "g++", "libc6-dev"])?;
    if !setup::on_path("cargo-fuzz") {
        cmd!(sh, "cargo install --quiet --locked {CARGO_FUZZ}").run()?;
    }
    let directory = build::target(sh).join("fuzz");
    let mut faulty = Vec::new();
    let is_wanted =
        |name: &str| options.targets.is_empty() || options.targets.iter().any(|one| one == name);
    for (name, seeds) in TARGETS.into_iter().filter(|(name, _)| is_wanted(name)) {
        let corpus = sh.create_dir(directory.join("corpus").join(name))?;
        if name == "elf" {
            // Small programs, since a mutation has to find their code and tables.
            for (file, flags) in [("program", "-pie"), ("library", "-shared")] {
                let small = ["-O1", "-fPIC", "-s", "-Wl,-z,noseparate-code,-z,norelro"];
                cmd!(sh, "cc {small...} {flags} fuzz/seed.c -o {corpus}/{file}").run()?;
            }
        }
        let own = format!("fuzz/inputs/{name}");
        let seconds = options.seconds.to_string();
        let seeds = seeds.iter().copied().chain(sh.path_exists(&own).then_some(&*own));
        // The parsers have no unsafe code for a sanitizer to watch.
        let fuzz = cmd!(
            sh,
            "cargo fuzz run --sanitizer none --debug-assertions --codegen-units 16 --target-dir {directory}"
        );
        let limits = [
            "-timeout=10",
            "-max_len=16384",
            "-verbosity=0",
            "-print_funcs=0",
            "-print_final_stats=1",
        ];
        let fuzz =
            fuzz.args(["parsers", &corpus.to_string_lossy()]).args(seeds).arg("--").args(limits);
        let fuzz = fuzz.arg(format!("-max_total_time={seconds}")).env("SXN_FUZZ", name);
        if fuzz.arg(format!("-artifact_prefix={}/{name}-", directory.display())).run().is_err() {
            faulty.push(name);
        }
    }
    ensure!(
        faulty.is_empty(),
        "faults in {}; their inputs are in {}",
        faulty.join(", "),
        directory.display()
    );
    Ok(())
}
