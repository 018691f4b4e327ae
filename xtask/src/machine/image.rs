//! The root filesystem of the `machine` suite: Debian 13 on ext4, with systemd as init.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{archive, cache, setup};

const RELEASE: &str = "trixie";

#[rustfmt::skip]
const QUICK: &[&str] = &[
    "systemd-sysv", "udev", "dbus", "libpam-systemd", "procps", "bpftool", "curl",
    "logrotate", "cron", "make", "gcc", "libc6-dev", "git", "vim", "rsync", "sudo", "nginx",
    "bubblewrap", "pkgconf", "openssh-server", "openssh-client", "gnupg", "openssl", "iproute2",
];
#[rustfmt::skip]
const SLOW: &[&str] = &[
    "postgresql", "prometheus", "python3-venv", "podman", "crun", "uidmap", "dbus-user-session",
    "busybox-static", "login", "restic",
];
/// These are only downloaded, for a slow test to install.
const SERVICES: &str = include_str!("services.txt");

const OPTIONS: &[&str] = &[
    "--quiet",
    "--variant=apt",
    "--mode=root",
    "--skip=chroot/mount",
    "--dpkgopt=force-unsafe-io",
    // The tests start the servers, and no timer may go off in the middle of one.
    r#"--customize-hook=cd "$1/etc/systemd/system" && rm -f timers.target.wants/* \
       multi-user.target.wants/ssh* multi-user.target.wants/nginx* multi-user.target.wants/postgresql* \
       multi-user.target.wants/prometheus*"#,
    // What the host has lent to the installation.
    r#"--customize-hook=cd "$1/etc" && echo machine > hostname && : > resolv.conf && \
       echo 127.0.0.1 localhost machine > hosts && rm dpkg/dpkg.cfg.d/99mmdebstrap"#,
];

/// They leave apt's lists in the image, and [`SERVICES`] in its cache.
fn download_options() -> Vec<String> {
    let services = SERVICES.replace('\n', " ");
    let install = "apt-get -qq install --download-only --no-install-recommends";
    let hook = format!("--customize-hook=APT_CONFIG=$MMDEBSTRAP_APT_CONFIG {install} {services}");
    vec!["--skip=cleanup/apt".into(), hook]
}

/// An ext4 image of Debian 13, built on first use. Guests must not write to it.
pub fn build(sh: &Shell, key: &str, packages: &str, options: &[String]) -> Result<PathBuf> {
    let directory = cache::entry(sh, key, |directory| {
        let tree = directory.join("tree");
        let image = directory.join("root.img");
        let as_root = || setup::as_root(sh).map(|command| command.quiet());
        let bootstrap = as_root()?.arg("mmdebstrap").args(options).args(OPTIONS);
        let built = bootstrap
            .arg(format!("--include={packages}"))
            .arg(RELEASE)
            .arg(&tree)
            .arg(archive::MIRROR)
            .run();
        cmd!(sh, "truncate --size=4G {image}").quiet().run()?;
        let format = as_root()?.args(["/sbin/mkfs.ext4", "-q", "-d"]).arg(&tree).arg(&image);
        let built = built.and_then(|()| format.run());
        // The tree is root's, so the cache could not remove it after a failure.
        as_root()?.args(["rm", "-rf", "--one-file-system"]).arg(&tree).run()?;
        Ok(built?)
    })?;
    Ok(directory.join("root.img"))
}

pub fn root(sh: &Shell, full: bool) -> Result<PathBuf> {
    let packages = [QUICK, if full { SLOW } else { &[] }].concat().join(",");
    let download = if full { download_options() } else { Vec::new() };
    let key = cache::keyed("machine", (RELEASE, &packages, OPTIONS, &download));
    build(sh, &key, &packages, &download)
}
