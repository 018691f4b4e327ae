//! Finds the Btrfs subvolumes that lie within a mount. Nothing can be renamed or linked from one to
//! another, and their inode numbers repeat, so each is treated as a mount of its own.

use std::collections::VecDeque;
use std::io;

use rustix::fs::OFlags;
use rustix::mount::MountFlags;
use sxn_host::mounts::Mount;

use crate::node::Node;
use crate::sys::ioctls;
use crate::watchdog::Worker;

/// So many within one mount can be changed, the outermost first.
const WRITABLE: usize = 32;

pub struct Nested {
    pub mount: Mount,
    /// It could be written, but is past the limit.
    pub is_excess: bool,
}

fn within(top: Mount) -> io::Result<Vec<Nested>> {
    let mut all = Vec::new();
    let mut writable = 0;
    let mut unsearched = VecDeque::from([top]);
    while let Some(outer) = unsearched.pop_front() {
        for path in ioctls::subvolumes(&Node::at(&outer.path)?.open(OFlags::RDONLY)?)? {
            let mut mount = Mount {
                part: outer.part.join(&path),
                path: outer.path.join(path),
                ..outer.clone()
            };
            // It may have gone, or lie under another mount.
            let Ok(root) = Node::at(&mount.path) else { continue };
            if root.stat.stx_mnt_id != mount.id {
                continue;
            }
            let mut is_excess = false;
            if ioctls::is_read_only_subvolume(&root.open(OFlags::RDONLY)?)? {
                mount.flags |= MountFlags::RDONLY;
            } else if writable == WRITABLE {
                is_excess = true;
            } else {
                writable += 1;
                unsearched.push_back(mount.clone());
            }
            all.push(Nested { mount, is_excess });
        }
    }
    Ok(all)
}

/// Those in all of `mounts`. One that is missed shows as a directory whose changes are refused.
pub fn nested<'a>(mounts: impl Iterator<Item = &'a Mount>, worker: &mut Worker) -> Vec<Nested> {
    let mut all = Vec::new();
    for mount in mounts.filter(|mount| mount.kind == "btrfs" && mount.is_writable()) {
        let top = mount.clone();
        all.extend(worker.run(mount, move || within(top)).unwrap_or_default());
    }
    all
}
