//! Meta-policies: what a profile must constrain, whether or not analysis can.

use std::collections::{BTreeMap, BTreeSet};

use sxn_syscalls::Call;

use super::arguments::position;
use super::model::CallSet;
use super::parse::by_call;
use crate::reader::{self, Result, Shape, Table, Value};

const TOP: Shape = Shape { place: "at the top of a meta-policy", keys: &["version", "require"] };
const CALL: Shape = Shape { place: "in a call's entry", keys: &["site", "arguments"] };

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    /// The calls whose site need not be constrained.
    pub anywhere: CallSet,
    /// The positions of the arguments that must be.
    pub arguments: BTreeMap<&'static Call, BTreeSet<usize>>,
}

pub fn parse(text: &str) -> Result<Meta> {
    let document = reader::document(text)?;
    let top = Table::new(&document, TOP, &[TOP, CALL])?;
    let mut meta = Meta::default();
    top.version()?;
    for (call, value) in top.read("require", by_call)?.unwrap_or_default() {
        let table = value.table(CALL)?;
        if table.read("site", Value::boolean)? == Some(false) {
            meta.anywhere.insert(call);
        }
        let argument = |value: Value| position(call, &value.text()?.to_lowercase(), value.span());
        if let Some(positions) = table.read("arguments", |value| value.one_or_more(argument))? {
            meta.arguments.insert(call, positions.into_iter().collect());
        }
    }
    Ok(meta)
}
