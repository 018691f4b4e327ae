//! Installs what building and testing need, and says what it installs.

use std::env;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::beside::beside;
use crate::kernel::{self, Kernel};
use crate::timing::timed;
use crate::{archive, cache, conformance, flawed, fleet, machine};

const LINKER: &str = "bpf-linker@0.10.3";
const VIRTME: &str = "virtme-ng==1.42";
/// How virtme-ng mounts the host's files, and what it lacks. Without a cache a guest takes half as
/// long again.
pub const ROOT_OPTIONS: &str = "version=9p2000.L,trans=virtio,access=any,msize=524288";
pub const CACHED: &str = "cache=loose";

#[rustfmt::skip]
const PACKAGES: &[&str] = &[
    // To build.
    "gcc", "libc6-dev", "make",
    // To fetch kernels and boot them.
    "mmdebstrap", "debian-archive-keyring", "qemu-system-x86", "python3-venv", "busybox-static",
    "kmod", "udev", "iproute2", "cpio", "zstd", "xz-utils", "file", "e2fsprogs",
    // Programs that the guest suites run.
    "acl", "attr", "passwd", "util-linux", "mount", "logrotate", "rsync", "git", "bubblewrap",
    "strace", "openssh-client", "curl", "age", "ripgrep", "xfsprogs", "btrfs-progs", "libcap2-bin",
    "netcat-openbsd", "openssl", "python3", "stress-ng", "bindfs", "tmux", "ca-certificates", "perl",
    "procps", "dosfstools", "ntfs-3g", "python3-pygit2",
];

pub fn all(sh: &Shell) -> Result<()> {
    packages(sh, PACKAGES)?;
    toolchain(sh)?;
    kernels(sh)
}

/// The same, and the quick suites' root image. What guests need is fetched during the `build`,
/// since that is mostly waiting.
pub fn during<T>(sh: &Shell, build: impl FnOnce() -> Result<T>) -> Result<T> {
    timed("installing packages", || packages(sh, PACKAGES))?;
    let fetch = |sh: &Shell| {
        timed("fetching the kernels", || kernels(sh))?;
        timed("the root image", || machine::image::root(sh, false))
    };
    beside(sh, fetch, || {
        timed("the toolchain", || toolchain(sh))?;
        build()
    })
}

fn kernels(sh: &Shell) -> Result<()> {
    virtme(sh)?;
    for name in [kernel::NEWEST].into_iter().chain(kernel::OLDER) {
        Kernel::named(name).image(sh)?;
    }
    Ok(())
}

/// Fills the cache with all that `vm-test --full` needs.
pub fn ahead(sh: &Shell) -> Result<()> {
    all(sh)?;
    machine::image::root(sh, false)?;
    for name in kernel::OTHERS {
        Kernel::named(name).image(sh)?;
    }
    fleet::collector(sh)?;
    conformance::programs(sh)?;
    flawed::fetch(sh)?;
    recent_qemu(sh)?;
    crate::workstation::disk(sh)?;
    machine::image::root(sh, true).map(drop)
}

/// Installs those of the Debian packages that are missing.
pub fn packages(sh: &Shell, wanted: &[&str]) -> Result<()> {
    if !on_path("apt-get") {
        eprintln!("setup: no apt here; make sure that you have: {}", wanted.join(" "));
        return Ok(());
    }
    let format = "${Package} ${db:Status-Status}\n";
    let known = cmd!(sh, "dpkg-query --show --showformat={format}").read()?;
    let installed: Vec<_> = known.lines().filter_map(|l| l.strip_suffix(" installed")).collect();
    let missing: Vec<_> = wanted.iter().copied().filter(|p| !installed.contains(p)).collect();
    if !missing.is_empty() {
        eprintln!("setup: installing {}", missing.join(" "));
        as_root(sh)?.args(["apt-get", "update", "-qq"]).run()?;
        let install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends"];
        as_root(sh)?.args(install).args(missing).ignore_stdout().run()?;
    }
    Ok(())
}

/// Unpacks packages of Debian 12 without installing them, on any host that has apt.
pub fn unpack(sh: &Shell, package: &str, directory: &Path) -> Result<()> {
    let options = ["--quiet", "--variant=extract", "--mode=chrootless"];
    cmd!(sh, "mmdebstrap {options...} --include={package} bookworm {directory}").run()?;
    Ok(())
}

