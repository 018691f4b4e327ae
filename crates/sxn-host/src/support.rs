//! What a kernel has of the hooks and fields that sxn uses, and what each lack costs.

use std::collections::BTreeMap;
use std::fmt;

use sxn_common::component::Component;
use sxn_common::hooks::{Hook, Otherwise};
use sxn_common::layout::{ABSENT, FIELDS, Field};

use crate::btf::Btf;

/// Why a component cannot run on this kernel. The others can.
#[derive(Clone, Debug)]
pub struct Unsupported(pub String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// The backstop stands in.
    Speed,
    /// The component no longer covers this.
    Part(&'static str),
    Whole,
}

/// Something that a component needs, and the kernel lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub component: Component,
    pub cause: String,
    pub cost: Cost,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cause = &self.cause;
        let title = self.component.title();
        match self.cost {
            Cost::Speed => write!(f, "{cause}, so {title} rely on their backstop"),
            Cost::Part(part) => write!(f, "{cause}, so {title} do not cover {part}"),
            Cost::Whole => write!(f, "{cause}, so {title} cannot run"),
        }
    }
}

#[derive(Clone)]
pub struct Support {
    /// `None` for a field that is needed and missing.
    offsets: [Option<u32>; FIELDS],
    /// Why a program cannot be attached, by its role and target.
    unusable: BTreeMap<(&'static str, &'static str), String>,
    /// Whether the backstop is on.
    pub has_backstop: bool,
    pub can_override: bool,
}

impl Support {
    pub fn of(btf: &Btf, may_preempt: bool) -> Self {
        let check = |hook: &Hook| btf.check(hook).map_err(|error| error.to_string());
        let support = Self::by(|field| btf.offset(field), check, may_preempt);
        Self { can_override: btf.can_override(), ..support }
    }

    fn by(
        offset: impl Fn(Field) -> Option<u32>,
        check: impl Fn(&Hook) -> Result<(), String>,
        may_preempt: bool,
    ) -> Self {
        let hooks = Component::ALL.iter().flat_map(|component| component.hooks());
        let mut unusable = BTreeMap::new();
        for hook in hooks.flat_map(Hook::alternatives) {
            if let Err(cause) = check(&hook) {
                unusable.insert((hook.role, hook.target), cause);
            }
        }
        let offsets = std::array::from_fn(|index| offset(Field::ALL[index]));
        let mut support =
            Self { offsets, unusable, has_backstop: may_preempt, can_override: false };
        let mut gaps = Component::ALL.iter().flat_map(|component| support.gaps(*component));
        let lacks_hints = gaps.any(|gap| gap.cost == Cost::Speed);
        support.has_backstop |= lacks_hints;
        support
    }

    /// [`ABSENT`] for a field that the kernel lacks.
    pub fn offset(&self, field: Field) -> u32 {
        self.offsets[field as usize].unwrap_or(ABSENT)
    }

    pub fn has(&self, field: Field) -> bool {
        self.offset(field) != ABSENT
    }

    /// Its BTF is there only while its module is loaded.
    pub fn knows_overlayfs(&self) -> bool {
        self.has(Field::OverlayUpper)
            && (self.has(Field::OverlayLower) || self.has(Field::LayersFirst))
    }

    /// Those that are needed, and that the kernel lacks.
    pub fn missing_fields(&self) -> impl Iterator<Item = Field> {
        Field::ALL.iter().copied().filter(|field| self.offsets[*field as usize].is_none())
    }

    /// The hook to use for `wanted`, if one is needed.
    pub fn resolve(&self, component: Component, wanted: Hook) -> Result<Option<Hook>, Gap> {
        if wanted.is_backstop && !self.has_backstop {
            return Ok(None);
        }
        let mut causes = Vec::new();
        let mut otherwise = wanted.otherwise;
        for hook in wanted.alternatives() {
            let Some(cause) = self.unusable.get(&(hook.role, hook.target)) else {
                return Ok(Some(hook));
            };
            causes.push(cause.as_str());
            otherwise = hook.otherwise;
        }
        let cost = match otherwise {
            Otherwise::Nothing => return Ok(None),
            Otherwise::Backstop => Cost::Speed,
            Otherwise::Lose(part) => Cost::Part(part),
            Otherwise::Fail | Otherwise::Use(_) => Cost::Whole,
        };
        Err(Gap { component, cause: causes.join(", and "), cost })
    }

