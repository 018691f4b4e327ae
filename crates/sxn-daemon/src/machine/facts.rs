//! What is known of the machine's users, groups and paths. Nothing here looks anything up.

use std::collections::{BTreeMap, BTreeSet};

use nix::unistd::{Group, User};
use sxn_api::text::escape;
use sxn_common::table::KNOWN_USER;
use sxn_policy::host::Host;
use sxn_policy::model::{Account, Path};

use super::subordinates;

/// The users that the name service lists. The first entry for a name or a uid counts.
#[derive(Clone, Default, PartialEq)]
pub(super) struct UserList {
    names: BTreeMap<u32, String>,
    pub uids: BTreeMap<String, u32>,
    /// Pairs of a uid and a gid.
    primary_groups: BTreeSet<(u32, u32)>,
    pub is_whole: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct GroupList {
    gids: BTreeMap<String, u32>,
    /// By gid.
    members: BTreeMap<u32, BTreeSet<String>>,
    pub is_whole: bool,
}

/// A user whom the name service knows but does not list, as is usual for a directory service.
#[derive(Clone, PartialEq)]
pub(super) struct Unlisted {
    pub name: String,
    pub gids: Vec<u32>,
}

#[derive(Clone, PartialEq)]
pub(super) struct GroupEntry {
    pub gid: u32,
    pub members: BTreeSet<String>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Facts {
    pub(super) users: UserList,
    pub(super) groups: GroupList,
    pub(super) subordinates: Vec<subordinates::Range>,
    /// Those that events and clients have brought up, by uid.
    pub(super) unlisted: BTreeMap<u32, Unlisted>,
    /// The rest are answers to the policies' questions.
    pub(super) named_users: BTreeMap<String, Option<u32>>,
    pub(super) named_groups: BTreeMap<Account, Option<GroupEntry>>,
    pub(super) paths: BTreeMap<Path, Path>,
    pub(super) programs: BTreeMap<Path, bool>,
}

impl UserList {
    pub fn add(&mut self, user: &User) {
        let uid = user.uid.as_raw();
        self.names.entry(uid).or_insert_with(|| user.name.clone());
        self.uids.entry(user.name.clone()).or_insert(uid);
        self.primary_groups.insert((uid, user.gid.as_raw()));
    }

    pub fn has(&self, uid: u32) -> bool {
        self.names.contains_key(&uid)
    }
}

impl GroupList {
    pub fn add(&mut self, group: &Group) {
        let gid = group.gid.as_raw();
        self.gids.entry(group.name.clone()).or_insert(gid);
        self.members.entry(gid).or_default().extend(group.mem.iter().cloned());
    }

    pub fn find(&self, group: &Account) -> Option<GroupEntry> {
        let gid = match group {
            Account::Name(name) => *self.gids.get(name)?,
            Account::Id(gid) => *gid,
        };
        Some(GroupEntry { gid, members: self.members.get(&gid)?.clone() })
    }
}

impl Facts {
    /// A user's printable name.
    pub fn name(&self, uid: u32) -> Option<String> {
        let unlisted = self.unlisted.get(&uid).map(|user| &user.name);
        let name = self.users.names.get(&uid).or(unlisted)?;
        Some(escape(name.as_bytes()))
    }

    /// The printable name of the user who has been given this id for containers.
    pub fn owner_of_subordinate(&self, uid: u32) -> Option<String> {
        let owner = &self.subordinates.iter().find(|range| range.contains(uid))?.owner;
        let by_number = owner.parse().ok().and_then(|uid| self.name(uid));
        Some(by_number.unwrap_or_else(|| escape(owner.as_bytes())))
    }

    pub fn is_known(&self, uid: u32) -> bool {
        self.users.has(uid) || self.unlisted.contains_key(&uid)
    }

    /// Whose limits a user's work counts against. An unknown uid may be one of many subordinate
    /// ids.
    pub fn account(&self, uid: u32) -> u32 {
        sxn_common::budget::account(uid, !self.is_known(uid))
    }

    /// Whether the name service has listed all that it has, at some time.
    pub fn has_whole_lists(&self) -> bool {
        self.users.is_whole && self.groups.is_whole
    }

    pub(super) fn group(&self, group: &Account) -> Option<GroupEntry> {
        self.groups.find(group).or_else(|| self.named_groups.get(group)?.clone())
    }

    pub fn gid(&self, name: &str) -> Option<u32> {
        Some(self.group(&Account::Name(name.to_owned()))?.gid)
    }

    /// Pairs of a uid and a gid, as the kernel gets them.
    pub fn memberships(&self) -> BTreeSet<(u32, u32)> {
        let mut pairs = self.users.primary_groups.clone();
        for (gid, names) in &self.groups.members {
            let uids = names.iter().filter_map(|name| self.users.uids.get(name));
            pairs.extend(uids.map(|uid| (*uid, *gid)));
        }
        for (uid, user) in &self.unlisted {
            pairs.extend(user.gids.iter().map(|gid| (*uid, *gid)));
        }
        let known = self.users.names.keys().chain(self.unlisted.keys());
        pairs.extend(known.map(|uid| (*uid, KNOWN_USER)));
        pairs
    }
}

/// Without an answer, a name means nobody and a path means what it says.
impl Host for Facts {
    fn uid(&self, name: &str) -> Option<u32> {
        self.users.uids.get(name).copied().or_else(|| *self.named_users.get(name)?)
    }

    fn members(&self, group: &Account) -> Vec<u32> {
        let entry = self.group(group);
        let gid = match (group, &entry) {
            (Account::Id(gid), _) | (_, Some(GroupEntry { gid, .. })) => *gid,
            _ => return Vec::new(),
        };
        let names = entry.iter().flat_map(|entry| &entry.members);
        let mut uids: Vec<_> = names.filter_map(|name| self.uid(name)).collect();
        let primary = self.users.primary_groups.iter().filter(|(_, other)| *other == gid);
        uids.extend(primary.map(|(uid, _)| *uid));
        let unlisted = self.unlisted.iter().filter(|(_, user)| user.gids.contains(&gid));
        uids.extend(unlisted.map(|(uid, _)| *uid));
        uids
    }

    fn resolve(&self, path: &Path) -> Path {
        self.paths.get(path).unwrap_or(path).clone()
    }

    fn exists(&self, path: &[u8]) -> bool {
        self.programs.get(path).copied().unwrap_or(true)
    }
}
