//! Puts a directory of the run's own in the place of /tmp.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use sxn_policy::sandbox::{Endpoint, Pattern, Rights};

use super::names::{self, Name, is_beneath, shown};
use super::{Plan, TMP};
use crate::Unenforceable;

/// Makes an empty likeness of `name` at `place`, for a view to mount it on.
fn make_mount_point(name: &[u8], place: &[u8]) -> std::io::Result<()> {
    let place = Path::new(OsStr::from_bytes(place));
    if names::is_directory(name) {
        return fs::create_dir_all(place);
    }
    place.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(place, "")
}

impl Plan {
    /// What a rule names in the real /tmp stays in its place. If one gives all of /tmp, so does that.
    pub fn replace_tmp(&mut self, scratch: &[u8]) -> Result<()> {
        if !self.rules.rights(TMP).is_empty() || self.rules.host(TMP) != TMP {
            return Ok(());
        }
        let sockets =
            self.given.connect.iter().chain(&self.given.listen).filter_map(Endpoint::path);
        let patterns = self.rules.grants.iter().map(|(grant, _)| grant).chain(sockets);
        let mut kept: Vec<Name> = patterns.map(|pattern| pattern.root.clone()).collect();
        kept.retain(|name| is_beneath(name, TMP));
        kept.sort();
        for name in kept {
            if self.rules.remaps.keys().any(|inside| names::within(&name, inside).is_some()) {
                continue;
            }
            if names::kind(&name).is_none() {
                let why = "does not exist, and would be made in the run's own /tmp; make it first";
                bail!(Unenforceable(format!("{} {why}", shown(&name))));
            }
            make_mount_point(&name, &[scratch, &name[TMP.len()..]].concat())
                .with_context(|| format!("cannot keep {} in sight", shown(&name)))?;
            self.rules.remaps.insert(name.clone(), name);
        }
        self.rules.remaps.insert(TMP.to_vec(), scratch.to_vec());
        self.rules.grants.push((Pattern::tree(TMP), Rights::ALL));
        self.rules.has_private_tmp = true;
        for sockets in [&mut self.network.connect, &mut self.network.listen] {
            sockets.push(Endpoint::Unix(Pattern::tree(TMP)));
        }
        Ok(())
    }
}
