//! Compiles call rules to the rows that `sxn_common::calls::rows` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use sxn_common::calls::index::{I386, UNKNOWN, X32};
use sxn_common::calls::rows::{self, Row, flag, needs};
use sxn_common::calls::{self, NameHasher, machines, order};
use sxn_common::hash;
use sxn_common::limits::NAME_BYTES;
use sxn_syscalls::{Call, by_name, groups, ways};

use super::model::*;
use crate::host::Host;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallTable {
    pub rows: BTreeMap<u64, Row>,
    pub patterns: BTreeMap<u64, [u8; NAME_BYTES]>,
    /// How many policies have call rules, and what they need together.
    pub policies: usize,
    pub needs: u32,
    pub has_machines: bool,
    pub has_patterns: bool,
    /// The indexes of the calls that may have to be stopped as they enter.
    pub refusable: BTreeSet<u32>,
    /// By the hash of an object's name: the builds of each profile that has it.
    pub builds: BTreeMap<u64, Vec<BTreeSet<u64>>>,
    /// The paths of all objects.
    pub files: BTreeSet<Vec<u8>>,
}

/// The identity by which the kernel knows an object.
pub fn identity(seed: u64, object: &Object) -> u64 {
    calls::object(seed, bytemuck::cast(object.sha256))
}

fn named(names: &[&str]) -> impl Iterator<Item = &'static Call> {
    names.iter().filter_map(|name| by_name(name))
}

impl CallTable {
    /// Adds one policy's rules, and gives their profile and their needs.
    pub fn add(&mut self, name: &str, calls: &Calls, host: &impl Host, seed: u64) -> (u64, u32) {
        let mut hasher = DefaultHasher::new();
        (seed, name, calls).hash(&mut hasher);
        let profile = hasher.finish() | 1;
        self.numbers(profile, calls);
        for (call, constraints) in &calls.arguments {
            self.constrain(rows::call(profile, call.number), call, constraints, host, seed);
        }
        self.order(profile, calls);
        self.machines(profile, calls);
        self.objects(profile, calls, host, seed);
        let needs = [
            (calls.is_closed(), needs::CLOSED),
            (!calls.objects.is_empty(), needs::SITES),
            (calls.jit, needs::JIT),
            (!calls.order.is_empty(), needs::ORDER),
            (calls.rebinds(), needs::REBINDS),
            (calls.source.is_some(), needs::COMPLETE),
            (calls.objects.iter().any(|object| !object.frames.is_empty()), needs::CALLERS),
            (calls.on_stale == OnStale::Audit, needs::STALE_AUDITS),
            (calls.on_stale == OnStale::Deny, needs::STALE_DENIES),
        ];
        let needs = needs.iter().filter(|(has, _)| *has).fold(0, |all, (_, need)| all | need);
        self.policies += 1;
        self.needs |= needs;
        (profile, needs)
    }

    pub fn row(&mut self, key: u64) -> &mut Row {
        self.rows.entry(key).or_default()
    }

    fn numbers(&mut self, profile: u64, calls: &Calls) {
        let denied = calls.denied();
        let watched = calls.watched();
        let mut mark = |calls: &mut dyn Iterator<Item = &Call>, flag| {
            calls.for_each(|call| self.row(rows::call(profile, call.number)).flags |= flag);
        };
        if calls.is_closed() {
            let restarts = calls.allow.iter().any(|call| call.is_in(groups::RESTARTING));
            mark(&mut calls.listed().into_iter(), flag::LISTED);
            mark(&mut calls.allow.iter().copied(), flag::ANYWHERE);
            if restarts {
                mark(&mut named(&["restart_syscall"]), flag::ANYWHERE);
            }
            mark(&mut named(groups::VDSO), flag::FROM_VDSO);
            mark(&mut named(groups::KERNELS_OWN), flag::FROM_KERNEL);
        }
        for way in ways::all() {
            let ruled = watched.contains(way.native);
            // A 32-bit call has other arguments, so it can only be refused outright.
            let is_denied = denied.contains(way.native) || ruled && way.index >= I386;
            if is_denied {
                self.row(rows::call(profile, way.index)).flags |= flag::DENIED;
            }
            if is_denied || ruled || calls.is_closed() {
                self.refusable.insert(way.index);
            }
        }
        // A new call gets the same number at both entries.
        for call in denied.union(&watched).filter(|call| !call.is_named()) {
            self.row(rows::call(profile, I386 + call.number)).flags |= flag::DENIED;
            if denied.contains(call) {
                self.row(rows::call(profile, call.number)).flags |= flag::DENIED;
            }
        }
        self.row(rows::call(profile, X32)).flags |= flag::DENIED;
        self.refusable.extend([X32, UNKNOWN]);
    }

    /// Constrains an argument in the row at `key`.
    pub fn restrict(
        &mut self,
        key: u64,
        position: usize,
        mask: u64,
        negated: bool,
        values: &[u64],
    ) {
        let row = self.row(key);
        row.flags |= flag::CONSTRAINED;
        row.masks[position] = mask;
        row.negated |= u32::from(negated) << position;
        values.iter().for_each(|value| _ = self.row(rows::value(key, position, *value)));
    }

