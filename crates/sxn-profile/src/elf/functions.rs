//! Where a file's functions begin and end, and what they are called.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
use object::read::elf::ElfFile64;
use object::{LittleEndian as LE, Object, ObjectSymbol, SymbolKind};
use sxn_api::text::escape;

use super::Elf;

/// A longer name keeps its start.
const NAME_BYTES: usize = 120;

/// By their first address: their end and their name.
#[derive(Default)]
pub struct Symbols(BTreeMap<u64, (u64, String)>);

impl Symbols {
    pub fn at(&self, address: u64) -> Option<&str> {
        let (_, (end, name)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some(name)
    }

    /// Of a function's names the plainest stays, so that it is the same in the next build.
    fn add(&mut self, range: Range<u64>, name: &[u8]) {
        let name = escape(&name[..name.len().min(NAME_BYTES)]).trim().to_owned();
        let rank = |name: &str| (name.starts_with('_'), name.len());
        let better = |(_, known): &(u64, String)| (rank(&name), &name) < (rank(known), known);
        if !name.is_empty() && !range.is_empty() && self.0.get(&range.start).is_none_or(better) {
            self.0.insert(range.start, (range.end, name));
        }
    }
}

impl Elf {
    pub fn symbols(&self) -> Symbols {
        let mut symbols = Symbols::default();
        self.go_functions().for_each(|(range, name)| symbols.add(range, name));
        if let Ok(file) = ElfFile64::<LE>::parse(&*self.bytes) {
            for symbol in file
                .symbols()
                .chain(file.dynamic_symbols())
                .filter(|one| one.kind() == SymbolKind::Text)
            {
                let range = symbol.address()..symbol.address().saturating_add(symbol.size());
                symbols.add(range, symbol.name_bytes().unwrap_or_default());
            }
        }
        symbols
    }

    /// The ranges that the unwind tables describe. Stripping leaves those alone.
    fn frames(&self) -> Vec<Range<u64>> {
        let Some(section) = self.section(".eh_frame") else { return Vec::new() };
        let bytes = self.at(section.range.start);
        let size = section.range.end - section.range.start;
        let table = EhFrame::new(&bytes[..bytes.len().min(size as usize)], gimli::LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(section.range.start);
        let mut entries = table.entries(&bases);
        let mut frames = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(frame) = partial.parse(EhFrame::cie_from_offset)
            {
                // A signal's trampoline is described from one byte before its start.
                let start =
                    frame.initial_address().saturating_add(frame.is_signal_trampoline().into());
                frames.push(start..frame.end_address());
            }
        }
        frames
    }

    /// The addresses that cut its code into *units*: functions, stubs of imports, and the gaps
    /// between them. Sorted.
    pub fn cuts(&self) -> Vec<u64> {
        let functions =
            self.frames().into_iter().chain(self.go_functions().map(|(range, _)| range));
        let stubs = self
            .sections
            .iter()
            .filter(|one| one.name.starts_with(".plt") && self.code.contains(&one.range));
        let stubs = stubs
            .flat_map(|one| one.range.clone().step_by(if one.entry_size == 8 { 8 } else { 16 }));
        let ends =
            functions.chain(self.code.iter().cloned()).flat_map(|range| [range.start, range.end]);
        let mut cuts: Vec<_> = ends.chain(stubs).collect();
        cuts.sort_unstable();
        cuts.dedup();
        cuts
    }
}
