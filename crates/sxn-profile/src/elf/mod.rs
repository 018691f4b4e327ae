//! What analysis needs to know of one x86-64 ELF file. Addresses are the file's own.

mod dynamic;
mod functions;
mod go;
pub mod root;

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, Object, ObjectSection, elf};
use sha2::{Digest, Sha256};

pub use self::dynamic::{Dynamic, Target};
pub use self::functions::Symbols;

/// The largest file that is read.
pub const FILE_BYTES: u64 = 1 << 30;

pub struct Elf {
    pub bytes: Vec<u8>,
    pub entry: u64,
    /// Its code holds addresses as plain numbers.
    pub is_fixed: bool,
    pub interpreter: Option<Vec<u8>>,
    /// Each loaded range that the file fills, and its offset there.
    segments: Vec<(Range<u64>, u64)>,
    sections: Vec<Section>,
    pub code: Vec<Range<u64>>,
    dynamic: Option<u64>,
}

struct Section {
    name: String,
    range: Range<u64>,
    entry_size: u64,
    is_code: bool,
    is_data: bool,
}

fn check_identity(start: &[u8]) -> Result<()> {
    match start {
        [] => bail!("it is empty"),
        [b'#', b'!', ..] => {
            bail!("it is a script, not an ELF file; a profile is of its interpreter")
        }
        _ if !start.starts_with(&elf::ELFMAG) => bail!("it is not an ELF file"),
        _ if start.len() < size_of::<elf::FileHeader64<LE>>() => bail!("it is truncated"),
        [_, _, _, _, 2, 1, ..] if start[18..20] == elf::EM_X86_64.to_le_bytes() => Ok(()),
        _ => {
            let machine = match (start[5], start[18]) {
                (1, 3) => "32-bit x86",
                (1, 40) => "32-bit Arm",
                (1, 62) => "x32",
                (1, 183) => "arm64",
                (1, 243) => "RISC-V",
                _ => "one that sxn does not know",
            };
            bail!("it is for another architecture than x86-64: {machine}")
        }
    }
}

