//! Addresses go out as they are, with the mappings that explain them.

use sxn_common::calls::trace::Kind;

use super::backups::{is_due, step};
use super::{note, recorded, send_with_file};
use crate::kernel::code::{Area, EXECUTABLE};
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::task::Task;

#[inline(always)]
fn send_mapping(task: Task<true>, area: Area<true>) {
    if area.flags() & EXECUTABLE != 0
        && recorded(task).is_some()
        && let Some(notes) = note(Kind::Mapping, task)
    {
        let area = area.untyped();
        let values = &mut notes.message.trace.values;
        values[0] = area.start();
        values[1] = area.end();
        values[2] = area.offset();
        values[3] = area.file().inode().size();
        values[4] = u64::from(area.operations() != 0);
        values[5] = area.file().inode().number();
        send_with_file(notes, area.file());
    }
}

#[inline(always)]
fn announce_mapping(arguments: Arguments, is_backup: bool) -> i32 {
    if is_due(step::MAPPING, is_backup) {
        send_mapping(Task::current(), Area(arguments.get::<0>()));
    }
    ALLOW
}

program! { fentry fentry_perf_event_mmap(arguments) { announce_mapping(arguments, false) } }
program! { fentry fentry_backup_perf_event_mmap(arguments) { announce_mapping(arguments, true) } }

program! {
    iter each_task_vma(arguments) {
        let task = Task::<true>(arguments.get::<1>());
        let area = Area::<true>(arguments.get::<2>());
        if !task.is_null() && !area.is_null() {
            send_mapping(task, area);
        }
        ALLOW
    }
}
