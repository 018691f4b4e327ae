//! Describes the current process while it is still there.

use sxn_common::hash::mix;
use sxn_common::record::Part;

use super::Hit;
use crate::kernel::task::Task;
use crate::kernel::text::Text;

#[repr(C)]
pub struct ProcessTexts {
    program: Text,
    cgroup: Text,
}

global! {
    /// Fills in the process's part of `hit`. Gives a hash of its program, user and cgroup.
    pub fn describe_process(hit: &mut Hit, texts: &mut ProcessTexts;) -> u64 {
        let task = Task::current_untyped();
        let header = &mut hit.header;
        header.pid = task.pid();
        header.ppid = task.parent().pid();
        header.uid = task.acting().uid();
        header.euid = task.acting().effective_uid();
        header.loginuid = task.login_uid();
        header.container = task.container();

        let program = task.memory().program().place();
        texts.program.clear();
        let span = texts.program.path(program);
        hit.texts[Part::Program as usize] = texts.program.bytes(span);

        let cgroup = task.cgroups().unified().node();
        texts.cgroup.clear();
        let span = texts.cgroup.cgroup(cgroup);
        hit.texts[Part::Cgroup as usize] = texts.cgroup.bytes(span);

        let users = u64::from(hit.header.uid) << 32 | u64::from(hit.header.euid);
        mix(mix(mix(program.dentry.0, 0), cgroup.0), users)
    }
}
