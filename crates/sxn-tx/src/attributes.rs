//! A file's owner, mode, times and extended attributes, ACLs among them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use serde::{Deserialize, Serialize};
use sxn_api::text::{escape, unescape};
use xattr::FileExt;

use crate::node::{Node, moment};

pub const OVERLAYFS: &str = "trusted.overlay.";
/// Since Linux 6.7, overlayfs puts this after its prefix where a program sets such a name.
const ESCAPED: &str = "overlay.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    /// Of the last access and the last write, in seconds and nanoseconds. `None` leaves them.
    pub times: Option<[(i64, u32); 2]>,
    /// Names and values are escaped as in events.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub xattrs: BTreeMap<String, String>,
    /// As `chattr` sets them. `None` leaves them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flags: Option<u32>,
}

/// What overlayfs keeps for itself, by the ends of the attributes' names.
pub type Marks = BTreeMap<String, Vec<u8>>;

pub fn mark(node: &Node, name: &str, value: &[u8]) -> io::Result<()> {
    let name = unescape(&format!("{OVERLAYFS}{name}"));
    xattr::set_deref(node.link(), OsStr::from_bytes(&name), value)
}

/// Sets an attribute of a real file that is named like a mark, as it would be in an upper half.
pub fn mark_escaped(node: &Node, name: &str, value: &[u8]) -> io::Result<()> {
    mark(node, &format!("{ESCAPED}{name}"), value)
}

/// Leaves something new in an upper half with the attributes that it has in the view.
pub fn unmark(node: &Node) -> io::Result<()> {
    let (_, marks) = Attributes::and_marks(node)?;
    for name in marks.keys() {
        let name = unescape(&format!("{OVERLAYFS}{name}"));
        xattr::remove_deref(node.link(), OsStr::from_bytes(&name))?;
    }
    for (name, value) in &marks {
        if let Some(name) = name.strip_prefix(ESCAPED) {
            mark(node, name, value)?;
        }
    }
    Ok(())
}

impl Attributes {
    /// A real file's marks belong to some other overlay, and are left as they are.
    pub fn of(node: &Node) -> io::Result<Self> {
        Ok(Self::and_marks(node)?.0)
    }

    /// What a view shows of something in its upper half, and the marks.
    pub fn in_view(node: &Node) -> io::Result<(Self, Marks)> {
        let (mut attributes, marks) = Self::and_marks(node)?;
        for (name, value) in &marks {
            if let Some(name) = name.strip_prefix(ESCAPED) {
                attributes.xattrs.insert(format!("{OVERLAYFS}{name}"), escape(value));
            }
        }
        Ok((attributes, marks))
    }

    pub fn and_marks(node: &Node) -> io::Result<(Self, Marks)> {
        let mut xattrs = BTreeMap::new();
        let mut marks = Marks::new();
        let stat = &node.stat;
        let names = match node.reader() {
            Some(file) => file.list_xattr()?,
            None => xattr::list_deref(node.link())?,
        };
        for name in names {
            let Some(value) = xattr::get_deref(node.link(), &name)? else { continue };
            let name = escape(name.as_bytes());
            match name.strip_prefix(OVERLAYFS) {
                Some(mark) => _ = marks.insert(mark.to_owned(), value),
                None => _ = xattrs.insert(name, escape(&value)),
            }
        }
        let mode = u32::from(stat.stx_mode) & 0o7777;
        let times = [stat.stx_atime, stat.stx_mtime];
        let times = Some(times.map(moment));
        Ok((Self { uid: stat.stx_uid, gid: stat.stx_gid, mode, times, xattrs, flags: None }, marks))
    }

    pub fn same_rights(&self, other: &Self) -> bool {
        (self.uid, self.gid, self.mode, &self.xattrs)
            == (other.uid, other.gid, other.mode, &other.xattrs)
    }

    /// In this order, since a new owner costs a file its capabilities and its set-id bits.
    pub fn give(&self, node: &Node) -> io::Result<()> {
        let link = node.link();
        if (node.stat.stx_uid, node.stat.stx_gid) != (self.uid, self.gid) {
            std::os::unix::fs::chown(&link, Some(self.uid), Some(self.gid))?;
        }
        let present = Self::of(node)?.xattrs;
        for name in present.keys().filter(|name| !self.xattrs.contains_key(*name)) {
            match xattr::remove_deref(&link, OsStr::from_bytes(&unescape(name))) {
                // XFS lists an ACL under two names, which go together.
                Err(error) if error.raw_os_error() == Some(nix::libc::ENODATA) => {}
                removed => removed?,
            }
        }
        for (name, value) in
            self.xattrs.iter().filter(|(name, value)| present.get(*name) != Some(value))
        {
            xattr::set_deref(&link, OsStr::from_bytes(&unescape(name)), &unescape(value))?;
        }
        if node.kind() != FileType::Symlink
            && u32::from(node.again()?.stat.stx_mode) & 0o7777 != self.mode
        {
            rustix::fs::chmod(&link, Mode::from_raw_mode(self.mode))?;
        }
        if let Some(flags) = self.flags {
            crate::flags::set(node, flags)?;
        }
        self.times.map_or(Ok(()), |times| set_times(node, times))
    }
}

pub fn set_times(node: &Node, times: [(i64, u32); 2]) -> io::Result<()> {
    let [last_access, last_modification] =
        times.map(|(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds.into() });
    let times = Timestamps { last_access, last_modification };
    Ok(rustix::fs::utimensat(CWD, node.link(), &times, AtFlags::empty())?)
}
