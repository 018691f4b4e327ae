//! Builds a view: a root that holds only what the policy gives.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
    mount_change, move_mount, open_tree, unmount,
};
use rustix::process::{DumpableBehavior, fchdir, pivot_root, set_dumpable_behavior};

use super::channel::{Channel, Message};
use super::identity::Identity;
use crate::plan::layout::{Layout, Mount};
use crate::plan::names::{self, shown};
use crate::plan::{PTMX, PTS, Plan};
use crate::sys::{self, restrict_mount};

const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET;

/// Starts the first process of a view.
pub fn fork(child: impl FnOnce() -> i32) -> Result<i32, String> {
    sys::process::fork(NAMESPACES, child).map_err(|errno| match errno {
        Errno::PERM | Errno::NOSPC | Errno::INVAL | Errno::ACCESS => {
            "it needs user namespaces, which this machine has turned off or used up".into()
        }
        _ => format!("cannot make user namespaces: {errno}"),
    })
}

fn fresh(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> Result<OwnedFd, Errno> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| fsconfig_set_string(&context, *key, *value))?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags | MountAttrFlags::MOUNT_ATTR_NOSUID)
}

/// The source is opened through no link, so it is what the plan has judged.
fn copy(source: &[u8], flags: u64) -> Result<OwnedFd, Errno> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = open_tree(names::pin(source)?, "", how)?;
    if flags != 0 {
        restrict_mount(&tree, flags, true)?;
    }
    Ok(tree)
}

fn make(mount: &Mount) -> Result<OwnedFd, Errno> {
    match mount {
        Mount::Empty => fresh("tmpfs", &[("mode", "755")], MountAttrFlags::empty()),
        Mount::Blank => copy(b"/dev/null", libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV),
        Mount::Bind { source, is_writable, .. } => {
            copy(source, if *is_writable { 0 } else { libc::MOUNT_ATTR_RDONLY })
        }
        Mount::Proc => fresh(
            "proc",
            &[],
            MountAttrFlags::MOUNT_ATTR_RDONLY
                | MountAttrFlags::MOUNT_ATTR_NODEV
                | MountAttrFlags::MOUNT_ATTR_NOEXEC,
        ),
        Mount::Shm => fresh("tmpfs", &[], MountAttrFlags::MOUNT_ATTR_NOEXEC),
        Mount::Pts => fresh("devpts", &[("ptmxmode", "666")], MountAttrFlags::empty()),
    }
}

fn attach(mount: &OwnedFd, at: OwnedFd) -> Result<(), Errno> {
    move_mount(
        mount,
        "",
        at,
        "",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )
}

struct Builder<'a> {
    layout: &'a Layout,
    root: OwnedFd,
}

impl Builder<'_> {
    fn pin(&self, name: &[u8]) -> Result<OwnedFd, Errno> {
        let how = ResolveFlags::NO_SYMLINKS;
        fs::openat2(
            &self.root,
            name.get(1..).unwrap_or(b"."),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            how,
        )
    }

    /// Makes a name, with the directories on its way, unless a real directory holds it.
    fn provide(&self, name: &[u8], make: &dyn Fn(&[u8]) -> Result<(), Errno>) -> Result<(), Errno> {
        if !self.layout.is_bare(name) {
            return Ok(());
        }
        let made = match make(&name[1..]) {
            Err(Errno::NOENT) => {
                self.directory(names::split(name).0).and_then(|()| make(&name[1..]))
            }
            made => made,
        };
        made.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
    }

    fn directory(&self, name: &[u8]) -> Result<(), Errno> {
        self.provide(name, &|path| fs::mkdirat(&self.root, path, Mode::from_raw_mode(0o755)))
    }

    fn write(&self, name: &[u8], content: &[u8]) -> std::io::Result<()> {
        let how = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = fs::openat(&self.root, &name[1..], how, Mode::from_raw_mode(0o644))?;
        std::io::Write::write_all(&mut std::fs::File::from(file), content)
    }

    fn mount(&self, name: &[u8], mount: &Mount) -> Result<OwnedFd, Errno> {
        match mount {
            Mount::Bind { kind, .. } if !kind.is_dir() => {
                self.provide(name, &|path| {
                    fs::mknodat(&self.root, path, FileType::RegularFile, Mode::empty(), 0)
                })?;
            }
            _ => self.directory(name)?,
        }
        let made = make(mount)?;
        attach(&made, self.pin(name)?).map(|()| made)
    }
}

fn map_ids(ids: &Identity) -> std::io::Result<()> {
    // A process that was root cannot write its own maps.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{} {} 1", ids.start[0], ids.real[0]))?;
    std::fs::write("/proc/self/gid_map", format!("{} {} 1", ids.start[1], ids.real[1]))
}

/// For a child of [`fork`].
pub fn enter(plan: &Plan, layout: &Layout, ids: &Identity) -> Result<()> {
    // Ubuntu lets a user make the namespaces, and then refuses these.
    let restricted = "it needs user namespaces, which this machine restricts";
    map_ids(ids).context(restricted)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context(restricted)?;
    let mut mounts = layout.mounts.iter();
    let (_, top) = mounts.next().context("a view has a root")?;
    let builder = Builder { layout, root: make(top).context("cannot mount /")? };
    // Paths still start beneath it, at the old root.
    attach(&builder.root, names::pin(b"")?).context("cannot mount /")?;
    let umask = rustix::process::umask(Mode::empty());
    let mut skeletons = Vec::new();
    for (name, mount) in mounts {
        let made =
            builder.mount(name, mount).with_context(|| format!("cannot mount {}", shown(name)))?;
        skeletons.extend((*mount == Mount::Empty).then_some(made));
    }
    for (name, content) in &layout.copies {
        builder.write(name, content).with_context(|| format!("cannot copy {}", shown(name)))?;
    }
    let ptmx = layout
        .mounts
        .get(PTS)
        .filter(|mount| **mount == Mount::Pts)
        .map(|_| (PTMX, &b"pts/ptmx"[..]));
    for (name, text) in
        plan.rules.links.iter().map(|(name, text)| (&name[..], &text[..])).chain(ptmx)
    {
        let made = builder.provide(name, &|path| fs::symlinkat(text, &builder.root, path));
        made.with_context(|| format!("cannot make the link {}", shown(name)))?;
    }
    plan.rules
        .ways
        .iter()
        .try_for_each(|way| builder.directory(way))
        .context("cannot make the starting directory")?;
    rustix::process::umask(umask);
    for skeleton in skeletons.iter().chain((*top == Mount::Empty).then_some(&builder.root)) {
        restrict_mount(skeleton, libc::MOUNT_ATTR_RDONLY, false)?;
    }
    fchdir(&builder.root)?;
    pivot_root(".", ".")
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .context("cannot change the root")
}

/// Gives the reason if this view cannot be built.
pub fn rehearse(plan: &Plan, layout: &Layout, ids: &Identity) -> Result<Result<(), String>> {
    let (ours, theirs) = Channel::pair()?;
    let child =
        fork(move || {
            theirs.send(enter(plan, layout, ids).map_or_else(
                |error| Message::Unbuilt(format!("{error:#}")),
                |()| Message::Ended(0),
            ));
            0
        });
    Ok(child.and_then(|child| {
        _ = sys::process::wait(child, 0);
        match ours.receive() {
            Some(Message::Ended(_)) => Ok(()),
            Some(Message::Unbuilt(why)) => Err(why),
            _ => Err("its first process was killed".into()),
        }
    }))
}
