//! Hands a taint on to a child.
//!
//! Taints go by pid, and no LSM hook sees a child that has its pid and has yet to run. So the taint
//! waits in the child's own storage. The hint of the fork moves it, or else the child's first hook.

use sxn_common::secrets::pair::Obstacle;
use sxn_common::secrets::{Taint, Word};

use super::marks::{add_taint, drop_taint, own_taint, set_word, word};
use super::{outflow, scratch, twins};
use crate::kernel::maps::TaskStorage;
use crate::kernel::program::{PASS, has_backstop};
use crate::kernel::task::Task;

map! {
    static HEIRS_V1: TaskStorage<Taint>;
}

/// Leaves the current process's taint to a new process. Gives false if there is no room for that.
#[inline(always)]
pub fn bequeath(child: Task<true>) -> bool {
    let Some(taint) = own_taint() else { return true };
    let Some(inherited) = HEIRS_V1.make(child) else { return false };
    // The tracer says otherwise unless it has no place for the child.
    let obstacle = twins::own_pair().map_or(taint.obstacle, |_| Obstacle::Limit as u64);
    *inherited = Taint { obstacle, ..*taint };
    set_word(Word::HasHeirs, 1);
    true
}

/// Taints the process that `leader` leads with what it has been left, if anything. Gives false if
/// there is no memory for that yet.
#[inline(always)]
pub fn inherit(leader: Task<true>) -> bool {
    if leader.storage() == 0 || word(Word::HasHeirs) == 0 {
        return true;
    }
    let Some(inherited) = HEIRS_V1.of(leader) else { return true };
    inherited.mark.policies == 0 || take_over(inherited, leader.pid(), leader.start_time()) != 0
}

global! {
    fn take_over(inherited: &mut Taint; pid: u32, started: u64) -> u32 {
        // That of an earlier process with this pid, which has not been freed yet.
        drop_taint(pid);
        if !add_taint(pid, &Taint { started, ..*inherited }) {
            outflow::unfollowed();
            return 0;
        }
        inherited.mark.policies = 0;
        1
    }
}

/// Comes first in each hook that asks for the current process's taint.
#[inline(always)]
pub fn catch_up() {
    if has_backstop() {
        inherit(Task::current().leader());
    }
}

/// The same before output or a fork, which must not go ahead of the taint.
#[inline(always)]
pub fn catch_up_or_refuse() -> u32 {
    if has_backstop() && !inherit(Task::current().leader()) { scratch::no_memory() } else { PASS }
}
