//! The machine's users and groups, which the kernel needs to tell what a culprit could do.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use nix::unistd::{Group, User, getgrouplist};
use sxn_api::text::escape;
use sxn_common::table::KNOWN_USER;
use sxn_policy::host::Host;
use sxn_policy::model::Account;

use crate::sys;

/// A directory service does not announce its changes.
const REREAD: Duration = Duration::from_secs(60);
/// Users that the name service knows but does not list, remembered after events named them.
const UNLISTED_USERS: usize = 1024;

#[derive(Default)]
pub struct Accounts {
    names: BTreeMap<u32, String>,
    uids: BTreeMap<String, u32>,
    /// Pairs of a uid and a gid.
    memberships: BTreeSet<(u32, u32)>,
    /// What the name service said of uids that it does not list.
    unlisted: BTreeMap<u32, Option<User>>,
    /// When the accounts were read, and the state of their files then.
    read: Option<(Instant, Stamp)>,
}

type Stamp = [Option<(u64, u64, i64, i64)>; 2];

fn stamp() -> Stamp {
    let of = |file: fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
    ["/etc/passwd", "/etc/group"].map(|path| fs::metadata(path).ok().map(of))
}

fn group(account: &Account) -> Option<Group> {
    match account {
        Account::Name(name) => Group::from_name(name).ok()?,
        Account::Id(gid) => Group::from_gid((*gid).into()).ok()?,
    }
}

impl Accounts {
    /// Reads the accounts again if they may have changed, and gives whether it did.
    pub fn refresh(&mut self) -> bool {
        let stamp = stamp();
        if self.read.is_some_and(|(at, read)| read == stamp && at.elapsed() < REREAD) {
            return false;
        }
        let (users, groups) = sys::all_accounts();
        let unlisted = std::mem::take(self).unlisted.into_values().flatten();
        self.read = Some((Instant::now(), stamp));
        users.iter().for_each(|user| self.add(user));
        for group in groups {
            let members = group.mem.iter().filter_map(|name| self.uids.get(name));
            self.memberships.extend(members.map(|uid| (*uid, group.gid.as_raw())));
        }
        for user in unlisted.filter_map(|user| User::from_uid(user.uid).ok()?) {
            let name = CString::new(user.name.as_str()).unwrap_or_default();
            let gids = getgrouplist(&name, user.gid).unwrap_or_default();
            self.memberships.extend(gids.iter().map(|gid| (user.uid.as_raw(), gid.as_raw())));
            self.add(&user);
            self.unlisted.insert(user.uid.as_raw(), Some(user));
        }
        true
    }

    fn add(&mut self, user: &User) {
        let uid = user.uid.as_raw();
        self.names.entry(uid).or_insert_with(|| escape(user.name.as_bytes()));
        self.uids.entry(user.name.clone()).or_insert(uid);
        self.memberships.extend([(uid, user.gid.as_raw()), (uid, KNOWN_USER)]);
    }

    pub fn memberships(&self) -> &BTreeSet<(u32, u32)> {
        &self.memberships
    }

    /// A user's printable name. An unlisted user's groups are read at the next refresh.
    pub fn name(&mut self, uid: u32) -> Option<String> {
        if let Some(name) = self.names.get(&uid) {
            return Some(name.clone());
        }
        if !self.unlisted.contains_key(&uid) && self.unlisted.len() < UNLISTED_USERS {
            let user = User::from_uid(uid.into()).ok().flatten();
            self.read = self.read.filter(|_| user.is_none());
            self.unlisted.insert(uid, user);
        }
        Some(escape(self.unlisted.get(&uid)?.as_ref()?.name.as_bytes()))
    }

    pub fn is_known(&self, uid: u32) -> bool {
        self.names.contains_key(&uid)
    }
}

impl Host for Accounts {
    fn uid(&self, name: &str) -> Option<u32> {
        self.uids.get(name).copied().or_else(|| Some(User::from_name(name).ok()??.uid.as_raw()))
    }

    fn members(&self, account: &Account) -> Vec<u32> {
        let group = group(account);
        let gid = match account {
            Account::Id(gid) => Some(*gid),
            Account::Name(_) => group.as_ref().map(|group| group.gid.as_raw()),
        };
        let known = self.memberships.iter().filter(|(_, of)| Some(*of) == gid).map(|(uid, _)| *uid);
        let named = group.iter().flat_map(|group| &group.mem).filter_map(|name| self.uid(name));
        known.chain(named).collect()
    }
}
