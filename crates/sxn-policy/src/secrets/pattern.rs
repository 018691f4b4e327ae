//! Patterns for paths, and the forms in which the kernel gets them.

use std::collections::BTreeSet;

use sxn_common::calls::glob::{Glob, STEPS};

use crate::host::Host;

/// It has `*`, `?` and `**`, and stands for all beneath what it matches too.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pattern(pub Vec<u8>);

/// As the kernel has it, for one of a pattern's forms.
pub fn matches(form: &[u8], path: &[u8]) -> bool {
    let mut glob = Glob::default();
    let [wanted, found] =
        [form, path].map(|text| move |at: u32| text.get(at as usize).copied().unwrap_or(0));
    (0..STEPS).find_map(|_| glob.step(wanted, found)).unwrap_or(false)
}

/// `/**/` can also be one slash.
fn shortenings(text: &[u8]) -> Vec<Vec<u8>> {
    let Some(at) = text.windows(4).position(|window| window == b"/**/") else {
        return vec![text.to_vec()];
    };
    let rests = shortenings(&text[at + 3..]);
    rests
        .iter()
        .flat_map(|rest| [&text[..at], &text[..at + 3]].map(|start| [start, rest].concat()))
        .collect()
}

impl Pattern {
    /// Room is left for what [`Self::forms`] adds.
    pub const BYTES: usize = 250;

    /// The directories before its first wildcard, and the rest.
    pub fn split(&self) -> (&[u8], &[u8]) {
        let Some(wildcard) = self.0.iter().position(|byte| b"*?".contains(byte)) else {
            return (&self.0, &[]);
        };
        self.0.split_at(self.0[..wildcard].iter().rposition(|byte| *byte == b'/').unwrap_or(0))
    }

    /// As it is written, and with root's links in its fixed start followed.
    pub fn spellings(&self, host: &impl Host) -> BTreeSet<Self> {
        let (fixed, rest) = self.split();
        let resolved =
            fixed.starts_with(b"/").then(|| Self([&host.resolve(&fixed.to_vec()), rest].concat()));
        resolved
            .into_iter()
            .filter(|resolved| resolved.0.len() <= Self::BYTES)
            .chain([self.clone()])
            .collect()
    }

    /// A path matches it if it matches one of these.
    pub fn forms(&self) -> impl Iterator<Item = Vec<u8>> + use<> {
        let beneath = |form: Vec<u8>| {
            [(!form.ends_with(b"**")).then(|| [&form[..], b"/**"].concat()), Some(form)]
        };
        shortenings(&self.0).into_iter().flat_map(beneath).flatten()
    }

    /// What a link matches that lies on the way to a path that matches `form`, or at its end. With
    /// `**` at the start, only the latter count: the real path of any other matches by itself.
    pub fn link_forms(form: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let slashes = (1..form.len()).filter(|at| form[*at] == b'/' && form[..*at] != *b"**");
        slashes.chain([form.len()]).map(|end| form[..end].to_vec())
    }

    /// What the directory of a path that matches `form` matches, with a slash at its end.
    pub fn directory_form(form: &[u8]) -> Vec<u8> {
        let (directory, name) =
            form.split_at(form.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1));
        [directory, if name.windows(2).any(|pair| pair == b"**") { b"**" } else { b"" }].concat()
    }
}
