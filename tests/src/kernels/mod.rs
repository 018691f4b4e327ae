//! What differs from one kernel to the next.

pub mod gaps;
mod new_calls;
mod skips;
pub mod upgrade;

use libtest_mimic::Trial;

use crate::{calls, races, sandbox, secrets, tx};

/// The traced functions and tracepoints that the backstop can do without.
pub const HINTS: &[&str] = &[
    "path_lookupat",
    "path_parentat",
    "__filename_parentat",
    "path_openat",
    "dentry_open",
    "set_fs_pwd",
    "io_fsetxattr",
    "d_splice_alias",
    "pipe_read",
    "anon_pipe_read",
    "fifo_pipe_read",
    "unix_stream_recvmsg",
    "unix_dgram_recvmsg",
    "unix_seqpacket_recvmsg",
    "perf_event_mmap",
    "__traceiter_sched_process_fork",
    "__traceiter_signal_deliver",
];

/// The trials whose names start with one of `prefixes`. Each prefix has to find one.
fn among(trials: Vec<Trial>, prefixes: &[&str]) -> Vec<Trial> {
    for prefix in prefixes {
        assert!(trials.iter().any(|trial| trial.name().starts_with(prefix)), "no test is {prefix}");
    }
    let is_wanted = |trial: &Trial| prefixes.iter().any(|prefix| trial.name().starts_with(prefix));
    trials.into_iter().filter(is_wanted).collect()
}

fn in_turn(suites: impl IntoIterator<Item = Vec<Trial>>) -> Vec<Trial> {
    suites.into_iter().flatten().collect()
}

/// Loads every program, and has each attack and one path of each protection.
pub fn core() -> Vec<Trial> {
    in_turn([
        races::attack_trials(),
        among(races::hinted_trials(), &["races::resolvers::a_scripts", "races::sources::bound_by"]),
        // Only a kernel without the backstop sweeps the marks of closed files.
        among(
            races::trials(),
            &["races::honest::closed_descriptor", "races::honest::new_descriptor"],
        ),
        among(sandbox::trials(), &["sandbox::escapes"]),
        among(tx::trials(), &["tx::conflicts::an_update_is_not_lost"]),
        among(calls::trials(), &["calls::sites::no_foreign_route"]),
        among(secrets::trials(), &["secrets::leaks::no_route_leaks"]),
    ])
}

/// Runs with none of the [`HINTS`], as if the kernel skipped them every time.
pub fn backstop() -> Vec<Trial> {
    in_turn([
        races::trials(),
        gaps::without_hints(),
        among(tx::trials(), &["tx::conflicts"]),
        among(calls::trials(), &["calls::quiet::the_same_under_an_analysed_profile"]),
        gaps::calls_without_hints(),
        among(secrets::trials(), &["secrets::leaks::no_route_leaks"]),
    ])
}

/// What only the newest kernel has.
pub fn newest() -> Vec<Trial> {
    in_turn([races::new_call_trials(), new_calls::trials(), skips::trials()])
}
