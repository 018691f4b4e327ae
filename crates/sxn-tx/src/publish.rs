//! Lets builds and watchers notice a commit. None of this is in the journal: it loses no data.

use std::collections::HashMap;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps, UTIME_OMIT, utimensat};
use rustix::time::{ClockId, clock_gettime};
use sxn_common::tx::aspect;

use crate::isolation::Claim;
use crate::journal::Steps;
use crate::layout::Layer;
use crate::node::{Cursor, Node};
use crate::plan::trace::{Trace, Written};

const NANOSECONDS: i64 = 1_000_000_000;

fn set_written(node: &Node, nanoseconds: i64) {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: nanoseconds / NANOSECONDS,
            tv_nsec: nanoseconds % NANOSECONDS,
        },
    };
    // It keeps the time at which it was written.
    _ = utimensat(CWD, node.link(), &times, AtFlags::empty());
}

/// An outsider that has looked at the old state may have built something from it, which must not be
/// newer than the new state. So such a file gets the time of the commit. So do all that were
/// written after it, in their order.
pub fn advance_times(parts: &[(&Layer, &Steps, &Trace)], claim: &Claim) {
    let was_seen = |written: &Written| {
        written.predecessor.is_some_and(|key| claim.aspects(key) & aspect::SEEN_OUTSIDE != 0)
    };
    let all = || parts.iter().flat_map(|(_, _, trace)| &trace.written);
    let first =
        all().filter(|one| one.time.is_some() && was_seen(one)).filter_map(|one| one.time).min();
    let is_moved = |time| first.is_some_and(|first| first <= time);
    let mut times: Vec<_> =
        all().filter_map(|one| one.time).filter(|time| is_moved(*time)).collect();
    times.sort_unstable();
    times.dedup();
    // No file that is written from now on gets an earlier time than this.
    let now = clock_gettime(ClockId::RealtimeCoarse);
    let now = now.tv_sec * NANOSECONDS + now.tv_nsec;
    for (layer, steps, trace) in parts {
        let mut real = Cursor::new(&layer.root);
        let mut stored = Cursor::new(&layer.store);
        let rewrites = steps.rewrite.iter();
        let data: HashMap<&Path, &Path> =
            rewrites.filter_map(|step| Some((&*step.path, step.data.as_deref()?))).collect();
        for written in &trace.written {
            let later = match written.time.map(|time| times.binary_search(&time)) {
                Some(Ok(rank)) => times.len() - 1 - rank,
                None if was_seen(written) => 0,
                _ => continue,
            };
            // By this a recovery knows that the time is the commit's own.
            if let Some(data) = data.get(&*written.path)
                && let Ok(Some(node)) = stored.find(data)
            {
                set_written(&node, now - later as i64);
            }
            if let Ok(Some(node)) = real.find(&written.path) {
                set_written(&node, now - later as i64);
            }
        }
    }
}

/// A rename brings these files, and many watchers wait for a file to be closed after writing.
pub fn close_arrivals(layer: &Layer, trace: &Trace) {
    let mut real = Cursor::new(&layer.root);
    for path in &trace.arrivals {
        if let Ok(Some(node)) = real.find(path)
            && node.is_file()
        {
            // They have heard of the rename at least.
            _ = node.open(OFlags::WRONLY | OFlags::NONBLOCK);
        }
    }
}
