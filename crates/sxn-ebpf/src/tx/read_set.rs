//! Adds what a transaction looks at to its read set. It is then said to *hold* that. Inodes here
//! are the view's, and are passed as plain numbers.

use sxn_common::hash::mix;
use sxn_common::limits::{RECENT_CHANGES, RECENT_SECONDS};
use sxn_common::tx::note::Kind;
use sxn_common::tx::state::Phase;
use sxn_common::tx::{Held, aspect, keys};

use super::notes::{self, Subject};
use super::table::{KEYS, doom, held, name_key, real_key, slot, state, table};
use super::{EAGAIN, PASS, fence, members};
use crate::kernel::clock::{TICKS_PER_SECOND, now, ticks};
use crate::kernel::fs::{Dentry, FILE_TYPE, Inode, Name, REGULAR};
use crate::kernel::memory::{at_most, exchange, fetch_add, fetch_or, load};

/// In place of what a name was found to be, while it is held ahead of its lookup. With the first,
/// the keeper has been told to expect it missing.
const PRESUMED_MISSING: u64 = u64::MAX - 1;
const NOT_YET_SEEN: u64 = u64::MAX;

global! {
    /// Gives the aspects that were held before. `found` counts only the first time.
    pub fn add(; index: u32, key: u64, aspects: u64, found: u64) -> u64 {
        let Some(slot) = slot(index) else { return u64::MAX };
        let key = keys::held(key, slot.id);
        let is_new = KEYS.get(key).is_none()
            && fetch_add(&mut slot.keys, 1) < slot.quota
            && KEYS.add(key, &Held { aspects: 0, found, previous: 0 });
        let Some(held) = KEYS.get(key) else {
            doom(slot, Phase::Broken);
            return u64::MAX;
        };
        if is_new {
            held.previous = exchange(&mut slot.last_key, key);
        }
        if held.aspects & aspects == aspects {
            held.aspects
        } else {
            fetch_or(&mut held.aspects, aspects)
        }
    }
}

global! {
    /// Whether a change may have passed its hook, or the fence have gone up, before `key` was held.
    fn may_be_changing(; index: u32, key: u64) -> u32 {
        let Some(table) = table() else { return 0 };
        let stamp = load(&table.recent[at_most(keys::bucket(key), RECENT_CHANGES - 1)]);
        let span = RECENT_SECONDS * TICKS_PER_SECOND.load() as u32;
        u32::from(
            keys::is_recent(stamp, key, ticks(), span)
                || fence::is_up() && fence::holds_back(key, index) != 0,
        )
    }
}

global! {
    /// The view has looked a name up for the first time, or for the first time since it forgot it.
    /// `inode` is null if the name is missing.
    pub fn looked_up(; index: u32, dentry: u64, inode: u64) -> u32 {
        let child = Dentry::<false>(dentry);
        let inode = Inode::<false>(inode);
        let (directory, Some(slot)) = (child.parent().inode().lower(), slot(index)) else {
            return 0;
        };
        let lower = if inode.is_null() { Dentry(0) } else { inode.lower() };
        // A new directory hides the real one, and holds only what was made or moved there.
        if directory.is_null() {
            return 0;
        }
        let real = lower.inode();
        let directory_key = real_key(directory.0);
        let child = child.name();
        let name = name_key(directory_key, child.address, child.length);
        let object = if lower.is_null() { 0 } else { real_key(lower.0) };
        if name == 0 {
            return 0;
        }
        let found = if lower.is_null() { 0 } else { mix(object, real.generation().into()) };
        // The view goes by the rights that its own inode has taken over.
        let mut subject =
            Subject { child, found: inode.0, ..Subject::new(Kind::Unsure, directory.0, 0) };
        let is_new = add(index, name, aspect::NAME, found) == 0;
        let Some(held) = KEYS.get(keys::held(name, slot.id)) else { return 0 };
        if is_new || held.found >= PRESUMED_MISSING {
            let was_presumed = core::mem::replace(&mut held.found, found) == PRESUMED_MISSING;
            let is_unsure = !lower.is_null()
                && add(index, object, aspect::RIGHTS, 0) == 0
                && may_be_changing(index, object) != 0;
            let is_unsure = is_unsure || was_presumed;
            if is_unsure
                || may_be_changing(index, name) != 0
                || fence::is_up() && fence::holds_back(directory_key, index) != 0
            {
                notes::send(&mut subject, index);
            }
        } else if found != 0
            && held.found != found
            // Otherwise the transaction itself has moved it here.
            && (inode.upper().is_null() || state(slot).has_lost() || held.aspects & aspect::STIRRED != 0)
        {
            subject.kind = Kind::Replaced;
            notes::send(&mut subject, index);
            doom(slot, Phase::Broken);
        }
        0
    }
}

