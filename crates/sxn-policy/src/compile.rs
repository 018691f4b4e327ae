//! Compiles policies to the table that `sxn_common::table` describes.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Zeroable;
use jiff::Timestamp;
use sxn_api::methods::Mode;
use sxn_common::control::{self, ModeOverride, NEVER};
use sxn_common::limits::{
    ALL_WILDCARDS, CALL_ROWS, EXCEPTIONS, POLICIES, SECRET_POLICIES, SECRET_ROWS, UNIT_PATTERNS,
    VALUES,
};
use sxn_common::table::{self, Header, Kind, Row, UnitPattern, exception_bit, scope_bit};
use sxn_common::{calls, hash, races};

use crate::calls::compile::CallTable;
use crate::host::Host;
use crate::model::{Account, Containers, Exception, Path, Policy, Selector};
use crate::secrets::{self, Standing};

/// A policy and when it is in force, in nanoseconds since boot.
#[derive(Clone, Debug)]
pub struct Scheduled<'a> {
    pub name: &'a str,
    pub policy: &'a Policy,
    pub from: u64,
    pub until: u64,
    pub mode_override: ModeOverride,
    pub standing: Standing,
}

impl<'a> Scheduled<'a> {
    pub fn always(name: &'a str, policy: &'a Policy) -> Self {
        Self {
            name,
            policy,
            from: 0,
            until: NEVER,
            mode_override: ModeOverride::default(),
            standing: Standing::default(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Table {
    /// Its generation is for the caller to choose.
    pub header: Header,
    pub rows: BTreeMap<(Kind, u64), Row>,
    pub calls: CallTable,
}

pub const fn kernel_mode(mode: Mode) -> control::Mode {
    match mode {
        Mode::Enforce => control::Mode::Enforce,
        Mode::Audit => control::Mode::Audit,
    }
}

/// Fails with a sentence when the policies together pass a limit.
pub fn compile(
    policies: &[Scheduled],
    host: &impl Host,
    seed: u64,
    boot: Timestamp,
) -> Result<Table, String> {
    let within = |count: usize, limit: usize, what: &str| {
        if count > limit {
            Err(format!("there would be {count} {what} in all; the limit is {limit}"))
        } else {
            Ok(())
        }
    };
    within(policies.len(), POLICIES, "policies")?;
    within(
        policies.iter().map(|entry| entry.policy.exceptions.len()).sum(),
        EXCEPTIONS,
        "exceptions",
    )?;
    let with_secrets: BTreeSet<_> = policies
        .iter()
        .filter(|entry| entry.policy.secrets.is_some())
        .map(|entry| entry.name)
        .collect();
    within(with_secrets.len(), SECRET_POLICIES, "policies with secrets")?;
    let mut compiler = Compiler {
        host,
        seed,
        boot,
        table: Table::default(),
        asking: BTreeMap::new(),
        patterns: Vec::new(),
    };
    for entry in policies {
        compiler.policy(entry);
        let values = compiler.table.rows.range(..(Kind::UnitPattern, 0)).count();
        within(values, VALUES, "different users, paths and units")?;
        let secret_rows = compiler.table.rows.range((Kind::Secret, 0)..).count();
        within(secret_rows, SECRET_ROWS, "rows for the patterns and hosts of [secrets]")?;
        within(compiler.patterns.len(), UNIT_PATTERNS, "unit patterns with a wildcard")?;
        within(compiler.table.calls.rows.len(), CALL_ROWS, "sites, calls and argument values")?;
        within(
            compiler.table.calls.patterns.len(),
            ALL_WILDCARDS,
            "path patterns with a wildcard",
        )?;
    }
    Ok(compiler.finish())
}

struct Compiler<'a, H> {
    host: &'a H,
    seed: u64,
    boot: Timestamp,
    table: Table,
    /// For each fact, the selectors that ask about it.
    asking: BTreeMap<Kind, Row>,
    patterns: Vec<String>,
}

impl<H: Host> Compiler<'_, H> {
    fn policy(&mut self, entry: &Scheduled) {
        let policy = entry.policy;
        let index = self.table.header.policies;
        self.table.header.policies += 1;
        let scope = policy.scope.clone().unwrap_or_default();
        self.selector(scope_bit(index), &scope, scope.applies_in(Containers::Host), None);

        let mut row = table::Policy {
            from: entry.from,
            until: entry.until,
            mode_override: entry.mode_override.0,
            mode: kernel_mode(policy.mode) as u32,
            trusts_in_containers: scope.containers.is_some().into(),
            scoped: policy.scope.is_some().into(),
            ..Zeroable::zeroed()
        };
        row.name.iter_mut().zip(entry.name.bytes()).for_each(|(to, byte)| *to = byte);
        if let Some(races) = &policy.races {
            row.race_actions =
                races.actions.iter().rev().fold(0, |all, action| all << 4 | *action as u32);
            let members = races.trusted_groups.iter().flat_map(|group| self.host.members(group));
            for uid in self
                .uids(&races.trusted_users)
                .into_iter()
                .chain(members.map(u64::from))
                .collect::<Vec<_>>()
            {
                self.list(Kind::Trusted, uid, scope_bit(index));
            }
        }
        if let Some(calls) = &policy.calls {
            (row.profile, row.call_needs) =
                self.table.calls.add(entry.name, calls, self.host, self.seed);
            row.call_action = calls.on_violation as u32;
        }
        if let Some(secrets) = &policy.secrets {
            secrets::compile::add(&mut self.table, index, secrets, &entry.standing, self.host);
        }
        self.table.rows.insert((Kind::Policy, index.into()), Row::holding(&row));
        for exception in &policy.exceptions {
            self.exception(index, exception, policy.scope.as_ref());
        }
    }

    fn exception(&mut self, policy: u32, exception: &Exception, scope: Option<&Selector>) {
        let index = self.table.header.exceptions;
        self.table.header.exceptions += 1;
        let bit = exception_bit(index);
        let selector = &exception.selector;
        // A scope that speaks of containers does so for its exceptions too.
        let said = scope.and_then(|scope| scope.containers);
        let otherwise = if scope.is_some() { Containers::Any } else { Containers::Host };
        self.selector(
            bit,
            selector,
            selector.containers.or(said).unwrap_or(selector.applies_in(otherwise)),
            said,
        );
        let races = races::Rule::ALL.iter().map(|rule| *rule as u32);
        let usual = races.chain(calls::Rule::ALL.iter().map(|rule| *rule as u32)).collect();
        let rules = if exception.rules.is_empty() { &usual } else { &exception.rules };
        self.ask(Kind::Rule, bit, rules, rules.iter().map(|rule| u64::from(*rule)).collect());
        let numbers = exception.calls.iter().map(|call| call.number.into());
        self.ask(Kind::Call, bit, &exception.calls, numbers.collect());
        self.ask(Kind::Culprit, bit, &exception.culprits, self.uids(&exception.culprits));
        self.ask(Kind::Under, bit, &exception.under, self.paths(&exception.under));
        self.ask(Kind::Target, bit, &exception.targets, self.paths(&exception.targets));
        let until = exception.expires.map_or(NEVER, |expires| {
            self.boot.duration_until(expires).as_nanos().clamp(0, NEVER.into()) as u64
        });
        let row = table::Exception { until, policy: policy.into() };
        self.table.rows.insert((Kind::Exception, index.into()), Row::holding(&row));
    }

    /// `said` is what an enclosing scope says of containers.
    fn selector(
        &mut self,
        bit: u32,
        selector: &Selector,
        containers: Containers,
        said: Option<Containers>,
    ) {
        self.conditions(bit, selector, containers);
        match &selector.exclude {
            Some(exclude) => {
                let said = exclude.containers.or(selector.containers).or(said);
                self.conditions(
                    bit + 1,
                    exclude,
                    said.unwrap_or(exclude.applies_in(Containers::Any)),
                );
            }
            None => self.ask(Kind::Container, bit + 1, &[()], Vec::new()),
        }
    }

    fn conditions(&mut self, bit: u32, selector: &Selector, containers: Containers) {
        let sides = match containers {
            Containers::Host => vec![0],
            Containers::Only => vec![1],
            Containers::Any => vec![0, 1],
        };
        self.ask(Kind::Container, bit, &[containers], sides);
        self.ask(Kind::User, bit, &selector.users, self.uids(&selector.users));
        self.ask(Kind::Program, bit, &selector.programs, self.paths(&selector.programs));
        let cgroups = selector.cgroups.iter().map(|path| hash::text(self.seed, path));
        self.ask(Kind::Cgroup, bit, &selector.cgroups, cgroups.collect());

        let (patterns, names): (Vec<_>, Vec<_>) =
            selector.units.iter().partition(|unit| unit.contains(['*', '?']));
        let names = names.iter().map(|name| hash::text(self.seed, name.as_bytes()));
        self.ask(Kind::Unit, bit, &selector.units, names.collect());
        for pattern in patterns {
            let index =
                self.patterns.iter().position(|known| known == pattern).unwrap_or_else(|| {
                    self.patterns.push(pattern.clone());
                    self.patterns.len() - 1
                });
            self.list(Kind::UnitPatternSelectors, index as u64, bit);
        }
    }

    /// If the policy has `written` anything, the selector accepts only `values`, which may be none.
    fn ask<T>(&mut self, fact: Kind, bit: u32, written: &[T], values: Vec<u64>) {
        if !written.is_empty() {
            self.asking.entry(fact).or_insert(Row::EMPTY).set(bit);
            values.into_iter().for_each(|value| self.list(fact, value, bit));
        }
    }

    fn list(&mut self, kind: Kind, value: u64, bit: u32) {
        self.table.rows.entry((kind, value)).or_insert(Row::EMPTY).set(bit);
    }

    fn uids(&self, users: &[Account]) -> Vec<u64> {
        users.iter().filter_map(|user| self.host.user(user)).map(u64::from).collect()
    }

    fn paths(&self, paths: &[Path]) -> Vec<u64> {
        let spellings = paths.iter().flat_map(|path| [path.clone(), self.host.resolve(path)]);
        spellings.map(|path| hash::text(self.seed, &path)).collect()
    }

    fn finish(mut self) -> Table {
        for (fact, asking) in self.asking {
            self.table
                .rows
                .insert((Kind::Indifferent, fact as u64), Row(asking.0.map(|word| !word)));
        }
        for (index, text) in (0..).zip(&self.patterns) {
            let mut pattern = UnitPattern::zeroed();
            pattern.0.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
            self.table.rows.insert((Kind::UnitPattern, index), Row::holding(&pattern));
        }
        self.table.calls.finish();
        self.table.header.unit_patterns = self.patterns.len() as u32;
        self.table
    }
}
