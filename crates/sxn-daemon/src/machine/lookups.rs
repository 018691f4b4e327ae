//! Asks the name service and the filesystems. None of this is for the main thread.
//!
//! Each lookup writes its own answer, so one that comes after its timeout still counts. One that
//! fails leaves the answer from before.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use nix::unistd::{Group, User, getgrouplist};
use sxn_policy::host::{self, Questions};
use sxn_policy::model::Account;

use super::facts::{Facts, GroupEntry, GroupList, Unlisted, UserList};
use super::subordinates;
use crate::stall::{self, RemoteMounts, TIMEOUT, lock};
use crate::sys;

const NAME_SERVICE: &str = "the name service";
/// So many users that are not listed are remembered.
const UNLISTED_USERS: usize = 4096;

/// The latest facts. Their `Arc` is replaced only when they change.
#[derive(Clone, Default)]
pub struct Lookups(Arc<Mutex<Arc<Facts>>>);

/// A map among the facts, to read and to change.
type Part<K, V> = (fn(&Facts) -> &BTreeMap<K, V>, fn(&mut Facts) -> &mut BTreeMap<K, V>);

const UNLISTED: Part<u32, Unlisted> = (|facts| &facts.unlisted, |facts| &mut facts.unlisted);
const USERS: Part<String, Option<u32>> =
    (|facts| &facts.named_users, |facts| &mut facts.named_users);
const GROUPS: Part<Account, Option<GroupEntry>> =
    (|facts| &facts.named_groups, |facts| &mut facts.named_groups);
const PATHS: Part<Vec<u8>, Vec<u8>> = (|facts| &facts.paths, |facts| &mut facts.paths);
const PROGRAMS: Part<Vec<u8>, bool> = (|facts| &facts.programs, |facts| &mut facts.programs);

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn find_unlisted(uid: u32) -> nix::Result<Option<Unlisted>> {
    let Some(user) = User::from_uid(uid.into())? else { return Ok(None) };
    let name = CString::new(user.name.as_str()).unwrap_or_default();
    let gids = getgrouplist(&name, user.gid)?.iter().map(|gid| gid.as_raw()).collect();
    Ok(Some(Unlisted { name: user.name, gids }))
}

fn find_group(group: &Account) -> nix::Result<Option<GroupEntry>> {
    let found = match group {
        Account::Name(name) => Group::from_name(name)?,
        Account::Id(gid) => Group::from_gid((*gid).into())?,
    };
    let entry = |group: Group| GroupEntry {
        gid: group.gid.as_raw(),
        members: group.mem.into_iter().collect(),
    };
    Ok(found.map(entry))
}

impl Lookups {
    pub fn facts(&self) -> Arc<Facts> {
        lock(&self.0).clone()
    }

    fn change(&self, change: impl FnOnce(&mut Facts)) {
        change(Arc::make_mut(&mut lock(&self.0)));
    }

    fn set<K: Ord, V: PartialEq>(&self, (read, write): Part<K, V>, key: K, value: V) {
        if read(&self.facts()).get(&key) != Some(&value) {
            self.change(|facts| _ = write(facts).insert(key, value));
        }
    }

    fn retain<K: Ord, V>(&self, (read, write): Part<K, V>, is_wanted: impl Fn(&K) -> bool) {
        if !read(&self.facts()).keys().all(&is_wanted) {
            self.change(|facts| write(facts).retain(|key, _| is_wanted(key)));
        }
    }

    fn ask(&self, resource: &str, lookup: impl FnOnce(Self) + Send + 'static) -> io::Result<()> {
        let lookups = self.clone();
        stall::limit(resource, TIMEOUT, move || lookup(lookups))
    }

    /// Until there is a whole list, each entry counts at once. The local ones come first, so they
    /// are known even if a directory service never answers.
    fn list_users(self) {
        let is_first = !self.facts().users.is_whole;
        let mut list = UserList::default();
        sys::list_users(|user| {
            list.add(&user);
            if is_first {
                self.change(|facts| facts.users.add(&user));
            }
        });
        list.is_whole = true;
        // A list without root has failed, and the name service has no other way to say so.
        if list.has(0) && self.facts().users != list {
            self.change(|facts| facts.users = list);
        }
    }

    fn list_groups(self) {
        let is_first = !self.facts().groups.is_whole;
        let mut list = GroupList::default();
        sys::list_groups(|group| {
            list.add(&group);
            if is_first {
                self.change(|facts| facts.groups.add(&group));
            }
        });
        list.is_whole = true;
        if list.find(&Account::Id(0)).is_some() && self.facts().groups != list {
            self.change(|facts| facts.groups = list);
        }
    }