global! {
    /// The backstop for a name that turns out to be missing, which only a hint sees: holds it ahead
    /// of its lookup in a directory of the view. Unless that lookup `is_certain`, the view may know
    /// it.
    pub fn expect_lookup(name: &mut Name; index: u32, directory: u64, is_certain: u32) -> u32 {
        let lower = Inode::<false>(directory).lower();
        if lower.is_null() {
            return 0;
        }
        let key = name_key(real_key(lower.0), name.address, name.length);
        if key == 0 || add(index, key, aspect::NAME, NOT_YET_SEEN) == u64::MAX {
            return 0;
        }
        let Some(held) = slot(index).and_then(|slot| KEYS.get(keys::held(key, slot.id))) else {
            return 0;
        };
        if is_certain != 0 && held.found == NOT_YET_SEEN && may_be_changing(index, key) != 0 {
            held.found = PRESUMED_MISSING;
            notes::send(
                &mut Subject { child: *name, ..Subject::new(Kind::Presumed, lower.0, 0) },
                index,
            );
        }
        0
    }
}

global! {
    /// Holds the content of the real file behind `inode`. With [`aspect::OPENED`] its data is about
    /// to be read, and the caller waits while the keeper has yet to look at a file that it must
    /// watch.
    pub fn content(; index: u32, inode: u64, aspects: u64) -> u32 {
        let (lower, Some(slot)) = (Inode::<false>(inode).lower(), slot(index)) else { return PASS };
        if lower.is_null() {
            return PASS;
        }
        let key = real_key(lower.0);
        let error = fence::read(|| key, index);
        if error != PASS {
            return error;
        }
        let mut before = add(index, key, aspect::CONTENT | aspects, 0);
        let real = lower.inode();
        if before != u64::MAX && before & aspect::STIRRED != 0 {
            notes::send(&mut Subject { found: key, ..Subject::new(Kind::Listed, 0, 0) }, index);
        }
        if aspects & aspect::COPIED != 0
            && before & aspect::MAPPED != 0
            && real.pages().mappings() != 0
        {
            add(index, key, aspect::STALE_MAPPING, 0);
        }
        if aspects & !before & aspect::OPENED != 0
            && real.mode() & FILE_TYPE == REGULAR
            && (real.writers() as i32 > 0 || may_be_changing(index, key) != 0)
            && !members::is_own_stream(real)
        {
            let is_mapped = real.pages().writable_mappings() as i32 > 0;
            notes::ask(slot);
            before = add(index, key, aspect::WATCHED, 0) | aspect::WATCHED;
            notes::send(
                &mut Subject {
                    found: real.0,
                    ..Subject::new(Kind::Watch, lower.0, is_mapped.into())
                },
                index,
            );
        }
        if before & aspect::WATCHED == 0 || !notes::is_unanswered(slot) || state(slot).has_lost() {
            return PASS;
        }
        if now() < slot.asked_until {
            return fence::wait();
        }
        notes::send(&mut Subject::new(Kind::Unwatched, lower.0, 0), index);
        doom(slot, Phase::Doomed);
        PASS
    }
}

global! {
    /// A lock in the view meets none outside, so the keeper looks for those before it commits. It
    /// takes a package manager's lock outside too, and at once.
    pub fn lock(; index: u32, inode: u64, aspects: u64) -> u32 {
        let lower = Inode::<false>(inode).lower();
        if lower.is_null() {
            return PASS;
        }
        let key = real_key(lower.0);
        if held(index, key).is_some_and(|held| held.aspects & aspects != 0) {
            return PASS;
        }
        let is_exclusive = aspects == aspect::EXCLUSIVE_LOCK;
        let mut subject = Subject::new(Kind::PackageLock, lower.0, is_exclusive.into());
        let name = lower.name();
        if is_exclusive && (name.starts_with(b"lock") || name.starts_with(b".rpm")) {
            let error = members::consult(&mut subject, EAGAIN);
            if error != PASS {
                return error;
            }
        }
        if add(index, key, aspects, 0) & aspects == 0 {
            subject.kind = Kind::Lock;
            notes::send(&mut subject, index);
        }
        PASS
    }
}
