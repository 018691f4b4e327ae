//! Tells which object a file is, by its SHA-256, when it is mapped as code.

use sxn_common::calls::rows::{self, needs};
use sxn_common::calls::{self, NameHasher, Rule, Voucher, origin};
use sxn_common::control::{Counter, Word};
use sxn_common::hash::mix;
use sxn_common::limits::{BINDINGS, KNOWN_FILES, TEXT_BYTES};
use sxn_common::verdict::Action;

use super::scratch::{self, Scratch};
use super::state::{CALL_TASKS_V1, Identity, Process, Thread, exists};
use super::updates;
use crate::control::{self, SEED};
use crate::kernel::code::EXECUTABLE;
use crate::kernel::fs::{File, Inode};
use crate::kernel::magic;
use crate::kernel::maps::{Array, Cache};
use crate::kernel::memory::at_most;
use crate::kernel::program::{ALLOW, REFUSE, repeat};
use crate::kernel::task::Task;

map! {
    static FILES_V2: Cache<u64, Known, KNOWN_FILES>;
}

map! {
    /// The objects that the daemon has hashed, for a kernel that gives no digests. They have a map
    /// of their own, so that no other file pushes one out. A key holds the file's change time.
    static VOUCHED_V1: Cache<u64, u64, KNOWN_FILES>;
}

map! {
    static VOUCHER_V1: Array<Voucher, 1>;
}

/// Of the nanoseconds of a change time. Later kernels set the top bit when somebody reads that
/// time.
const FRACTION_BITS: u32 = u32::MAX >> 1;

/// In place of a change time, when the digest may be another inode's. The inode of an area may lie
/// under the overlay whose file was hashed, and have changed without the overlay's knowing.
pub const NOT_HASHED: u64 = 0;

#[derive(Clone, Copy)]
#[repr(C)]
struct Known {
    /// A hash of the change time, which no user can set, or [`NOT_HASHED`]. While it holds, the
    /// digest does.
    changed: u64,
    /// A hash of the size and the time of the last write. A file that is still mapped when an
    /// update unlinks it keeps these.
    written: u64,
    identity: Identity,
}

impl Known {
    #[inline(always)]
    fn new(changed: u64, written: u64, identity: Identity) -> Self {
        Self { changed, written, identity }
    }
}

global! {
    fn key(; inode: u64) -> u64 {
        Inode::<false>(inode).hash(SEED.load())
    }
}

global! {
    fn changed(; inode: u64) -> u64 {
        let inode = Inode::<false>(inode);
        mix(
            mix(written(inode.0), inode.changed()),
            (inode.changed_fraction() & FRACTION_BITS).into(),
        )
    }
}

global! {
    /// Seeded, or a file's owner could choose a time that cancels the next change time.
    fn written(; inode: u64) -> u64 {
        let inode = Inode::<false>(inode);
        mix(mix(mix(SEED.load(), inode.size()), inode.modified()), inode.modified_fraction().into())
    }
}

/// What a file was when it was last mapped, if it has not been written since.
#[inline(always)]
pub fn recall(inode: Inode) -> Option<Identity> {
    let written = written(inode.0);
    FILES_V2.get(key(inode.0)).filter(|known| known.written == written).map(|known| known.identity)
}

global! {
    /// Keeps an identity for `inode`, as it was at `changed`.
    ///
    /// A user's own mounts can give any file any name, so only the daemon's word for that is kept.
    pub fn remember(
        process: &mut Process;
        inode: u64,
        changed: u64,
        object: u64,
        name: u64
    ) -> u32 {
        let key = key(inode);
        let written = written(inode);
        let nothing = Known::new(NOT_HASHED, 0, Identity { object: 0, name: 0 });
        let old = FILES_V2.get(key).map_or(nothing, |known| *known);
        let name = if process.prover != 0 { name } else { old.identity.name };
        let changed = if changed == NOT_HASHED && old.identity.object == object {
            old.changed
        } else {
            changed
        };
        let differs = (old.changed ^ changed) | (old.written ^ written);
        let differs = differs | (old.identity.object ^ object) | (old.identity.name ^ name);
        if differs != 0 && Inode::<false>(inode).writers() as i32 <= 0 {
            FILES_V2.set(key, &Known::new(changed, written, Identity { object, name }));
        }
        0
    }
}