    fn list_subordinates(self) {
        // Most machines without the file have no such ids.
        let ranges = subordinates::parse(&fs::read(subordinates::FILE).unwrap_or_default());
        if self.facts().subordinates != ranges {
            self.change(|facts| facts.subordinates = ranges);
        }
    }

    /// Reads all users and groups anew. Gives what has not answered.
    pub fn accounts(&self) -> Vec<io::Error> {
        let mut outcomes = vec![
            self.ask("the name service's list of users", Self::list_users),
            self.ask("the name service's list of groups", Self::list_groups),
            self.ask(subordinates::FILE, Self::list_subordinates),
        ];
        let unlisted: Vec<_> = self.facts().unlisted.keys().copied().collect();
        outcomes.extend(unlisted.into_iter().map(|uid| self.user_by_id(uid)));
        outcomes.into_iter().filter_map(Result::err).collect()
    }

    pub fn user_by_id(&self, uid: u32) -> io::Result<()> {
        self.ask(NAME_SERVICE, move |lookups| match find_unlisted(uid) {
            Ok(Some(user)) => {
                let facts = lookups.facts();
                if facts.unlisted.len() < UNLISTED_USERS || facts.unlisted.contains_key(&uid) {
                    lookups.set(UNLISTED, uid, user);
                }
            }
            Ok(None) => lookups.retain(UNLISTED, |other| *other != uid),
            Err(error) => tracing::debug!("cannot look uid {uid} up: {error}"),
        })
    }

    /// Looks up the users and groups that are not listed. Gives what has not answered.
    pub fn names(&self, questions: &Questions) -> Vec<io::Error> {
        let mut outcomes = Vec::new();
        let mut users = questions.users.clone();
        for group in &questions.groups {
            if self.facts().groups.find(group).is_none() {
                let group = group.clone();
                outcomes.push(self.ask(NAME_SERVICE, move |lookups| {
                    if let Ok(entry) = find_group(&group) {
                        lookups.set(GROUPS, group, entry);
                    }
                }));
            }
            users.extend(self.facts().group(group).into_iter().flat_map(|entry| entry.members));
        }
        users.retain(|name| !self.facts().users.uids.contains_key(name));
        for name in users {
            outcomes.push(self.ask(NAME_SERVICE, move |lookups| {
                if let Ok(user) = User::from_name(&name) {
                    lookups.set(USERS, name, user.map(|user| user.uid.as_raw()));
                }
            }));
        }
        outcomes.into_iter().filter_map(Result::err).collect()
    }

    /// Resolves the paths. With `is_routine` it stays out of FUSE mounts, unless it has no answer
    /// yet. Gives what has not answered.
    pub fn paths(&self, questions: &Questions, is_routine: bool) -> Vec<io::Error> {
        let mounts = RemoteMounts::read();
        let before = self.facts();
        let mut outcomes = Vec::new();
        for path in &questions.paths {
            let is_left_alone = before.paths.get(path).is_some_and(|resolved| {
                mounts.leads_into_fuse(as_path(path)) || mounts.leads_into_fuse(as_path(resolved))
            });
            if is_routine && is_left_alone {
                continue;
            }
            let lookups = self.clone();
            let owned = path.clone();
            outcomes.push(mounts.limit(as_path(path), TIMEOUT, move || {
                let resolved = host::resolve(&owned);
                lookups.set(PATHS, owned, resolved);
            }));
        }
        outcomes.into_iter().filter_map(Result::err).collect()
    }

    /// Sees which programs exist. That is only for a warning, so no answer is no matter.
    pub fn programs(&self, questions: &Questions) {
        let mounts = RemoteMounts::read();
        for program in &questions.programs {
            let owned = program.clone();
            if let Ok(exists) =
                mounts.limit(as_path(program), TIMEOUT, move || host::exists(&owned))
            {
                self.set(PROGRAMS, program.clone(), exists);
            }
        }
    }

    /// Drops the answers to other questions than these.
    pub fn keep_only(&self, questions: &Questions) {
        self.retain(GROUPS, |group| questions.groups.contains(group));
        self.retain(PATHS, |path| questions.paths.contains(path));
        self.retain(PROGRAMS, |program| questions.programs.contains(program));
        let facts = self.facts();
        let groups: Vec<_> = questions.groups.iter().filter_map(|one| facts.group(one)).collect();
        self.retain(USERS, |name| {
            questions.users.contains(name) || groups.iter().any(|one| one.members.contains(name))
        });
    }
}
