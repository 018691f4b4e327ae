//! Follows a thread that resolves a foreign link itself, as `realpath` does.
//!
//! The kernel never learns where such a link leads. But the program reads the link's text, and then
//! looks at each of its names in turn, or at the whole text. It goes on with the names that followed
//! the link in its path. The place that it comes to is remembered as [`resolved`].
//!
//! A backup reads a link too, but then goes on to the next entry.

use sxn_common::hash::mix;
use sxn_common::limits::RESOLVED_SECONDS;
use sxn_common::races::charge::Charge;
use sxn_common::races::path_text::Extent;
use sxn_common::races::{Route, Rule};

use super::indirect::{Spot, ending, step_out_by};
use super::mark::Clue;
use super::path_text::{PathText, find_shape};
use super::resolved::{self, Target};
use super::walks::Walker;
use super::{held, names};
use crate::control::SEED;
use crate::kernel::clock::monotonic;
use crate::kernel::fs::{Filename, Inode, Place};
use crate::kernel::idmap::IdMap;
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::at_most;
use crate::kernel::task::Task;

const SECOND: u64 = 1_000_000_000;
/// From the reading of a link to the look at where it leads.
const LONGEST_RESOLUTION: u64 = 10 * SECOND;
/// Links within links whose last names are awaited at once.
const AWAITED: usize = 4;

map! {
    static RESOLUTIONS: TaskStorage<Resolution>;
}

/// The last name of a link's text.
#[derive(Clone, Copy)]
#[repr(C)]
struct Awaited {
    /// Its hash, or zero.
    name: u64,
    /// How often `..` follows it.
    ups: u32,
    /// Set if the text can come to that name more than once.
    may_repeat: u32,
}

#[repr(C)]
struct Resolution {
    /// Zero while none is under way.
    until: u64,
    tag: u64,
    /// The first foreign link, and the latest of another user's.
    targets: [Target; 2],
    /// Where the last look has led.
    spot: Spot,
    /// The directory of the latest link, the one from which its text starts, and the hash of the
    /// text's first name.
    link_directory: Inode,
    start: Inode,
    first_name: u64,
    /// Its hash, its length, and whether it is absolute.
    text: u64,
    text_length: u32,
    is_absolute: u32,
    awaited: [Awaited; AWAITED],
    /// Set if the last look was at a name on the way of a link's text.
    is_on_the_way: u32,
    /// Set if it was at, or beneath, where a link leads.
    has_arrived: u32,
    /// Since the latest link.
    looks: u32,
    /// Set once the thread has done what no backup would.
    is_sure: u32,
    /// Set if the path that the thread has built so far starts at the root.
    is_result_absolute: u32,
}

#[inline(always)]
fn under_way(task: Task<true>) -> Option<&'static mut Resolution> {
    if !held::may_have_state(task.distrusted()) {
        return None;
    }
    RESOLUTIONS.of(task).filter(|resolution| resolution.until != 0)
}

#[inline(always)]
pub fn is_under_way(task: Task<true>) -> bool {
    under_way(task).is_some()
}

global! {
    /// The thread is about to read a suspect's link.
    pub fn begin_resolution(link: &mut Clue;) -> u32 {
        // That lets the thread's walks through to this module.
        if Walker::needed().is_none() {
            return 0;
        }
        let Some(resolution) = RESOLUTIONS.make(Task::current()) else { return 0 };
        let now = monotonic();
        let identity = link.place.dentry.inode().hash(SEED.load());
        let goes_on = now < resolution.until
            && resolution.has_arrived | resolution.is_on_the_way != 0;
        if !goes_on {
            resolution.tag = now << 1;
            resolution.awaited = [Awaited { name: 0, ups: 0, may_repeat: 0 }; AWAITED];
            resolution.targets[1].link.uid = 0;
            resolution.is_sure = 0;
        }
        let is_first = !goes_on || resolution.targets[0].link.uid == link.uid;
        let target = &mut resolution.targets[at_most((!is_first).into(), 1)];
        target.link = *link;
        target.identity = identity;
        resolved::find_tree(target);
        resolution.until = now + LONGEST_RESOLUTION;
        resolution.spot = Spot::of(link.place);
        resolution.is_on_the_way = 1;
        0
    }
}

