//! User and group ids that exist only in the agent. They give no rights.
//!
//! Each process carries the number of its ids as its limit on file locks, which Linux does not use
//! but hands down through `fork` and `execve`.

#![allow(non_upper_case_globals)]

use std::sync::Mutex;

use libc::*;
use rustix::io::Errno;

use super::Handler;
use super::call::{DONE, Notification, Reply, Result, done, fail, field};
use crate::sys::process::lock_limit;
use crate::{Engine, locked};

const USER: usize = 0;
const GROUP: usize = 1;
const KEEP: u32 = u32::MAX;
/// Different sets of ids in one sandbox, and groups in one set.
const MOST: usize = 1024;

/// Real, effective and saved.
type Three = [u32; 3];

#[derive(Clone, Copy, Debug)]
enum Change {
    /// `setuid`
    One(u32),
    /// `setreuid`
    Two(u32, u32),
    /// `setresuid`
    Each(Three),
}

/// As Linux has it. `None` is EPERM.
fn changed(old: Three, change: Change, is_root: bool) -> Option<Three> {
    let [real, effective, saved] = old;
    let or = |new, old| if new == KEEP { old } else { new };
    let may = |new: u32, among: &[u32]| is_root || new == KEEP || among.contains(&new);
    match change {
        Change::One(KEEP) => None,
        Change::One(new) if is_root => Some([new; 3]),
        Change::One(new) => may(new, &[real, saved]).then_some([real, new, saved]),
        Change::Two(one, two) => (may(one, &[real, effective]) && may(two, &old)).then(|| {
            let saves = one != KEEP || two != KEEP && two != real;
            [or(one, real), or(two, effective), if saves { or(two, effective) } else { saved }]
        }),
        Change::Each(new) => {
            new.iter().all(|id| may(*id, &old)).then(|| [0, 1, 2].map(|at| or(new[at], old[at])))
        }
    }
}

#[derive(Clone, PartialEq)]
struct Ids {
    own: [Three; 2],
    groups: Vec<u32>,
}

impl Ids {
    fn is_root(&self) -> bool {
        self.own[USER][1] == 0
    }
}

pub struct Emulation {
    /// A user and a group, here and below.
    pub start: [u32; 2],
    real: [u32; 2],
    /// Never empty.
    known: Mutex<Vec<Ids>>,
}

impl Emulation {
    pub fn new(start: [u32; 2], real: [u32; 2]) -> Self {
        let first = Ids { own: start.map(|id| [id; 3]), groups: vec![start[GROUP]] };
        Self { start, real, known: Mutex::new(vec![first]) }
    }

    pub fn shown(&self, owners: [u32; 2]) -> [u32; 2] {
        [USER, GROUP]
            .map(|at| if owners[at] == self.real[at] { self.start[at] } else { owners[at] })
    }

    pub fn real(&self, owners: [u32; 2]) -> [u32; 2] {
        [USER, GROUP]
            .map(|at| if owners[at] == self.start[at] { self.real[at] } else { owners[at] })
    }
}

fn known<'a>(call: &'a Notification) -> Result<&'a Mutex<Vec<Ids>>> {
    Ok(&call.agent.brief.ids.as_ref().ok_or(Errno::NOSYS)?.known)
}

fn current(call: &Notification) -> Result<Ids> {
    let [number, _] = lock_limit(call.thread, None)?;
    let known = locked(known(call)?);
    Ok(known.get(number as usize).unwrap_or(&known[0]).clone())
}

fn store(call: &Notification, ids: Ids) -> Result<Reply> {
    let mut known = locked(known(call)?);
    let number = known.iter().position(|one| *one == ids).unwrap_or(known.len());
    match number {
        MOST => return fail(Errno::AGAIN),
        _ if number == known.len() => known.push(ids),
        _ => {}
    }
    let [_, hard] = lock_limit(call.thread, None)?;
    call.confirm()?;
    done(lock_limit(call.thread, Some([number as u64, hard])).map(drop))
}

fn get(call: &Notification, which: usize, at: usize) -> Result<Reply> {
    Ok(Reply::Value(current(call)?.own[which][at].into()))
}

