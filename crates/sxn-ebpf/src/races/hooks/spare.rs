//! Shares one job between a program and its spare, either of which a preemptible kernel may skip.

use sxn_common::hash::mix;

use crate::kernel::program::ALLOW;
use crate::kernel::task::Task;
use crate::races::held;
use crate::races::walks::Walker;

/// Does `job` in the spare, and in the program after it only if the spare was skipped. `outcome` is what the
/// hooked function gave or got. A task without a walker has it done twice, which the name memory bears.
#[inline(always)]
pub fn once<const IS_SPARE: bool>(task: Task<true>, outcome: u64, job: impl FnOnce()) -> i32 {
    if IS_SPARE || !held::may_have_state(task) || take_receipt(outcome) == 0 {
        job();
    }
    if IS_SPARE && held::may_have_state(task) {
        leave_receipt(outcome);
    }
    ALLOW
}

global! {
    /// A receipt stays when the program is skipped, and then passes only for the same call with the same
    /// outcome. The name's text is not in it, since a link's may have been freed by now.
    fn receipt(; outcome: u64) -> u64 {
        let task = Task::current();
        let walk = task.walk();
        let name = if walk.is_null() { 0 } else { walk.last_hash() };
        mix(mix(task.call_signature(), outcome), name.into())
    }
}

global! {
    fn leave_receipt(; outcome: u64) -> u32 {
        if let Some(walker) = Walker::existing() {
            walker.receipt = receipt(outcome);
        }
        0
    }
}

global! {
    fn take_receipt(; outcome: u64) -> u32 {
        let Some(walker) = Walker::existing() else { return 0 };
        let left = core::mem::take(&mut walker.receipt);
        u32::from(left != 0 && left == receipt(outcome))
    }
}

/// Declares a program and its spare. Both call `job`, which takes `IS_SPARE` for [`once`].
macro_rules! with_spare {
    ($kind:ident $name:ident, $spare:ident: $job:ident) => {
        program! { $kind $name(arguments) { $job::<false>(arguments) } }
        program! { $kind $spare(arguments) { $job::<true>(arguments) } }
    };
}