#[inline(always)]
fn awaits_a_winding_text(resolution: &Resolution) -> bool {
    resolution.awaited.iter().fold(0, |winds, awaited| winds | awaited.may_repeat) != 0
}

global! {
    /// The link at the last look has been read into the thread's memory.
    pub fn read_link(; link: u64, buffer: u64, length: u32) -> u32 {
        let Some(resolution) = under_way(Task::current()) else { return 0 };
        let is_met = resolution.has_arrived | resolution.is_on_the_way != 0;
        if !is_met || resolution.spot.object != Inode(link) {
            return 0;
        }
        let Some(text) = PathText::room() else { return 0 };
        text.read_users_bytes(buffer, length);
        find_shape(text);
        resolution.link_directory = resolution.spot.directory.dentry.inode();
        resolution.has_arrived = 0;
        resolution.is_on_the_way = 0;
        resolution.looks = 0;
        resolution.is_result_absolute = text.shape.is_absolute;
        if text.shape.is_absolute != 0 {
            resolution.spot.object = Task::current_untyped().root().dentry().inode();
            resolution.spot.name = 0;
        } else {
            step_out_by(&mut resolution.spot, text.shape.leading_ups + 1);
        }
        if text.shape.names == 0 {
            resolution.has_arrived = 1;
            // A text such as `..` needs no look, so only a program's name shows a resolver. The
            // root would cover everything, so only what is resolved beneath it counts.
            let task = Task::current_untyped();
            let is_resolver = task.is_named(b"readlink") || task.is_named(b"realpath");
            return if is_resolver && resolution.spot.name != 0 { arrive(resolution) } else { 0 };
        }
        await_text(resolution, text);
        if Task::current_untyped().is_named(b"readlink") {
            remember_by_names(resolution, text);
        }
        0
    }
}

global! {
    fn await_text(resolution: &mut Resolution, text: &mut PathText;) -> u32 {
        resolution.start = resolution.spot.object;
        resolution.first_name = names::hash(text.name(text.shape.first));
        resolution.text = text.hash();
        resolution.text_length = text.length;
        resolution.is_absolute = text.shape.is_absolute;
        let name = names::hash(text.name(text.shape.last));
        let free = resolution.awaited.iter().position(|awaited| awaited.name == 0);
        let index = at_most(free.unwrap_or(AWAITED) as u32, AWAITED - 1);
        resolution.awaited[index] =
            Awaited { name, ups: text.shape.trailing_ups, may_repeat: text.shape.winds };
        0
    }
}

global! {
    /// Without `-f`, `readlink` hands the text to its script and looks at nothing. The last two
    /// names of the text then have to stand for where it leads.
    fn remember_by_names(resolution: &mut Resolution, text: &mut PathText;) -> u32 {
        let shape = text.shape;
        let directory = if shape.previous.length != 0 {
            names::hash(text.name(shape.previous))
        } else {
            resolution.spot.name
        };
        let name = names::hash(text.name(shape.last));
        remember_result(resolution, mix(directory, name), name, 0)
    }
}

global! {
    /// One more than how often `..` follows the name, if it is awaited, and else zero.
    fn take_awaited(resolution: &mut Resolution; name: u64) -> u32 {
        for awaited in resolution.awaited.iter_mut().rev() {
            if awaited.name == name && name != 0 {
                if awaited.may_repeat == 0 {
                    awaited.name = 0;
                }
                return awaited.ups + 1;
            }
        }
        0
    }
}

global! {
    /// A walk along `filename` has ended at `spot`, in one of the ways of [`ending`].
    pub fn note_look(spot: &mut Spot; how: u32, filename: u64, is_absolute: u32) -> u32 {
        let Some(resolution) = under_way(Task::current()) else { return 0 };
        if monotonic() >= resolution.until {
            resolution.until = 0;
            return 0;
        }
        let is_same = !spot.object.is_null() && spot.object == resolution.spot.object;
        if !is_same {
            resolution.is_result_absolute = is_absolute;
            let names_text = if resolution.looks == 0 { is_text(resolution, filename) } else { 0 };
            take_look(resolution, spot, how, names_text);
        }
        if how == ending::USED {
            resolution.until = 0;
        }
        0
    }
}