    fn constrain(&mut self, key: u64, call: &Call, all: &Constraints, host: &impl Host, seed: u64) {
        for (position, constraint) in all {
            let patterns = match constraint {
                Constraint::Values { mask, negated, values } => {
                    let values: Vec<_> = values.iter().copied().collect();
                    self.restrict(key, *position, *mask, *negated, &values);
                    continue;
                }
                Constraint::Paths(patterns) => patterns,
                // Nothing matches.
                Constraint::Hole(_) => &BTreeSet::new(),
            };
            let path = call.paths().position(|at| at == *position).unwrap_or(0);
            self.row(key).flags |= flag::PATTERNS << path;
            self.has_patterns = true;
            let spellings: BTreeSet<_> =
                patterns.iter().flat_map(|one| spellings(one, host)).collect();
            for Pattern { bytes, wild } in spellings {
                if !wild {
                    self.row(rows::exact_path(key, path as u32, hash::text(seed, &bytes)));
                } else if bytes.len() < NAME_BYTES {
                    let count = &mut self.row(key).wildcards[path];
                    let mut text = [0; NAME_BYTES];
                    let number = std::mem::replace(count, *count + 1);
                    text[..bytes.len()].copy_from_slice(&bytes);
                    self.patterns.insert(rows::wildcard(key, path as u32, number.into()), text);
                }
            }
        }
    }

    fn order(&mut self, profile: u64, calls: &Calls) {
        let place = |before: &Before| match before {
            Before::Start => order::START,
            Before::Signal => order::SIGNAL,
            Before::Call(call) => {
                order::FIRST_CALL + calls.order.range::<&Call, _>(..call).count() as u32
            }
        };
        for (call, before) in &calls.order {
            let row = self.row(rows::call(profile, call.number));
            row.flags |= flag::ORDERED;
            row.place = place(&Before::Call(call));
            row.follows = before.iter().fold(0, |all, before| all | 1 << place(before));
        }
    }

    fn machines(&mut self, profile: u64, calls: &Calls) {
        for (number, Machine(states)) in calls.machines.iter().enumerate() {
            self.has_machines = true;
            for call in states.iter().flat_map(BTreeMap::keys) {
                let next =
                    |state: &BTreeMap<_, usize>| Some(machines::FIRST + *state.get(call)? as u64);
                let targets: BTreeSet<_> = states.iter().filter_map(next).collect();
                let from_unknown = if targets.len() == 1 { targets.first() } else { None };
                let known =
                    states.iter().rev().fold(0, |all, state| all << 4 | next(state).unwrap_or(0));
                let row = self.row(rows::call(profile, call.number));
                row.flags |= flag::MACHINES;
                row.steps[number] = known << 4 | from_unknown.unwrap_or(&machines::STILL_UNKNOWN);
            }
        }
    }

    fn objects(&mut self, profile: u64, calls: &Calls, host: &impl Host, seed: u64) {
        let watched = calls.watched();
        let denied = calls.denied();
        let mut builds = BTreeMap::<_, BTreeSet<_>>::new();
        for object in &calls.objects {
            let identity = identity(seed, object);
            for path in [&object.path, &host.resolve(&object.path)] {
                builds.entry(NameHasher::of(seed, path)).or_default().insert(identity);
            }
            self.files.insert(object.path.clone());
            self.row(rows::build(profile, identity));
            self.row(rows::size(seed, object.size));
            for (offset, frame) in &object.frames {
                let row = self.row(rows::frame(identity, *offset));
                row.flags = if frame.is_from_bp { flag::FROM_BP } else { 0 };
                row.masks[0] = frame.size.into();
                row.masks[1] = frame.saved_bp.into();
            }
            for ((call, offset), site) in &object.sites {
                self.row(rows::has_sites(seed, identity));
                let restart =
                    if call.is_in(groups::RESTARTING) { by_name("restart_syscall") } else { None };
                for call in restart.into_iter().chain([*call]) {
                    let more = watched.contains(call) || denied.contains(call);
                    let key = rows::site(profile, identity, *offset, call.number);
                    self.row(key).flags |= if more { flag::MORE } else { 0 };
                }
                let key = rows::site(profile, identity, *offset, call.number);
                self.constrain(key, call, &site.arguments, host, seed);
            }
        }
        for (name, builds) in builds {
            self.row(rows::name(profile, name));
            self.row(rows::name(seed, name));
            self.builds.entry(name).or_default().push(builds);
        }
    }

    /// Adds what depends on all policies.
    pub fn finish(&mut self) {
        for (name, profiles) in &self.builds {
            for object in profiles.iter().flatten() {
                if profiles.iter().all(|builds| builds.contains(object)) {
                    self.rows.entry(rows::current(*name, *object)).or_default();
                }
            }
        }
    }
}

/// What the kernel must match for a pattern: it with root's links followed, and with each `**` that
/// stands for no directory at all.
fn spellings(pattern: &Pattern, host: &impl Host) -> BTreeSet<Pattern> {
    let is_wild = |bytes: &[u8]| pattern.wild && bytes.iter().any(|byte| b"*?".contains(byte));
    let names: Vec<_> = pattern.bytes.split(|byte| *byte == b'/').skip(1).collect();
    let (literal, rest) =
        names.split_at(names.iter().position(|name| is_wild(name)).unwrap_or(names.len()));
    let start: Vec<_> = literal.iter().flat_map(|name| [b"/", *name].concat()).collect();
    let mut all = vec![host.resolve(&start), start];
    for name in rest {
        let longer = all.iter().map(|path| [path, &b"/"[..], name].concat());
        // Only the first few, or a pattern full of them would grow without bound.
        let skipping = if *name == b"**" && all.len() < 8 { all.clone() } else { Vec::new() };
        all = longer.chain(skipping).collect();
    }
    let whole = |path: Vec<u8>| if path.is_empty() { b"/".to_vec() } else { path };
    all.into_iter().map(|path| Pattern { wild: is_wild(&path), bytes: whole(path) }).collect()
}
