//! Finds the delegations that would stall a commit.
//!
//! Since Linux 6.19 any process can ask to hear of a change to its directory before it is made. The
//! kernel then holds the change up for 45 seconds, which is longer than the fence stands.

use anyhow::{Context, Result};
use sxn_api::tx::Rival;
use sxn_host::release::Series;
use sxn_proc::{Delegation, Fields};

use super::{Touched, Writes};
use crate::plan::Obstacle;

const FIRST_WITH_DELEGATIONS: Series = Series(6, 19);

/// The NFS server recalls its own from its clients.
fn is_kernel_thread(pid: u32) -> bool {
    Fields::status(pid).is_ok_and(|status| status.word("Kthread") == Some("1"))
}

/// Comes after the fence is up, or after [`super::Claim::add_locks_to_read_set`]. Either keeps new
/// ones out.
pub fn refuse_delegations(writes: &Writes) -> Result<()> {
    // Reading the list makes every lock on the machine wait for a moment.
    if Series::running().is_some_and(|series| series < FIRST_WITH_DELEGATIONS) {
        return Ok(());
    }
    for delegation in Delegation::all().context("cannot list the locks")? {
        let (major, minor) = delegation.device;
        let inode = (format!("{major}:{minor}"), delegation.inode);
        let Some(Touched { path, .. }) = writes.touched.get(&inode) else { continue };
        if !is_kernel_thread(delegation.pid) {
            let cause = format!(
                "{path} is delegated to process {} outside the transaction",
                delegation.pid
            );
            let rival = Rival { path: path.clone(), pid: Some(delegation.pid), ..Rival::default() };
            return Err(Obstacle::conflict(cause, rival).into());
        }
    }
    Ok(())
}
