//! What the dynamic loader reads: needed libraries, symbols and relocations.

use std::collections::HashMap;

use object::read::elf::ElfFile64;
use object::{LittleEndian as LE, Object, ObjectSymbol, elf};

use super::Elf;

/// What the loader puts in a word.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// The address of a symbol, which only code that reads this word gets to.
    Import(&'a [u8]),
    /// The same in ordinary data.
    Symbol(&'a [u8]),
    Address(u64),
}

#[derive(Default)]
pub struct Dynamic<'a> {
    pub name: Option<&'a [u8]>,
    pub needed: Vec<&'a [u8]>,
    /// `DT_RPATH`, which the libraries that it loads inherit, and `DT_RUNPATH`.
    pub inherited_path: Option<&'a [u8]>,
    pub own_path: Option<&'a [u8]>,
    /// What the loader runs beside the functions that data points to.
    pub routines: Vec<u64>,
    /// By the word's address.
    pub relocations: HashMap<u64, Target<'a>>,
}

pub struct Export<'a> {
    pub name: &'a [u8],
    pub address: u64,
    /// The function at the address chooses the real one.
    pub is_chooser: bool,
}

const DT_RELRSZ: i64 = 35;
const DT_RELR: i64 = 36;

impl<'a> Dynamic<'a> {
    /// The names that it takes from other objects.
    pub fn imports(&self) -> impl Iterator<Item = &'a [u8]> {
        self.relocations.values().filter_map(|target| match target {
            Target::Import(name) | Target::Symbol(name) => Some(*name),
            Target::Address(_) => None,
        })
    }
}

impl Elf {
    fn table<const N: usize>(&self, start: Option<u64>, bytes: Option<u64>) -> &[[u8; N]] {
        let all = start.map_or(&[][..], |start| self.at(start));
        all[..all.len().min(bytes.unwrap_or(0) as usize)].as_chunks().0
    }

    pub fn dynamic(&self) -> Dynamic<'_> {
        let word = |bytes: &[u8], index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let entries = self.table::<16>(self.dynamic, Some(u32::MAX.into())).iter();
        let entries: Vec<_> = entries
            .map(|entry| (word(entry, 0), word(entry, 1)))
            .take_while(|(tag, _)| *tag != 0)
            .collect();
        let all = |tag: i64| {
            entries.iter().filter(move |entry| entry.0 == tag as u64).map(|entry| entry.1)
        };
        let one = |tag| all(tag).next();
        let string = |offset: u64| self.string(one(elf::DT_STRTAB)?.checked_add(offset)?);
        let symbol = |index: u64| {
            string(self.half_word(one(elf::DT_SYMTAB)?.checked_add(24 * index)?)?.into())
        };

        let mut relocations = HashMap::new();
        let tables = [(elf::DT_RELA, elf::DT_RELASZ), (elf::DT_JMPREL, elf::DT_PLTRELSZ)];
        for entry in
            tables.iter().flat_map(|(start, size)| self.table::<24>(one(*start), one(*size)))
        {
            let target = match (word(entry, 1) as u32, word(entry, 1) >> 32) {
                (elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT, index) => {
                    symbol(index).map(Target::Import)
                }
                (elf::R_X86_64_64, index) => symbol(index).map(Target::Symbol),
                (elf::R_X86_64_RELATIVE | elf::R_X86_64_IRELATIVE, _) => {
                    Some(Target::Address(word(entry, 2)))
                }
                _ => None,
            };
            relocations.extend(target.map(|target| (word(entry, 0), target)));
        }
        // Each packed entry is an address, or a bitmap of the 63 words after the last.
        let mut next = 0u64;
        for entry in
            self.table::<8>(one(DT_RELR), one(DT_RELRSZ)).iter().map(|entry| word(entry, 0))
        {
            let (first, bits, covered) =
                if entry & 1 == 0 { (entry, 1, 1) } else { (next, entry >> 1, 63) };
            for place in
                (0..63).filter(|bit| bits >> bit & 1 != 0).map(|bit| first.wrapping_add(8 * bit))
            {
                relocations
                    .extend(self.word(place).map(|address| (place, Target::Address(address))));
            }
            next = first.wrapping_add(8 * covered);
        }
        Dynamic {
            name: one(elf::DT_SONAME).and_then(string),
            needed: all(elf::DT_NEEDED).filter_map(string).collect(),
            inherited_path: one(elf::DT_RPATH).and_then(string),
            own_path: one(elf::DT_RUNPATH).and_then(string),
            routines: all(elf::DT_INIT).chain(all(elf::DT_FINI)).collect(),
            relocations,
        }
    }

    /// Its functions that other objects can call, in every version.
    pub fn exports(&self) -> Vec<Export<'_>> {
        let Ok(file) = ElfFile64::<LE>::parse(&*self.bytes) else { return Vec::new() };
        let defined =
            file.dynamic_symbols().filter(|one| !one.is_undefined() && self.is_code(one.address()));
        let exports = defined.map(|symbol| Export {
            name: symbol.name_bytes().unwrap_or_default(),
            address: symbol.address(),
            is_chooser: symbol.elf_symbol().st_type() == elf::STT_GNU_IFUNC,
        });
        exports.collect()
    }
}
