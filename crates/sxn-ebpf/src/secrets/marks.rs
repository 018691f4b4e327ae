//! The labels and the taints, and the quotas on them.

use sxn_common::limits::{
    BUDGETS, LABEL_FILTER, LABELS, TAINT_FILTER, TAINTS, USER_LABELS, USER_TAINTS, USERS_LABELS,
    USERS_TAINTS,
};
use sxn_common::secrets::{Identity, Label, Object, Taint, Usage, WORDS, Word, filter_place};
use sxn_common::{NO_USER, budget};

use super::subvolumes::subvolume_uuid;
use crate::control::SEED;
use crate::kernel::fs::Inode;
use crate::kernel::magic;
use crate::kernel::maps::{Array, Hash, MappableArray};
use crate::kernel::memory::{fetch_add, fetch_or};
use crate::kernel::net::Sock;
use crate::kernel::task::Task;

map! {
    pub static LABELS_V1: Hash<u64, Label, LABELS>;
}

map! {
    /// By the process's pid, so that all its threads have it, and keep it through an exec by any.
    pub static TAINTS_V1: Hash<u32, Taint, TAINTS>;
}

map! {
    static LABEL_SIEVE_V1: MappableArray<u64, LABEL_FILTER>;
}

map! {
    /// At least as many as there are taints on the pids that share each place.
    static TAINT_SIEVE_V1: Array<u64, TAINT_FILTER>;
}

map! {
    static USAGE_V1: Hash<u32, Usage, BUDGETS>;
}

map! {
    static SECRET_WORDS_V1: Array<u64, WORDS>;
}

#[inline(always)]
pub fn word(word: Word) -> u64 {
    SECRET_WORDS_V1.get(word as u32).map_or(0, |value| *value)
}

#[inline(always)]
pub fn set_word(word: Word, new: u64) {
    if let Some(value) = SECRET_WORDS_V1.get(word as u32) {
        *value = new;
    }
}

#[inline(always)]
pub fn raise(word: Word) {
    SECRET_WORDS_V1.get(word as u32).map(|value| fetch_add(value, 1));
}

#[inline(always)]
pub fn identity<const TYPED: bool>(inode: Inode<TYPED>) -> Identity {
    let mut identity = filesystem_identity(inode);
    if inode.filesystem().magic() == magic::BTRFS {
        let uuid = subvolume_uuid(inode.untyped().0);
        if uuid != 0 {
            identity.filesystem = uuid;
            identity.is_lasting = 1;
        }
    }
    identity
}

/// The same without regard to subvolumes.
#[inline(always)]
pub fn filesystem_identity<const TYPED: bool>(inode: Inode<TYPED>) -> Identity {
    let filesystem = inode.filesystem();
    let uuid = match filesystem.magic() {
        magic::EXT4 | magic::XFS | magic::BTRFS | magic::F2FS => filesystem.folded_uuid(),
        _ => 0,
    };
    Identity {
        filesystem: if uuid == 0 { filesystem.device().into() } else { uuid },
        inode: inode.number(),
        generation: inode.generation(),
        is_lasting: u32::from(uuid != 0),
    }
}

#[inline(always)]
pub fn key<const TYPED: bool>(inode: Inode<TYPED>) -> u64 {
    identity(inode).key(SEED.load())
}

/// A Unix socket's label is for what waits in it to be read.
#[inline(always)]
pub fn socket_identity(sock: Sock) -> Identity {
    Identity { inode: sock.0, ..Identity::default() }
}

#[inline(always)]
pub fn socket_key(sock: Sock) -> u64 {
    socket_identity(sock).key(SEED.load())
}

/// Whether a file there keeps its identity while nobody has it open, and stays on the machine.
#[inline(always)]
pub fn is_holdable(inode: Inode) -> bool {
    use magic::*;
    matches!(
        inode.filesystem().magic(),
        EXT4 | XFS | BTRFS | F2FS | ZFS | TMPFS | RAMFS | HUGETLBFS | OVERLAYFS
    )
}

