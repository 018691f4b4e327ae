//! Writes a kernel's field offsets into a BPF object.

use anyhow::Result;
use object::{Object, ObjectSection, SectionKind};
use sxn_common::layout::{ABSENT, CONSTANT_PLACEHOLDER, Field, LOAD_PLACEHOLDER};

/// The opcode `BPF_LDX | BPF_MEM`, and the bits beside it that give the size.
const LOAD: u8 = 0x61;
const OPERAND_SIZE: u8 = 0x18;
/// `BPF_ALU | BPF_MOV | BPF_K`, and the same for `BPF_ALU64`.
const MOVES: [u8; 2] = [0xb4, 0xb7];
/// `BPF_JMP | BPF_CALL`, and the registers' byte for a helper and for a kernel function.
const CALL: u8 = 0x85;
const HELPER: u8 = 0;
const KERNEL_FUNCTION: u8 = 0x20;
/// `r0 = r1`.
const RETURN_ARGUMENT: [u8; 8] = [0xbf, 0x10, 0, 0, 0, 0, 0, 0];

enum Placeholder {
    Load(Field),
    Constant(Field),
    /// Of a kernel function. Where that is absent, the call gives its first argument.
    Call(Field),
}

fn placeholder(opcode: u8, registers: u8, offset: i16, constant: i32) -> Option<Placeholder> {
    let field = |number: i32, first: usize| {
        Field::ALL.get(usize::try_from(number).ok()?.checked_sub(first)?).copied()
    };
    if opcode & !OPERAND_SIZE == LOAD {
        return field(-i32::from(offset), LOAD_PLACEHOLDER).map(Placeholder::Load);
    }
    if MOVES.contains(&opcode) {
        return field(constant, CONSTANT_PLACEHOLDER).map(Placeholder::Constant);
    }
    if opcode == CALL && registers == HELPER {
        return field(constant, CONSTANT_PLACEHOLDER).map(Placeholder::Call);
    }
    None
}

fn patch(instruction: &mut [u8; 8], offset_of: impl Fn(Field) -> u32) {
    let [opcode, registers, low, high, constant @ ..] = instruction;
    let offset = i16::from_le_bytes([*low, *high]);
    match placeholder(*opcode, *registers, offset, i32::from_le_bytes(*constant)) {
        // The verifier rejects a load that is left as it was, unless it is never reached.
        Some(Placeholder::Load(field)) => {
            if let Ok(offset) = i16::try_from(offset_of(field)) {
                [*low, *high] = offset.to_le_bytes();
            }
        }
        Some(Placeholder::Constant(field)) => *constant = offset_of(field).to_le_bytes(),
        Some(Placeholder::Call(field)) if offset_of(field) == ABSENT => {
            *instruction = RETURN_ARGUMENT;
        }
        Some(Placeholder::Call(field)) => {
            *registers = KERNEL_FUNCTION;
            *constant = offset_of(field).to_le_bytes();
        }
        None => {}
    }
}

pub fn relocate(object: &[u8], offset_of: impl Fn(Field) -> u32) -> Result<Vec<u8>> {
    let mut bytes = object.to_vec();
    let file = object::File::parse(object)?;
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    for (start, length) in code.filter_map(|section| section.file_range()) {
        for instruction in bytes[start as usize..][..length as usize].as_chunks_mut::<8>().0 {
            patch(instruction, &offset_of);
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use sxn_common::component::Component;

    use super::*;
    use crate::bpf::object::bytes_of;

    /// The fields that some program of a component reads, itself or in a function that it calls.
    fn fields_read_by(component: Component) -> Vec<Field> {
        let mut object = aya_obj::Object::parse(bytes_of(component)).unwrap();
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_calls(&sections).unwrap();
        let mut fields = Vec::new();
        for program in object.programs.values() {
            for step in &object.functions[&program.function_key()].instructions {
                use Placeholder::{Call, Constant, Load};
                let registers = step.src_reg() << 4 | step.dst_reg();
                let found = placeholder(step.code, registers, step.off, step.imm);
                if let Some(Load(field) | Constant(field) | Call(field)) = found {
                    fields.push(field);
                }
            }
        }
        fields
    }

    #[test]
    fn each_field_names_the_components_that_read_it() {
        let read: Vec<_> = Component::ALL.iter().map(|one| (*one, fields_read_by(*one))).collect();
        let mut wrong = Vec::new();
        for field in Field::ALL {
            let readers = read.iter().filter(|(_, fields)| fields.contains(field));
            let readers: Vec<_> = readers.map(|(component, _)| *component).collect();
            if readers != field.users() || readers.is_empty() {
                wrong.push(format!("{field:?}{readers:?}").replace(',', ""));
            }
        }
        assert!(wrong.is_empty(), "layout.rs should say:\n{}", wrong.join("\n"));
    }

    #[test]
    fn every_hook_has_its_program() {
        for component in Component::ALL {
            let object = aya_obj::Object::parse(bytes_of(*component)).unwrap();
            for hook in component.hooks().flat_map(|hook| hook.alternatives()) {
                let name = crate::bpf::programs::name(&hook);
                assert!(object.programs.contains_key(&name), "{component:?} lacks {name}");
            }
        }
    }
}
