//! Limits on memory and processes, through a cgroup that the user may make.
//!
//! The agent stays outside that cgroup, so a command that uses up its limits cannot starve it.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use sxn_api::text::shown;
use sxn_api::varlink::ErrorKind;

use super::project::Project;

const ROOT: &str = "/sys/fs/cgroup";
/// For systemd to move this process into its scope.
const SCOPE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Limits {
    /// The most memory that the command and its children may use, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// The most processes and threads that it may have at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4_194_304))]
    pids: Option<u32>,
}

fn size(text: &str) -> Result<u64, String> {
    match sxn_policy::config::bytes(text) {
        Some(bytes) if bytes >= 1 << 20 => Ok(bytes),
        Some(_) => Err("no program starts in less than 1M; give a unit, such as 512M or 2G".into()),
        None => Err("give a number and a unit, such as 512M or 2G".into()),
    }
}

/// How often each limit was reached.
#[derive(Default, Serialize)]
pub struct Hits {
    pub killed_for_memory: u64,
    pub refused_processes: u64,
}

pub struct Cgroup {
    pub path: PathBuf,
    /// Otherwise another process removes it.
    pub is_own: bool,
}

fn own_cgroup() -> Result<PathBuf> {
    let list = fs::read_to_string("/proc/self/cgroup")?;
    let path = list.lines().find_map(|line| line.strip_prefix("0::/"));
    let path = path
        .map(|path| Path::new(ROOT).join(path))
        .filter(|path| path.join("cgroup.controllers").exists());
    path.context("this machine has no cgroup2 at /sys/fs/cgroup")
}

/// Has the user's systemd give this process a scope of its own, and moves into a cgroup in that.
fn enter_scope(project: &Project) -> Result<PathBuf> {
    let pid = std::process::id().to_string();
    let name = format!("sxn-run-{pid}.scope");
    let user = nix::unistd::geteuid();
    let mut busctl = project.helper("busctl");
    if !user.is_root() {
        busctl.arg("--user").env("XDG_RUNTIME_DIR", format!("/run/user/{user}"));
        busctl.env_remove("DBUS_SESSION_BUS_ADDRESS");
    }
    busctl.args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]);
    busctl.args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]);
    busctl.args([&name, "fail", "3", "PIDs", "au", "1", &pid, "Delegate", "b", "true"]);
    busctl.args(["CollectMode", "s", "inactive-or-failed", "0"]);
    let output = busctl.output().context("cannot run busctl")?;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
    }
    let start = Instant::now();
    while !own_cgroup()?.ends_with(&name) {
        if start.elapsed() > SCOPE_TIMEOUT {
            bail!("it has not started {name}");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    let scope = own_cgroup()?;
    // A cgroup that limits its children holds no process itself.
    fs::create_dir(scope.join("agent"))?;
    fs::write(scope.join("agent/cgroup.procs"), "0")?;
    Ok(scope)
}

impl Limits {
    fn controllers(&self) -> Vec<&'static str> {
        [self.memory.map(|_| "memory"), self.pids.map(|_| "pids")].into_iter().flatten().collect()
    }

    fn make_in(&self, parent: &Path) -> Result<Cgroup> {
        let is_root = !parent.join("cgroup.type").exists();
        if !is_root && !fs::read(parent.join("cgroup.procs"))?.is_empty() {
            bail!("it holds processes");
        }
        for controller in self.controllers() {
            fs::write(parent.join("cgroup.subtree_control"), format!("+{controller}"))
                .with_context(|| {
                    format!("your cgroup does not have the controller `{controller}`")
                })?;
        }
        let path = parent.join(format!("sxn-run-{}", std::process::id()));
        fs::create_dir(&path)?;
        let cgroup = Cgroup { path, is_own: true };
        if let Some(bytes) = self.memory {
            fs::write(cgroup.path.join("memory.max"), bytes.to_string())?;
            let swap = cgroup.path.join("memory.swap.max");
            if swap.exists() {
                fs::write(swap, "0")?;
            }
        }
        if let Some(count) = self.pids {
            fs::write(cgroup.path.join("pids.max"), count.to_string())?;
        }
        Ok(cgroup)
    }

    fn make(&self, project: &Project) -> Result<Cgroup> {
        let own = own_cgroup()?;
        let systemds_answer = match enter_scope(project) {
            Ok(scope) => return self.make_in(&scope),
            Err(error) => error,
        };
        let mut above = own.ancestors().take_while(|above| above.starts_with(ROOT));
        above.find_map(|parent| self.make_in(parent).ok()).ok_or_else(|| {
            anyhow!(
                "no cgroup is yours, and your systemd gives none ({systemds_answer:#}); \
                 run it in a login session, or after `loginctl enable-linger`"
            )
        })
    }

    /// `None` if no limit is asked for.
    pub fn enforce(&self, project: &Project) -> Result<Option<Cgroup>> {
        if self.controllers().is_empty() {
            return Ok(None);
        }
        let refuse = |error| {
            ErrorKind::InvalidPolicy.because(format!("cannot enforce the limits: {error:#}"))
        };
        Ok(Some(self.make(project).map_err(refuse)?))
    }
}

impl Cgroup {
    /// The file through which a process joins it.
    pub fn entrance(&self) -> Result<OwnedFd> {
        let file = File::options().write(true).open(self.path.join("cgroup.procs"));
        Ok(file.with_context(|| format!("cannot open {}", shown(&self.path)))?.into())
    }

    pub fn hits(&self) -> Hits {
        let count = |file: &str, key: &str| {
            let text = fs::read_to_string(self.path.join(file)).unwrap_or_default();
            text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
        };
        Hits {
            killed_for_memory: count("memory.events", "oom_kill "),
            refused_processes: count("pids.events", "max "),
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if self.is_own {
            // An empty cgroup that stays does no harm.
            _ = fs::remove_dir(&self.path);
        }
    }
}
