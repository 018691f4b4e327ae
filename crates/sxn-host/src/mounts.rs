//! A process's mounts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

use rustix::mount::MountFlags;

const COVERED: [&str; 4] = ["ext4", "xfs", "btrfs", "tmpfs"];
/// Kinds of filesystem that wait for nothing but this machine's disks.
const LOCAL: [&str; 8] = ["ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs", "overlay", "vfat"];
const FLAGS: [(&str, MountFlags); 8] = [
    ("ro", MountFlags::RDONLY),
    ("nosuid", MountFlags::NOSUID),
    ("nodev", MountFlags::NODEV),
    ("noexec", MountFlags::NOEXEC),
    ("nosymfollow", MountFlags::NOSYMFOLLOW),
    ("noatime", MountFlags::NOATIME),
    ("nodiratime", MountFlags::NODIRATIME),
    ("relatime", MountFlags::RELATIME),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    pub device: String,
    /// The part of its filesystem that it shows.
    pub part: PathBuf,
    pub path: PathBuf,
    pub flags: MountFlags,
    pub kind: String,
}

fn path(field: &[u8]) -> PathBuf {
    OsString::from_vec(sxn_proc::from_octal(field)).into()
}

impl Mount {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let dash = 6 + fields.get(6..)?.iter().position(|field| *field == b"-")?;
        let text = |at: usize| Some(String::from_utf8_lossy(fields.get(at)?).into_owned());
        let options = |at: usize| Some(fields.get(at)?.split(|byte| *byte == b','));
        // Of the filesystem's own, only the first counts: `ro` or `rw`.
        let options = options(5)?.chain(options(dash + 3)?.take(1));
        let flag = |option: &[u8]| FLAGS.iter().find(|(name, _)| name.as_bytes() == option);
        let flags = options.filter_map(flag);
        Some(Self {
            id: text(0)?.parse().ok()?,
            device: text(2)?,
            part: path(fields[3]),
            path: path(fields[4]),
            flags: flags.map(|(_, flag)| *flag).collect(),
            kind: text(dash + 1)?,
        })
    }

    /// Its superblock's device, as the kernel numbers it.
    pub fn superblock(&self) -> u32 {
        let (major, minor) = self.device.split_once(':').unwrap_or_default();
        sxn_proc::kernel_device((major.parse().unwrap_or(0), minor.parse().unwrap_or(0)))
    }

    pub fn is_writable(&self) -> bool {
        !self.flags.contains(MountFlags::RDONLY)
    }

    /// Whether it can wait for a server or a process, and so for good. Without `/` nothing runs
    /// anyway.
    pub fn may_stall(&self) -> bool {
        !LOCAL.contains(&self.kind.as_str()) && self.path != *"/"
    }

    /// Whether the kernel makes its files up.
    pub fn is_virtual(&self) -> bool {
        ["proc", "sysfs", "devtmpfs", "devpts", "cgroup2"].contains(&self.kind.as_str())
    }

    pub fn can_be_layer(&self) -> bool {
        self.is_writable() && COVERED.contains(&self.kind.as_str())
    }

    /// Where `other`'s root lies under this one's, if it does.
    pub fn way_to(&self, other: &Self) -> Option<PathBuf> {
        if self.device != other.device {
            return None;
        }
        Some(other.part.strip_prefix(&self.part).ok()?.into())
    }
}

/// `process` is a pid, or `self`.
pub fn of(process: &str) -> io::Result<Vec<Mount>> {
    let table = fs::read(format!("/proc/{process}/mountinfo"))?;
    Ok(table.split(|byte| *byte == b'\n').filter_map(Mount::parse).collect())
}
