//! Finds the code that a program can reach, and how control gets to each instruction.
//!
//! A unit of code is reached by a branch, by its address being taken, or by a pointer in data.
//! Every such pointer counts, since nothing says which data is used.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::libraries::Role;
use crate::elf::{Dynamic, Elf, Target};

/// An object's own address, under that object's index.
pub type Address = u64;
const SHIFT: u32 = 40;

pub fn split(address: Address) -> (usize, u64) {
    ((address >> SHIFT) as usize, address & ((1 << SHIFT) - 1))
}

/// In a byte of `Part::marks`: an instruction starts here. The low bits are the length of the one
/// that runs into it.
const START: u8 = 0x80;
const LENGTH: u8 = 0x0f;
const TABLE_ENTRIES: u64 = 4096;

struct Part<'a> {
    elf: &'a Elf,
    dynamic: Dynamic<'a>,
    role: Role,
    cuts: Vec<u64>,
    /// By offset in the file.
    marks: Vec<u8>,
}

#[derive(Default)]
pub struct Code<'a> {
    parts: Vec<Part<'a>>,
    /// Each definition of a name, and whether it only chooses the real function.
    exports: HashMap<&'a [u8], Vec<(Address, bool)>>,
    queue: Vec<Address>,
    /// Targets and sources of calls and jumps, sorted in the end.
    branches: Vec<(Address, Address)>,
    /// Control can get to these from anywhere.
    taken: HashSet<Address>,
    pub sites: Vec<Address>,
}

/// What one sweep has met that is judged at its end.
#[derive(Default)]
struct Sweep {
    indirect_jumps: Vec<Address>,
    data: Vec<Address>,
    jump_targets: Vec<Address>,
    looks_up_names: bool,
}

