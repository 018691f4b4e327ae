//! Files' coming and going: opens, links, renames, and their ends.

use sxn_common::limits::PROBES;
use sxn_common::secrets::{Deed, Object, Operation, PROBE_FLAGS, PROBED, Probe, Rule, Word};

use super::data;
use crate::control::INSTANCE;
use crate::kernel::clock::ticks;
use crate::kernel::fs::{
    Attributes, DIRECTORY, Dentry, FIFO, FILE_TYPE, File, Inode, LINK, Mount, Path, Place, REGULAR,
    change, flag,
};
use crate::kernel::magic;
use crate::kernel::maps::Hash;
use crate::kernel::program::{ALLOW, PASS, or_else};
use crate::kernel::task::Task;
use crate::secrets::marks::{
    LABELS_V1, drop_label, is_holdable, key, may_be_labelled, own_taint, raise, set_word, word,
};
use crate::secrets::scratch::{self, Scratch};
use crate::secrets::{copies, heirs, intake, links, losses, naming, steps, subvolumes, views};

map! {
    /// By the thread that asks. One that waits for a filesystem must not hold up the others.
    static PROBES_V1: Hash<u32, Probe, PROBES>;
}

global! {
    fn answer_probe(scratch: &mut Scratch;) -> u32 {
        let Some(probe) = PROBES_V1.get(Task::current_untyped().tid()) else { return 0 };
        let inode = Inode::<false>(scratch.thing.inner);
        probe.identity = scratch.thing.identity;
        probe.is_holdable = is_holdable(inode).into();
        if inode.mode() & FILE_TYPE == REGULAR {
            subvolumes::inherit(scratch);
            probe.matched = recognise(scratch);
            if Task::current_untyped().walk().links_followed() != 0 && links::has_matched() {
                probe.matched |= links::claim_linked(scratch);
            }
            naming::claim(scratch, probe.add);
        }
        0
    }
}

global! {
    /// Labels `scratch.thing` by its name. Gives the policies that name it there.
    fn recognise(scratch: &mut Scratch;) -> u64 {
        let added = naming::added_as(scratch.thing.place.dentry.0);
        let named = naming::by_path(scratch)
            | if added != 0 && naming::may_be_named(scratch) { added } else { 0 };
        naming::claim_or_refuse(scratch, named);
        named
    }
}

/// Adds a finding if the process may not open `scratch.thing` for reading. `is_plain` says that it
/// has come there by a policy's path, and by no link.
#[inline(always)]
fn examine_open(scratch: &mut Scratch, is_plain: bool) {
    let Some(label) = intake::news(scratch.thing.key) else { return };
    let would_taint = intake::would_taint(scratch, label.own, &label.derived);
    if scratch.rule != 0 && scratch.operation == Operation::Open as u32 {
        return;
    }
    // Any other finding is for the read.
    scratch.rule = 0;
    // A user could link their own secret to where a service reads, and so taint that.
    let policies = scratch.mark.policies & label.own;
    let may_take = scratch.process().may_take(scratch.thing.owner);
    if would_taint && !is_plain && policies != 0 && !may_take {
        scratch.add_finding(Rule::Spread, Operation::Read, policies);
    }
}

/// The filter of labels fills up, and never empties. On Btrfs it also stands for the labels that a
/// file can inherit.
#[inline(always)]
fn has_or_inherits_label(inode: Inode<true>) -> bool {
    may_be_labelled(inode)
        && (inode.filesystem().magic() == magic::BTRFS || intake::is_labelled(key(inode)))
}

