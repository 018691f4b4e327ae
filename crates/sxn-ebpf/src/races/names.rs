//! Drives the name memory of `sxn_common::races::names`.

use sxn_common::budget::account;
use sxn_common::control::Counter;
use sxn_common::hash::mix;
use sxn_common::limits::{NAME_BUCKETS, NAME_BYTES, NAME_WAYS};
use sxn_common::races::names::{self, Bucket, Census, Change, Visit, step};

use crate::control::{self, SEED};
use crate::kernel::clock::{TICKS_PER_SECOND, ticks};
use crate::kernel::fs::{FILE_TYPE, Inode, LINK, Name};
use crate::kernel::maps::Array;
use crate::kernel::memory::{at_most, compare_and_swap, copy_bytes, opaque};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

map! {
    /// In an upgrade that changes its layout, each set has its own, and the looks of the one that
    /// is not in charge clear nothing. While both run, that one may refuse a name that was rightly
    /// checked again.
    static NAMES_V1: Array<Bucket, NAME_BUCKETS>;
}

/// The key of `name` in `directory`.
#[inline(always)]
pub fn key<const TYPED: bool>(directory: Inode<TYPED>, name: Name) -> u64 {
    hash_name(directory.hash(SEED.load()), name.address, name.length)
}

/// A hash of a name's length and ends, which is never zero. It takes no loop.
#[inline(always)]
pub fn hash(name: Name) -> u64 {
    let start = hash_chunk(SEED.load() ^ u64::from(name.length), name.address, name.length);
    let skipped = name.length.saturating_sub(CHUNK);
    hash_chunk(start, name.address + u64::from(skipped), name.length - skipped) | 1 << 63
}

/// A hash of a text's length, and of its first [`NAME_BYTES`].
#[inline(always)]
pub fn hash_text(text: Name) -> u64 {
    hash_name(SEED.load() ^ u64::from(text.length), text.address, text.length)
}

/// The `sight` of an entry for this object.
#[inline(always)]
pub fn sight_of<const TYPED: bool>(inode: Inode<TYPED>) -> u32 {
    names::CHECKED | names::object(inode.hash(SEED.load()), inode.mode() & FILE_TYPE == LINK)
}

const CHUNK: u32 = 24;
const ALL_WAYS: u64 = (1 << NAME_WAYS) - 1;
const CLAIM_ATTEMPTS: u64 = 4;

global! {
    /// Not [`Name::hash`], which takes a loop and a copy for each eight bytes: this runs at every
    /// open in `/tmp`.
    fn hash_name(; directory: u64, address: u64, length: u32) -> u64 {
        let mut hash = hash_chunk(directory, address, length);
        if length > CHUNK {
            let chunks = (length.min(NAME_BYTES as u32) - 1) / CHUNK;
            repeat(chunks, |index| {
                let done = (index + 1) * CHUNK;
                hash = hash_chunk(hash, address + u64::from(done), length - done);
                true
            });
        }
        hash
    }
}

global! {
    fn hash_chunk(; state: u64, address: u64, length: u32) -> u64 {
        let mut words = [0u64; CHUNK as usize / 8];
        copy_bytes(&mut words, length, address);
        words.into_iter().fold(state, mix)
    }
}

#[inline(always)]
fn bucket(visit: &Visit) -> Option<&'static mut Bucket> {
    NAMES_V1.get(visit.key as u32 % NAME_BUCKETS as u32)
}

/// Zero for init: all services descend from it, and do not count as one another.
#[inline(always)]
fn identity(leader: Task<true>) -> u32 {
    let pid = leader.pid();
    if pid <= 1 { 0 } else { names::process(pid, leader.start_time()) }
}

global! {
    /// Says who the current process is, once per visit and only when that matters.
    fn introduce(visit: &mut Visit;) -> u32 {
        let leader = Task::current().distrusted().leader();
        let own = Task::current().distrusted().own();
        let principal = own.principal();
        visit.own.user = if visit.step == step::PLACE {
            Task::current_untyped().acting().author()
        } else {
            principal
        };
        visit.own.account = account(visit.own.user, own.namespace().level() != 0);
        visit.own.process = names::process(leader.pid(), leader.start_time());
        visit.setuid = own.uid() ^ principal;
        let parent = leader.parent().leader();
        visit.own.parent = if parent.own().principal() == principal { identity(parent) } else { 0 };
        visit.now = ticks();
        visit.ticks_per_second = TICKS_PER_SECOND.load() as u32;
        0
    }
}

global! {
    fn introduce_ancestors(visit: &mut Visit;) -> u32 {
        let mut leader = Task::current().distrusted().leader();
        for ancestor in &mut visit.ancestors {
            leader = leader.parent().leader();
            *ancestor = identity(leader);
        }
        0
    }
}

