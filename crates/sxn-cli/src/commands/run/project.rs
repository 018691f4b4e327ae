//! The directory that a run may change, and the places that sxn keeps for it.

use std::env;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::unistd::{User, geteuid};
use sha2::{Digest, Sha256};
use sxn_api::text::shown;
use sxn_policy::sandbox::{Anchor, Pattern};

use super::invalid;

/// What lies in these is the system's.
const SYSTEM: [&str; 9] =
    ["/bin", "/boot", "/dev", "/etc", "/lib", "/proc", "/sbin", "/sys", "/usr"];
/// Except in these.
const FOR_PROJECTS: [&str; 3] = ["/dev/shm", "/usr/local/src", "/usr/src"];
/// Each of these holds the files of many programs.
const SHARED: [&str; 5] = ["/var/cache", "/var/lib", "/var/log", "/var/spool", "/var/tmp"];
/// The same in a home.
const SHARED_IN_HOME: [&str; 9] = [
    ".aws",
    ".cache",
    ".config",
    ".gnupg",
    ".local",
    ".local/bin",
    ".local/share",
    ".local/state",
    ".ssh",
];

/// Its paths have no links in them.
pub struct Project {
    pub root: PathBuf,
    pub here: PathBuf,
    pub home: PathBuf,
    /// Tells its caches and answers from those of other projects.
    key: String,
}

pub fn tree(path: &Path) -> Pattern {
    let name = path.as_os_str().as_bytes();
    Pattern::tree(name.strip_suffix(b"/").unwrap_or(name))
}

pub fn path_of(name: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(sxn_sandbox::plan::names::path(name)))
}

/// Without `.` and `..`, as if no name in it were a link.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = tidy.pop(),
            part => tidy.push(part),
        }
    }
    tidy
}

pub fn make_private(directory: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    made.with_context(|| format!("cannot make {}", shown(directory)))
}

/// Why a directory is no project.
fn objection(directory: &Path, homes: &[PathBuf]) -> Option<&'static str> {
    let is_in = |all: &[&str]| all.iter().any(|top| directory.starts_with(top));
    let is_one_of = |all: &[&str]| all.iter().any(|one| directory == Path::new(one));
    let is_shared_in =
        |home: &PathBuf| SHARED_IN_HOME.iter().any(|one| home.join(one) == directory);
    let is_home = homes.iter().any(|home| home == directory)
        || directory.parent() == Some(Path::new("/home"))
        || directory == "/root";
    if directory.parent().is_none() {
        Some("the root")
    } else if is_home {
        Some("a home")
    } else if homes.iter().any(|home| home.starts_with(directory)) {
        Some("above your home")
    } else if homes.iter().any(is_shared_in) {
        Some("for the settings of your programs")
    } else if is_one_of(&["/home", "/media", "/mnt", "/opt", "/run", "/srv", "/tmp", "/var"])
        || directory.parent() == Some(Path::new("/run/user"))
        || is_one_of(&SHARED)
        || is_one_of(&FOR_PROJECTS)
        || is_in(&SYSTEM) && !is_in(&FOR_PROJECTS)
    {
        Some("the system's")
    } else {
        None
    }
}

impl Project {
    /// The top of the git working tree around the current directory, or else that directory.
    pub fn find() -> Result<Self> {
        let here = env::current_dir().context("cannot find the current directory")?;
        let home = env::home_dir().filter(|home| home.is_absolute());
        let home = home.ok_or_else(|| invalid("HOME must be an absolute path"))?;
        let account = User::from_uid(geteuid()).ok().flatten().map(|user| user.dir);
        let real = |home: PathBuf| home.canonicalize().unwrap_or(home);
        let homes: Vec<_> = [home].into_iter().chain(account).map(real).collect();
        if let Some(what) = objection(&here, &homes) {
            bail!(invalid(format!(
                "{} is {what}, and the command could change all of it; run it in a project's directory",
                shown(&here)
            )));
        }
        let candidates = here.ancestors().take_while(|above| objection(above, &homes).is_none());
        let top =
            candidates.into_iter().find(|above| above.join(".git").symlink_metadata().is_ok());
        let root = top.unwrap_or(&here).to_owned();
        let name = root.file_name().unwrap_or_default().to_string_lossy();
        let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(20).collect();
        let digest = Sha256::digest(root.as_os_str().as_bytes());
        let key = format!("{name}-{}", hex::encode(&digest[..10]));
        Ok(Self { root, here, home: homes[0].clone(), key })
    }

    /// The directory that an XDG variable names.
    fn users_directory(&self, variable: &str, usual: &str) -> PathBuf {
        let named = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        named.unwrap_or_else(|| self.home.join(usual))
    }

    /// The user's own presets are in here.
    pub fn settings(&self) -> PathBuf {
        self.users_directory("XDG_CONFIG_HOME", ".config").join("sxn")
    }

    pub fn state(&self) -> PathBuf {
        self.users_directory("XDG_STATE_HOME", ".local/state").join("sxn")
    }

    /// The policy that holds the answers `always`.
    pub fn answers(&self) -> PathBuf {
        self.state().join("run").join(format!("{}.toml", self.key))
    }

    /// No two projects share a cache, so none can poison another's.
    pub fn caches(&self) -> PathBuf {
        self.users_directory("XDG_CACHE_HOME", ".cache").join("sxn/run").join(&self.key)
    }

    pub fn has(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
    }

    /// Follows links, except those in the project, which a command may have made.
    pub fn real(&self, path: &Path) -> PathBuf {
        let mut real = PathBuf::new();
        for part in tidy(&self.here.join(path)).components() {
            real.push(part);
            if !self.has(&real) && real.is_symlink() {
                real = real.canonicalize().unwrap_or(real);
            }
        }
        real
    }

    /// The same for a pattern, in which `./` stands for `start`.
    pub fn resolve(&self, pattern: &Pattern, start: &Path) -> Pattern {
        let start = match pattern.anchor {
            Anchor::Root => Path::new("/"),
            Anchor::Home => &self.home,
            Anchor::Here => start,
        };
        let rest = OsStr::from_bytes(pattern.root.get(1..).unwrap_or_default());
        pattern.at(tree(&self.real(&start.join(rest))).root)
    }

    /// The directories of `PATH` in which no command of a run can have put a program.
    pub fn trusted_path(&self) -> Vec<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let absolute = env::split_paths(&path).filter(|directory| directory.is_absolute());
        absolute.filter(|directory| !self.has(&self.real(directory))).collect()
    }

    /// A program that sxnctl itself runs, outside the sandbox.
    pub fn helper(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", env::join_paths(self.trusted_path()).unwrap_or_default());
        command.stdin(Stdio::null());
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_is_no_home_and_not_the_systems() {
        let homes = [PathBuf::from("/data/people/me")];
        let is_refused = |path: &str| objection(path.as_ref(), &homes).is_some();
        let refused =
            "/ /data /data/people/me /data/people/me/.ssh /home/you /root /tmp /etc/ssh /var/lib";
        let projects = "/data/people/me/a /home/you/a /tmp/a /usr/src/a /var/www /app /srv/a";
        assert_eq!(refused.split(' ').find(|path| !is_refused(path)), None);
        assert_eq!(projects.split(' ').find(|path| is_refused(path)), None);
    }
}
