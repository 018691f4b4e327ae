//! Asks the compiled policies about a finding. Runs only after a rule has fired.

use sxn_common::calls;
use sxn_common::hash::mix;
use sxn_common::limits::{
    EXCEPTIONS, MEMBERSHIPS, NAME_BYTES, POLICIES, POLICY_NAME_BYTES, TABLE_ROWS, TEXT_BYTES,
    UNIT_PATTERNS,
};
use sxn_common::pattern::{self, Matcher};
use sxn_common::record::Part;
use sxn_common::table::{
    Exception, Header, KNOWN_USER, Key, Kind, Policy, Row, UnitPattern, exception_bit, membership,
    scope_bit,
};
use sxn_common::verdict::{Verdict, VerdictBuilder};

use crate::control::{self, SEED};
use crate::events::Hit;
use crate::kernel::maps::Hash;
use crate::kernel::memory::{assign, at_most, copy_bytes};
use crate::kernel::program::repeat;
use crate::kernel::text::Bytes;

map! {
    static POLICY_V1: Hash<Key, Row, TABLE_ROWS>;
}

map! {
    static MEMBERS_V1: Hash<u64, u8, MEMBERSHIPS>;
}

#[inline(always)]
pub fn is_member(uid: u32, gid: u32) -> bool {
    MEMBERS_V1.get_cold(membership(uid, gid)).is_some()
}

/// Whether the daemon knows the user's groups.
#[inline(always)]
pub fn is_known(uid: u32) -> bool {
    is_member(uid, KNOWN_USER)
}

/// One question to the policies, and the room to answer it.
#[repr(C)]
pub struct Query {
    pub rule: u32,
    pub culprit: u32,
    /// The strictest action that the finding can bear.
    pub ceiling: u32,
    pub verdict: Verdict,
    pub path: Bytes,
    pub target: Bytes,
    now: u64,
    in_container: u64,
    pub table: Header,
    builder: VerdictBuilder,
    /// The selectors that match so far.
    alive: Row,
    /// The selectors that accept the fact at hand.
    accepting: Row,
    scan: Scan,
}

/// A text that is being read a byte at a time.
#[repr(C)]
struct Scan {
    hash: u64,
    /// The last eight bytes read.
    tail: u64,
    length: u32,
    unit_start: u32,
    unit_end: u32,
    matcher: Matcher,
    bytes: [u8; TEXT_BYTES],
}

impl Query {
    #[inline(always)]
    pub fn row(&self, kind: u32, value: u64) -> Option<&'static Row> {
        POLICY_V1.get_cold(self.key(kind, value)).map(|row| &*row)
    }

    #[inline(always)]
    fn key(&self, kind: u32, value: u64) -> Key {
        Key { generation: self.table.generation, kind, value }
    }

    #[inline(always)]
    pub fn policy(&self, index: u32) -> Option<&'static Policy> {
        self.row(Kind::Policy as u32, index.into()).and_then(Row::held)
    }

    /// Drops the selectors that ask about `fact` and accept none of the values that `offer` gives.
    #[inline(always)]
    fn narrow(&mut self, fact: Kind, offer: impl FnOnce(&mut Self) -> u32) {
        if open_fact(self, fact as u32) != 0 {
            offer(self);
            close_fact(self);
        }
    }

    #[inline(always)]
    fn narrow_by_value(&mut self, fact: Kind, value: u32) {
        self.narrow(fact, |query| accept(query, fact as u32, value.into()));
    }

    /// Copies the name of the policy behind the verdict.
    #[inline(always)]
    pub fn policy_name(&self, name: &mut [u8; POLICY_NAME_BYTES]) {
        if let Some(policy) = self.policy(self.verdict.policy) {
            assign(name, &policy.name);
        }
    }
}

impl Query {
    /// Takes the table that is in force. It stays whole until this program ends.
    #[inline(always)]
    pub fn open(&mut self) -> bool {
        header().map(|table| self.table = *table).is_some()
    }

    /// Finds the selectors that match the process that `hit` describes, and the finding.
    #[inline(always)]
    pub fn select(&mut self, hit: &mut Hit) {
        self.now = hit.header.time;
        self.in_container = u64::from(hit.header.container != 0);
        self.builder = VerdictBuilder::default();
        select(self, hit);
    }

    /// Adds the action that a policy asks for, if it is in force.
    #[inline(always)]
    pub fn apply_action(&mut self, index: u32, action: u32) {
        if let Some(policy) = self.policy(index).filter(|policy| policy.in_force(self.now)) {
            self.builder.policy(index, action, policy.enforcing(self.now));
        }
    }