fn get_each(call: &Notification, which: usize) -> Result<Reply> {
    let ids = current(call)?.own[which];
    done(ids.iter().zip(call.arguments).try_for_each(|(id, to)| call.write(to, &id.to_ne_bytes())))
}

fn set(call: &Notification, which: usize, change: fn(Three) -> Change) -> Result<Reply> {
    let mut ids = current(call)?;
    let change = change([0, 1, 2].map(|at| call.int(at) as u32));
    ids.own[which] = changed(ids.own[which], change, ids.is_root()).ok_or(Errno::PERM)?;
    store(call, ids)
}

fn get_groups(call: &Notification) -> Result<Reply> {
    let groups = current(call)?.groups;
    match call.int(0) {
        0 => {}
        room if room < groups.len() as i32 => return fail(Errno::INVAL),
        _ => call.write(
            call.arguments[1],
            &groups.iter().flat_map(|id| id.to_ne_bytes()).collect::<Vec<_>>(),
        )?,
    }
    Ok(Reply::Value(groups.len() as i64))
}

fn set_groups(call: &Notification) -> Result<Reply> {
    let count =
        usize::try_from(call.int(0)).ok().filter(|count| *count <= MOST).ok_or(Errno::INVAL)?;
    let ids = current(call)?;
    let bytes = call.read(call.arguments[1], 4 * count)?;
    let groups = (0..count).map(|at| u32::from_ne_bytes(field(&bytes, 4 * at))).collect();
    if ids.is_root() { store(call, Ids { groups, ..ids }) } else { fail(Errno::PERM) }
}

/// An emulated root may give files away, and they stay the user's.
fn chown(call: &Notification) -> Result<Reply> {
    let duties = &call.agent.brief.duties;
    match super::files::handler(call.number, duties) {
        _ if current(call)?.is_root() => Ok(DONE),
        Some(handler) if duties.engine == Engine::Delegate => handler(call),
        _ => Ok(Reply::Run),
    }
}

pub fn handler(number: c_long) -> Option<Handler> {
    Some(match number {
        SYS_getuid => |call| get(call, USER, 0),
        SYS_getgid => |call| get(call, GROUP, 0),
        SYS_geteuid | SYS_setfsuid => |call| get(call, USER, 1),
        SYS_getegid | SYS_setfsgid => |call| get(call, GROUP, 1),
        SYS_getresuid => |call| get_each(call, USER),
        SYS_getresgid => |call| get_each(call, GROUP),
        SYS_setuid => |call| set(call, USER, |[id, ..]| Change::One(id)),
        SYS_setgid => |call| set(call, GROUP, |[id, ..]| Change::One(id)),
        SYS_setreuid => |call| set(call, USER, |[one, two, _]| Change::Two(one, two)),
        SYS_setregid => |call| set(call, GROUP, |[one, two, _]| Change::Two(one, two)),
        SYS_setresuid => |call| set(call, USER, Change::Each),
        SYS_setresgid => |call| set(call, GROUP, Change::Each),
        SYS_getgroups => get_groups,
        SYS_setgroups => set_groups,
        SYS_chown | SYS_lchown | SYS_fchown | SYS_fchownat => chown,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Change, KEEP, changed};

    fn change() -> impl Strategy<Value = Change> {
        let id = || prop_oneof![0..5_u32, Just(KEEP)];
        prop_oneof![
            id().prop_map(Change::One),
            (id(), id()).prop_map(|(one, two)| Change::Two(one, two)),
            [id(), id(), id()].prop_map(Change::Each),
        ]
    }

    proptest! {
        #[test]
        fn only_root_takes_a_new_id(old in prop::array::uniform3(0..5_u32), change in change()) {
            prop_assert!(
                changed(old, change, false).unwrap_or(old).iter().all(|id| old.contains(id))
            );
            prop_assert!(!changed(old, change, true).unwrap_or(old).contains(&KEEP));
        }
    }

    #[test]
    fn root_can_step_down_for_a_while_or_for_good() {
        let aside = changed([0; 3], Change::Each([KEEP, 7, KEEP]), true).unwrap();
        assert_eq!(changed(aside, Change::One(0), false), Some([0; 3]));
        let down = changed([0; 3], Change::One(7), true).unwrap();
        assert_eq!(changed(down, Change::One(0), false), None);
    }
}
