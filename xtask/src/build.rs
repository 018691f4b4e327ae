//! Builds and lints the workspace.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::cache;
use crate::setup::unpack;

/// Everything that builds for the host.
pub const HOST: [&str; 3] = ["--workspace", "--exclude", "sxn-ebpf"];
/// The name by which programs ask for libsxn.
pub const LIBRARY: &str = "libsxn.so.1";
/// The commit of the last release.
const RELEASED: &str = "5ec6a1a";
const C_PROGRAMS: [&str; 6] = [
    "crates/libsxn/examples/show.c",
    "crates/libsxn/examples/transfer.c",
    "tests/subject/escape.c",
    "tests/subject/handle.c",
    "tests/subject/racer.c",
    "tests/subject/stale.c",
];

pub fn target(sh: &Shell) -> PathBuf {
    sh.current_dir().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Runs without the variables that `cargo run` has set for xtask. ring's build script watches them,
/// so a build from here and one by hand would each make the other start over.
pub fn cargo<'a>(sh: &'a Shell, arguments: &str) -> Cmd<'a> {
    let mut command = sh.cmd("cargo").args(arguments.split(' '));
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command = command.env_remove(&name);
        }
    }
    command
}

pub fn lint(sh: &Shell) -> Result<()> {
    let directory = target(sh).join("ebpf/clippy");
    cmd!(sh, "cargo fmt --all --check").run()?;
    cargo(sh, "clippy --locked --all-targets").args(HOST).args(["--", "-D", "warnings"]).run()?;
    cmd!(sh, "cargo clippy -p sxn-ebpf --target bpfel-unknown-none -Zbuild-std=core")
        .arg("--target-dir")
        .arg(directory)
        .args(["--", "-D", "warnings"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", "--cfg=bpf_target_arch=\"x86_64\"")
        .run()?;
    Ok(())
}

/// Builds what runs in guests, and gives the directory that holds it.
pub fn for_guests(sh: &Shell) -> Result<PathBuf> {
    let release = target(sh).join("release");
    let directory = target(sh).join("guest/bin");
    let targets = [
        "--exclude",
        "xtask",
        "--exclude",
        "sxn-fuzz",
        "--exclude",
        "sxn-survey",
        "--lib",
        "--bins",
        "--examples",
    ];
    cargo(sh, "build --release --locked").args(HOST).args(targets).run()?;
    sh.remove_path(&directory)?;
    sh.create_dir(&directory)?;
    for program in
        ["sxnd", "sxnctl", "libsxn.so", "examples/count", "suite", "subject", "guest-bench"]
    {
        sh.copy_file(release.join(program), &directory)?;
    }
    for source in C_PROGRAMS {
        let program = directory.join(Path::new(source).file_stem().unwrap_or_default());
        cmd!(sh, "cc -Wall -Wextra -Werror -Icrates/libsxn/include {source} -L{directory} -lsxn -o {program}").run()?;
    }
    // Installing it would start it on this machine.
    let nginx = cache::entry(sh, "nginx", |directory| unpack(sh, "nginx", directory))?;
    sh.copy_file(nginx.join("usr/sbin/nginx"), &directory)?;
    Ok(directory)
}

/// Builds the last release from the checkout's history, and adds its programs to the guests' as
/// `released-NAME`.
pub fn add_released(sh: &Shell, programs: &Path) -> Result<()> {
    let directory = cache::entry(sh, &format!("released-{RELEASED}"), |directory| {
        let source = sh.create_dir(directory.join("source"))?;
        cmd!(sh, "git archive --output={directory}/source.tar {RELEASED}").run()?;
        cmd!(sh, "tar -C {source} -xf {directory}/source.tar").quiet().run()?;
        {
            let _inside = sh.push_dir(&source);
            cmd!(sh, "cargo build --release --locked -p sxn-daemon -p sxn-cli --target-dir target")
                .run()?;
        }
        for name in ["sxnd", "sxnctl"] {
            sh.copy_file(source.join("target/release").join(name), directory)?;
        }
        Ok(sh.remove_path(source)?)
    })?;
    for name in ["sxnd", "sxnctl"] {
        sh.copy_file(directory.join(name), programs.join(format!("released-{name}")))?;
    }
    Ok(())
}
