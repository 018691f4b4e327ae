//! The programs with known flaws that `races::advisories` and `races::rsync` run. They are only
//! unpacked, and run only in guests.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::archive::{Archive, MIRROR};
use crate::{cache, setup};

const OLD_PACKAGES: &str =
    "dash,coreutils,findutils,grep,sed,passwd,rpm,python3-filelock,python3-pytest";
const RSYNC: &str = "3.5.0";
const OLD_RSYNC: &str = "rsync/bookworm";
/// What rsync's `runtests.py` wants built.
#[rustfmt::skip]
const RSYNC_HELPERS: [&str; 8] = [
    "tls", "trimslash", "t_unsafe", "t_chmod_secure", "t_secure_relpath", "wildtest", "getgroups",
    "getfsdev",
];

fn debian_11(sh: &Shell) -> Result<PathBuf> {
    let directory = cache::entry(sh, &cache::keyed("debian-11", OLD_PACKAGES), |directory| {
        let options = ["--quiet", "--variant=extract", "--mode=chrootless"];
        let bootstrap = cmd!(sh, "mmdebstrap {options...} --include={OLD_PACKAGES} bullseye");
        Ok(bootstrap.arg(directory.join("root")).arg(MIRROR).run()?)
    })?;
    Ok(directory.join("root"))
}

fn rsync_tests(sh: &Shell) -> Result<PathBuf> {
    let name = format!("rsync-{RSYNC}");
    let directory = cache::entry(sh, &name, |directory| {
        let archive = Archive::open(sh)?;
        let _inside = sh.push_dir(directory);
        archive.download_source(sh, "rsync/bookworm-security")?;
        let is_upstreams = |file: &PathBuf| file.to_string_lossy().ends_with(".orig.tar.xz");
        let source =
            sh.read_dir(".")?.into_iter().find(is_upstreams).context("it has no source")?;
        cmd!(sh, "tar --extract --no-same-owner --file {source}").run()?;
        let tree = directory.join(&name);
        archive.unpack(sh, &[OLD_RSYNC.into()], &tree.join("old"))?;
        let _inside = sh.push_dir(tree);
        sh.copy_file("old/usr/bin/rsync", "rsync")?;
        // Debian has taken these two libraries out of the source.
        setup::packages(sh, &["libpopt-dev", "zlib1g-dev"])?;
        sh.write_file("popt/dummy.in", "")?;
        sh.write_file("zlib/dummy.in", "")?;
        let lean =
            ["md2man", "openssl", "xxhash", "zstd", "lz4"].map(|one| format!("--disable-{one}"));
        cmd!(sh, "./configure --quiet {lean...} --with-included-zlib=no CFLAGS=-O0")
            .ignore_stdout()
            .run()?;
        Ok(cmd!(sh, "make --silent {RSYNC_HELPERS...}").ignore_stdout().run()?)
    })?;
    Ok(directory.join(name))
}

/// Each by the name under which the tests look for it.
pub fn fetch(sh: &Shell) -> Result<[(&'static str, PathBuf); 2]> {
    Ok([("debian-11", debian_11(sh)?), ("rsync-tests", rsync_tests(sh)?)])
}

/// Puts them beside the guests' `programs`.
pub fn add(sh: &Shell, programs: &Path) -> Result<()> {
    for (name, directory) in fetch(sh)? {
        symlink(directory, programs.join(name))?;
    }
    Ok(())
}
