//! The guest kernels: Debian's, and one built to have `bpf_override_return`.

use std::convert::Infallible;
use std::fmt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::archive::Archive;
use crate::{cache, setup};

pub const HELP: &str =
    "A series of Debian's, such as 6.1, 6.12, 6.18, 7.3 or 7.3-rt; override; or a kernel image";
/// Most quick suites run on this one.
pub const NEWEST: &str = "7.3";
/// On these the quick run has what differs by kernel.
pub const OLDER: [&str; 2] = ["6.12", "6.1"];
/// These come with `--full`.
pub const OTHERS: [&str; 3] = ["6.18", "7.3-rt", "override"];

const FRAGMENT: &str = include_str!("../override.config");
const BUILD_PACKAGES: &[&str] = &["flex", "bison", "bc", "libelf-dev", "libssl-dev", "dwarves"];

#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// The latest of a series. A single version can leave the archive.
    Debian(String),
    Override,
    Image(PathBuf),
}

/// The numbers in a text, by which versions sort.
pub fn numbers(text: &str) -> Vec<u32> {
    text.split(|one: char| !one.is_ascii_digit()).flat_map(str::parse).collect()
}

/// The series of a release such as `6.1.0-41-amd64` or `7.3.8+deb13-rt-amd64`, unless that is of
/// another flavour or a release candidate.
pub fn series_of(release: &str) -> Option<String> {
    let version = release.strip_suffix("-amd64")?;
    let flavour = if version.ends_with("-rt") { "-rt" } else { "" };
    let rest = version.trim_end_matches("-rt").replace("+deb", "-");
    let is_plain = rest.chars().all(|one| one.is_ascii_digit() || ".-+".contains(one));
    match numbers(&rest)[..] {
        [major, minor, _, _, ..] if is_plain => Some(format!("{major}.{minor}{flavour}")),
        _ => None,
    }
}

impl Kernel {
    pub fn named(name: &str) -> Self {
        let parts: Vec<_> = name.trim_end_matches("-rt").split('.').collect();
        match name {
            "override" => Self::Override,
            _ if parts.len() == 2 && parts.iter().all(|part| part.parse::<u32>().is_ok()) => {
                Self::Debian(name.to_owned())
            }
            path => Self::Image(path.into()),
        }
    }

    /// False for one whose series is not in its name.
    pub fn is_at_least(&self, series: &str) -> bool {
        matches!(self, Self::Debian(own) if numbers(own) >= numbers(series))
    }

    /// The bootable image, fetched or built on first use.
    pub fn image(&self, sh: &Shell) -> Result<PathBuf> {
        match self {
            Self::Debian(series) => debian(sh, series),
            Self::Override => build_override(sh),
            Self::Image(path) => {
                ensure!(path.is_file(), "there is no kernel {}. Give: {HELP}", path.display());
                Ok(path.canonicalize()?)
            }
        }
    }
}

impl FromStr for Kernel {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(Self::named(name))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Debian(series) => f.pad(series),
            Self::Override => f.pad("override"),
            Self::Image(path) => f.pad(&cache::keyed("image", path)),
        }
    }
}

/// The releases that the archive has today.
pub fn releases(sh: &Shell, archive: &Archive) -> Result<Vec<String>> {
    const PREFIX: &str = "linux-image-";
    let names = archive.names(sh, PREFIX)?;
    let mut releases: Vec<_> = names.iter().map(|name| name[PREFIX.len()..].to_owned()).collect();
    releases.sort_by_key(|release| numbers(release));
    Ok(releases)
}

/// Leaves the image in `boot`, and the modules in `lib/modules` beside it, where virtme-ng looks.
fn fetch(sh: &Shell, series: &str, directory: &Path) -> Result<()> {
    let archive = Archive::open(sh)?;
    let mut releases = releases(sh, &archive)?.into_iter();
    let release = releases.rfind(|release| series_of(release).as_deref() == Some(series));
    let release = release.with_context(|| format!("Debian has no Linux {series} today"))?;
    // Later series have the image and the modules in packages of their own.
    let mut packages = archive.names(sh, "linux-")?;
    let parts = ["image", "binary", "modules", "base"].map(|it| format!("linux-{it}-{release}"));
    packages.retain(|name| parts.contains(name));
    archive.unpack(sh, &packages, directory)?;
    if !directory.join("lib").exists() {
        symlink("usr/lib", directory.join("lib"))?;
    }
    let image = sh.create_dir(directory.join("boot"))?.join(format!("vmlinuz-{release}"));
    if !image.exists() {
        let found = cmd!(sh, "find {directory}/usr -type f -name vmlinuz* -print -quit").read()?;
        sh.copy_file(found, image)?;
    }
    // The archive may have an image without its modules, which is still enough for a survey.
    if !directory.join("lib/modules").exists() {
        return Ok(());
    }
    Ok(cmd!(sh, "/sbin/depmod -b {directory} {release}").quiet().run()?)
}

fn debian(sh: &Shell, series: &str) -> Result<PathBuf> {
    let directory = cache::entry(sh, &format!("linux-{series}"), |into| fetch(sh, series, into))?;
    let mut files = sh.read_dir(directory.join("boot"))?.into_iter();
    files
        .find(|file| file.to_string_lossy().contains("/vmlinuz-"))
        .context("the kernel package has no image")
}

fn build_override(sh: &Shell) -> Result<PathBuf> {
    // The source comes from the same Debian release as the 6.12 image, whose name has the version.
    let stock = debian(sh, "6.12")?;
    let name = cache::keyed("override", (stock.file_name(), FRAGMENT));
    let directory = cache::entry(sh, &name, |directory| {
        eprintln!("setup: building the override kernel; this takes about 30 CPU-minutes, once");
        setup::packages(sh, BUILD_PACKAGES)?;
        let work = directory.join("work");
        Archive::open(sh)?.unpack(sh, &["linux-source-6.12".into()], &work)?;
        cmd!(sh, "tar -C {work} -xf {work}/usr/src/linux-source-6.12.tar.xz").run()?;
        let tree = work.join("linux-source-6.12");
        let _inside = sh.push_dir(&tree);
        sh.write_file("fragment", FRAGMENT)?;
        let jobs = std::thread::available_parallelism()?.to_string();
        cmd!(sh, "make -s tinyconfig").run()?;
        cmd!(sh, "scripts/kconfig/merge_config.sh .config fragment").ignore_stdout().run()?;
        cmd!(sh, "make -s -j{jobs} bzImage").run()?;
        sh.copy_file("arch/x86/boot/bzImage", directory.join("bzImage"))?;
        Ok(sh.remove_path(work)?)
    })?;
    Ok(directory.join("bzImage"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_gives_its_series() {
        for (release, series) in [
            ("6.1.0-41-amd64", Some("6.1")),
            ("6.12.117+deb13-amd64", Some("6.12")),
            ("7.3.8+deb13-rt-amd64", Some("7.3-rt")),
            ("7.3.8+deb13-cloud-amd64", None),
            ("7.3.8+deb13-amd64-dbg", None),
            ("6.12-amd64", None),
            ("rt-amd64", None),
        ] {
            assert_eq!(series_of(release).as_deref(), series, "{release}");
        }
    }
}
