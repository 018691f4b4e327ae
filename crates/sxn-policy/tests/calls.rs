//! Call rules, from their text to the kernel's verdicts.

use std::collections::BTreeSet;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use sxn_common::calls::judge::{self, CallAttempt, Facts, PASSES};
use sxn_common::calls::rows::{self, Binding, Row};
use sxn_common::calls::{Rule, machines, origin};
use sxn_policy::calls::compile::{CallTable, identity};
use sxn_policy::calls::model::*;
use sxn_policy::calls::write;
use sxn_policy::host::Host;
use sxn_policy::model::Account;
use sxn_policy::parse;
use sxn_syscalls::by_name;

const SEED: u64 = 0x5eed;
const NAMES: [&str; 4] = ["dup", "fchdir", "flock", "getsid"];

struct Nobody;

impl Host for Nobody {
    fn uid(&self, _: &str) -> Option<u32> {
        None
    }

    fn members(&self, _: &Account) -> Vec<u32> {
        Vec::new()
    }
}

struct Kernel(CallTable, [u64; 6]);

impl Facts for Kernel {
    fn row(&self, key: u64) -> Option<&Row> {
        self.0.rows.get(&key)
    }

    fn admits(&self, key: u64) -> bool {
        judge::admits(key, &self.0.rows[&key], &self.1, |key| self.0.rows.contains_key(&key))
    }
}

fn compile(calls: &Calls) -> (CallTable, Binding) {
    let mut table = CallTable::default();
    let (profile, needs) = table.add("name", calls, &Nobody, SEED);
    (table, Binding { profile, needs, ..Binding::default() })
}

fn read(rules: &str) -> Result<Calls, String> {
    let text = format!("scope.programs = ['/a']\n{rules}");
    parse(&text).map(|policy| policy.calls.unwrap()).map_err(|error| error.render("p", &text))
}

fn call() -> impl Strategy<Value = &'static sxn_syscalls::Call> {
    select(&NAMES[..]).prop_map(|name| by_name(name).unwrap())
}

fn constraints() -> impl Strategy<Value = Constraints> {
    let mask = prop_oneof![1..4u64, Just(u32::MAX.into())];
    let values = (mask, any::<bool>(), vec(0..4u64, 1..3)).prop_map(|(mask, negated, values)| {
        Constraint::Values { mask, negated, values: values.iter().map(|one| one & mask).collect() }
    });
    btree_map(Just(0), values, 0..=1)
}

prop_compose! {
    fn profile()(
        allow in subsequence(&NAMES[..], 0..2),
        arguments in btree_map(call(), constraints(), 0..3),
        sites in btree_map((call(), 0..2u64), constraints(), 0..6),
        symbol in proptest::option::of("[a-z\"'*.]{1,4}"),
        path in vec(1..=255u8, 1..6),
        jit: bool,
    ) -> Calls {
        let site = |(key, arguments)| (key, Site { symbol: symbol.clone(), arguments });
        let path = [b"/x", &path.iter().copied().filter(|byte| *byte != b'/').collect::<Vec<_>>()[..]].concat();
        Calls {
            allow: allow.iter().filter_map(|name| by_name(name)).collect(),
            arguments: arguments.into_iter().filter(|(_, rules)| !rules.is_empty()).collect(),
            objects: vec![Object { path, sha256: [1; 32], size: 9, sites: sites.into_iter().map(site).collect(), frames: [(9, Frame { is_from_bp: true, size: 16, saved_bp: 16 })].into() }],
            jit,
            ..Calls::default()
        }
    }
}

