//! `/proc/locks`.

use std::{fs, io};

/// The holder of a delegation hears of a change to the file first, and may hold the change up.
#[derive(Debug, PartialEq)]
pub struct Delegation {
    pub pid: u32,
    /// Major and minor, of the filesystem's superblock.
    pub device: (u32, u32),
    pub inode: u64,
}

impl Delegation {
    pub fn all() -> io::Result<Vec<Self>> {
        Ok(fs::read_to_string("/proc/locks")?.lines().filter_map(Self::parse).collect())
    }

    fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [_, "DELEG", _, _, pid, file, ..] = words[..] else { return None };
        let [major, minor, inode] = file.split(':').collect::<Vec<_>>()[..] else { return None };
        let hex = |digits| u32::from_str_radix(digits, 16).ok();
        Some(Self {
            pid: pid.parse().ok()?,
            device: (hex(major)?, hex(minor)?),
            inode: inode.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_delegations_are_read() {
        let found = Delegation::parse("2: DELEG  ACTIVE    READ 812 fe:10:131073 0 EOF");
        assert_eq!(found, Some(Delegation { pid: 812, device: (254, 16), inode: 131073 }));
        assert_eq!(Delegation::parse("1: LEASE  ACTIVE    READ 812 fe:10:12 0 EOF"), None);
    }
}
