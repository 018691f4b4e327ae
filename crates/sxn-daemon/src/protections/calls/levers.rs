//! Which programs some call rules need, and what the kernel is told of them.

use std::collections::BTreeSet;

use sxn_common::calls::index::GETPGID;
use sxn_common::calls::rows::{self, flag, needs};
use sxn_common::component::Component;
use sxn_common::hooks::{self, Hook};
use sxn_host::support::{Support, Unsupported};
use sxn_policy::calls::compile::CallTable;
use sxn_syscalls::groups;
use sxn_syscalls::guard::Guarded;
use sxn_syscalls::ways::{self, Way};

use crate::bpf::programs;

/// Its hook has a program of its own, which is always attached.
const PROVING_HOOK: &str = "path_mkdir";

pub struct Plan {
    pub hooks: Vec<Hook>,
    pub guards: Vec<Hook>,
    /// The kernel's functions that get a kprobe.
    pub overrides: BTreeSet<&'static str>,
}

pub fn override_name(function: &str) -> String {
    format!("override_{function}")
}

fn refusable(table: &CallTable) -> impl Iterator<Item = &'static Way> {
    table.refusable.iter().filter_map(|index| ways::by_index(*index))
}

/// A kprobe takes long to attach, so a call gets one only if it may pass all hooks.
fn needs_override(way: &Way) -> bool {
    way.native.guarded() != Guarded::Always && !way.native.is_in(groups::FINAL)
}

impl Plan {
    pub fn new(table: &CallTable, support: &Support) -> Result<Self, Unsupported> {
        let mut wanted = Vec::new();
        for (is_needed, hooks) in [
            (table.needs & needs::SITES != 0, hooks::SITES),
            (table.needs & needs::ORDER != 0, hooks::ORDER),
            (table.has_machines, hooks::MACHINES),
            (table.has_patterns, hooks::PATHS),
            (table.has_patterns, hooks::DELEGATED_PATHS),
            (true, hooks::CALLS),
        ] {
            if is_needed {
                wanted.extend(hooks);
            }
        }
        let hooks = support.choose(Component::Calls, &wanted)?;
        let mut guards: BTreeSet<_> =
            refusable(table).flat_map(|way| way.native.hooks()).map(|(hook, _)| hook).collect();
        guards.remove(PROVING_HOOK);
        let mut overrides = BTreeSet::new();
        if support.can_override {
            let ways = refusable(table).filter(|way| needs_override(way));
            overrides.extend(ways.chain(ways::by_index(GETPGID)).map(|way| way.entry.as_str()));
        }
        Ok(Self { hooks, guards: guards.into_iter().map(hooks::guard).collect(), overrides })
    }

    /// Of the links' pins.
    pub fn names(&self) -> BTreeSet<String> {
        let hooks = self.hooks.iter().chain(&self.guards).map(programs::name);
        hooks.chain(self.overrides.iter().map(|function| override_name(function))).collect()
    }
}

/// `table` with a row for each call that says what stops it. `attached` takes a pin's name.
pub fn with_levers(table: &CallTable, seed: u64, attached: impl Fn(&str) -> bool) -> CallTable {
    let mut whole = table.clone();
    for way in refusable(table) {
        let key = rows::lever(seed, way.index);
        let guarded = way.native.guarded();
        if let Guarded::When { argument, mask, negated, values } = guarded {
            whole.restrict(key, argument, mask, negated, values);
        }
        let has_guard =
            |hook| hook == PROVING_HOOK || attached(&programs::name(&hooks::guard(hook)));
        let has_guards = way.native.hooks().all(|(hook, optional)| optional || has_guard(hook));
        if guarded != Guarded::Never && has_guards {
            whole.row(key).flags |= flag::GUARDED;
        }
        if needs_override(way) && attached(&override_name(&way.entry)) {
            whole.row(key).flags |= flag::OVERRIDDEN;
        }
    }
    whole
}
