//! Finds the processes with which a recording starts.

use sxn_common::calls::trace::{Kind, target};
use sxn_common::limits::{DEPTH, NAME_BYTES};

use super::{FOLLOWED, NOTES, Notes, follow, note, recorded, send_with_file};
use crate::kernel::maps::Array;
use crate::kernel::memory::at_most;
use crate::kernel::program::{ALLOW, repeat};
use crate::kernel::task::Task;
use crate::kernel::text::read_string;

map! {
    /// The name of the unit to follow.
    static UNIT: Array<[u8; NAME_BYTES], 1>;
}

setting! {
    /// One of [`target`].
    static TARGET: u64;
}

setting! {
    static TARGET_PID: u64;
}

/// A unit's processes need not descend from one that is recorded.
#[inline(always)]
pub fn joins_at_exec(task: Task<true>) -> bool {
    TARGET.load() == target::UNIT && is_in_unit(task.untyped().0) != 0
}

program! {
    /// Starts the recording.
    iter each_task(arguments) {
        let task = Task::<true>(arguments.get::<1>());
        if task.is_null() || !task.makes_calls() {
            return ALLOW;
        }
        let chosen = match TARGET.load() {
            target::UNIT => is_in_unit(task.untyped().0) != 0,
            _ => u64::from(task.pid()) == TARGET_PID.load(),
        };
        if chosen && TARGET.load() == target::CHILDREN {
            FOLLOWED.make(task);
        } else if chosen && follow(task) && let Some(notes) = note(Kind::Program, task) {
            notes.message.trace.values[0] = 1;
            send_with_file(notes, task.untyped().memory().program());
        }
        ALLOW
    }
}

global! {
    /// Whether the unit is the first part of the task's cgroup that is not a slice. A user can name
    /// what lies deeper.
    fn is_in_unit(; task: u64) -> u32 {
        let Some(notes) = NOTES.make(Task::current()) else { return 0 };
        notes.node = Task::<false>(task).cgroups().unified().node();
        notes.inside_unit = 0;
        let inner = &mut *notes;
        repeat(DEPTH, move |_| climb_cgroup(inner) != 0);
        let inside = notes.inside_unit as u32;
        if inside == 0 && recorded(Task::current()).is_none() {
            NOTES.delete(Task::current());
        }
        inside
    }
}

global! {
    fn climb_cgroup(notes: &mut Notes;) -> u32 {
        let (node, Some(unit)) = (notes.node, UNIT.get(0)) else { return 0 };
        notes.node = node.parent();
        if notes.node.is_null() {
            return 0;
        }
        let name = &mut notes.message.texts;
        let length = read_string::<NAME_BYTES>(name, node.name_address());
        let end = &name[at_most(length.wrapping_sub(6), NAME_BYTES)..][..6];
        if length < 6 || !end.iter().zip(b".slice").all(|(found, wanted)| found == wanted) {
            let differs = repeat(length + 2, |at| {
                let position = at_most(at, NAME_BYTES - 1);
                at > length || name[position] == unit[position]
            });
            notes.inside_unit = u64::from(!differs);
        }
        1
    }
}
