//! The compiled table selects what the policies' text says. It is read here as the kernel reads it.

use jiff::Timestamp;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use sxn_common::hash;
use sxn_common::races::Rule;
use sxn_common::table::{self, Kind, Row, exception_bit, scope_bit};
use sxn_policy::compile::{Scheduled, Table, compile};
use sxn_policy::host::Host;
use sxn_policy::model::{Account, Path, Policy};

const SEED: u64 = 7;
/// `ghost` is nobody.
const USERS: [&str; 4] = ["ann", "bob", "cy", "ghost"];
/// `/bin` is a link to `/usr/bin`.
const LISTED_PATHS: [&str; 6] = ["/", "/bin", "/bin/sh", "/usr", "/srv/a", "/srv/a/b"];
const REAL_PATHS: [&str; 5] = ["/usr/bin/sh", "/usr/bin/shred", "/srv/a/b/c", "/srv/ab", "/opt/x"];
const NANOSECONDS: u64 = 1_000_000_000;

struct Machine;

impl Host for Machine {
    fn uid(&self, name: &str) -> Option<u32> {
        USERS[..3].iter().position(|user| *user == name).map(|index| index as u32)
    }

    fn members(&self, _: &Account) -> Vec<u32> {
        Vec::new()
    }

    fn resolve(&self, path: &Path) -> Path {
        if path.starts_with(b"/bin") { [b"/usr", &path[..]].concat() } else { path.clone() }
    }
}

/// What a `[scope]`, an exception or an `exclude` asks of a process. An empty list asks nothing.
#[derive(Clone, Debug)]
struct Conditions {
    users: Vec<&'static str>,
    programs: Vec<&'static str>,
}

#[derive(Clone, Debug)]
struct Selector {
    conditions: Conditions,
    exclude: Option<Conditions>,
}

#[derive(Clone, Debug)]
struct Exception {
    selector: Selector,
    rules: Vec<Rule>,
    culprits: Vec<&'static str>,
    under: Vec<&'static str>,
    /// A second of the first minute after the boot.
    expires: u64,
}

#[derive(Clone, Debug)]
struct Finding {
    uid: u32,
    program: &'static str,
    rule: Rule,
    culprit: u32,
    path: &'static str,
}

fn line(key: &str, values: &[&str]) -> String {
    if values.is_empty() { String::new() } else { format!("{key} = {values:?}\n") }
}

fn has_user(names: &[&str], uid: u32) -> bool {
    names.is_empty() || names.contains(&USERS[uid as usize])
}

fn has_path(listed: &[&str], path: &str) -> bool {
    let is_above =
        |listed: &&str| std::path::Path::new(path).starts_with(listed.replace("/bin", "/usr/bin"));
    listed.is_empty() || listed.iter().any(is_above)
}

impl Conditions {
    fn text(&self, prefix: &str) -> String {
        line(&format!("{prefix}users"), &self.users)
            + &line(&format!("{prefix}programs"), &self.programs)
    }

    fn hold_for(&self, finding: &Finding) -> bool {
        has_user(&self.users, finding.uid) && has_path(&self.programs, finding.program)
    }
}

impl Selector {
    fn text(&self) -> String {
        let exclude = self.exclude.as_ref().map(|exclude| exclude.text("exclude."));
        self.conditions.text("") + &exclude.unwrap_or_default()
    }

    fn picks(&self, finding: &Finding) -> bool {
        let is_excluded = self.exclude.as_ref().is_some_and(|exclude| exclude.hold_for(finding));
        self.conditions.hold_for(finding) && !is_excluded
    }
}

impl Exception {
    fn text(&self) -> String {
        let rules: Vec<_> = self.rules.iter().map(|rule| rule.word()).collect();
        let lists =
            [line("rules", &rules), line("culprits", &self.culprits), line("under", &self.under)];
        let expiry = format!("expires = 2030-01-01T00:00:{:02}Z\n", self.expires);
        format!("[[except]]\n{}{}{expiry}", self.selector.text(), lists.concat())
    }

    fn covers(&self, finding: &Finding) -> bool {
        self.selector.picks(finding)
            && (self.rules.is_empty() || self.rules.contains(&finding.rule))
            && has_user(&self.culprits, finding.culprit)
            && has_path(&self.under, finding.path)
    }
}

