//! Finds the constants that a register can hold at an instruction, by going backwards from it:
//! through moves, branches and the stack, and out of a function to its callers.

use std::collections::{BTreeSet, HashSet};

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::code::{Address, Code};

const STEPS: usize = 50_000;
/// A function leaves these as they were.
const KEPT: [Register; 7] = [
    Register::RBX,
    Register::RBP,
    Register::RSP,
    Register::R12,
    Register::R13,
    Register::R14,
    Register::R15,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    /// Only its lower half is sure. It is set at this instruction.
    Number(u64, Address),
    Pointer(Address),
}

#[derive(Default)]
pub struct Values {
    pub found: BTreeSet<Value>,
    /// There may be others.
    pub is_open: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Register(Register),
    Memory(Register, i64),
}

enum Source {
    Place(Place),
    Constant(Value),
    Unknown,
}

struct Search<'a> {
    code: &'a Code<'a>,
    effects: InstructionInfoFactory,
    /// Where the value may be before each of these instructions.
    queue: Vec<(Address, Place)>,
    seen: HashSet<(Address, Place)>,
    values: Values,
}

fn memory(instruction: &Instruction) -> Option<Place> {
    let base = instruction.memory_base();
    let plain = base.is_gpr64() && instruction.memory_index() == Register::None;
    let plain = plain && instruction.segment_prefix() == Register::None;
    plain.then(|| Place::Memory(base, instruction.memory_displacement64() as i64))
}

/// An operand that has at least 32 bits.
fn operand(instruction: &Instruction, index: u32) -> Source {
    let place = match instruction.op_kind(index) {
        OpKind::Register => {
            let register = instruction.op_register(index);
            (register.is_gpr32() || register.is_gpr64())
                .then(|| Place::Register(register.full_register()))
        }
        OpKind::Memory if instruction.memory_size().size() < 4 => None,
        OpKind::Memory => memory(instruction),
        _ if let Ok(number) = instruction.try_immediate(index) => {
            return Source::Constant(Value::Number(number, instruction.ip()));
        }
        _ => None,
    };
    place.map_or(Source::Unknown, Source::Place)
}