#[inline(always)]
pub fn is_stale(profile: u64, identity: Identity) -> bool {
    exists(rows::name(profile, identity.name)) && !exists(rows::build(profile, identity.object))
}

global! {
    /// A bit for each slot that this file makes stale.
    fn stale_slots(process: &mut Process; object: u64, name: u64) -> u32 {
        let mut slots = 0;
        for slot in 0..process.count.min(BINDINGS as u32) {
            slots |= stale_slot(process, slot, object, name);
        }
        slots
    }
}

global! {
    fn stale_slot(process: &mut Process; slot: u32, object: u64, name: u64) -> u32 {
        u32::from(is_stale(process.binding(slot).profile, Identity { object, name })) << (slot % 8)
    }
}

#[inline(always)]
fn object_under(key: u64, changed: u64) -> Option<u64> {
    let known = FILES_V2.get(key).filter(|known| known.changed == changed)?;
    Some(known.identity.object).filter(|object| object & origin::OBJECT != 0)
}

/// Whether some profile has a build of this size.
#[inline(always)]
fn needs_digest(inode: Inode) -> bool {
    exists(rows::size(SEED.load(), inode.size()))
}

/// Leaves a new digest under a key of its own for [`identify`], since not every file may be
/// remembered. The key is the same for both sets of programs that run during an upgrade.
#[inline(always)]
fn hash_if_unknown(file: File<true>, inode: Inode) {
    let key = key(inode.0);
    // There a write through a shared mapping can leave the change time as it was.
    let is_on_tmpfs = inode.filesystem().magic() == magic::TMPFS;
    if !is_on_tmpfs && object_under(key, changed(inode.0)).is_some() || !needs_digest(inode) {
        return;
    }
    // A new link or mode moves the change time too.
    for _ in 0..2 {
        let before = changed(inode.0);
        let object = match file.sha256() {
            Some(digest) => calls::object(SEED.load(), digest),
            None => vouched_object(inode.0, mix(key, before)),
        };
        if object == 0 {
            FILES_V2.remove(mix(key, before));
            FILES_V2.remove(key);
            return control::count(Counter::NoDigest);
        }
        if changed(inode.0) == before {
            let identity = Identity { object, name: 0 };
            FILES_V2.set(mix(key, before), &Known::new(before, 0, identity));
            return;
        }
    }
}

global! {
    /// What the daemon has found a file to be, or zero. It tells by mapping the file.
    fn vouched_object(; inode: u64, version: u64) -> u64 {
        let inode = Inode::<false>(inode);
        let time =
            inode.changed() * 1_000_000_000 + u64::from(inode.changed_fraction() & FRACTION_BITS);
        if let Some(voucher) = VOUCHER_V1.get(0)
            && voucher.thread == u64::from(Task::current_untyped().tid())
            && voucher.changed == time
        {
            VOUCHED_V1.set(version, &{ voucher.object });
        }
        VOUCHED_V1.get(version).map_or(0, |object| *object)
    }
}

/// A new digest comes first, since on tmpfs the remembered one may be out of date.
#[inline(always)]
fn identify(inode: Inode, changed: u64) -> Option<u64> {
    let key = key(inode.0);
    object_under(mix(key, changed), changed).or_else(|| object_under(key, changed))
}

global! {
    /// The hash of the name of the scratch's path.
    fn name_of(scratch: &mut Scratch;) -> u64 {
        scratch.name = NameHasher::new(SEED.load());
        let length = scratch.load_path();
        let inner = &mut *scratch;
        repeat(length, move |index| {
            inner.name.add(inner.path_bytes[at_most(index, TEXT_BYTES - 1)]);
            true
        });
        scratch.name.finish()
    }
}

