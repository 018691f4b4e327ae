//! Fetches packages of several Debian releases, with an apt state of its own. It installs nothing.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cache;

pub const MIRROR: &str = "http://deb.debian.org/debian";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const SUITES: [&str; 3] = ["bookworm", "trixie", "trixie-backports"];

const SOURCES: [&str; 2] = ["bookworm-security", "trixie"];

pub struct Archive {
    options: Vec<String>,
}

impl Archive {
    /// With today's lists of packages.
    pub fn open(sh: &Shell) -> Result<Self> {
        let directory = cache::entry(sh, &cache::keyed("apt", (SUITES, SOURCES)), |directory| {
            sh.create_dir(directory.join("lists/partial"))?;
            let source = |suite| format!("deb [signed-by={KEYRING}] {MIRROR} {suite} main\n");
            let sources = SOURCES.map(|suite| {
                let part = if suite.ends_with("-security") { "-security" } else { "" };
                format!("deb-src [signed-by={KEYRING}] {MIRROR}{part} {suite} main\n")
            });
            Ok(sh.write_file(
                directory.join("sources.list"),
                SUITES.map(source).concat() + &sources.concat(),
            )?)
        })?;
        let directory = directory.display();
        let options = vec![
            format!("-oDir::Etc::sourcelist={directory}/sources.list"),
            format!("-oDir::State::Lists={directory}/lists"),
            format!("-oDir::Cache={directory}"),
            "-oDir::Etc::sourceparts=/dev/null".into(),
            "-oDir::State::status=/dev/null".into(),
            "-oAPT::Sandbox::User=root".into(),
            "-oAcquire::Languages=none".into(),
        ];
        cmd!(sh, "apt-get -qq update").args(&options).quiet().run()?;
        Ok(Self { options })
    }

    /// The names of the packages that start with `prefix`.
    pub fn names(&self, sh: &Shell, prefix: &str) -> Result<Vec<String>> {
        let names = cmd!(sh, "apt-cache pkgnames {prefix}").args(&self.options).read()?;
        Ok(names.lines().map(str::to_owned).collect())
    }

    /// Into the working directory.
    pub fn download_source(&self, sh: &Shell, package: &str) -> Result<()> {
        let download = cmd!(sh, "apt-get -qq source --download-only {package}");
        Ok(download.args(&self.options).quiet().run()?)
    }

    /// Unpacks the packages, without what they depend on.
    pub fn unpack(&self, sh: &Shell, packages: &[String], directory: &Path) -> Result<()> {
        let downloads = sh.create_temp_dir()?;
        let files: Vec<PathBuf> = {
            let _inside = sh.push_dir(downloads.path());
            cmd!(sh, "apt-get -qq download {packages...}").args(&self.options).quiet().run()?;
            sh.read_dir(".")?
        };
        for file in files {
            cmd!(sh, "dpkg-deb --extract {file} {directory}").quiet().run()?;
        }
        Ok(())
    }
}