#[inline(always)]
pub fn own_taint() -> Option<&'static mut Taint> {
    let pid = Task::current().pid();
    if *TAINT_SIEVE_V1.get(pid % TAINT_FILTER as u32)? == 0 { None } else { TAINTS_V1.get(pid) }
}

#[inline(always)]
fn count_taint(pid: u32, amount: i64) {
    TAINT_SIEVE_V1.get(pid % TAINT_FILTER as u32).map(|count| fetch_add(count, amount as u64));
}

/// Fails if the process has one already, or there is no room.
#[inline(always)]
pub fn add_taint(pid: u32, taint: &Taint) -> bool {
    count_taint(pid, 1);
    let is_added = TAINTS_V1.add(pid, taint);
    if is_added {
        Stock::Taints.charge(taint.account as u32, 1)
    } else {
        count_taint(pid, -1)
    }
    is_added
}

/// Does nothing if the key has one already, or there is no room.
#[inline(always)]
pub fn add_label(key: u64, label: &Label) {
    let (place, bit) = filter_place(label.identity.inode, label.identity.generation);
    LABEL_SIEVE_V1.get(place).map(|bits| fetch_or(bits, bit));
    if LABELS_V1.add(key, label) {
        Stock::Labels.charge(label.account, 1);
    }
}

/// False for nearly all files that have none, at a fraction of a lookup's cost.
#[inline(always)]
pub fn may_be_labelled<const TYPED: bool>(inode: Inode<TYPED>) -> bool {
    let (place, bit) = filter_place(inode.number(), inode.generation());
    LABEL_SIEVE_V1.get(place).is_some_and(|bits| *bits & bit != 0)
}

#[inline(always)]
pub fn account(uid: u32) -> u32 {
    budget::account(uid, !crate::policy::is_known(uid))
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Stock {
    Labels,
    Taints,
}

impl Stock {
    #[inline(always)]
    pub fn has_room(self, account: u32) -> bool {
        stock_has_room(self as u32, account) != 0
    }

    #[inline(always)]
    pub fn charge(self, account: u32, amount: i64) {
        charge_stock(self as u32, account, amount as u64);
    }
}

#[inline(always)]
fn counter(stock: u32, account: u32) -> Option<&'static mut u64> {
    let usage = USAGE_V1.get(account).or_else(|| {
        USAGE_V1.add(account, &Usage::default());
        USAGE_V1.get(account)
    })?;
    Some(if stock == Stock::Labels as u32 { &mut usage.labels } else { &mut usage.taints })
}

global! {
    fn stock_has_room(; stock: u32, account: u32) -> u32 {
        let (all, users, user) = if stock == Stock::Labels as u32 {
            (LABELS as u64, USERS_LABELS, USER_LABELS)
        } else {
            (TAINTS as u64, USERS_TAINTS, USER_TAINTS)
        };
        let used = |account| counter(stock, account).map_or(i64::MAX / 2, |count| *count as i64);
        u32::from(match account {
            0 => used(0) + used(NO_USER) < all as i64,
            _ => used(account) < user as i64 && used(NO_USER) < users as i64,
        })
    }
}

global! {
    fn charge_stock(; stock: u32, account: u32, amount: u64) -> u32 {
        counter(stock, account).map(|count| fetch_add(count, amount));
        if account != 0 {
            counter(stock, NO_USER).map(|count| fetch_add(count, amount));
        }
        0
    }
}

global! {
    pub fn drop_label(; key: u64) -> u32 {
        let Some(label) = LABELS_V1.get(key) else { return 0 };
        let account = label.account;
        if label.object != Object::File as u32 {
            super::waiting::keep_closed(key, label);
        }
        if LABELS_V1.remove(key) {
            Stock::Labels.charge(account, -1);
        }
        0
    }
}

global! {
    pub fn drop_taint(; pid: u32) -> u32 {
        if let Some(account) = TAINTS_V1.get(pid).map(|taint| taint.account)
            && TAINTS_V1.remove(pid)
        {
            Stock::Taints.charge(account as u32, -1);
            count_taint(pid, -1);
        }
        0
    }
}