fn conditions() -> impl Strategy<Value = Conditions> {
    let lists = (subsequence(&USERS, 0..3), subsequence(&LISTED_PATHS[1..], 0..3));
    let all = lists.prop_map(|(users, programs)| Conditions { users, programs });
    all.prop_filter("it is empty", |one| !one.users.is_empty() || !one.programs.is_empty())
}

prop_compose! {
    fn selector()(conditions in conditions(), exclude in option::of(conditions())) -> Selector {
        Selector { conditions, exclude }
    }
}

prop_compose! {
    fn exception()(
        selector in selector(),
        rules in subsequence(Rule::ALL, 0..4),
        culprits in subsequence(&USERS, 0..3),
        under in subsequence(&LISTED_PATHS, 0..3),
        expires in 0..60u64,
    ) -> Exception {
        Exception { selector, rules, culprits, under, expires }
    }
}

prop_compose! {
    fn finding()(
        uid in 0..3u32,
        program in select(&REAL_PATHS),
        rule in select(Rule::ALL),
        culprit in 0..3u32,
        path in select(&REAL_PATHS),
    ) -> Finding {
        Finding { uid, program, rule, culprit, path }
    }
}

/// The hashes of a path and of each directory above it.
fn prefixes(path: &str) -> Vec<u64> {
    let ends = path.match_indices('/').map(|(index, _)| index).chain([path.len()]);
    ends.map(|end| hash::text(SEED, &path.as_bytes()[..end])).collect()
}

fn matching_selectors(table: &Table, finding: &Finding) -> Row {
    let mut alive = Row::EMPTY;
    alive.fill();
    for (fact, values) in [
        (Kind::Container, vec![0]),
        (Kind::User, vec![finding.uid.into()]),
        (Kind::Rule, vec![finding.rule as u64]),
        (Kind::Culprit, vec![finding.culprit.into()]),
        (Kind::Program, prefixes(finding.program)),
        (Kind::Under, prefixes(finding.path)),
    ] {
        let Some(mut accepting) = table.rows.get(&(Kind::Indifferent, fact as u64)).copied() else {
            continue;
        };
        for listing in values.into_iter().filter_map(|value| table.rows.get(&(fact, value))) {
            accepting.add(listing);
        }
        alive.keep(&accepting);
    }
    alive
}

fn parse(scope: &Option<Selector>, exceptions: &[Exception]) -> Policy {
    let mut text =
        scope.as_ref().map(|scope| format!("[scope]\n{}", scope.text())).unwrap_or_default();
    text += "[races]\n";
    text.extend(exceptions.iter().map(Exception::text));
    sxn_policy::parse(&text).unwrap_or_else(|error| panic!("{}", error.render("it", &text)))
}

proptest! {
    #[test]
    fn the_table_selects_what_the_text_says(
        written in vec((option::of(selector()), vec(exception(), 0..4)), 1..5),
        findings in vec(finding(), 16),
    ) {
        let policies: Vec<_> =
            written.iter().map(|(scope, exceptions)| parse(scope, exceptions)).collect();
        let schedule: Vec<_> =
            policies.iter().map(|policy| Scheduled::always("name", policy)).collect();
        let boot: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let table = compile(&schedule, &Machine, SEED, boot).unwrap();
        prop_assert_eq!(table.header.policies as usize, written.len());

        for finding in findings {
            let alive = matching_selectors(&table, &finding);
            let selects = |bit| alive.selects(bit, |index, _| index as usize);
            let mut count = 0;
            for (index, (scope, exceptions)) in (0..).zip(&written) {
                let is_in_scope = scope.as_ref().is_none_or(|scope| scope.picks(&finding));
                prop_assert_eq!(selects(scope_bit(index)), is_in_scope, "{:?}", finding);
                for exception in exceptions {
                    prop_assert_eq!(
                        selects(exception_bit(count)),
                        exception.covers(&finding),
                        "{:?}",
                        finding
                    );
                    let row: &table::Exception =
                        table.rows[&(Kind::Exception, count.into())].held().unwrap();
                    prop_assert_eq!(row.policy, u64::from(index));
                    prop_assert_eq!(row.until, exception.expires * NANOSECONDS);
                    count += 1;
                }
            }
            prop_assert_eq!(table.header.exceptions, count);
        }
    }
}
