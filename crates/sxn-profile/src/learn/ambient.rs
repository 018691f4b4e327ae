//! The calls that a run may or may not make by chance: another signal, a contended lock, more
//! memory.

use sxn_policy::calls::model::{Site, Sites};
use sxn_syscalls::{by_name, groups};

use super::arguments;
use crate::analysis;
use crate::elf::Elf;

/// What Go's scheduler does through the wrapper that all of a program's calls go through.
const GO_SCHEDULER: &[&str] =
    &["epoll_create1", "epoll_ctl", "epoll_pwait", "eventfd2", "pipe2", "read", "write"];

/// Adds the sites of such calls, wherever the object has them.
pub fn add(elf: &Elf, sites: &mut Sites) {
    for instruction in analysis::instructions(elf) {
        // glibc's wrappers have one site for a process with threads and another for one without.
        let siblings = sites.iter().filter(|((call, _), site)| {
            site.symbol.is_some()
                && site.symbol == instruction.symbol
                && instruction.calls.contains(call)
        });
        for (call, site) in
            siblings.map(|((call, _), site)| (*call, site.clone())).collect::<Vec<_>>()
        {
            sites.entry((call, instruction.offset)).or_insert(site);
        }
        let symbol = instruction.symbol.as_deref().unwrap_or_default();
        let by_wrapper = match symbol {
            // Rust's locks.
            "syscall" => &["futex"],
            _ if elf.is_go() && symbol.contains("runtime") && symbol.ends_with(".Syscall6") => {
                GO_SCHEDULER
            }
            _ => &[],
        };
        let in_go_runtime = elf.is_go() && symbol.starts_with("runtime.");
        let own = instruction
            .calls
            .iter()
            .copied()
            .filter(|call| in_go_runtime || call.is_in(groups::AMBIENT));
        for call in own.chain(by_wrapper.iter().filter_map(|name| by_name(name))) {
            let site = Site {
                symbol: instruction.symbol.clone(),
                arguments: arguments::at_site(call, &[0; 6]),
            };
            sites.entry((call, instruction.offset)).or_insert(site);
        }
    }
}
