//! Downloads and slow builds, kept outside the checkout.

use std::env;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::Shell;

/// The directory of the entry `name`, which `fill` makes unless an earlier run finished it.
pub fn entry(sh: &Shell, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("set HOME or XDG_CACHE_HOME")?;
    let directory = base.join("sxn").join(name);
    // Another xtask may be filling the same entry.
    sh.create_dir(base.join("sxn"))?;
    let lock = File::create(base.join("sxn").join(format!("{name}.lock")))?;
    lock.lock()?;
    let ready = directory.join("ready");
    if !ready.exists() {
        eprintln!("setup: preparing {}", directory.display());
        sh.remove_path(&directory)?;
        sh.create_dir(&directory)?;
        fill(&directory)?;
        sh.write_file(ready, "")?;
    }
    Ok(directory)
}

/// A name that changes with the entry's `recipe`.
pub fn keyed(name: &str, recipe: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    format!("{name}-{:016x}", hasher.finish())
}
