//! Finds what would stop a commit halfway.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::{OFlags, StatxAttributes};
use serde::{Deserialize, Serialize};
use sxn_api::text::shown;
use sxn_api::tx::Rival;

use super::{Real, Scope, Upper};
use crate::flags;
use crate::layout::Layer;
use crate::node::Node;

/// A few are enough to show.
const KEPT: usize = 20;
const FIXED: StatxAttributes = StatxAttributes::IMMUTABLE.union(StatxAttributes::APPEND);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obstacle {
    pub cause: String,
    /// Another try may work.
    pub is_conflict: bool,
    pub rival: Option<Box<Rival>>,
    /// The key and the aspects that a conflict is about, where those are known.
    #[serde(default)]
    pub subject: (u64, u64),
}

impl Obstacle {
    pub fn lasting(cause: String) -> Self {
        Self { cause, is_conflict: false, rival: None, subject: (0, 0) }
    }

    pub fn conflict(cause: String, rival: Rival) -> Self {
        Self { cause, is_conflict: true, rival: Some(rival.into()), subject: (0, 0) }
    }

    /// Nobody knows with whom.
    pub fn conflict_at(path: String, what: &str) -> Self {
        Self::conflict(format!("{path} {what}"), Rival { path, ..Rival::default() })
    }

    pub fn about(self, key: u64, aspects: u64) -> Self {
        Self { subject: (key, aspects), ..self }
    }

    /// There may have been a conflict.
    pub fn vague(cause: &str) -> Self {
        Self { cause: cause.into(), is_conflict: true, rival: None, subject: (0, 0) }
    }
}

impl std::error::Error for Obstacle {}

/// Whether a lock on `file` stands in the way of a shared one, or of an exclusive one.
pub fn is_locked(file: &File, for_exclusive: bool) -> std::io::Result<bool> {
    let l_type = if for_exclusive { libc::F_WRLCK } else { libc::F_RDLCK } as i16;
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
    let tried = if for_exclusive { file.try_lock() } else { file.try_lock_shared() };
    file.unlock()?;
    Ok(lock.l_type != libc::F_UNLCK as i16 || matches!(tried, Err(TryLockError::WouldBlock)))
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.cause)
    }
}

pub struct Checks<'a> {
    layer: &'a Layer,
    scope: &'a Scope<'a>,
    pub found: Vec<Obstacle>,
}

impl<'a> Checks<'a> {
    pub fn new(layer: &'a Layer, scope: &'a Scope) -> Self {
        Self { layer, scope, found: Vec::new() }
    }

    fn add(&mut self, path: &Path, what: &str, is_conflict: bool) {
        let path = self.layer.show(path);
        let obstacle = if is_conflict {
            Obstacle::conflict_at(path, what)
        } else {
            Obstacle::lasting(format!("{path} {what}"))
        };
        if self.found.len() < KEPT && self.found.iter().all(|known| known.cause != obstacle.cause) {
            self.found.push(obstacle);
        }
    }

    pub fn refuse(&mut self, path: &Path, what: &str) {
        self.add(path, what, false);
    }

    pub fn no_whiteout(&mut self, real: &Real) {
        if real.node.is_whiteout() {
            self.refuse(
                &real.path,
                "is a whiteout of an image's layer, which a transaction cannot see",
            );
        }
    }

    /// A time in the future is from before the clock was set back.
    pub fn is_since_begin(&self, time: Option<(i64, u32)>) -> bool {
        let time = time.and_then(|(seconds, part)| Timestamp::new(seconds, part as i32).ok());
        time.is_some_and(|time| self.scope.began < time && time <= Timestamp::now())
    }

    pub fn gone(&mut self, path: &Path) {
        self.add(path, "was removed or replaced outside the transaction", true);
    }

    pub fn on_own_mount(&mut self, real: &Real) -> bool {
        if real.node.stat.stx_mnt_id != self.layer.root.stat.stx_mnt_id {
            self.add(&real.path, "is a mount point", false);
        } else if real.node.is_directory() && real.node.device() != self.layer.root.device() {
            self.add(&real.path, "is a subvolume that was made after the transaction began", false);
        } else {
            return true;
        }
        false
    }

    pub fn changeable(&mut self, node: &Node, path: &Path) {
        if node.stat.stx_attributes.intersects(FIXED) {
            self.add(path, "is immutable or append-only", false);
        }
    }

    pub fn removable(&mut self, real: &Real) {
        self.changeable(&real.node, &real.path);
        self.no_whiteout(real);
        let whole = match &self.layer.host_path {
            Some(root) if real.node.is_directory() => Some(root.join(&real.path)),
            _ => None,
        };
        if let Some(fixed) =
            whole.and_then(|whole| self.scope.fixed.iter().find(|fixed| fixed.starts_with(&whole)))
        {
            self.add(
                &real.path,
                &format!("holds {}, a mount point, a subvolume or sxn's own", shown(fixed)),
                false,
            );
        }
    }

    /// Nothing can be renamed into an encrypted directory or a project's.
    pub fn changeable_directory(&mut self, real: &Real, has_steps: bool) -> Result<()> {
        self.changeable(&real.node, &real.path);
        let has_project = flags::of(&real.node)? & flags::PROJECT != 0;
        if has_steps
            && (has_project || real.node.stat.stx_attributes.contains(StatxAttributes::ENCRYPTED))
        {
            self.add(&real.path, "is encrypted or has a project quota", false);
        }
        Ok(())
    }

    /// overlayfs keeps `chattr +i` and `+a` as a mark.
    pub fn no_new_flags(&mut self, upper: &Upper, old: Option<&Real>) {
        let had_flags = old.is_some_and(|old| old.node.stat.stx_attributes.intersects(FIXED));
        if upper.marks.contains_key("protattr") && !had_flags {
            self.add(
                &upper.path,
                "was made immutable or append-only, which cannot be committed",
                false,
            );
        } else if had_flags
            && !upper.marks.contains_key("protattr")
            && upper.origin().is_some()
            && !upper.node.is_directory()
        {
            self.add(&upper.path, "is immutable or append-only", false);
        }
    }

    pub fn writable(&mut self, file: &Node, path: &Path) -> Option<File> {
        match file.open(OFlags::WRONLY | OFlags::NONBLOCK) {
            Err(error) if error.raw_os_error() == Some(libc::ETXTBSY) => {
                self.add(
                    path,
                    "is in use as a program or as swap; replace it instead of writing to it",
                    false,
                );
            }
            Err(error) => self.add(path, &format!("cannot be written: {error}"), false),
            Ok(opened) => return Some(opened),
        }
        None
    }

    /// A file that was opened for writing must not be locked outside for that. Gives it open.
    pub fn unlocked(&mut self, file: &Node, path: &Path) -> Result<Option<File>> {
        if !file.is_file() {
            return Ok(None);
        }
        // An ordinary user's lease must not hold the keeper up.
        let patience = if self.scope.user.is_some() { OFlags::NONBLOCK } else { OFlags::empty() };
        let opened = file.open(OFlags::RDONLY | patience)?;
        let is_own = self.scope.locked.iter().any(|locked| locked.is(file));
        if !is_own && is_locked(&opened, false)? {
            self.add(path, "is locked outside the transaction", true);
        }
        Ok(Some(opened))
    }
}
