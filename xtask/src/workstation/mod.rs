//! The disk of a developer's machine, for the suite `workstation` and the benchmark `run`: Debian
//! 13 with its toolchains, and a mirror of what some real projects need.

mod mirror;

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::machine::image;
use crate::{cache, setup};

#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    "make", "gcc", "g++", "libc6-dev", "meson", "git", "npm", "cargo", "golang-go", "python3-pip",
    "python3-venv", "libpython3.13-testsuite", "curl", "ca-certificates", "openssl", "procps", "iproute2",
    "netbase",
    // For the benchmark.
    "nginx", "apparmor", "bubblewrap", "socat", "ripgrep", "zlib1g-dev",
];
const NONO: &str = "nono-cli@0.80.0";
const SANDBOX_RUNTIME: &str = "@anthropic-ai/sandbox-runtime@0.0.84";
/// Debian's cannot log in to that one's proxy.
const NPM: &str = "npm@10.9.2";

pub fn disk(sh: &Shell) -> Result<PathBuf> {
    let mirror = mirror::fetch(sh)?;
    let packages = PACKAGES.join(",");
    let key = cache::keyed("workstation", (&packages, &mirror));
    let hooks = [
        r#"--customize-hook=mkdir -p "$1/opt/mirror" "$1/etc/systemd/system""#.to_owned(),
        format!("--customize-hook=sync-in '{}' /opt/mirror", mirror.display()),
    ];
    image::build(sh, &key, &packages, &hooks)
}

/// The directories of the sandboxes that `sxnctl run` is compared with.
pub fn peers(sh: &Shell) -> Result<[PathBuf; 2]> {
    let nono = cache::entry(sh, NONO, |directory| {
        Ok(cmd!(sh, "cargo install --quiet --locked --root {directory} {NONO}").run()?)
    })?;
    let runtime =
        cache::entry(sh, &cache::keyed("sandbox-runtime", (SANDBOX_RUNTIME, NPM)), |directory| {
            if !setup::on_path("npm") {
                setup::packages(sh, &["npm"])?;
            }
            let options = ["--global", "--silent", "--ignore-scripts"];
            Ok(cmd!(sh, "npm install {options...} --prefix {directory} {SANDBOX_RUNTIME} {NPM}")
                .run()?)
        })?;
    Ok([nono, runtime])
}
