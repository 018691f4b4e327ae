//! Taint between processes: by fork, and by one's look into another's memory.

use sxn_common::secrets::{Object, Operation, Rule, Word};

use crate::kernel::code::Launch;
use crate::kernel::program::{ALLOW, PASS, has_backstop};
use crate::kernel::task::{CLONE_THREAD, Task};
use crate::secrets::marks::{Stock, TAINTS_V1, drop_taint, own_taint, set_word, word};
use crate::secrets::{
    agents, heirs, intake, losses, mappings, outflow, scratch, scripts, twins, waiting,
};

failing! {
    lsm_task_alloc(arguments) {
        let error = heirs::catch_up_or_refuse();
        if error != PASS || arguments.get::<1>() & CLONE_THREAD != 0 {
            return error;
        }
        waiting::catch_up();
        let child = Task(arguments.get::<0>());
        mappings::inherit(child);
        scripts::inherit(child);
        losses::inherit(child);
        if has_backstop() && !heirs::bequeath(child) {
            return scratch::no_memory();
        }
        let Some(taint) = own_taint().filter(|taint| !Stock::Taints.has_room(taint.account as u32)) else { return PASS };
        scratch::with(|scratch| {
            scratch.take_up_other(Object::Process, 0);
            scratch.mark = taint.mark;
            scratch.add_finding(Rule::Quota, Operation::Write, taint.mark.policies);
            scratch.judge()
        })
    }
}

program! {
    /// Only now does the child have its pid. It has yet to run.
    tp_btf trace_sched_process_fork(arguments) {
        let child = Task::<true>(arguments.get::<1>());
        if child.pid() != child.tid() {
            return ALLOW;
        }
        // That of an earlier process with this pid, which has not been freed yet.
        drop_taint(child.pid());
        // Its taint is taken anew, since another thread may have read a secret during the fork.
        if !heirs::bequeath(child) && !has_backstop() {
            outflow::unfollowed();
        }
        heirs::inherit(child);
        ALLOW
    }
}

program! {
    lsm lsm_bprm_check_security(arguments) {
        scripts::expect(Launch::<true>(arguments.get::<0>()).untyped());
        ALLOW
    }
}

program! {
    lsm lsm_bprm_committed_creds(arguments) {
        scripts::begin(Launch::<true>(arguments.get::<0>()).untyped());
        ALLOW
    }
}

program! {
    lsm lsm_task_free(arguments) {
        let task = Task::<true>(arguments.get::<0>());
        let pid = task.pid();
        // After a fork that has failed, this is a copy of the parent, that has never exited.
        if pid != task.tid() || task.exit_state() == 0 {
            return ALLOW;
        }
        if TAINTS_V1.get(pid).is_some_and(|taint| taint.started == task.start_time()) {
            drop_taint(pid);
        }
        if word(Word::Daemon) == u64::from(pid) {
            set_word(Word::Daemon, 0);
        }
        if word(Word::Tracer) == u64::from(pid) {
            set_word(Word::Tracer, 0);
        }
        ALLOW
    }
}

/// The current process is about to read another's memory.
#[inline(always)]
pub fn look_into(other: Task) -> u32 {
    let Some(theirs) = TAINTS_V1.get(other.pid()) else { return PASS };
    scratch::with(|scratch| {
        scratch.take_up_other(Object::Process, other.pid().into());
        intake::read(scratch, 0, &theirs.mark)
    })
}

failing! {
    /// Whoever may attach can read and write the other's memory: ptrace, `process_vm_writev` and
    /// the like.
    lsm_ptrace_access_check(arguments) {
        const ATTACH: u64 = 2;
        let other = Task::<true>(arguments.get::<0>()).untyped();
        if arguments.get::<1>() & ATTACH == 0 {
            return PASS;
        }
        heirs::catch_up();
        if has_backstop() {
            heirs::inherit(Task::<true>(arguments.get::<0>()).leader());
        }
        if twins::is_tracer(Task::current_untyped()) {
            return twins::settle(other.pid());
        }
        let theirs = TAINTS_V1.get(other.pid()).map_or(0, |taint| taint.mark.policies);
        let is_dull = theirs == 0 && own_taint().is_none() && agents::borrowed().is_none();
        if is_dull || agents::serve(other.0) != 0 {
            return PASS;
        }
        match own_taint().filter(|taint| taint.mark.policies & !theirs != 0) {
            None => look_into(other),
            Some(taint) => scratch::with(|scratch| {
                scratch.take_up_other(Object::Process, other.pid().into());
                scratch.mark = taint.mark;
                scratch.add_finding(Rule::Route, Operation::Trace, taint.mark.policies & !theirs);
                scratch.judge()
            }),
        }
    }
}