global! {
    /// Whether a path is the latest link's text, after its directory if that is relative.
    fn is_text(resolution: &mut Resolution; filename: u64) -> u32 {
        let Some(path) = PathText::room() else { return 0 };
        path.read_string(Filename::<false>(filename).text());
        let Some(start) = path.length.checked_sub(resolution.text_length) else { return 0 };
        let end = path.name(Extent { start, length: resolution.text_length });
        u32::from((start == 0 || resolution.is_absolute == 0) && names::hash_text(end) == resolution.text)
    }
}

global! {
    /// Sets [`Resolution::is_on_the_way`] and [`Resolution::is_sure`] for a look at `spot`.
    fn weigh_look(resolution: &mut Resolution, spot: &mut Spot; how: u32, names_text: u32) -> u32 {
        let directory = spot.directory.dentry.inode();
        let is_first = resolution.looks == 0;
        let was_on_the_way = resolution.is_on_the_way | resolution.has_arrived != 0;
        let descends = was_on_the_way && directory == resolution.spot.object;
        let starts = is_first && directory == resolution.start && spot.name == resolution.first_name;
        let goes_on = descends || was_on_the_way && awaits_a_winding_text(resolution);
        let is_on_the_way = starts || goes_on || names_text != 0;
        // PHP looks at a link's target once, as a backup might, and then opens it.
        let is_resolvers = Task::current().in_readlink_call()
            || is_first && how == ending::USED
            || Task::current_untyped().is_named(b"php");
        resolution.is_on_the_way = is_on_the_way.into();
        resolution.is_sure |= u32::from(is_on_the_way && (descends || is_resolvers));
        resolution.looks += 1;
        descends.into()
    }
}

global! {
    fn take_look(resolution: &mut Resolution, spot: &mut Spot; how: u32, names_text: u32) -> u32 {
        let descends = weigh_look(resolution, spot, how, names_text) != 0;
        if resolution.is_on_the_way == 0 {
            resolution.until = 0;
            return 0;
        }
        // What is opened beneath the place is judged by the place, which has to stay remembered.
        let goes_deeper = descends && resolution.has_arrived != 0 && how != ending::USED;
        let is_sibling = spot.directory.dentry.inode() == resolution.link_directory;
        let awaited = take_awaited(resolution, spot.name);
        resolution.spot = *spot;
        resolution.has_arrived = 0;
        if awaited == 0 && !goes_deeper || is_sibling && resolution.is_sure == 0 {
            return 0;
        }
        step_out_by(&mut resolution.spot, awaited.saturating_sub(1));
        arrive(resolution)
    }
}

/// The last look was at where the link leads, or beneath.
#[inline(always)]
fn arrive(resolution: &mut Resolution) -> u32 {
    resolution.has_arrived = 1;
    let flags = if resolution.is_sure == 0 { Charge::ONLY_CHANGES } else { 0 };
    remember_result(resolution, resolution.spot.key(), resolution.spot.name, flags)
}

global! {
    fn remember_result(resolution: &mut Resolution; key: u64, name: u64, flags: u32) -> u32 {
        let now = monotonic();
        let Place { dentry, mount } = resolution.spot.directory;
        let host = IdMap::of(mount).uid(dentry.inode().uid());
        for (index, target) in resolution.targets.iter_mut().enumerate() {
            if target.link.uid == 0 {
                continue;
            }
            // A link into its owner's directory lends nothing, and must not push others out.
            let is_at_home = target.link.uid == host && resolution.has_arrived != 0;
            target.tag = resolution.tag | index as u64;
            target.key = key;
            target.until = if is_at_home { 0 } else { now + u64::from(RESOLVED_SECONDS) * SECOND };
            target.charge = Charge::new(Rule::Symlink.bit() | flags, Route::Resolved);
            target.name = name;
            target.is_absolute = resolution.is_result_absolute as u16;
            resolved::remember_target(target);
        }
        0
    }
}
