//! Makes call profiles: from recordings, and from programs as they lie on the disk.

#![forbid(unsafe_code)]

pub mod analysis;
pub mod elf;
pub mod export;
pub mod learn;
pub mod rebind;
pub mod recording;
pub mod running;

use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::Calls;
use sxn_policy::calls::write;
use sxn_policy::model::Path;
use sxn_policy::suggest::quote;

/// A profile that is yet to be written.
#[derive(Debug, Default)]
pub struct Draft {
    pub programs: Vec<Path>,
    pub units: Vec<String>,
    pub calls: Calls,
    /// What its user should know, in printable sentences.
    pub notes: Vec<String>,
}

impl Draft {
    /// Lets the calls whose site the meta-policy leaves free come from any.
    fn free_sites(&mut self, meta: &Meta) {
        for object in &mut self.calls.objects {
            let freed = object.sites.extract_if(.., |(call, _), _| meta.anywhere.contains(call));
            self.calls.allow.extend(freed.map(|((call, _), _)| call));
        }
    }

    pub fn text(&self) -> String {
        let notes: String = self.notes.iter().map(|note| format!("# Note: {note}.\n")).collect();
        let programs = write::list(self.programs.iter().map(write::path));
        let units = if self.units.is_empty() {
            String::new()
        } else {
            format!("units = {}\n", write::list(self.units.iter().map(|unit| quote(unit))))
        };
        let calls = write::profile(&self.calls);
        format!("{notes}version = 1\n\n[scope]\nprograms = {programs}\n{units}\n{calls}")
    }
}
