//! Decides which commits can no longer be undone.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use nix::libc::TMPFS_MAGIC;
use rustix::fs::{StatVfs, statfs};
use serde::{Deserialize, Serialize};

use super::history::{Entry, History};

/// So many of one user's commits are known.
const COMMITS: usize = 1000;
/// A disk is low with less than a tenth free, unless that is more than this.
const AMPLE: u64 = 2 << 30;
const LOW_DISK: &str = "its old files were removed when the disk was low";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    pub days: u64,
    /// For each user.
    pub bytes: u64,
}

/// How many bytes a filesystem lacks to take `more` and not be low.
pub fn shortage(space: &StatVfs, more: u64) -> u64 {
    if space.f_files != 0 && space.f_favail < space.f_files / 20 {
        return u64::MAX;
    }
    // A tmpfs without a size has no blocks.
    if space.f_blocks == 0 {
        return 0;
    }
    let reserve = (space.f_blocks * space.f_frsize / 10).min(AMPLE);
    (reserve + more).saturating_sub(space.f_bavail * space.f_frsize)
}

/// Has a commit's old data on a filesystem that is low give way. Anyone can fill a small tmpfs, which
/// must not cost the commit its undo elsewhere.
pub fn give_way(history: &History, entry: &Entry, root: &Path) -> io::Result<()> {
    let is_memory = statfs(root).is_ok_and(|found| found.f_type == TMPFS_MAGIC);
    if is_memory && entry.kept.len() > 1 {
        history.drop_part(&entry.commit.id, root)
    } else {
        history.drop_undo(&entry.commit.id, LOW_DISK)
    }
}

/// How long ago each was committed, by the clock. None counts as older than an earlier one, which
/// corrects for a clock that was behind. A time in the future corrects nothing, or it would keep
/// all later commits from expiring.
fn ages(entries: &[Entry], now: Timestamp) -> Vec<SignedDuration> {
    let mut ages = Vec::new();
    let mut youngest = SignedDuration::MAX;
    for entry in entries {
        let age = now.duration_since(entry.commit.time).min(youngest);
        if !age.is_negative() {
            youngest = age;
        }
        ages.push(age);
    }
    ages
}

/// The entries that are past the limits. All are given with the oldest first. So that an undo of a
/// user's latest commit never takes an earlier one, none outlasts a later one of its owner's.
pub fn expired(entries: &[Entry], limits: Limits, now: Timestamp) -> Vec<&Entry> {
    let longest = SignedDuration::from_hours(24 * limits.days as i64);
    // How many entries each user has, how many bytes, and whether one has expired.
    let mut accounts = HashMap::<u32, (usize, u64, bool)>::new();
    let mut expired = Vec::new();
    for (entry, age) in entries.iter().zip(ages(entries, now)).rev() {
        let (count, bytes, is_over) = accounts.entry(entry.commit.uid).or_default();
        *count += 1;
        *bytes += entry.commit.kept_bytes + entry.listed;
        *is_over |= age >= longest || *count > COMMITS || *count > 1 && *bytes > limits.bytes;
        if *is_over {
            expired.push(entry);
        }
    }
    expired
}

/// The oldest entries whose old data on a filesystem comes to `bytes`, or else all that have any.
pub fn to_free<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    root: &Path,
    mut bytes: u64,
) -> Vec<&'a Entry> {
    let mut chosen = Vec::new();
    for entry in entries.filter(|entry| entry.kept_on(root) != 0) {
        if bytes == 0 {
            break;
        }
        bytes = bytes.saturating_sub(entry.kept_on(root));
        chosen.push(entry);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use sxn_api::tx::Commit;

    use super::*;

    const DAY: i64 = 86_400;

    #[test]
    fn a_time_that_is_out_of_order_expires_with_its_neighbours() {
        let expired_days = |days: &[i64]| -> Vec<i64> {
            let entry = |day: &i64| {
                let time = Timestamp::from_second(day * DAY).unwrap();
                Entry { commit: Commit { time, ..Commit::default() }, ..Entry::default() }
            };
            let entries: Vec<_> = days.iter().map(entry).collect();
            let now = Timestamp::from_second(100 * DAY).unwrap();
            let expired = expired(&entries, Limits { days: 7, bytes: 100 }, now);
            expired.iter().map(|entry| entry.commit.time.as_second() / DAY).collect()
        };
        assert_eq!(expired_days(&[90, 98, 0, 99]), [90]);
        assert_eq!(expired_days(&[5000, 90, 99]), [90, 5000]);
    }

    proptest! {
        #[test]
        fn each_user_keeps_the_latest_that_fit(commits in vec((0..2u32, 0..60u64), 0..12)) {
            let entry = |(day, (uid, kept_bytes)): (i64, (u32, u64))| {
                let time = Timestamp::from_second(day * DAY).unwrap();
                Entry { commit: Commit { uid, kept_bytes, time, ..Commit::default() }, ..Entry::default() }
            };
            let entries: Vec<_> = (0..).zip(commits).map(entry).collect();
            let now = Timestamp::from_second(12 * DAY).unwrap();
            let expired = expired(&entries, Limits { days: 9, bytes: 100 }, now);
            for entry in &entries {
                let Commit { uid, time, .. } = entry.commit;
                let later = entries.iter().map(|one| &one.commit);
                let later = later.filter(|one| one.uid == uid && one.time >= time);
                let fits = later.map(|one| one.kept_bytes).sum::<u64>() <= 100;
                prop_assert_eq!(!expired.contains(&entry), fits && time.as_second() > 3 * DAY);
            }
        }
    }
}
