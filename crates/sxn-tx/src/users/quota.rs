//! What an ordinary user's transaction may fill, and for how long it may hold others up.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::fstatvfs;
use sxn_common::limits::HELD;
use sxn_host::clock;

use crate::layout::Layer;
use crate::node::Node;

/// Names and files that one may look at, and those of all ordinary users together. The rest is kept
/// for root.
pub const KEYS: u64 = HELD as u64 / 2;
pub const KEYS_OF_ALL: u64 = HELD as u64 / 4 * 3;
/// Overlays of one user's, those included that a descriptor keeps after their transaction.
pub const OVERLAYS: usize = 256;
const FILES: u64 = 500_000;
const BYTES: u64 = 8 << 30;
const DEPTH: usize = 256;
/// For how long one commit makes others wait at most.
pub const FENCE: Duration = Duration::from_secs(5);
/// The steps of one commit, and the bytes that it rewrites in place. Other commits wait for those.
const STEPS: u64 = 150_000;
const REWRITTEN: u64 = 256 << 20;
/// A user's commits take one part in this many of the time, after a first burst.
const SHARE: u64 = 6;
const BURST: Duration = Duration::from_secs(5);

fn measure(
    directory: &Node,
    depth: usize,
    total: &mut (u64, u64),
    meanwhile: &mut dyn FnMut(),
) -> Result<()> {
    ensure!(depth <= DEPTH, "it has directories deeper than a user's limit of {DEPTH}");
    // What its processes remove meanwhile does not count.
    for name in directory.names().unwrap_or_default() {
        meanwhile();
        let Some(node) = directory.child(name)? else { continue };
        *total = (total.0 + 1, total.1 + 512 * node.stat.stx_blocks);
        ensure!(total.0 <= FILES, "it changes more than a user's limit of {FILES} files");
        ensure!(total.1 <= BYTES, "it takes more than a user's limit of {} MiB", BYTES >> 20);
        if node.is_directory() {
            measure(&node, depth + 1, total, meanwhile)?;
        }
    }
    Ok(())
}

/// overlayfs writes as root, so it would also take the space that a filesystem keeps for root.
pub fn check_space(layers: &[Layer], meanwhile: &mut dyn FnMut()) -> Result<()> {
    let mut total = (0, 0);
    for layer in layers {
        let before = total.1;
        measure(&layer.store, 0, &mut total, meanwhile)?;
        let space = fstatvfs(&layer.opened)?;
        let is_full = space.f_blocks != 0 && space.f_bavail == 0 && total.1 - before > 64 << 10;
        ensure!(!is_full, "{} has no space left", layer.show("".as_ref()));
    }
    Ok(())
}

pub fn check_work(steps: u64, rewritten: u64) -> Result<()> {
    ensure!(steps <= STEPS, "its commit takes more than a user's limit of {STEPS} steps");
    let limit = REWRITTEN >> 20;
    ensure!(rewritten <= REWRITTEN, "it rewrites more than a user's limit of {limit} MiB in place");
    Ok(())
}

/// A user's turn to commit. The time until it is dropped is charged to them.
pub struct Budget {
    /// Holds the moment at which all that they have spent will have been earned back.
    account: File,
    paid_at: u64,
    start: u64,
}

impl Budget {
    /// Waits until `uid` can afford a commit.
    pub fn await_turn(directory: &Path, uid: u32) -> Result<Self> {
        let path = directory.join(format!("budget-{uid}"));
        let account =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        account.lock()?;
        let mut word = [0; 8];
        account.read_at(&mut word, 0)?;
        let paid_at = u64::from_ne_bytes(word);
        sleep(
            Duration::from_nanos(paid_at.saturating_sub(clock::now()))
                .saturating_sub(BURST * SHARE as u32),
        );
        Ok(Self { account, paid_at, start: clock::now() })
    }

    /// The wait for other commits is not theirs.
    pub fn start(&mut self) {
        self.start = clock::now();
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        let paid_at = self.paid_at.max(self.start) + SHARE * (clock::now() - self.start);
        _ = self.account.write_at(&paid_at.to_ne_bytes(), 0);
    }
}