    #[inline(always)]
    pub fn conclude(&mut self) {
        apply_exceptions(self);
        self.verdict = self.builder.verdict(control::mode(self.now), self.ceiling);
    }
}

#[inline(always)]
pub fn header() -> Option<&'static Header> {
    POLICY_V1.get_cold(Key::HEADER).and_then(|row| row.held())
}

/// A policy of the table that is in force.
#[inline(always)]
pub fn by_index(index: u32) -> Option<&'static Policy> {
    let generation = header()?.generation;
    POLICY_V1.get(Key { generation, kind: Kind::Policy as u32, value: index.into() })?.held()
}

/// Sets `query.verdict` on a race, from all policies.
#[inline(always)]
pub fn decide(query: &mut Query, hit: &mut Hit) {
    query.verdict = Verdict::default();
    if query.open() {
        query.select(hit);
        apply_policies(query);
        query.conclude();
    }
}

/// Sets `query.verdict` for one policy of the open table, which is known to apply and asks for
/// `action`.
#[inline(always)]
pub fn decide_by(query: &mut Query, hit: &mut Hit, index: u32, action: u32) {
    query.select(hit);
    query.apply_action(index, action);
    query.conclude();
}

global! {
    fn select(query: &mut Query, hit: &mut Hit;) -> u32 {
        query.alive.fill();
        query.narrow_by_value(Kind::Container, query.in_container as u32);
        query.narrow_by_value(Kind::User, hit.header.euid);
        query.narrow_by_value(Kind::Rule, query.rule);
        let about_a_call =
            (calls::Rule::Number as u32..=calls::Rule::Stale as u32).contains(&query.rule);
        query.narrow_by_value(
            Kind::Call,
            if about_a_call { hit.header.operation } else { u32::MAX },
        );
        query.narrow_by_value(Kind::Culprit, query.culprit);
        let program = &hit.texts[Part::Program as usize];
        let cgroup = &hit.texts[Part::Cgroup as usize];
        query.narrow(Kind::Program, |query| offer_path(query, Kind::Program, *program));
        query.narrow(Kind::Cgroup, |query| offer_path(query, Kind::Cgroup, *cgroup));
        query.narrow(Kind::Unit, |query| {
            // The loop is here since the verifier allows only eight nested calls.
            let patterns =
                accept_unit(query, cgroup.address, cgroup.length).min(UNIT_PATTERNS as u32);
            repeat(patterns, move |index| accept_unit_pattern(query, index) == 0).into()
        });
        query.narrow(Kind::Target, |query| offer_path(query, Kind::Target, query.target));
        query.narrow(Kind::Under, |query| {
            // A call's target is the code that makes it.
            let by_path = offer_path(query, Kind::Under, query.path);
            if cfg!(feature = "races") {
                by_path | offer_path(query, Kind::Under, query.target)
            } else {
                by_path
            }
        });
        0
    }
}

global! {
    /// Gives zero when no selector asks about the fact.
    fn open_fact(query: &mut Query; fact: u32) -> u32 {
        let Some(indifferent) = query.row(Kind::Indifferent as u32, fact.into()) else { return 0 };
        assign(&mut query.accepting, indifferent);
        1
    }
}

global! {
    fn accept(query: &mut Query; fact: u32, value: u64) -> u32 {
        // The verifier allows no further call from here.
        if let Some(listing) = POLICY_V1.get(query.key(fact, value)) {
            query.accepting.add(listing);
        }
        0
    }
}

global! {
    fn close_fact(query: &mut Query;) -> u32 {
        query.alive.keep(&query.accepting);
        0
    }
}

/// A path whose start was cut off matches nothing.
#[inline(always)]
fn offer_path(query: &mut Query, fact: Kind, path: Bytes) -> u32 {
    accept_path(query, fact as u32, path.address, path.length & path.cut.wrapping_sub(1))
}

impl Scan {
    #[inline(always)]
    fn load(&mut self, address: u64, length: u32) {
        copy_bytes(&mut self.bytes, length, address);
        self.length = length;
        self.hash = SEED.load();
        self.tail = 0;
    }

    /// Past the end, a slash closes the last component.
    #[inline(always)]
    fn byte(&self, index: u32) -> u8 {
        if index < self.length { self.bytes[at_most(index, TEXT_BYTES - 1)] } else { b'/' }
    }
}