/// Debian 13's QEMU, which may give each CPU a thread. It runs with that release's libraries.
pub fn recent_qemu(sh: &Shell) -> Result<PathBuf> {
    let directory = cache::entry(sh, "qemu-trixie", |directory| {
        let options =
            ["--quiet", "--variant=extract", "--mode=chrootless", "--include=qemu-system-x86"];
        let root = directory.join("root");
        let mirror = archive::MIRROR;
        cmd!(sh, "mmdebstrap {options...} trixie {root} {mirror}").run()?;
        let script = r#"#!/bin/sh
            usr=$(dirname "$0")/root/usr; libraries=$usr/lib/x86_64-linux-gnu
            export QEMU_MODULE_DIR=$libraries/qemu
            exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
                "$usr/bin/qemu-system-x86_64" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
        "#;
        sh.write_file(directory.join("qemu"), script)?;
        Ok(cmd!(sh, "chmod 755 {directory}/qemu").quiet().run()?)
    })?;
    Ok(directory.join("qemu"))
}

/// A command prefix that gives root's rights, through sudo when needed.
pub fn as_root(sh: &Shell) -> Result<Cmd<'_>> {
    let sudo = (Path::new("/proc/self").metadata()?.uid() != 0).then_some("sudo");
    Ok(cmd!(sh, "env {sudo...} env DEBIAN_FRONTEND=noninteractive"))
}

/// What `cargo build` needs beyond a stable Rust: the library source and the BPF linker.
pub fn toolchain(sh: &Shell) -> Result<()> {
    rust_source(sh)?;
    for tool in ["clippy", "fmt"] {
        if cmd!(sh, "cargo {tool} --version").quiet().output().is_err() {
            cmd!(sh, "rustup component add clippy rustfmt").run()?;
        }
    }
    if !on_path("bpf-linker") {
        eprintln!("setup: installing {LINKER}");
        cmd!(sh, "cargo install --quiet --locked {LINKER}").run()?;
    }
    Ok(())
}

fn rust_source(sh: &Shell) -> Result<()> {
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let source = sysroot.join("lib/rustlib/src/rust");
    if source.exists() {
        return Ok(());
    }
    eprintln!("setup: installing rust-src");
    if on_path("micromamba") {
        let version = cmd!(sh, "rustc --version").read()?;
        let version = version.split(' ').nth(1).context("rustc gave no version")?;
        let directory = cache::entry(sh, &format!("rust-src-{version}"), |directory| {
            let create = cmd!(sh, "micromamba create -y -q -p {directory}/env -c conda-forge");
            Ok(create.arg(format!("rust-src={version}")).arg("--no-deps").run()?)
        })?;
        sh.create_dir(sysroot.join("lib/rustlib/src"))?;
        cmd!(sh, "rm -f {source}").quiet().run()?;
        symlink(directory.join("env/lib/rustlib/src/rust"), source)?;
    } else if on_path("rustup") {
        cmd!(sh, "rustup component add rust-src").run()?;
    } else {
        bail!("install the source of Rust's library (rust-src) at {}", source.display());
    }
    Ok(())
}

/// The directory of virtme-ng's programs.
pub fn virtme(sh: &Shell) -> Result<PathBuf> {
    let directory = cache::entry(sh, &cache::keyed("virtme-ng", (VIRTME, CACHED)), |directory| {
        cmd!(sh, "/usr/bin/python3 -m venv {directory}").run()?;
        cmd!(sh, "{directory}/bin/pip install --quiet {VIRTME}").run()?;
        // It has no option for this.
        let find = "import virtme.mkinitramfs as it; print(it.__file__)";
        let file = cmd!(sh, "{directory}/bin/python -c {find}").read()?;
        let source = sh.read_file(&file)?;
        ensure!(source.contains(ROOT_OPTIONS), "{VIRTME} mounts its root in another way");
        Ok(sh.write_file(file, source.replace(ROOT_OPTIONS, &format!("{ROOT_OPTIONS},{CACHED}")))?)
    })?;
    Ok(directory.join("bin"))
}

pub fn on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).is_file())
}