#[inline(always)]
fn open(file: File<true>, task: Task<true>) -> u32 {
    let has_followed = task.walk().links_followed() != 0;
    let is_linked = has_followed && links::has_matched();
    let may_be_added = file.was_created() && word(Word::HasNames) != 0;
    if naming::is_dull(key(file.dentry().parent().inode()), file.mount().untyped().0)
        && !has_or_inherits_label(file.inode())
        && !is_linked
        && !may_be_added
    {
        return PASS;
    }
    scratch::with(|scratch| {
        scratch.take_up_file(file.untyped());
        subvolumes::inherit(scratch);
        let named = recognise(scratch);
        if is_linked {
            links::claim_linked(scratch);
        }
        if scratch.rule == 0 && file.is_for_reading() && !file.was_created() {
            examine_open(scratch, named != 0 && !has_followed);
        }
        scratch.judge()
    })
}

failing! {
    lsm_file_open(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let task = Task::current();
        let inode = file.inode();
        let flags = file.flags();
        if flags & PROBE_FLAGS == PROBE_FLAGS && task.own().effective_uid() == 0 {
            if u64::from(task.pid()) == word(Word::Daemon)
                && let Some(probe) = PROBES_V1.get(Task::current_untyped().tid())
            {
                if probe.instance != INSTANCE.load() {
                    return PASS;
                }
                scratch::with(|scratch| {
                    scratch.take_up_file(file.untyped());
                    answer_probe(scratch)
                });
            }
            return PROBED;
        }
        match inode.mode() & FILE_TYPE {
            // What it held has gone with its last user.
            FIFO if inode.untyped().pipe() == 0 => return drop_label(key(inode)),
            REGULAR if !magic::is_kernels(inode.filesystem().magic()) => {}
            // Whoever takes a snapshot opens the top of its original.
            DIRECTORY if subvolumes::is_top(inode) => {
                subvolumes::trace(inode.untyped().0);
                return PASS;
            }
            _ => return PASS,
        }
        heirs::catch_up();
        let is_inner = task.acts_for_another();
        // The view's own file has been here, and its mappings are seen through.
        if is_inner && !views::is_overlaid(inode) && views::place_in_view(file.untyped()).is_some() {
            return PASS;
        }
        // Its arguments are a program's last output.
        let error = if flags & flag::EXECUTE != 0 { intake::catch_up() } else { PASS };
        or_else(or_else(error, || open(file, task)), || {
            // The kernel writes a core past every hook, and overlayfs maps its layers' files so.
            if task.is_dumping_core() {
                match own_taint() { Some(taint) if file.is_for_writing() => data::write(file.untyped(), &taint.mark), _ => PASS }
            } else if is_inner && file.is_for_reading() {
                data::read(file, key(inode))
            } else if views::is_overlaid(inode) {
                views::inherit(file.untyped().0)
            } else {
                PASS
            }
        })
    }
}

global! {
    /// A file that has the name `from` is getting the name `to`, or asks to.
    fn gets_name(scratch: &mut Scratch; from: u64, to: u64, mount: u64, moves: u32) -> u32 {
        let inode = Dentry::<false>(from).inode();
        scratch::take_up(scratch, from, mount, inode.0);
        recognise(scratch);
        // The kernel has yet to check that the caller may do this.
        let uid = Task::current_untyped().acting().fs_uid();
        scratch::take_up(scratch, to, mount, inode.0);
        if uid == 0 || uid == inode.uid() {
            recognise(scratch);
        }
        // A real file that a transaction moves stays where it is until the commit.
        let stays = scratch.thing.inner != inode.0 && inode.upper().is_null();
        if moves != 0 && !stays && intake::is_labelled(scratch.thing.key) {
            steps::tell(scratch, Deed::Moved as u32);
        }
        PASS
    }
}

#[inline(always)]
fn rename_or_link(from: Dentry, to: Dentry, mount: Mount, moves: bool) {
    let inode = from.inode();
    let is_dull = |name: Dentry| naming::is_dull(key(name.parent().inode()), mount.0);
    match inode.mode() & FILE_TYPE {
        DIRECTORY | LINK => {
            set_word(Word::RenamedAt, ticks().into());
            raise(Word::DirectoryEpoch);
        }
        REGULAR
            if !is_dull(from)
                || !is_dull(to)
                || naming::added_as(to.0) != 0
                || intake::is_labelled(key(inode)) =>
        {
            scratch::with(|scratch| gets_name(scratch, from.0, to.0, mount.0, moves.into()));
        }
        _ => {}
    }
}

