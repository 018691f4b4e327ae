//! The mount namespace in which a transaction's processes run.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use rustix::mount::{
    FsPickFlags, MountFlags, MoveMountFlags, OpenTreeFlags, fsconfig_reconfigure,
    fsconfig_set_flag, fspick, mount_bind, mount_remount, move_mount, open_tree,
};
use sxn_api::keeper::{SOURCE, transaction_of};
use sxn_api::text::shown;
use sxn_common::tx::STORES;
use sxn_proc::link_to;

use crate::isolation::Claim;
use crate::layout::{self, Entry, Host, Layer, Source};
use crate::node::Node;
use crate::store::{self, UPPER, WORK};
use crate::watchdog::Watchdog;
use sxn_host::mounts;

/// Directories can be renamed, hard links stay one file, a copy is whole, and syncs wait for the
/// commit.
const OPTIONS: &str = "redirect_dir=on,index=on,metacopy=off,nfs_export=off,xino=off,volatile";
/// Where logind mounts a tmpfs for each user who is logged in.
const SESSIONS: &str = "/run/user";
const CLOSING: Duration = Duration::from_secs(20);

pub struct View {
    pub namespace: File,
    pub root: Node,
    /// The root of each layer's overlay.
    pub overlays: Vec<Node>,
    pub read_only: Vec<String>,
}

/// The mount namespace of a client that sees the machine as the keeper does, its mounts aside.
pub fn namespace_of(client: &str) -> Result<File> {
    let of = |process: &str, kind| fs::read_link(format!("/proc/{process}/ns/{kind}"));
    for kind in ["pid", "user"] {
        ensure!(of(client, kind)? == of("self", kind)?, "a container cannot begin a transaction");
    }
    let root = Node::new(File::open(format!("/proc/{client}/root"))?.into())?;
    ensure!(
        fs::read_link(format!("/proc/{client}/root"))? == Path::new("/")
            && mounts::of(client)?.iter().any(|mount| mount.id == root.stat.stx_mnt_id),
        "a chroot cannot begin a transaction"
    );
    ensure!(transaction_of(client)?.is_none(), "this is inside a transaction already");
    Ok(File::open(format!("/proc/{client}/ns/mnt"))?)
}

impl View {
    /// Adds to `layers` even if it fails. The view is put together on `scratch`, out of others'
    /// sight.
    pub fn build(
        claim: &Claim,
        client: &File,
        passthrough: impl FnOnce() -> Result<Vec<PathBuf>>,
        scratch: &Path,
        watchdog: &Watchdog,
        layers: &mut Vec<Layer>,
    ) -> Result<Self> {
        let host = Host::current()?;
        let home = File::open("/proc/self/ns/mnt")?;
        setns(client, CloneFlags::CLONE_NEWNS).context("cannot join the client's mounts")?;
        let view = passthrough()
            .and_then(|passthrough| {
                layout::lay_out(&claim.name(), host, &passthrough, &mut watchdog.worker(), layers)
            })
            .and_then(|entries| Self::assemble(claim, &entries, layers, scratch));
        setns(home, CloneFlags::CLONE_NEWNS)?;
        view
    }

