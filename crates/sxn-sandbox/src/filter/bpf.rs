//! Assembles a seccomp program: a binary search over the numbers, and tests of registers at its
//! leaves.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, sock_filter,
};

const X86_64: u32 = 0xc000_003e;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Allow,
    Delegate,
    Fail(i32),
}

/// Holds if one half of an argument, under a mask, has a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Test {
    offset: u32,
    mask: u32,
    value: u32,
}

/// The low half, which is all of an `int`.
pub fn masked(argument: u32, mask: u32, value: u32) -> Test {
    Test { offset: 16 + 8 * argument, mask, value }
}

pub fn is(argument: u32, value: i32) -> Test {
    masked(argument, u32::MAX, value as u32)
}

pub fn is_null(argument: u32) -> Vec<Test> {
    let low = is(argument, 0);
    vec![low, Test { offset: low.offset + 4, ..low }]
}

/// The first case whose tests all hold decides.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub cases: Vec<(Vec<Test>, Action)>,
    pub otherwise: Action,
}

impl From<Action> for Rule {
    fn from(otherwise: Action) -> Self {
        Self { cases: Vec::new(), otherwise }
    }
}

fn step(code: u32, k: u32, jt: usize, jf: usize) -> sock_filter {
    sock_filter { code: code as u16, jt: jt as u8, jf: jf as u8, k }
}

fn load(offset: u32) -> sock_filter {
    step(BPF_LD | BPF_ABS, offset, 0, 0)
}

fn end(action: Action) -> sock_filter {
    let value = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Delegate => libc::SECCOMP_RET_USER_NOTIF,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
    };
    step(BPF_RET, value, 0, 0)
}

fn leaf(rule: &Rule, program: &mut Vec<sock_filter>) {
    for (tests, action) in &rule.cases {
        let mut jumps = Vec::new();
        for test in tests {
            program.push(load(test.offset));
            program
                .extend((test.mask != u32::MAX).then(|| step(BPF_ALU | BPF_AND, test.mask, 0, 0)));
            jumps.push(program.len());
            program.push(step(BPF_JMP | BPF_JEQ, test.value, 0, 0));
        }
        program.push(end(*action));
        for at in jumps {
            program[at].jf = (program.len() - at - 1) as u8;
        }
    }
    program.push(end(rule.otherwise));
}

fn search(runs: &[(u32, Rule)], program: &mut Vec<sock_filter>) {
    let (low, high) = runs.split_at(runs.len() / 2);
    if low.is_empty() {
        return leaf(&high[0].1, program);
    }
    let at = program.len();
    program.push(step(BPF_JMP | BPF_JGE, high[0].0, 0, 0));
    search(low, program);
    // A conditional jump reaches 255 instructions.
    match u8::try_from(program.len() - at - 1) {
        Ok(distance) => program[at].jt = distance,
        Err(_) => {
            program[at].jf = 1;
            program.insert(at + 1, step(BPF_JMP | BPF_JA, (program.len() - at - 1) as u32, 0, 0));
        }
    }
    search(high, program);
}

/// `rules` are for the numbers from zero on. Every later number, x32's among them, and every other
/// architecture gets `unknown`.
pub fn assemble(rules: impl Iterator<Item = Rule>, unknown: Action) -> Vec<sock_filter> {
    let mut runs: Vec<_> = (0..).zip(rules.chain([unknown.into()])).collect();
    runs.dedup_by(|next, first| next.1 == first.1);
    let mut program = vec![load(4), step(BPF_JMP | BPF_JEQ, X86_64, 1, 0), end(unknown), load(0)];
    search(&runs, &mut program);
    program
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn run(program: &[sock_filter], data: &[u32; 16]) -> u32 {
        let mut at = 0;
        let mut register = 0;
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let branch = |taken: bool| usize::from(if taken { jt } else { jf });
            at += 1;
            match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_LD | BPF_ABS => register = data[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => register &= k,
                code if code == BPF_JMP | BPF_JEQ => at += branch(register == k),
                code if code == BPF_JMP | BPF_JGE => at += branch(register >= k),
                _ => at += k as usize,
            }
        }
    }

    fn rule() -> impl Strategy<Value = Rule> {
        let action = || (0..3).prop_map(Action::Fail);
        let test = (0..6_u32, prop_oneof![Just(u32::MAX), Just(1)], 0..2_u32)
            .prop_map(|(at, mask, value)| masked(at, mask, value));
        (prop::collection::vec((prop::collection::vec(test, 1..3), action()), 0..3), action())
            .prop_map(|(cases, otherwise)| Rule { cases, otherwise })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn a_program_decides_as_its_rules_do(
            rules in prop::collection::vec(rule(), 1..200),
            mut data in prop::array::uniform16(0..4_u32),
        ) {
            let program = assemble(rules.iter().cloned(), Action::Delegate);
            prop_assert_eq!(run(&program, &data), end(Action::Delegate).k, "another architecture");
            data[1] = X86_64;
            for number in (0..210).chain([0x4000_0001, u32::MAX]) {
                data[0] = number;
                let holds = |test: &Test| data[test.offset as usize / 4] & test.mask == test.value;
                let expected = rules.get(number as usize).map_or(Action::Delegate, |rule| {
                    rule.cases
                        .iter()
                        .find(|(tests, _)| tests.iter().all(holds))
                        .map_or(rule.otherwise, |case| case.1)
                });
                prop_assert_eq!(run(&program, &data), end(expected).k);
            }
        }
    }
}