global! {
    /// Accepts a path and every directory above it. The root is the empty text.
    fn accept_path(query: &mut Query; fact: u32, address: u64, length: u32) -> u32 {
        query.scan.load(address, length);
        repeat(length + 1, move |index| {
            let byte = query.scan.byte(index);
            if byte == b'/' {
                accept(query, fact, query.scan.hash);
            }
            query.scan.hash = mix(query.scan.hash, byte.into());
            true
        });
        0
    }
}

global! {
    /// Accepts the unit of a cgroup: as systemd has it, the first component that is not a slice.
    /// What lies deeper may have been named by an ordinary user. Gives how many patterns to try.
    fn accept_unit(query: &mut Query; address: u64, length: u32) -> u32 {
        const SLICE: u64 = u64::from_be_bytes(*b"\0\0.slice");
        query.scan.load(address, length);
        query.scan.unit_start = 0;
        query.scan.unit_end = 0;
        let scan = &mut query.scan;
        repeat(length + 1, move |index| {
            let byte = scan.byte(index);
            if byte != b'/' {
                scan.hash = mix(scan.hash, byte.into());
                scan.tail = (scan.tail << 8 | u64::from(byte)) & 0xffff_ffff_ffff;
            } else if index == 0 || scan.tail == SLICE {
                scan.hash = SEED.load();
                scan.tail = 0;
                scan.unit_start = index + 1;
            } else {
                scan.unit_end = index;
                return false;
            }
            true
        });
        if query.scan.unit_end <= query.scan.unit_start {
            return 0;
        }
        accept(query, Kind::Unit as u32, query.scan.hash);
        query.table.unit_patterns
    }
}

global! {
    fn accept_unit_pattern(query: &mut Query; index: u32) -> u32 {
        let Some(row) = query.row(Kind::UnitPattern as u32, index.into()) else { return 0 };
        let Some(UnitPattern(pattern)) = row.held() else { return 0 };
        let scan = &mut query.scan;
        scan.matcher = Matcher::default();
        scan.tail = 0;
        repeat(pattern::STEPS, move |_| {
            let at = scan.unit_start + scan.matcher.in_name;
            let name = if at < scan.unit_end { scan.byte(at) } else { 0 };
            let pattern = pattern[at_most(scan.matcher.in_pattern, NAME_BYTES - 1)];
            let Some(matched) = scan.matcher.step(pattern, name) else { return true };
            scan.tail = matched.into();
            false
        });
        if query.scan.tail != 0 {
            accept(query, Kind::UnitPatternSelectors as u32, index.into());
        }
        0
    }
}

impl Query {
    /// The part of a cgroup's path that names its unit.
    #[inline(always)]
    pub fn unit_of(&mut self, cgroup: Bytes) -> Bytes {
        accept_unit(self, cgroup.address, cgroup.length);
        let start = self.scan.unit_start;
        let length = self.scan.unit_end.saturating_sub(start);
        Bytes { address: cgroup.address + u64::from(start), length, cut: 0 }
    }

    #[inline(always)]
    pub fn selects(&self, bit: u32) -> bool {
        self.alive.selects(bit, at_most)
    }
}

global! {
    fn apply_policies(query: &mut Query;) -> u32 {
        repeat(query.table.policies.min(POLICIES as u32), move |index| {
            !query.selects(scope_bit(index)) || apply_policy(query, index) == 0
        });
        0
    }
}

global! {
    fn apply_exceptions(query: &mut Query;) -> u32 {
        repeat(query.table.exceptions.min(EXCEPTIONS as u32), move |index| {
            !query.selects(exception_bit(index)) || apply_exception(query, index) == 0
        });
        0
    }
}

global! {
    fn apply_policy(query: &mut Query; index: u32) -> u32 {
        let Some(policy) = query.policy(index) else { return 0 };
        let trusting = query.row(Kind::Trusted as u32, query.culprit.into());
        let trusts = trusting.is_some_and(|row| row.selects(scope_bit(index), at_most))
            && (query.in_container == 0 || policy.trusts_in_containers != 0);
        if policy.in_force(query.now) && !trusts {
            query.builder.policy(
                index,
                policy.race_action(query.rule),
                policy.enforcing(query.now),
            );
        }
        0
    }
}

global! {
    fn apply_exception(query: &mut Query; index: u32) -> u32 {
        let Some(row) = query.row(Kind::Exception as u32, index.into()) else { return 0 };
        let Some(exception) = row.held::<Exception>() else { return 0 };
        let Some(policy) = query.policy(exception.policy as u32) else { return 0 };
        let in_scope = policy.scoped == 0 || query.selects(scope_bit(exception.policy as u32));
        if in_scope && policy.in_force(query.now) && query.now < exception.until {
            query.builder.exception(policy.enforcing(query.now));
        }
        0
    }
}
