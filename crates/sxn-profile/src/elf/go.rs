//! Go's own table of functions, which a stripped program keeps. The layout is that of Go 1.18 on.

use std::ops::Range;

use super::Elf;

const TABLE: &str = ".gopclntab";

impl Elf {
    pub fn is_go(&self) -> bool {
        self.section(TABLE).is_some() || self.section(".go.buildinfo").is_some()
    }

    pub(super) fn go_functions(&self) -> impl Iterator<Item = (Range<u64>, &[u8])> {
        self.go_table().into_iter().flatten()
    }

    fn go_table(&self) -> Option<impl Iterator<Item = (Range<u64>, &[u8])>> {
        let header = self.section(TABLE)?.range.start;
        self.half_word(header).filter(|magic| magic | 1 == 0xffff_fff1)?;
        let field = |index: u64| self.word(header + 8 * index).filter(|value| value >> 40 == 0);
        let count = field(1)?;
        let names = header + field(4)?;
        let table = header + field(8)?;
        // Later versions have the start of the code only in the module's description.
        let in_module =
            self.section(".go.module").and_then(|module| self.word(module.range.start + 8 * 22));
        let starts = [field(3), in_module, self.section(".text").map(|text| text.range.start)];
        let text = starts.into_iter().flatten().find(|start| self.is_code(*start))?;
        Some((0..count).map_while(move |index| {
            let entry = |at: u64| self.half_word(table + 8 * index + at).map(u64::from);
            let name = self.half_word(table + entry(4)? + 4)?;
            Some((text + entry(0)?..text + entry(8)?, self.string(names + u64::from(name))?))
        }))
    }
}