fn admits(constraints: Option<&Constraints>, argument: u64) -> bool {
    match constraints.and_then(|all| all.get(&0)) {
        Some(Constraint::Values { mask, negated, values }) => {
            values.contains(&(argument & mask)) != *negated
        }
        _ => true,
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn the_kernel_passes_what_the_rules_allow(
        mut calls in profile(),
        denied in proptest::option::of(call()),
        made in call(),
        (place, offset, low, high) in (0..4usize, 0..3u64, 0..4u64, any::<u32>()),
    ) {
        calls.deny.extend(denied);
        let argument = u64::from(high) << 32 | low;
        let object = [
            identity(SEED, &calls.objects[0]),
            origin::OTHER_FILE,
            origin::ANONYMOUS,
            origin::VDSO,
        ][place];
        let site = if place == 0 { calls.objects[0].sites.get(&(made, offset)) } else { None };
        let placed = match (site, object) {
            (Some(site), _) => admits(Some(&site.arguments), argument),
            (_, origin::VDSO) => false,
            (_, origin::ANONYMOUS) => calls.jit,
            _ => calls.allow.contains(made) || calls.jit && object == origin::OTHER_FILE,
        };
        let allowed =
            placed && calls.listed().contains(made) && admits(calls.arguments.get(made), argument);

        let (table, binding) = compile(&calls);
        let call = CallAttempt { object, offset, false_caller: 0, index: made.number };
        let finding = judge::judge(&binding, &call, &Kernel(table, [argument, 0, 0, 0, 0, 0]));
        prop_assert_eq!(finding == PASSES, allowed);
        prop_assert!(denied != Some(made) || finding == Rule::Number as u32 || site.is_some());
    }

    #[test]
    fn a_profile_reads_back_as_it_was_written(calls in profile()) {
        prop_assert_eq!(read(&write::profile(&calls)), Ok(calls));
    }

    #[test]
    fn a_machine_takes_the_steps_of_its_table(
        states in vec(btree_map(call(), 0..3usize, 0..4), 3),
        made in vec(call(), 0..12),
    ) {
        let idle = Machine(vec![Default::default()]);
        let calls = Calls { machines: vec![idle, Machine(states.clone())], ..Calls::default() };
        let (table, binding) = compile(&calls);
        let mut kernel = machines::START;
        let mut model = 0;
        let named: BTreeSet<_> = states.iter().flat_map(|state| state.keys()).collect();
        for call in made.iter().filter(|call| named.contains(call)) {
            let next = machines::step(
                kernel,
                &table.rows[&rows::call(binding.profile, call.number)].steps,
            );
            prop_assert_eq!(next == machines::REFUSED, !states[model].contains_key(call));
            if let Some(state) = states[model].get(call) {
                kernel = next;
                model = *state;
            }
        }
    }

    #[test]
    fn damage_is_an_error_and_no_panic(
        calls in profile(),
        at: prop::sample::Index,
        junk in "[ -~\n]{0,3}",
    ) {
        let mut text = write::profile(&calls);
        let at = text.floor_char_boundary(at.index(text.len()));
        text.replace_range(at..text.ceil_char_boundary(at + 1), &junk);
        match read(&text) {
            Ok(calls) => prop_assert_eq!(compile(&calls).0.policies, 1),
            Err(message) => prop_assert!(message.starts_with("p:"), "{}", message),
        }
    }
}

#[test]
fn other_spellings_mean_the_same() {
    let clean = "[calls]\ndeny = ['mkdir']\non_stale = 'deny'\n\
                 arguments.socket.domain = 2\narguments.openat.path = ['/srv/*']";
    let typed = "[calls]\r\ndeny = [' MkDir ']\r\non_stale = 'Deny'\r\n\
                 arguments.socket.domain = ['af_inet']\r\narguments.openat.path = ' /srv//*/'\r\n";
    assert_eq!(read(typed).unwrap(), read(clean).unwrap());
}

#[test]
fn each_mistake_is_named() {
    for (rules, cause) in [
        ("deny = ['mkdri']", "did you mean \"mkdir\"?"),
        ("allow = []", "all or none"),
        ("arguments.openat.pth = '/a'", "did you mean `path`?"),
        ("arguments.openat.path = 'a'", "absolute"),
        ("arguments.openat.path = '?'", "hole"),
        ("arguments.socket.domain = 'AF_INTE'", "did you mean AF_INET?"),
        ("arguments.mmap.prot = { mask = 1, is = 4 }", "outside the mask"),
        ("arguments.chdir.path = '/a'", "cannot be constrained"),
        ("arguments.openat.path = '/proc/self/**'", "/proc/*/"),
        ("arguments.chmod.mode = '644'", "octal"),
        ("order.bind = 'socket'", "no place in this order"),
        ("machine = [{ states.a.close = 'b' }]", "no state \"b\""),
        ("[calls.object]\npath = '/a'", "double brackets"),
        ("object = [{ path = '/a', size = 1, sha256 = 'ab' }]", "64 hexadecimal"),
    ] {
        let message = read(&format!("[calls]\n{rules}")).unwrap_err();
        assert!(message.contains(cause), "{rules}: {message}");
    }
    assert!(parse("calls.deny = ['mkdir']").unwrap_err().render("p", "").contains("scope"));
}

#[test]
fn a_way_round_a_rule_is_closed_or_pointed_out() {
    let calls = read("calls.deny = ['mkdir']").unwrap();
    assert!(calls.denied().contains(by_name("io_uring_setup").unwrap()));
    assert!(calls.loopholes().first().unwrap().contains("mkdirat"));
    assert_eq!(read("calls = { deny = ['mkdir'], io_uring = true }").unwrap().denied().len(), 1);
}

#[test]
fn a_rule_for_chroot_holds_for_fchroot() {
    let denies = |rules| read(rules).unwrap().denied().contains(by_name("fchroot").unwrap());
    assert!(denies("calls.deny = ['chroot']") && denies("calls.arguments.chroot.path = '/srv'"));
    assert!(!denies("calls.deny = ['mkdir']"));
    assert!(!denies("calls = { deny = ['chroot'], allow = ['fchroot'] }"));
}

#[test]
fn a_call_can_be_named_by_its_number() {
    let deny = |list: &str| read(&format!("calls.deny = [{list}]"));
    for (spellings, name) in
        [(["83", "'83'", "0x53"], "'mkdir'"), (["500", "'500'", "0x1f4"], "'syscall_0x1f4'")]
    {
        spellings.iter().for_each(|number| assert_eq!(deny(number).unwrap(), deny(name).unwrap()));
    }
    assert!(deny("512").unwrap_err().contains("from 0 to 511"));
    assert!(deny("-1").unwrap_err().contains("from 0 to 511"));
    let twice = read("calls.order = { mkdir = 'start', 83 = 'start' }");
    assert!(twice.unwrap_err().contains("a second key for mkdir"));
}

proptest! {
    #[test]
    fn only_what_follows_a_call_is_a_return_point(noise: [u8; 8], operand: [u8; 4], register in 0..8u8) {
        use sxn_common::calls::callers::is_return_point;
        let ending_in = |code: &[u8]| {
            let mut bytes = noise;
            bytes[8 - code.len()..].copy_from_slice(code);
            u64::from_le_bytes(bytes)
        };
        let direct = [&[0xe8], &operand[..]].concat();
        let through_table = [&[0xff, 0x15], &operand[..]].concat();
        for call in [&direct[..], &through_table, &[0xff, 0xd0 | register], &[0xff, 0x50, operand[0]]] {
            prop_assert!(is_return_point(ending_in(call), 0));
        }
        let no_opcode = noise.map(|byte| if matches!(byte, 0xe8 | 0xff) { 0x90 } else { byte });
        prop_assert!(!is_return_point(u64::from_le_bytes(no_opcode), 0xc3));
    }
}
