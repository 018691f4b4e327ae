//! The mappings of a process.

use std::fmt::Display;
use std::{fs, io};

/// `PROT_EXEC`.
const EXECUTABLE: i32 = 4;

/// Whether the path of a mapping stands for memory with no file. Shared memory, in which PHP keeps
/// compiled code, shows as `/dev/zero`.
pub fn is_nameless(path: &[u8]) -> bool {
    path == b"/" || path.starts_with(b"/memfd:") || path == b"/dev/zero"
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Area {
    pub start: u64,
    pub end: u64,
    /// As `mmap` takes it.
    pub protection: i32,
    pub is_shared: bool,
    pub offset: u64,
    /// Its device, as the kernel numbers it, and its inode.
    pub file: Option<(u32, u64)>,
    /// A path, a name in brackets, or nothing.
    pub name: Vec<u8>,
    /// That path no longer leads to its file.
    pub is_deleted: bool,
}

impl Area {
    pub fn all(tid: impl Display) -> io::Result<Vec<Self>> {
        let text = fs::read(format!("/proc/{tid}/maps"))?;
        let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        lines.map(Self::parse).collect::<Option<_>>().ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut words = line.splitn(6, |byte| *byte == b' ');
        let mut next = || str::from_utf8(words.next()?).ok();
        let [range, rights, offset, device, inode] = [next()?, next()?, next()?, next()?, next()?];
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), (major, minor)) = range.split_once('-').zip(device.split_once(':'))?;
        let file =
            (crate::kernel_device((hex(major)? as u32, hex(minor)? as u32)), inode.parse().ok()?);
        let name = words.next().unwrap_or_default().trim_ascii_start();
        Some(Self {
            start: hex(start)?,
            end: hex(end)?,
            protection: (0..3)
                .zip(rights.bytes())
                .map(|(bit, right)| i32::from(right != b'-') << bit)
                .sum(),
            is_shared: rights.ends_with('s'),
            offset: hex(offset)?,
            file: Some(file).filter(|(_, inode)| *inode != 0),
            name: name.strip_suffix(b" (deleted)").unwrap_or(name).into(),
            is_deleted: name.ends_with(b" (deleted)"),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.end - self.start
    }

    pub fn is_code_of_file(&self) -> bool {
        let has_file = self.name.starts_with(b"/") && !is_nameless(&self.name);
        self.protection & EXECUTABLE != 0 && has_file
    }

    /// The vDSO and its kin, which are the kernel's.
    pub fn is_special(&self) -> bool {
        self.name.starts_with(b"[v")
    }

    /// Whether a page that neither has written is the same in both.
    pub fn has_source_of(&self, other: &Self) -> bool {
        let base = |area: &Self| area.file.map(|_| area.start.wrapping_sub(area.offset));
        self.file == other.file && base(self) == base(other)
    }

    /// A path that leads to its file, even if that has been deleted.
    pub fn link(&self, pid: impl Display) -> String {
        format!("/proc/{pid}/map_files/{:x}-{:x}", self.start, self.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_cannot_pass_for_the_vdso() {
        let area =
            Area::parse(b"7f00-8f00 rw-s 00001000 08:01 77     /tmp/\xff b [vdso] (deleted)")
                .unwrap();
        assert!(area.is_shared && !area.is_special());
        assert_eq!((area.protection, area.offset, area.file), (3, 4096, Some((8 << 20 | 1, 77))));
        assert_eq!(area.name, b"/tmp/\xff b [vdso]");
    }

    #[test]
    fn shared_memory_is_no_files_code() {
        let is_code = |line: &[u8]| Area::parse(line).unwrap().is_code_of_file();
        assert!(is_code(b"7f00-8f00 r-xp 00001000 08:01 77     /usr/lib/libz.so.1 (deleted)"));
        assert!(!is_code(b"7f00-8f00 r-xs 08000000 00:01 1025   /dev/zero (deleted)"));
        assert!(!is_code(b"7f00-8f00 r-xs 00000000 00:01 1026   /memfd:jit (deleted)"));
    }
}