impl Elf {
    pub fn read(file: &File) -> Result<Self> {
        let found = file.metadata()?;
        ensure!(found.is_file(), "it is not a regular file");
        ensure!(
            found.len() <= FILE_BYTES,
            "it is larger than the limit of {} MiB",
            FILE_BYTES >> 20
        );
        let mut bytes = Vec::with_capacity(found.len() as usize);
        file.take(64).read_to_end(&mut bytes)?;
        check_identity(&bytes)?;
        file.take(FILE_BYTES).read_to_end(&mut bytes)?;
        Self::parse(bytes)
    }

    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        check_identity(&bytes)?;
        let file = ElfFile64::<LE>::parse(&*bytes).context("it is truncated or damaged")?;
        let kind = file.elf_header().e_type(LE);
        ensure!(
            [elf::ET_EXEC, elf::ET_DYN].contains(&kind),
            "it is neither a program nor a shared library"
        );
        let within = |start: u64, size: u64| {
            let end = start.checked_add(size).filter(|end| end >> 40 == 0);
            end.map(|end| start..end).context("it is damaged: an address is out of range")
        };
        let mut segments = Vec::new();
        let mut code = Vec::new();
        let mut interpreter = None;
        let mut dynamic = None;
        for header in file.elf_program_headers() {
            let data = header.data(LE, &*bytes).ok().context("it is truncated")?;
            match header.p_type(LE) {
                elf::PT_LOAD => {
                    let range = within(header.p_vaddr(LE), data.len() as u64)?;
                    code.extend((header.p_flags(LE) & elf::PF_X != 0).then(|| range.clone()));
                    segments.push((range, header.p_offset(LE)));
                }
                elf::PT_INTERP => interpreter = data.split(|byte| *byte == 0).next().map(Vec::from),
                elf::PT_DYNAMIC => dynamic = Some(header.p_vaddr(LE)),
                _ => {}
            }
        }
        let mut sections = Vec::new();
        for section in file.sections() {
            let header = section.elf_section_header();
            let has = |flag: u32| header.sh_flags(LE) & u64::from(flag) != 0;
            let data_kinds = [
                elf::SHT_PROGBITS,
                elf::SHT_INIT_ARRAY,
                elf::SHT_FINI_ARRAY,
                elf::SHT_PREINIT_ARRAY,
            ];
            if has(elf::SHF_ALLOC) && header.sh_type(LE) != elf::SHT_NOBITS {
                sections.push(Section {
                    name: section.name().unwrap_or_default().to_owned(),
                    range: within(section.address(), section.size())?,
                    entry_size: header.sh_entsize(LE),
                    is_code: has(elf::SHF_EXECINSTR),
                    is_data: !has(elf::SHF_EXECINSTR) && data_kinds.contains(&header.sh_type(LE)),
                });
            }
        }
        // Older linkers put constants in the code's segment.
        if sections.iter().any(|section| section.is_code) {
            code = sections.iter().filter(|one| one.is_code).map(|one| one.range.clone()).collect();
        }
        let entry = file.entry();
        let is_fixed = kind == elf::ET_EXEC;
        let mut found =
            Self { entry, is_fixed, interpreter, segments, sections, code, dynamic, bytes };
        let loaded =
            |range: &Range<u64>| found.at(range.start).len() as u64 >= range.end - range.start;
        found.code = found.code.iter().filter(|range| loaded(range)).cloned().collect();
        Ok(found)
    }

    pub fn sha256(&self) -> [u8; 32] {
        Sha256::digest(&self.bytes).into()
    }

    /// The file's offset of an address.
    pub fn offset(&self, address: u64) -> Option<u64> {
        let (range, offset) = self.segments.iter().find(|(range, _)| range.contains(&address))?;
        Some(address - range.start + offset)
    }

    pub fn address(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|(range, start)| {
            Some(range.start + offset.checked_sub(*start)?)
                .filter(|address| range.contains(address))
        })
    }

    /// The bytes from an address to the end of its segment.
    pub fn at(&self, address: u64) -> &[u8] {
        let segment = self.segments.iter().find(|(range, _)| range.contains(&address));
        segment.map_or(&[], |(range, offset)| {
            &self.bytes[(address - range.start + offset) as usize..]
                [..(range.end - address) as usize]
        })
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.at(address).first_chunk().copied().map(u64::from_le_bytes)
    }

    pub fn half_word(&self, address: u64) -> Option<u32> {
        self.at(address).first_chunk().copied().map(u32::from_le_bytes)
    }

    /// Without its zero byte.
    pub fn string(&self, address: u64) -> Option<&[u8]> {
        let bytes = self.at(address);
        bytes.iter().take(4096).position(|byte| *byte == 0).map(|end| &bytes[..end])
    }

    /// A string that the program cannot change.
    pub fn constant_string(&self, address: u64) -> Option<&[u8]> {
        self.section(".rodata").filter(|section| section.range.contains(&address))?;
        self.string(address)
    }

    /// The texts among its constants.
    pub fn constant_strings(&self) -> impl Iterator<Item = &[u8]> {
        let range = self.section(".rodata").map_or(0..0, |section| section.range.clone());
        let bytes = self.at(range.start);
        bytes[..bytes.len().min((range.end - range.start) as usize)].split(|byte| *byte == 0)
    }

    /// Whether it is meant to be run, and not to be loaded.
    pub fn is_program(&self) -> bool {
        let dynamic = self.dynamic();
        let stands_alone = self.interpreter.is_some() || dynamic.needed.is_empty();
        self.is_fixed || dynamic.name.is_none() && stands_alone && self.is_code(self.entry)
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.code.iter().any(|range| range.contains(&address))
    }

    fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name.ends_with(name))
    }

    /// The aligned words of its data that could be addresses of code. Only a fixed file has
    /// pointers that no relocation points out.
    pub fn possible_pointers(&self) -> impl Iterator<Item = u64> {
        let sections = self.sections.iter().filter(|one| one.is_data).map(|one| one.range.clone());
        let segments = self.segments.iter().map(|(range, _)| range.clone());
        let mut ranges = Vec::new();
        if self.is_fixed && self.sections.is_empty() {
            ranges.extend(segments);
        } else if self.is_fixed {
            ranges.extend(sections);
        }
        let words = ranges.into_iter().flat_map(|range| {
            let start = range.start.next_multiple_of(8);
            self.at(start).as_chunks().0.iter().take((range.end.saturating_sub(start) / 8) as usize)
        });
        words.map(|word| u64::from_le_bytes(*word)).filter(|word| self.is_code(*word))
    }
}
