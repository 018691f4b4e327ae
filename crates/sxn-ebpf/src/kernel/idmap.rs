//! Owners as an idmapped mount or a user namespace shows them.

use sxn_common::NO_USER;
use sxn_common::layout::Field;

use super::fs::Mount;
use super::memory::{has, offset, probe, read};

const INLINE_EXTENTS: u32 = 5;
const EXTENT_BYTES: u64 = 12;
/// What the kernel shows for an id that has no mapping.
const OVERFLOW_ID: u32 = 65534;

/// The addresses of two `uid_gid_map`s; zero when ids stay as they are.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IdMap {
    uids: u64,
    gids: u64,
}

impl IdMap {
    #[inline(always)]
    pub fn of(mount: Mount) -> Self {
        let mut map = read::<u64, false>(mount.0, Field::MountIdMap);
        let mut uids = map + offset(Field::MountIdMapUids);
        let mut gids = map + offset(Field::MountIdMapGids);
        if has(Field::MountIdMapOwner) {
            map = read::<u64, false>(map, Field::MountIdMapOwner);
            uids = map + offset(Field::NamespaceUids);
            gids = map + offset(Field::NamespaceGids);
        }
        // An ordinary mount has an empty map, or the initial namespace's, which spans every id.
        let whole = probe::<u32>(uids + offset(Field::IdMapInline) + 8) == u32::MAX;
        let empty = || read::<u32, false>(uids, Field::IdMapCount) == 0;
        // On 6.1 it has the namespace in which its filesystem was mounted.
        if whole || empty() || map == mount.filesystem().namespace() {
            return Self { uids: 0, gids: 0 };
        }
        Self { uids, gids }
    }

    #[inline(always)]
    pub fn uid(self, uid: u32) -> u32 {
        map_id(self.uids, uid, OVERFLOW_ID)
    }

    #[inline(always)]
    pub fn gid(self, gid: u32) -> u32 {
        map_id(self.gids, gid, OVERFLOW_ID)
    }
}

/// The user who is root in a user namespace.
#[inline(always)]
pub fn root_of(namespace: u64) -> u32 {
    map_id(namespace + offset(Field::NamespaceUids), 0, NO_USER)
}

global! {
    fn map_id(; map: u64, id: u32, unmapped: u32) -> u32 {
        if map == 0 {
            return id;
        }
        let count = read::<u32, false>(map, Field::IdMapCount);
        let mut at = map + offset(Field::IdMapInline);
        let mut candidates = count;
        if count > INLINE_EXTENTS {
            // Longer maps are sorted, and hold at most 340 extents.
            at = read::<u64, false>(map, Field::IdMapSorted);
            let end = at + EXTENT_BYTES * u64::from(count);
            for power in (0..9).rev() {
                let further = at + (EXTENT_BYTES << power);
                if further < end && probe::<u32>(further) <= id {
                    at = further;
                }
            }
            candidates = 1;
        }
        for index in 0..candidates.min(INLINE_EXTENTS) {
            let [first, lower_first, length]: [u32; 3] =
                probe(at + EXTENT_BYTES * u64::from(index));
            if id.wrapping_sub(first) < length {
                return lower_first.wrapping_add(id.wrapping_sub(first));
            }
        }
        unmapped
    }
}
