//! A sandbox's agent serves clean and tainted processes alike. So it takes no taint of its own:
//! each of its threads borrows that of the process whose call it is making.

use sxn_common::secrets::{Taint, Word};

use super::marks::{TAINTS_V1, set_word, word};
use crate::kernel::maps::TaskStorage;
use crate::kernel::task::Task;

map! {
    static BORROWED_V1: TaskStorage<Taint>;
}

#[inline(always)]
pub fn borrowed() -> Option<&'static mut Taint> {
    if word(Word::HasAgents) == 0 {
        return None;
    }
    BORROWED_V1.of(Task::current()).filter(|taint| taint.mark.policies != 0)
}

global! {
    /// Gives whether the current thread looks into `other` as its agent, and now has its taint.
    pub fn serve(; other: u64) -> u32 {
        let task = Task::current();
        let other = Task::<false>(other);
        if !task.is_reaching() || !other.has_agent() || !other.descends_from(task.pid()) {
            return 0;
        }
        let Some(theirs) = TAINTS_V1.get(other.pid()) else {
            if let Some(taint) = borrowed() {
                taint.mark.policies = 0;
            }
            return 1;
        };
        let Some(taint) = BORROWED_V1.make(task) else { return 0 };
        taint.mark = theirs.mark;
        set_word(Word::HasAgents, 1);
        1
    }
}