failing! {
    lsm_path_rename(arguments) {
        const RENAME_EXCHANGE: u64 = 2;
        let from = Dentry::<true>(arguments.get::<1>()).untyped();
        let to = Dentry::<true>(arguments.get::<3>()).untyped();
        let mount = Path::<true>(arguments.get::<2>()).mount().untyped();
        heirs::catch_up();
        let error = or_else(losses::judge(Place { dentry: from, mount }, false), || {
            losses::judge_replacement(Place { dentry: to, mount }, from.inode())
        });
        if error != PASS {
            return error;
        }
        rename_or_link(from, to, mount, true);
        if arguments.get::<4>() & RENAME_EXCHANGE != 0 {
            rename_or_link(to, from, mount, true);
        }
        PASS
    }
}

program! {
    lsm lsm_path_link(arguments) {
        let from = Dentry::<true>(arguments.get::<0>()).untyped();
        let to = Dentry::<true>(arguments.get::<2>()).untyped();
        rename_or_link(from, to, Path::<true>(arguments.get::<1>()).mount().untyped(), false);
        ALLOW
    }
}

failing! {
    lsm_path_unlink(arguments) {
        let mount = Path::<true>(arguments.get::<0>()).mount();
        losses::judge(Place::new(Dentry(arguments.get::<1>()), mount), false)
    }
}

program! {
    lsm lsm_inode_follow_link(arguments) {
        links::follow(Dentry::<true>(arguments.get::<0>()).untyped(), Inode(arguments.get::<1>()));
        ALLOW
    }
}

/// A file that its only writer empties derives from nothing.
#[inline(always)]
fn empty(inode: Inode, is_open: bool) {
    // An open counts once for itself, and once for its truncation.
    if let Some(label) = LABELS_V1.get(key(inode))
        && label.derived.policies != 0
        && inode.writers() == 1 + u32::from(is_open)
        && own_taint().is_none()
    {
        subvolumes::preserve(inode.0, 1);
        label.derived.policies = 0;
        if label.own == 0 {
            drop_label(key(inode));
        }
        steps::tell_briefly(label.identity, Deed::Dropped);
    }
}

failing! {
    lsm_inode_setattr(arguments) {
        let (attributes, dentry) = Attributes::and_dentry(arguments);
        if attributes.valid() & change::SIZE == 0 {
            return PASS;
        }
        heirs::catch_up();
        let empties = attributes.size() == 0;
        let error = losses::judge(Place::bare(dentry), empties);
        if error == PASS && empties {
            copies::forget(dentry.untyped().inode());
            empty(dentry.untyped().inode(), attributes.valid() & change::OPEN != 0);
        }
        error
    }
}

program! {
    lsm lsm_inode_free_security(arguments) {
        let inode = Inode::<true>(arguments.get::<0>());
        let kind = inode.mode() & FILE_TYPE;
        if kind == DIRECTORY && subvolumes::is_top(inode) {
            subvolumes::release(inode.untyped().0);
        }
        // Nothing in memory outlasts its inode, even if that goes with a name.
        let is_gone = kind == FIFO || kind == REGULAR && (inode.links() == 0 || inode.filesystem().magic() == magic::TMPFS);
        if is_gone {
            copies::forget(inode);
        }
        if let Some(label) = is_gone.then(|| LABELS_V1.get(key(inode))).flatten() {
            subvolumes::preserve(inode.untyped().0, 0);
            drop_label(key(inode));
            if label.object == Object::File as u32 {
                steps::tell_briefly(label.identity, Deed::Dropped);
            }
        }
        ALLOW
    }
}
