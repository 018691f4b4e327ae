//! The kernel's active security modules.

use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

pub const SECURITYFS: &str = "/sys/kernel/security";

/// In the order in which the kernel asks them.
pub struct Modules(Vec<String>);

impl Modules {
    pub fn active() -> Result<Self> {
        let path = Path::new(SECURITYFS).join("lsm");
        if !path.exists() {
            // Fails for anyone but root, and the read below then says so.
            _ = mount(
                Some("securityfs"),
                SECURITYFS,
                Some("securityfs"),
                MsFlags::empty(),
                None::<&str>,
            );
        }
        let list =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self(list.trim().split(',').map(str::to_owned).collect()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|module| module == name)
    }

    /// The kernel argument that keeps these modules, and adds BPF's.
    pub fn argument_with_bpf(&self) -> String {
        // The kernel always puts that one first.
        let kept = self.0.iter().map(String::as_str).filter(|name| *name != "capability");
        format!("lsm={}", kept.chain(["bpf"]).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for Modules {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}
