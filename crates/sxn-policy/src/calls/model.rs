//! Checked call rules.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sxn_common::verdict::Action;
use sxn_syscalls::{Call, by_name, groups};

use crate::model::Path;

pub type CallSet = BTreeSet<&'static Call>;
/// By the argument's position.
pub type Constraints = BTreeMap<usize, Constraint>;

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Calls {
    pub on_violation: Action,
    pub on_stale: OnStale,
    /// How the sites were found, which is how `rebind` finds them again.
    pub source: Option<Source>,
    pub jit: bool,
    pub io_uring: bool,
    pub deny: CallSet,
    /// From any site.
    pub allow: CallSet,
    /// These hold at every site.
    pub arguments: BTreeMap<&'static Call, Constraints>,
    /// What each sensitive call may follow.
    pub order: BTreeMap<&'static Call, BTreeSet<Before>>,
    pub machines: Vec<Machine>,
    pub objects: Vec<Object>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum OnStale {
    Rebind,
    Numbers,
    Audit,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Source {
    Analysis,
    Recording,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Constraint {
    /// The bits under `mask` are among `values`; if `negated`, they are not.
    Values {
        mask: u64,
        negated: bool,
        values: BTreeSet<u64>,
    },
    Paths(BTreeSet<Pattern>),
    /// Yet to be filled in, at this place in the text.
    Hole(Range<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pattern {
    pub bytes: Vec<u8>,
    /// Whether `*` and `?` are wildcards.
    pub wild: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Before {
    Start,
    Signal,
    Call(&'static Call),
}

/// For each state, the calls that may be made in it and the states that they lead to. It starts in
/// the first.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Machine(pub Vec<BTreeMap<&'static Call, usize>>);

/// One build of a program or library.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Object {
    pub path: Path,
    pub sha256: [u8; 32],
    pub size: u64,
    pub sites: Sites,
    pub frames: Frames,
}

/// By the offset of a site or of a return address.
pub type Frames = BTreeMap<u64, Frame>;

/// How to find a function's caller. The return address is in the last word of its frame.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Frame {
    /// Whether `size` counts from the frame pointer, and not from the stack pointer.
    pub is_from_bp: bool,
    pub size: u32,
    /// How far from the frame's end the caller's frame pointer is saved. Zero if it is unchanged.
    pub saved_bp: u32,
}

/// By the call, and the offset of the instruction in the file.
pub type Sites = BTreeMap<(&'static Call, u64), Site>;

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Site {
    pub symbol: Option<String>,
    pub arguments: Constraints,
}

pub struct Hole {
    pub call: &'static Call,
    pub position: usize,
    pub span: Range<usize>,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            on_violation: Action::Deny,
            on_stale: OnStale::Rebind,
            source: None,
            jit: false,
            io_uring: false,
            deny: CallSet::new(),
            allow: CallSet::new(),
            arguments: BTreeMap::new(),
            order: BTreeMap::new(),
            machines: Vec::new(),
            objects: Vec::new(),
        }
    }
}

impl Site {
    /// Widens this site so that it admits whatever `other` does.
    pub fn widen(&mut self, other: &Self) {
        self.arguments.retain(|position, own| match (own, other.arguments.get(position)) {
            (own, Some(other)) if own == other => true,
            (
                Constraint::Values { mask, negated: false, values },
                Some(Constraint::Values { mask: other_mask, negated: false, values: more }),
            ) => {
                *mask &= other_mask;
                *values = values.iter().chain(more).map(|value| value & *mask).collect();
                *mask != 0
            }
            _ => false,
        });
    }
}

impl Object {
    pub fn add_sites(&mut self, more: &Sites) {
        for (key, site) in more {
            self.sites
                .entry(*key)
                .and_modify(|own| own.widen(site))
                .or_insert_with(|| site.clone());
        }
    }
}

impl Calls {
    /// Gives copies of one file the same sites, since the kernel tells them apart by digest alone.
    pub fn share_sites(&mut self) {
        for other in self.objects.clone() {
            let copies = self.objects.iter_mut().filter(|own| own.sha256 == other.sha256);
            copies.for_each(|copy| copy.add_sites(&other.sites));
        }
    }

    /// Whether it follows updates by itself.
    pub fn rebinds(&self) -> bool {
        self.on_stale == OnStale::Rebind && !self.objects.is_empty()
    }

    /// Whether a call that is not listed is refused.
    pub fn is_closed(&self) -> bool {
        !self.allow.is_empty() || !self.objects.is_empty()
    }

    /// The calls that have rules beyond their number and site.
    pub fn watched(&self) -> CallSet {
        let states = self.machines.iter().flat_map(|machine| &machine.0);
        let stepping = states.flat_map(BTreeMap::keys);
        self.arguments.keys().chain(self.order.keys()).chain(stepping).copied().collect()
    }

    /// `deny`, and what would be a way round the rules: the set-up of io_uring, and `fchroot`.
    pub fn denied(&self) -> CallSet {
        let setup = by_name("io_uring_setup");
        let named = self.io_uring || setup.is_some_and(|setup| self.allow.contains(setup));
        let bypassed = self.deny.union(&self.watched()).any(|call| call.is_in(groups::IN_IO_URING));
        let implied = if !named && (self.is_closed() || bypassed) { setup } else { None };
        self.deny.iter().copied().chain(implied).chain(self.implied_fchroot()).collect()
    }

    /// A policy that restricts `chroot` may be older than this call, which does the same.
    fn implied_fchroot(&self) -> Option<&'static Call> {
        let chroot = by_name("chroot")?;
        let fchroot = by_name("fchroot")?;
        let watched = self.watched();
        let is_restricted = self.deny.contains(chroot) || watched.contains(chroot);
        let mut sites = self.objects.iter().flat_map(|object| object.sites.keys());
        let is_named = self.allow.contains(fchroot)
            || watched.contains(fchroot)
            || sites.any(|(call, _)| *call == fchroot);
        (is_restricted && !is_named).then_some(fchroot)
    }

    /// The calls that some site may make.
    pub fn listed(&self) -> CallSet {
        let sites = self.objects.iter().flat_map(|object| object.sites.keys());
        let mut listed: CallSet = sites.map(|(call, _)| call).chain(&self.allow).copied().collect();
        let restarts = listed.iter().any(|call| call.is_in(groups::RESTARTING));
        if restarts {
            listed.extend(by_name("restart_syscall"));
        }
        &listed - &self.denied()
    }

    pub fn holes(&self) -> impl Iterator<Item = Hole> {
        self.arguments.iter().flat_map(|(call, constraints)| {
            constraints.iter().filter_map(|(position, constraint)| match constraint {
                Constraint::Hole(span) => {
                    Some(Hole { call, position: *position, span: span.clone() })
                }
                _ => None,
            })
        })
    }

    /// Sentences about calls that are restricted while others can stand in for them.
    pub fn loopholes(&self) -> BTreeSet<String> {
        let listed = self.listed();
        let restricted =
            |call: &&Call| self.deny.contains(call) || self.arguments.contains_key(call);
        let open = |call: &&Call| !restricted(call) && (!self.is_closed() || listed.contains(call));
        let names =
            |calls: Vec<&Call>| calls.iter().map(|call| call.name).collect::<Vec<_>>().join(", ");
        let sentence = |family: &&[&str]| {
            let family = || family.iter().filter_map(|name| by_name(name));
            let [shut, open] = [
                names(family().filter(restricted).collect()),
                names(family().filter(open).collect()),
            ];
            (!shut.is_empty() && !open.is_empty())
                .then(|| format!("it restricts {shut} but not {open}, which can do the same"))
        };
        groups::FAMILIES.iter().filter_map(sentence).collect()
    }
}