    fn assemble(
        claim: &Claim,
        entries: &[Entry],
        layers: &mut Vec<Layer>,
        scratch: &Path,
    ) -> Result<Self> {
        const NONE: Option<&str> = None;
        ensure!(!layers.is_empty(), "no writable ext4, XFS, Btrfs or tmpfs is mounted");
        unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        let id = claim.name();
        let namespace = File::open("/proc/self/ns/mnt")?;
        mount(Some("tmpfs"), scratch, Some("tmpfs"), MsFlags::empty(), Some("mode=700"))?;
        let place = |name: &str| fs::create_dir(scratch.join(name)).map(|()| scratch.join(name));
        let mut overlays = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            // overlayfs takes only what is mounted in this namespace.
            let lower = Node::at(&layer.mount.path)?;
            let target = place(&index.to_string())?;
            let own = lower.beneath(&Path::new(STORES).join(&id))?;
            ensure!(own.is(&layer.store), "the mounts have changed");
            let lower = shown(lower.link());
            let store = shown(own.link());
            let options = format!(
                "lowerdir={lower},upperdir={store}/{UPPER},workdir={store}/{WORK},{OPTIONS}"
            );
            let mounted = mount(
                Some(&*format!("{SOURCE}{id}")),
                &target,
                Some("overlay"),
                MsFlags::empty(),
                Some(&*options),
            );
            // overlayfs refuses some filesystems, such as one that can ignore case.
            if mounted == Err(nix::Error::EINVAL) && layer.mount.path != Path::new("/") {
                store::remove(&layer.root, &id, false)?;
                overlays.push(None);
                continue;
            }
            mounted.with_context(|| {
                format!("cannot lay overlayfs over {}", shown(&layer.mount.path))
            })?;
            let overlay = Node::at(&target)?;
            claim.cover(layer, &overlay)?;
            overlays.push(Some(overlay));
        }
        let mut is_covered = overlays.iter().map(Option::is_some);
        layers.retain(|_| is_covered.next() == Some(true));
        claim.unseal(
            overlays.iter().flatten().next().context("overlayfs takes no filesystem here")?,
        )?;
        let limits = if claim.rank().uid == 0 { MountFlags::empty() } else { MountFlags::NOSUID };
        let top = place("view")?;
        let mut read_only = Vec::new();
        let first_session = entries.iter().position(is_sessions);
        for (index, entry) in entries.iter().enumerate() {
            if first_session == Some(index) {
                cover_sessions(entries, &top)
                    .with_context(|| format!("cannot cover {SESSIONS}"))?;
            }
            match bind(entry, &overlays, &top, limits) {
                Ok(true) => {}
                Err(error)
                    if entry.mount.path == Path::new("/")
                        || matches!(entry.source, Source::Layer(..)) =>
                {
                    return Err(error)
                        .with_context(|| format!("cannot mount {}", shown(&entry.mount.path)));
                }
                // What cannot be bound, such as a mount namespace's file, is left out.
                _ => read_only.extend(entry.mount.is_writable().then(|| shown(&entry.mount.path))),
            }
        }
        std::env::set_current_dir(top)?;
        nix::unistd::pivot_root(".", ".")?;
        umount2(".", MntFlags::MNT_DETACH)?;
        let root = Node::at("/".as_ref())?;
        claim.admit_at(&root);
        let overlays = overlays.into_iter().flatten().collect();
        Ok(Self { namespace, root, overlays, read_only })
    }

    /// What a process opens to join it.
    pub fn entrance(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    /// Makes the overlays read-only, which fails while a file is open for writing or a change under
    /// way.
    pub fn freeze(self) -> Result<()> {
        for overlay in &self.overlays {
            let context =
                fspick(overlay, "", FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH)?;
            fsconfig_set_flag(&context, "ro")?;
            fsconfig_reconfigure(&context)
                .context("one of its files is still open or mapped for writing")?;
        }
        Ok(())
    }

    /// Returns once the overlays have lost their last users.
    pub fn close(self) -> Result<()> {
        let unmounts = Inotify::init(InitFlags::IN_CLOEXEC)?;
        let mut overlays = self.overlays.len();
        for overlay in &self.overlays {
            unmounts.add_watch(&overlay.link(), AddWatchFlags::IN_DELETE_SELF)?;
        }
        drop(self);
        while overlays != 0 {
            let waiting = &mut [PollFd::new(unmounts.as_fd(), PollFlags::POLLIN)];
            let is_ready = poll(waiting, PollTimeout::try_from(CLOSING)?)? != 0;
            ensure!(is_ready, "a process outside it still holds one of its files open");
            let events = unmounts.read_events()?;
            overlays -= events
                .iter()
                .filter(|event| event.mask.contains(AddWatchFlags::IN_UNMOUNT))
                .count();
        }
        Ok(())
    }
}

fn is_sessions(entry: &Entry) -> bool {
    entry.mount.path.parent() == Some(Path::new(SESSIONS))
}

/// Gives the sessions' mounts places of the view's own. A mount point in an overlay is in the read
/// set, so each user's logout would be a conflict.
fn cover_sessions(entries: &[Entry], top: &Path) -> Result<()> {
    let sessions = Path::new(SESSIONS);
    let names = fs::read_dir(sessions)?.collect::<io::Result<Vec<_>>>()?;
    let is_passed_through = |entry: &Entry| {
        matches!(entry.source, Source::Passthrough) && sessions.starts_with(&entry.mount.path)
    };
    let is_directory = |name: &fs::DirEntry| name.file_type().is_ok_and(|kind| kind.is_dir());
    if !names.iter().all(is_directory) || entries.iter().any(is_passed_through) {
        return Ok(());
    }
    let covered = Node::at(top)?.beneath(sessions)?;
    mount(Some("tmpfs"), &covered.link(), Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
    let cover = Node::at(top)?.beneath(sessions)?;
    for name in names {
        let place = cover.link().join(name.file_name());
        fs::create_dir(&place)?;
        if !entries.iter().any(|entry| entry.mount.path == name.path()) {
            mount_bind(covered.beneath(name.file_name().as_ref())?.link(), &place)?;
        }
    }
    Ok(mount_remount(cover.link(), MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// Gives whether it is as writable as the real mount.
fn bind(
    Entry { mount, source }: &Entry,
    overlays: &[Option<Node>],
    top: &Path,
    limits: MountFlags,
) -> Result<bool> {
    let real = || Node::at(&mount.path);
    let covered = match source {
        Source::Layer(index, way) => match &overlays[*index] {
            None => None,
            Some(overlay) if way.as_os_str().is_empty() => Some(overlay.again()?),
            // The source of a bind mount can have been replaced since.
            Some(overlay) => {
                let inode = real()?.inode();
                overlay.beneath(way).ok().filter(|found| found.inode() == inode)
            }
        },
        _ => None,
    };
    let is_writable = covered.is_some() || matches!(source, Source::Passthrough);
    let how = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = open_tree(covered.map_or_else(real, Ok)?, "", how)?;
    let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(&tree, "", Node::at(top)?.beneath(&mount.path)?, "", how)?;
    if !matches!(source, Source::Passthrough) || !limits.is_empty() {
        let limit = if is_writable { MountFlags::empty() } else { MountFlags::RDONLY };
        let remounted =
            mount_remount(link_to(&tree), MountFlags::BIND | mount.flags | limit | limits, "");
        // It must not stay there writable.
        remounted.inspect_err(|_| _ = umount2(&link_to(&tree), MntFlags::MNT_DETACH))?;
    }
    Ok(is_writable)
}
