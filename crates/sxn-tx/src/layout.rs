//! Decides what each of the client's mounts is in the view.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use sxn_api::text::shown;

use crate::node::Node;
use crate::watchdog::Worker;
use crate::{store, subvolumes};
use sxn_host::mounts::{self, Mount};

/// The kernel's own trees, and logs, which others write all the time.
const PASSTHROUGH: [&str; 6] =
    ["/proc", "/sys", "/dev", "/var/log", "/run/log", "/run/systemd/journal"];

/// One filesystem, or a part of one, whose changes are held back.
pub struct Layer {
    /// As the client has it.
    pub mount: Mount,
    /// Where recovery finds it, unless it is a tmpfs that only the client has.
    pub host_path: Option<PathBuf>,
    pub root: Node,
    pub store: Node,
    /// The root once more. A sync reports the errors since it was opened.
    pub opened: File,
}

pub enum Source {
    Passthrough,
    /// This path in the layer with this index.
    Layer(usize, PathBuf),
    ReadOnly,
}

pub struct Entry {
    pub mount: Mount,
    pub source: Source,
}

/// The machine's own mounts, as the keeper had them before it joined the client's.
pub struct Host {
    root: Node,
    mounts: Vec<Mount>,
}

impl Host {
    pub fn current() -> Result<Self> {
        Ok(Self { root: Node::at("/".as_ref())?, mounts: mounts::of("self")? })
    }

    fn find(&self, mount: &Mount, root: &Node) -> Option<(PathBuf, Node)> {
        self.mounts.iter().filter(|own| own.is_writable()).find_map(|own| {
            let path: PathBuf = own.path.join(own.way_to(mount)?).components().collect();
            let found = self.root.beneath(&path).ok().filter(|found| found.is(root))?;
            Some((path, found)).filter(|(_, found)| found.stat.stx_mnt_id == own.id)
        })
    }
}

impl Layer {
    fn create(mount: &Mount, root: Node, host: &Host, id: &str) -> std::io::Result<Self> {
        let (host_path, root) =
            host.find(mount, &root).map_or((None, root), |(path, root)| (Some(path), root));
        if host_path.is_none() && mount.kind != "tmpfs" {
            return Err(std::io::Error::other("recovery could not find it"));
        }
        let opened = root.open(OFlags::RDONLY)?;
        let store =
            store::create(&root, id).inspect_err(|_| _ = store::remove(&root, id, false))?;
        Ok(Self { mount: mount.clone(), host_path, root, store, opened })
    }

    /// Where a later process finds it.
    pub fn path(&self) -> &Path {
        self.host_path.as_ref().unwrap_or(&self.mount.path)
    }

    pub fn is_transient(&self) -> bool {
        self.mount.kind == "tmpfs"
    }

    /// The real file that overlayfs's `origin` attribute names, unless that has been deleted.
    pub fn find_origin(&self, origin: &[u8]) -> std::io::Result<Option<Node>> {
        match crate::sys::open_origin(&self.opened, origin) {
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => Ok(None),
            opened => Ok(Some(Node::new(opened?)?).filter(|node| node.stat.stx_nlink != 0)),
        }
    }

    /// A path under its root, from one that goes from the root of the filesystem on `device`.
    pub fn within<'a>(&self, device: u32, path: &'a Path) -> Option<&'a Path> {
        if self.mount.superblock() == device {
            path.strip_prefix(&self.mount.part).ok()
        } else {
            None
        }
    }

    /// A path under its root, as the client names it.
    pub fn show(&self, path: &Path) -> String {
        shown(self.mount.path.join(path).components().collect::<PathBuf>())
    }
}

/// Adds to `layers`, and gives the view's mounts, each after the one that it lies on. A filesystem
/// that is mounted twice gets one layer, so that a change shows in both places.
pub fn lay_out(
    id: &str,
    host: Host,
    passthrough: &[PathBuf],
    worker: &mut Worker,
    layers: &mut Vec<Layer>,
) -> Result<Vec<Entry>> {
    let usual = PASSTHROUGH.iter().filter_map(|path| Path::new(path).canonicalize().ok());
    let passthrough: Vec<_> = usual.chain(passthrough.iter().cloned()).collect();
    let all = mounts::of("self")?;
    let mut entries = Vec::new();
    let visible = |mount: &Mount| {
        let root = Node::at(&mount.path).ok().filter(|root| root.stat.stx_mnt_id == mount.id);
        Some((mount.clone(), root?))
    };
    let mut mounts: Vec<_> =
        all.iter().filter(|mount| mount.kind != "autofs").filter_map(visible).collect();
    for nested in subvolumes::nested(mounts.iter().map(|(mount, _)| mount), worker) {
        let is_passed = passthrough.iter().any(|path| nested.mount.path.starts_with(path));
        if nested.is_excess && !is_passed {
            entries.push(Entry { mount: nested.mount, source: Source::ReadOnly });
        } else {
            mounts.extend(visible(&nested.mount));
        }
    }
    let host = Arc::new(host);
    mounts.sort_by_key(|(mount, _)| (mount.part.components().count(), !mount.can_be_layer()));
    for (mount, root) in mounts {
        let holder = layers.iter().enumerate().find_map(|(index, layer)| {
            // On btrfs, nothing can be renamed from one subvolume to another.
            let way = if layer.root.device() == root.device() {
                layer.mount.way_to(&mount)
            } else {
                None
            };
            Some(Source::Layer(index, way?))
        });
        let source = match holder {
            _ if passthrough.iter().any(|path| mount.path.starts_with(path)) => Source::Passthrough,
            Some(source) => source,
            None if mount.can_be_layer() && root.is_directory() => {
                let create = {
                    let mount = mount.clone();
                    let host = host.clone();
                    let id = id.to_owned();
                    move || Layer::create(&mount, root, &host, &id)
                };
                // One that is full or frozen must not keep the others from being changed.
                worker.run(&mount, create).map_or(Source::ReadOnly, |layer| {
                    layers.push(layer);
                    Source::Layer(layers.len() - 1, PathBuf::new())
                })
            }
            None => Source::ReadOnly,
        };
        entries.push(Entry { mount, source });
    }
    for path in passthrough {
        let found =
            Node::at(&path).with_context(|| format!("cannot pass {} through", shown(&path)))?;
        let holder = all
            .iter()
            .find(|mount| mount.id == found.stat.stx_mnt_id)
            .context("the mounts have changed")?;
        if entries.iter().all(|entry| entry.mount.path != path) {
            entries.push(Entry {
                mount: Mount { path, ..holder.clone() },
                source: Source::Passthrough,
            });
        }
    }
    entries.sort_by(|one, other| one.mount.path.cmp(&other.mount.path));
    Ok(entries)
}