global! {
    /// A bit for each way that has the tag.
    fn ways_with(bucket: &mut Bucket; tag: u32) -> u32 {
        let mut ways = 0;
        for (way, head) in bucket.heads.iter().enumerate() {
            if (*head >> 32) as u32 == tag {
                // A jump costs a way without the tag less than the arithmetic would.
                ways = opaque(ways) | 1 << way;
            }
        }
        ways as u32
    }
}

global! {
    /// Lets `visit` meet every entry for its name.
    pub fn consult(visit: &mut Visit;) -> u32 {
        let Some(bucket) = bucket(visit) else { return 0 };
        let mut ways = u64::from(ways_with(bucket, visit.tag())) & ALL_WAYS;
        let mut way = 0;
        // Linux 7.3 would analyse `meet` again for each call in an unrolled loop.
        while ways != 0 {
            if ways & 1 != 0 {
                meet(visit, way);
            }
            ways = opaque(ways >> 1);
            way += 1;
        }
        0
    }
}

global! {
    fn meet(visit: &mut Visit; way: u32) -> u32 {
        if visit.known == 0 {
            visit.known = 1;
            introduce(visit);
            if visit.step != step::MISS && visit.step < step::LOOK {
                introduce_ancestors(visit);
            }
        }
        let Some(bucket) = bucket(visit) else { return 0 };
        let way = at_most(way, NAME_WAYS - 1);
        let head = bucket.heads[way];
        if (head >> 32) as u32 != visit.tag() {
            return 0;
        }
        let new = match visit.meet(&mut bucket.entries[way], head as u32) {
            Change::Keep => return 0,
            Change::Refresh => visit.head(),
            Change::Forget => 0,
        };
        u32::from(compare_and_swap(&mut bucket.heads[way], head, new))
    }
}

global! {
    /// Adds the visit's own entry after [`consult`], unless it is there already.
    pub fn remember(visit: &mut Visit;) -> u32 {
        if visit.remembered != 0 {
            return 0;
        }
        if visit.known == 0 {
            introduce(visit);
        }
        for _ in 0..opaque(CLAIM_ATTEMPTS) {
            if claim(visit) != 0 {
                return 0;
            }
        }
        control::count(Counter::NameContention);
        0
    }
}

global! {
    /// Gives zero when another CPU took the chosen way first.
    fn claim(visit: &mut Visit;) -> u32 {
        let Some(bucket) = bucket(visit) else { return 0 };
        let mut way = free_way(bucket);
        let mut old = 0;
        if way >= NAME_WAYS as u32 {
            let loser = Census(choose_loser(visit, bucket));
            way = loser.oldest_way() as u32;
            old = bucket.heads[at_most(way, NAME_WAYS - 1)];
            if names::age(visit.now, old as u32) != loser.oldest_age() {
                return 0;
            }
        }
        let way = at_most(way, NAME_WAYS - 1);
        let won = compare_and_swap(&mut bucket.heads[way], old, visit.head());
        if won {
            bucket.entries[way] = visit.own;
        }
        won.into()
    }
}

global! {
    fn free_way(bucket: &mut Bucket;) -> u32 {
        bucket.heads.iter().position(|head| *head == 0).unwrap_or(NAME_WAYS) as u32
    }
}

global! {
    fn choose_loser(visit: &mut Visit, bucket: &mut Bucket;) -> u64 {
        let census = |bucket: &mut Bucket, account, process| {
            Census(take_census(bucket, account, process, visit.now))
        };
        bucket.loser(&visit.own, census).0
    }
}

global! {
    fn take_census(bucket: &mut Bucket; account: u32, process: u32, now: u32) -> u64 {
        bucket.census(account, process, now).0
    }
}

global! {
    /// Remembers that the current process saw a name missing.
    pub fn note_missing(; key: u64) -> u32 {
        let mut visit = Visit::new(key, step::MISS, names::MISSING, sxn_common::NO_USER);
        consult(&mut visit);
        remember(&mut visit)
    }
}

global! {
    /// The current process puts an object at a name; `borrowed` if it is somebody else's.
    pub fn place(; key: u64, borrowed: u32) -> u32 {
        let mut visit = Visit::new(key, step::PLACE, names::PLACING, sxn_common::NO_USER);
        consult(&mut visit);
        // A probe that runs at this very moment is not in the memory yet, so it gets a note.
        if borrowed != 0 { remember(&mut visit) } else { 0 }
    }
}

global! {
    /// Remembers that the current process is about to look a name up.
    pub fn note_looking(; key: u64) -> u32 {
        let mut visit = Visit::new(key, step::LOOK, names::LOOKING, sxn_common::NO_USER);
        consult(&mut visit);
        remember(&mut visit)
    }
}

global! {
    pub fn forget_looking(; key: u64) -> u32 {
        consult(&mut Visit::new(key, step::END_LOOK, names::LOOKING, sxn_common::NO_USER))
    }
}