impl Search<'_> {
    fn add(&mut self, at: &Instruction, source: Source) {
        match source {
            Source::Constant(value) => _ = self.values.found.insert(value),
            Source::Unknown => self.values.is_open = true,
            Source::Place(place) => {
                // Memory can also be written through a pointer.
                self.values.is_open |= matches!(place, Place::Memory(..));
                if self.seen.insert((at.ip(), place)) {
                    self.queue.push((at.ip(), place));
                }
            }
        }
    }

    fn writes(&mut self, instruction: &Instruction, register: Register) -> bool {
        let by_kernel = [Register::RAX, Register::RCX, Register::R11];
        instruction.mnemonic() == Mnemonic::Syscall && by_kernel.contains(&register)
            || self.effects.info(instruction).used_registers().iter().any(|used| {
                used.register().full_register() == register
                    && !matches!(
                        used.access(),
                        OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
                    )
            })
    }

    fn before_register(&mut self, instruction: &Instruction, register: Register) -> Source {
        let same = Source::Place(Place::Register(register));
        if instruction.mnemonic() == Mnemonic::Call {
            // A compiler that knows the function may keep a value in any register that it spares.
            self.values.is_open |= !KEPT.contains(&register);
            return if register == Register::RAX { Source::Unknown } else { same };
        }
        if !self.writes(instruction, register) {
            return same;
        }
        let is_at = |index| matches!(operand(instruction, index), Source::Place(Place::Register(at)) if at == register);
        match instruction.mnemonic() {
            Mnemonic::Cdqe => same,
            Mnemonic::Xchg if is_at(1) => operand(instruction, 0),
            _ if instruction.op_count() == 0 || !is_at(0) => Source::Unknown,
            Mnemonic::Mov | Mnemonic::Movsxd | Mnemonic::Xchg => operand(instruction, 1),
            Mnemonic::Xor | Mnemonic::Sub if is_at(1) => {
                Source::Constant(Value::Number(0, instruction.ip()))
            }
            Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                Source::Constant(Value::Pointer(instruction.ip_rel_memory_address()))
            }
            Mnemonic::Pop => Source::Place(Place::Memory(Register::RSP, 0)),
            mnemonic if (Mnemonic::Cmova..=Mnemonic::Cmovs).contains(&mnemonic) => {
                self.add(instruction, same);
                operand(instruction, 1)
            }
            _ => Source::Unknown,
        }
    }

    fn before_memory(&mut self, instruction: &Instruction, base: Register, offset: i64) -> Source {
        let at = |base, offset: i64| match offset {
            // Beyond any frame, as in a loop that pushes.
            -0x10000..0x10000 => Source::Place(Place::Memory(base, offset)),
            _ => Source::Unknown,
        };
        let mnemonic = instruction.mnemonic();
        let stacked = base == Register::RSP;
        let is_here = || matches!(operand(instruction, 0), Source::Place(place) if place == Place::Memory(base, offset));
        match mnemonic {
            Mnemonic::Mov if is_here() => operand(instruction, 1),
            Mnemonic::Push if stacked && offset == 0 => operand(instruction, 0),
            Mnemonic::Push if stacked => at(base, offset - 8),
            Mnemonic::Pop if stacked => at(base, offset + 8),
            Mnemonic::Call if KEPT.contains(&base) => at(base, offset),
            Mnemonic::Call => Source::Unknown,
            _ if !self.writes(instruction, base) => at(base, offset),
            _ if instruction.op_count() != 2 => Source::Unknown,
            _ => match (mnemonic, operand(instruction, 1), memory(instruction)) {
                (Mnemonic::Add, Source::Constant(Value::Number(size, _)), _) => {
                    at(base, offset.wrapping_add(size as i64))
                }
                (Mnemonic::Sub, Source::Constant(Value::Number(size, _)), _) => {
                    at(base, offset.wrapping_sub(size as i64))
                }
                (Mnemonic::Mov, Source::Place(Place::Register(other)), _) => at(other, offset),
                (Mnemonic::Lea, _, Some(Place::Memory(other, more))) => {
                    at(other, offset.wrapping_add(more))
                }
                _ => Source::Unknown,
            },
        }
    }

    fn step(&mut self, address: Address, place: Place) {
        let code = self.code;
        let mut sources = code.sources(address).peekable();
        // Padding is reached by nothing; a handler of exceptions is reached in ways that do not
        // show.
        let is_lone = sources.peek().is_none() && code.decode(address).mnemonic() != Mnemonic::Nop;
        self.values.is_open |= is_lone || code.is_taken(address);
        for instruction in sources.map(|source| code.decode(source)) {
            let enters =
                instruction.mnemonic() == Mnemonic::Call && instruction.next_ip() != address;
            let source = match place {
                Place::Memory(Register::RSP, offset) if enters => {
                    Source::Place(Place::Memory(Register::RSP, offset - 8))
                }
                _ if enters => Source::Place(place),
                Place::Register(register) => self.before_register(&instruction, register),
                Place::Memory(base, offset) => self.before_memory(&instruction, base, offset),
            };
            self.add(&instruction, source);
        }
    }
}

/// With `only_if_closed`, the search ends as soon as it cannot be complete.
pub fn at(code: &Code, address: Address, register: Register, only_if_closed: bool) -> Values {
    let effects = InstructionInfoFactory::new();
    let queue = vec![(address, Place::Register(register))];
    let mut search =
        Search { code, effects, queue, seen: HashSet::new(), values: Values::default() };
    while let Some((address, place)) = search.queue.pop() {
        search.values.is_open |= search.seen.len() > STEPS;
        if search.seen.len() > STEPS || only_if_closed && search.values.is_open {
            break;
        }
        search.step(address, place);
    }
    search.values
}
