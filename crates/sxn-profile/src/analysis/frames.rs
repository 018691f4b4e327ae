//! Describes the frames of the C library between a system call and the program that asks for it, so
//! that the kernel can find that caller.

use std::collections::{BTreeSet, VecDeque};

use iced_x86::Mnemonic;
use iced_x86::Register::RAX;
use sxn_common::calls::callers::{Check, check_of, starts_program};
use sxn_policy::calls::model::Frames;

use super::code::{Address, Code};
use super::libraries::Role;
use super::values::{self, Value};
use crate::elf::Elf;

/// So many functions can lie between a wrapper and the instruction that it shares with others.
const SHARED_LEVELS: usize = 3;
/// So many lie above the wrappers that start a program, as `system` does, and are followed too.
const STARTING_LEVELS: usize = 5;
const STARTING_FUNCTIONS: usize = 64;
const TAIL_CALLS: usize = 64;

struct Search<'a> {
    code: &'a Code<'a>,
    return_addresses: BTreeSet<Address>,
}

impl Search<'_> {
    fn function(&self, address: Address) -> Option<Address> {
        self.code.unit(address).map(|unit| unit.start)
    }

    /// Each function that calls this one, or one that jumps here, and where that call returns.
    fn callers(&self, function: Address) -> Vec<(Address, Address)> {
        let mut callers = Vec::new();
        let mut seen = BTreeSet::from([function]);
        let mut targets = vec![function];
        while let Some(target) = targets.pop() {
            for source in self.code.sources(target) {
                let instruction = self.code.decode(source);
                let Some(caller) = self.function(source) else { continue };
                if instruction.mnemonic() == Mnemonic::Call {
                    callers.push((caller, instruction.next_ip()));
                } else if seen.len() < TAIL_CALLS && seen.insert(caller) {
                    targets.push(caller);
                }
            }
        }
        callers
    }

    /// Adds the ways from `function` up to any of `wrappers`, and gives whether there is one.
    fn climb_to(&mut self, function: Address, wrappers: &BTreeSet<Address>, levels: usize) -> bool {
        if wrappers.contains(&function) {
            return true;
        }
        let Some(levels) = levels.checked_sub(1) else { return false };
        let mut is_found = false;
        for (caller, return_address) in self.callers(function) {
            if self.climb_to(caller, wrappers, levels) {
                self.return_addresses.insert(return_address);
                is_found = true;
            }
        }
        is_found
    }

    /// Adds the nearest of all that call `wrappers`.
    fn climb_from(&mut self, wrappers: BTreeSet<Address>) {
        let mut queue: VecDeque<_> = wrappers.iter().map(|wrapper| (*wrapper, 0)).collect();
        let mut seen = wrappers;
        while let Some((function, level)) = queue.pop_front() {
            for (caller, return_address) in self.callers(function) {
                self.return_addresses.insert(return_address);
                if level < STARTING_LEVELS && seen.len() < STARTING_FUNCTIONS && seen.insert(caller)
                {
                    queue.push_back((caller, level + 1));
                }
            }
        }
    }
}

/// Other code makes its calls in line, and its unwind tables need not be right about those.
fn has_wrappers(elf: &Elf) -> bool {
    let dynamic = elf.dynamic();
    let is_static = dynamic.needed.is_empty() && elf.is_program();
    dynamic.name.is_some_and(|name| name.starts_with(b"libc.so")) || is_static && !elf.is_go()
}

/// They do not depend on the program that uses the library.
pub fn of(elf: &Elf) -> Frames {
    if !has_wrappers(elf) {
        return Frames::new();
    }
    let role = if elf.is_program() { Role::Program } else { Role::Module };
    let code = Code::reachable(&[(elf, role)]);
    let mut search = Search { code: &code, return_addresses: BTreeSet::new() };
    let mut starters = BTreeSet::new();
    let table = elf.unwind_table();
    let mut frames = Frames::new();
    for site in &code.sites {
        let numbers = values::at(&code, *site, RAX, false);
        let mut wrappers = BTreeSet::new();
        for value in &numbers.found {
            let Value::Number(number, set_at) = *value else { continue };
            if check_of(number as u32) != Check::Never {
                wrappers.extend(search.function(set_at));
            }
            if starts_program(number as u32) {
                starters.extend(search.function(set_at));
            }
        }
        if wrappers.is_empty() && !numbers.is_open {
            continue;
        }
        // glibc's `clone` ends its unwind entry just before the call.
        let described = if table.describes(*site) { *site } else { site.saturating_sub(1) };
        frames.extend(elf.offset(*site).zip(table.frame(described)));
        if let Some(function) = search.function(*site)
            && !wrappers.is_empty()
        {
            search.climb_to(function, &wrappers, SHARED_LEVELS);
        }
    }
    search.climb_from(starters);
    for address in search.return_addresses {
        frames.extend(elf.offset(address).zip(table.frame(address - 1)));
    }
    frames
}
