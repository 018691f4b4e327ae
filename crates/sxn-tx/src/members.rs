//! A transaction's processes: all that have its overlays mounted. They stay in their own cgroups,
//! so their units and the policies for those go on applying.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sxn_api::keeper::transaction_of;
use sxn_api::text::printable;

/// How long those that a command leaves behind get to end by themselves, and after SIGTERM.
pub const GRACE: Duration = Duration::from_secs(5);
const AFTER_TERM: Duration = Duration::from_secs(2);
const AFTER_KILL: Duration = Duration::from_secs(20);

fn list(id: &str, entrance: &str) -> Vec<Pid> {
    let mut namespaces: HashMap<_, _> =
        fs::read_link(entrance).into_iter().map(|own| (own, true)).collect();
    let is_member = |pid: &i32| {
        let has_overlay =
            || transaction_of(&pid.to_string()).is_ok_and(|found| found.as_deref() == Some(id));
        fs::read_link(format!("/proc/{pid}/ns/mnt"))
            .is_ok_and(|namespace| *namespaces.entry(namespace).or_insert_with(has_overlay))
    };
    sxn_proc::pids().filter(is_member).map(Pid::from_raw).collect()
}

/// Ends them all, and gives the names of those that did not end by themselves within `grace`.
pub fn end(
    id: &str,
    entrance: &str,
    grace: Duration,
    mut meanwhile: impl FnMut(),
) -> BTreeSet<String> {
    let start = Instant::now();
    let mut names = BTreeSet::new();
    let mut asked = BTreeSet::new();
    loop {
        let members = list(id, entrance);
        if members.is_empty() || start.elapsed() > grace + AFTER_TERM + AFTER_KILL {
            return names;
        }
        let due = if start.elapsed() >= grace { members } else { Vec::new() };
        for pid in due {
            if asked.insert(pid) {
                names.extend(
                    fs::read(format!("/proc/{pid}/comm"))
                        .map(|name| printable(name.trim_ascii_end())),
                );
                _ = kill(pid, Signal::SIGTERM);
            } else if start.elapsed() >= grace + AFTER_TERM {
                _ = kill(pid, Signal::SIGKILL);
            }
        }
        meanwhile();
        sleep(Duration::from_millis(50));
    }
}