program! {
    /// Hashing sleeps, and a program that may sleep cannot get at its process's storage. So this
    /// one runs just before the next. Nor may it make storage for the thread: that can sleep too,
    /// and on 6.1 every other task on the CPU would find none meanwhile.
    lsm.s sha256_mmap_file(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let task = Task::current();
        if arguments.get::<2>() & EXECUTABLE != 0 && !file.is_null() && CALL_TASKS_V1.passes(task.leader()) {
            hash_if_unknown(file, file.inode().untyped());
        }
        ALLOW
    }
}

program! {
    lsm lsm_mmap_file(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let task = Task::current();
        if arguments.get::<2>() & EXECUTABLE == 0 || file.is_null() {
            return ALLOW;
        }
        let Some(process) = Process::current() else { return ALLOW };
        if process.needs & needs::SITES == 0 && process.prover == 0 {
            return ALLOW;
        }
        let (Some(scratch), Some(thread)) = (scratch::CALL_CASES.make(task), Thread::needed(task)) else {
            return REFUSE;
        };
        let place = file.place();
        let inode = file.inode().untyped();
        let changed = changed(inode.0);
        let object = match identify(inode, changed) {
            Some(object) => object,
            // During an upgrade this set may run before its own hashing does. The other then
            // judges.
            None if process.prover == 0 && !control::holds(Word::Judge) && needs_digest(inode) => {
                return ALLOW;
            }
            None => origin::OTHER_FILE,
        };
        scratch::name_path(scratch, place.dentry.0, place.mount.0);
        let name = name_of(scratch);
        remember(process, inode.0, changed, object, name);
        thread.arm(process).mapping = Identity { object, name };
        let mut stale = stale_slots(process, object, name);
        if updates::is_roots(file.untyped().0) != 0 {
            let updated = updates::updated_slots(process, object, name);
            stale |= updated | updated << BINDINGS;
        }
        if stale == 0 || scratch::reopen(process, scratch, stale) == 0 {
            return ALLOW;
        }
        // An exec is past the point at which it could fail.
        let is_program = file.untyped() == task.untyped().memory().program();
        grow_stale(process, scratch, stale, if is_program { Action::Kill } else { Action::Deny } as u32) as i32
    }
}

global! {
    fn make_stale(process: &mut Process; slot: u32, is_updated: u32) -> u32 {
        let binding = process.binding(slot);
        binding.needs |= needs::STALE;
        if is_updated != 0 {
            binding.needs = binding.needs & !needs::PRESUMED | needs::UPDATED;
            let policy = binding.policy;
            process.survey.add(policy);
        }
        0
    }
}

global! {
    /// Stops checking the sites of the bindings in `slots`, and reports that. The next bits are
    /// for those that run an update. Where `on_stale` refuses, the action is `refusal`. Gives
    /// whether to refuse.
    pub fn grow_stale(
        process: &mut Process,
        scratch: &mut Scratch;
        slots: u32,
        refusal: u32
    ) -> u32 {
        scratch::begin(scratch);
        for slot in 0..BINDINGS as u32 {
            if slots >> slot & 1 != 0 {
                let binding = *process.binding(slot);
                let denies = binding.needs & needs::STALE_DENIES != 0;
                let action = if denies { refusal } else { Action::Audit as u32 };
                scratch::add_finding_of(scratch, Rule::Stale as u32, binding.policy, action);
            }
        }
        let refuses = scratch.verdict.refuses();
        for slot in 0..BINDINGS as u32 {
            if slots >> slot & 1 != 0 && !refuses {
                make_stale(process, slot, slots >> BINDINGS >> slot & 1);
            }
        }
        if refuses || control::holds(Word::Judge) {
            scratch::close(scratch);
        }
        refuses.into()
    }
}
