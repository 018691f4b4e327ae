//! Where a file's functions begin and end, and what they are called.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EndianSlice, FrameDescriptionEntry, LittleEndian,
    RegisterRule, UnwindContext, UnwindSection, X86_64,
};
use object::read::elf::ElfFile64;
use object::{LittleEndian as LE, Object, ObjectSymbol, SymbolKind};
use sxn_api::text::escape;
use sxn_policy::calls::model::Frame;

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

pub struct UnwindTable<'a> {
    section: EhFrame<EndianSlice<'a, LittleEndian>>,
    bases: BaseAddresses,
    /// Sorted.
    functions: Vec<FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>>,
}

impl UnwindTable<'_> {
    fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.functions.iter().map(|function| {
            // A signal's trampoline is described from one byte before its start.
            let skipped = function.is_signal_trampoline().into();
            function.initial_address().saturating_add(skipped)..function.end_address()
        })
    }

    pub fn describes(&self, address: u64) -> bool {
        self.function(address).is_some()
    }

    fn function(
        &self,
        address: u64,
    ) -> Option<&FrameDescriptionEntry<EndianSlice<'_, LittleEndian>>> {
        let after = self.functions.partition_point(|one| one.initial_address() <= address);
        self.functions.get(after.checked_sub(1)?).filter(|function| function.contains(address))
    }

    /// The frame while the instruction at `address` runs, if it is an ordinary one.
    pub fn frame(&self, address: u64) -> Option<Frame> {
        let mut context = UnwindContext::new();
        let function = self.function(address)?;
        let row =
            function.unwind_info_for_address(&self.section, &self.bases, &mut context, address);
        let row = row.ok()?;
        let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else { return None };
        let is_from_bp = [X86_64::RSP, X86_64::RBP].iter().position(|base| *base == register)? == 1;
        let saved_bp = match row.register(X86_64::RBP) {
            None | Some(RegisterRule::SameValue) => 0,
            Some(RegisterRule::Offset(offset)) => u32::try_from(offset.checked_neg()?).ok()?,
            _ => return None,
        };
        let frame = Frame { is_from_bp, size: offset.try_into().ok()?, saved_bp };
        (row.register(X86_64::RA) == Some(RegisterRule::Offset(-8))).then_some(frame)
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

    /// Stripping leaves the unwind tables alone.
    pub fn unwind_table(&self) -> UnwindTable<'_> {
        let range = self.section(".eh_frame").map_or(0..0, |section| section.range.clone());
        let bytes = self.at(range.start);
        let size = (range.end - range.start) as usize;
        let section = EhFrame::new(&bytes[..bytes.len().min(size)], LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(range.start);
        let mut functions = Vec::new();
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry {
                functions.extend(partial.parse(EhFrame::cie_from_offset));
            }
        }
        functions.sort_by_key(FrameDescriptionEntry::initial_address);
        UnwindTable { section, bases, functions }
    }

    /// The addresses that cut its code into *units*: functions, stubs of imports, and the gaps
    /// between them. Sorted.
    pub fn cuts(&self) -> Vec<u64> {
        let table = self.unwind_table();
        let functions = table.ranges().chain(self.go_functions().map(|(range, _)| range));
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