    fn gaps_among(&self, component: Component, hooks: impl Iterator<Item = Hook>) -> Vec<Gap> {
        let mut gaps = Vec::new();
        for field in self.missing_fields().filter(|field| field.users().contains(&component)) {
            let cause = format!("this kernel has no {}", field.sources()[0]);
            gaps.push(Gap { component, cause, cost: Cost::Whole });
        }
        for gap in hooks.filter_map(|hook| self.resolve(component, hook).err()) {
            if !gaps.contains(&gap) {
                gaps.push(gap);
            }
        }
        gaps
    }

    pub fn gaps(&self, component: Component) -> Vec<Gap> {
        self.gaps_among(component, component.hooks())
    }

    /// The hooks to attach on this kernel for `wanted`, which are some of the component's.
    pub fn choose(&self, component: Component, wanted: &[Hook]) -> Result<Vec<Hook>, Unsupported> {
        let gaps = self.gaps_among(component, wanted.iter().copied());
        if let Some(gap) = gaps.into_iter().find(|gap| gap.cost == Cost::Whole) {
            return Err(Unsupported(gap.cause));
        }
        let mut chosen: Vec<Hook> = Vec::new();
        for hook in wanted.iter().filter_map(|hook| self.resolve(component, *hook).ok()?) {
            if !chosen.iter().any(|other| (other.role, other.target) == (hook.role, hook.target)) {
                chosen.push(hook);
            }
        }
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};
    use sxn_common::hooks::{RACES, SECRETS};

    use super::*;

    fn without(targets: &[&str], field: Option<Field>) -> Support {
        let check = |hook: &Hook| {
            if targets.contains(&hook.target) { Err(format!("no {}", hook.target)) } else { Ok(()) }
        };
        Support::by(|wanted| (Some(wanted) != field).then_some(8), check, false)
    }

    fn race_targets(support: &Support) -> Vec<&'static str> {
        support.choose(Component::Races, RACES).unwrap().iter().map(|hook| hook.target).collect()
    }

    #[test]
    fn an_alternative_costs_nothing() {
        let support = without(&["path_parentat"], None);
        assert!(race_targets(&support).contains(&"__filename_parentat"));
        assert!(!race_targets(&without(&[], None)).contains(&"__filename_parentat"));
        assert!(support.gaps(Component::Races).is_empty() && !support.has_backstop);
    }

    #[test]
    fn a_missing_hint_brings_the_backstop() {
        assert!(!race_targets(&without(&[], None)).contains(&"inode_permission"));
        let support = without(&["path_lookupat"], None);
        assert!(race_targets(&support).contains(&"inode_permission"));
        let said = support.gaps(Component::Races)[0].to_string();
        assert_eq!(said, "no path_lookupat, so the race rules rely on their backstop");
    }

    #[test]
    fn a_missing_hook_costs_its_operation_or_its_protection() {
        let support = without(&["path_link"], None);
        assert_eq!(support.gaps(Component::Races)[0].cost, Cost::Part("link"));
        assert!(race_targets(&support).contains(&"path_unlink"));
        assert_eq!(support.choose(Component::Secrets, SECRETS).unwrap_err().0, "no path_link");
    }

    fn targets() -> Vec<&'static str> {
        let hooks = Component::ALL.iter().flat_map(|component| component.hooks());
        hooks.flat_map(Hook::alternatives).map(|hook| hook.target).collect()
    }

    proptest! {
        #[test]
        fn a_missing_field_stops_only_its_readers(field in select(Field::ALL)) {
            let support = without(&[], Some(field));
            for component in Component::ALL {
                let runs = support.choose(*component, &[]).is_ok();
                prop_assert_eq!(runs, !field.users().contains(component));
            }
        }

        #[test]
        fn what_is_missing_is_never_chosen(missing in subsequence(targets(), 0..6)) {
            let support = without(&missing, None);
            for component in Component::ALL {
                let is_stopped = support.gaps(*component).iter().any(|gap| gap.cost == Cost::Whole);
                let chosen = support.choose(*component, &component.hooks().collect::<Vec<_>>());
                prop_assert_eq!(chosen.is_err(), is_stopped);
                prop_assert!(chosen.iter().flatten().all(|hook| !missing.contains(&hook.target)));
            }
        }
    }
}