impl<'a> Code<'a> {
    fn new(objects: &[(&'a Elf, Role)]) -> Self {
        let part = |(elf, role): &(&'a Elf, Role)| {
            let dynamic = elf.dynamic();
            let cuts = elf.cuts();
            let marks = vec![0; elf.bytes.len()];
            Part { elf, dynamic, role: *role, cuts, marks }
        };
        Self { parts: objects.iter().map(part).collect(), ..Self::default() }
    }

    /// All that a process with these objects can run.
    pub fn reachable(objects: &[(&'a Elf, Role)]) -> Self {
        let mut code = Self::new(objects);
        let bases = || (0..).map(|index: u64| index << SHIFT).zip(objects);
        for (base, (elf, role)) in bases() {
            let is_library =
                *role == Role::Module || *role == Role::Program && !elf.is_code(elf.entry);
            for export in elf.exports() {
                code.exports
                    .entry(export.name)
                    .or_default()
                    .push((base + export.address, export.is_chooser));
                if is_library {
                    code.take(base + export.address);
                }
            }
        }
        for (base, (elf, role)) in bases() {
            let part = &code.parts[split(base).0];
            let mut roots = part.dynamic.routines.clone();
            let mut names = Vec::new();
            for target in part.dynamic.relocations.values() {
                match target {
                    Target::Address(address) => roots.push(*address),
                    Target::Symbol(name) => names.push(*name),
                    Target::Import(_) => {}
                }
            }
            roots.extend([Role::Program, Role::Loader].contains(role).then_some(elf.entry));
            // Go's linker leaves out what is unused, and its methods are found by offsets.
            if elf.is_go() {
                roots.extend(&part.cuts);
            }
            roots
                .into_iter()
                .filter(|root| elf.is_code(*root))
                .for_each(|root| code.take(base + root));
            names.into_iter().for_each(|name| code.take_export(name));
            elf.possible_pointers().for_each(|pointer| code.perhaps_take(base + pointer));
        }
        while let Some(address) = code.queue.pop() {
            code.visit(address);
        }
        code.branches.sort_unstable();
        code
    }

    /// The units of one object that make system calls, as if anything could call them.
    pub fn around_sites(elf: &'a Elf) -> Self {
        let mut code = Self::new(&[(elf, Role::Module)]);
        let cuts = code.parts[0].cuts.clone();
        for (index, unit) in cuts.windows(2).enumerate().filter(|(_, unit)| elf.is_code(unit[0])) {
            let bytes = elf.at(unit[0]).iter().take((unit[1] - unit[0]) as usize).copied();
            if bytes.clone().zip(bytes.skip(1)).any(|pair| pair == (0x0f, 0x05)) {
                // glibc's `clone` ends its unwind entry just before the call.
                code.visit(cuts[index.saturating_sub(1)]);
                code.visit(unit[0]);
            }
        }
        code.taken.extend(cuts);
        code.branches.sort_unstable();
        code
    }

    fn take(&mut self, address: Address) {
        if self.taken.insert(address) {
            self.queue.push(address);
        }
    }

    /// For a number that may be a pointer only by chance.
    fn perhaps_take(&mut self, address: Address) {
        if let Some(unit) = self.unit(address) {
            self.visit(unit.start);
            if self.mark(address) & START != 0 {
                self.taken.insert(address);
            }
        }
    }

    fn take_export(&mut self, name: &[u8]) {
        for (address, _) in self.exports.get(name).cloned().unwrap_or_default() {
            self.take(address);
        }
    }

    fn branch(&mut self, source: Address, target: Address) {
        self.branches.push((target, source));
        if self.mark(target) & START == 0 {
            self.queue.push(target);
        }
    }

    pub fn elf(&self, address: Address) -> Option<&'a Elf> {
        self.parts.get(split(address).0).map(|part| part.elf)
    }

    pub fn unit(&self, address: Address) -> Option<Range<Address>> {
        let (index, own) = split(address);
        let part = self.parts.get(index).filter(|part| part.elf.is_code(own))?;
        let after = part.cuts.partition_point(|cut| *cut <= own);
        Some(
            address - own + part.cuts.get(after.checked_sub(1)?)?
                ..address - own + part.cuts.get(after)?,
        )
    }

    fn mark(&self, address: Address) -> u8 {
        let (index, own) = split(address);
        let mark =
            self.parts.get(index).and_then(|part| part.marks.get(part.elf.offset(own)? as usize));
        mark.copied().unwrap_or(0)
    }

    fn visit(&mut self, address: Address) {
        let Some(unit) = self.unit(address) else { return };
        for start in [unit.start, address] {
            if self.mark(start) & START == 0 {
                self.sweep(start, &unit);
            }
        }
    }

    /// Decodes from `start` until the unit ends or known instructions are met.
    fn sweep(&mut self, start: Address, unit: &Range<Address>) {
        let (index, own) = split(start);
        let elf = self.parts[index].elf;
        let first = elf.offset(own).unwrap_or(0);
        let mut decoder = Decoder::with_ip(64, elf.at(own), start, DecoderOptions::NONE);
        let mut found = Sweep::default();
        let mut instruction = Instruction::default();
        let mut live = true;
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            let here = instruction.ip();
            let next = instruction.next_ip();
            self.parts[index].marks[(first + here - start) as usize] |= START;
            self.note(&instruction, &mut found);
            use FlowControl::*;
            let stops = matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
                || matches!(instruction.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3)
                // A call at the very end of a function does not return.
                || next >= unit.end && instruction.mnemonic() == Mnemonic::Call;
            live = !stops && (live || instruction.mnemonic() != Mnemonic::Nop);
            let Some(mark) = self.parts[index].marks.get_mut((first + next - start) as usize)
            else {
                break;
            };
            if next >= unit.end || *mark & START != 0 {
                if live {
                    self.branch(here, next);
                }
                break;
            }
            *mark = if stops { 0 } else { instruction.len() as u8 };
        }
        self.conclude(found, unit);
    }

    fn note(&mut self, instruction: &Instruction, found: &mut Sweep) {
        let here = instruction.ip();
        let flow = instruction.flow_control();
        let (index, own) = split(here);
        let base = here - own;
        let elf = self.parts[index].elf;
        if instruction.mnemonic() == Mnemonic::Syscall {
            return self.sites.push(here);
        }
        if instruction.op_count() != 0 && instruction.op0_kind() == OpKind::NearBranch64 {
            let target = instruction.near_branch64();
            if split(target).0 == index {
                found.looks_up_names |= flow == FlowControl::Call && self.is_name_lookup(target);
                found.jump_targets.extend((flow != FlowControl::Call).then_some(target));
                self.branch(here, target);
            }
            return;
        }
        let transfers = matches!(flow, FlowControl::IndirectBranch | FlowControl::IndirectCall);
        if instruction.is_ip_rel_memory_operand() {
            let target = instruction.ip_rel_memory_address();
            match self.parts[index].dynamic.relocations.get(&target.wrapping_sub(base)).copied() {
                Some(Target::Import(name)) => {
                    found.looks_up_names |= name == b"dlsym";
                    for (address, is_chooser) in self.exports.get(name).cloned().unwrap_or_default()
                    {
                        if transfers && !is_chooser {
                            self.branch(here, address)
                        } else {
                            self.take(address)
                        }
                    }
                }
                _ if instruction.mnemonic() != Mnemonic::Lea || split(target).0 != index => {}
                _ if elf.is_code(target - base) => self.take(target),
                _ => found.data.push(target),
            }
        } else if flow == FlowControl::IndirectBranch {
            found.indirect_jumps.push(here);
        } else if elf.is_fixed {
            let numbers = (0..instruction.op_count())
                .filter_map(|operand| instruction.try_immediate(operand).ok());
            let is_absolute = instruction.mnemonic() == Mnemonic::Lea
                && instruction.memory_base() == Register::None;
            for number in numbers.chain(is_absolute.then(|| instruction.memory_displacement64())) {
                match number {
                    _ if elf.is_code(number) => self.take(base + number),
                    _ if elf.offset(number).is_some() => found.data.push(base + number),
                    _ => {}
                }
            }
        }
    }

    /// Whether `address` is the stub of `dlsym`.
    fn is_name_lookup(&self, address: Address) -> bool {
        let (index, own) = split(address);
        let part = &self.parts[index];
        let stub = part.elf.at(own).get(..16).filter(|stub| matches!(stub[0], 0xff | 0xf3 | 0xf2));
        let instructions =
            Decoder::with_ip(64, stub.unwrap_or_default(), own, DecoderOptions::NONE);
        instructions.into_iter().take(2).filter(Instruction::is_ip_rel_memory_operand).any(|jump| {
            matches!(
                part.dynamic.relocations.get(&jump.ip_rel_memory_address()),
                Some(Target::Import(b"dlsym"))
            )
        })
    }

    /// The data that a unit points to may be a jump table, or the name of a function to look up.
    fn conclude(&mut self, found: Sweep, unit: &Range<Address>) {
        let part = &self.parts[split(unit.start).0];
        let elf = part.elf;
        let looks_up_names = found.looks_up_names || part.role == Role::Loader;
        // A compiler moves the rare cases of a function to a unit of their own.
        let cold: HashSet<_> =
            found.jump_targets.iter().filter_map(|target| self.unit(*target)).collect();
        for table in found.data {
            if looks_up_names && let Some(name) = elf.string(split(table).1) {
                self.take_export(name);
            }
            for entry in (0..TABLE_ENTRIES).take_while(|_| !found.indirect_jumps.is_empty()) {
                let Some(distance) = elf.half_word(split(table).1 + 4 * entry) else { break };
                let target = table.wrapping_add(distance as i32 as u64);
                let is_case = match self.unit(target) {
                    Some(own) if own == *unit => self.mark(target) & START != 0,
                    other => {
                        other.is_some_and(|other| other.start == target || cold.contains(&other))
                    }
                };
                if !is_case {
                    break;
                }
                found.indirect_jumps.iter().take(64).for_each(|jump| self.branch(*jump, target));
            }
        }
    }

    pub fn decode(&self, address: Address) -> Instruction {
        let bytes = self.elf(address).map_or(&[][..], |elf| elf.at(split(address).1));
        Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode()
    }

    /// Whether there are ways to `address` that [`Self::sources`] does not know.
    pub fn is_taken(&self, address: Address) -> bool {
        self.taken.contains(&address)
    }

    /// The instructions that can run just before the one at `address`.
    pub fn sources(&self, address: Address) -> impl Iterator<Item = Address> {
        let before = Some(u64::from(self.mark(address) & LENGTH)).filter(|length| *length != 0);
        let first = self.branches.partition_point(|(target, _)| *target < address);
        let branches =
            self.branches[first..].iter().take_while(move |(target, _)| *target == address);
        before.map(|length| address - length).into_iter().chain(branches.map(|(_, source)| *source))
    }
}
