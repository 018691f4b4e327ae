//! Filesystems that take several spellings for one name: FAT, ext4 with `casefold`, and what a
//! virtual machine sees of Windows or macOS. There a rule that takes rights away has to hold for
//! each spelling, so both the rule and the name are folded.

use std::borrow::Cow;
use std::os::fd::OwnedFd;

use caseless::Caseless;
use rustix::fs::{self, AtFlags, Mode, OFlags, StatxAttributes, StatxFlags};
use sxn_policy::sandbox::Pattern;
use unicode_normalization::UnicodeNormalization;

use super::names::{self, Name};
use super::rules::Rules;

const CASEFOLD_FLAG: u32 = 0x4000_0000;
const EXFAT_SUPER_MAGIC: i64 = 0x2011_bab0;
const V9FS_MAGIC: i64 = 0x0102_1997;
const CIFS_SUPER_MAGIC: i64 = 0xff53_4d42;
const SMB2_SUPER_MAGIC: i64 = 0xfe53_4d42;
/// On these a directory ignores case only if it has the flag.
const FLAG_DECIDES: [i64; 4] =
    [libc::BTRFS_SUPER_MAGIC, libc::EXT4_SUPER_MAGIC, libc::F2FS_SUPER_MAGIC, libc::TMPFS_MAGIC];
/// On these a server or a program decides, and only a try shows how.
const SERVER_DECIDES: [i64; 5] =
    [CIFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC, libc::NFS_SUPER_MAGIC, SMB2_SUPER_MAGIC, V9FS_MAGIC];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Case {
    #[default]
    Kept,
    Ignored,
}

/// Unicode's default ignorable code points, which ext4 and HFS+ leave out of a comparison.
fn is_invisible(character: char) -> bool {
    matches!(
        character as u32,
        0xad | 0x34f
            | 0x61c
            | 0x115f..=0x1160
            | 0x17b4..=0x17b5
            | 0x180b..=0x180f
            | 0x200b..=0x200f
            | 0x202a..=0x202e
            | 0x2060..=0x206f
            | 0x3164
            | 0xfe00..=0xfe0f
            | 0xfeff
            | 0xffa0
            | 0xfff0..=0xfff8
            | 0x1bca0..=0x1bca3
            | 0x1d173..=0x1d17a
            | 0xe0000..=0xe0fff
    )
}

fn fold_text(bytes: &[u8]) -> Vec<u8> {
    if bytes.is_ascii() {
        return bytes.to_ascii_lowercase();
    }
    let mut folded = Vec::new();
    for chunk in bytes.utf8_chunks() {
        let visible = chunk.valid().chars().filter(|character| !is_invisible(*character));
        folded.extend(visible.nfd().default_case_fold().nfd().collect::<String>().into_bytes());
        folded.extend(chunk.invalid());
    }
    folded
}

fn fold_name(name: &[u8]) -> Name {
    let mut folded = Vec::with_capacity(name.len());
    for part in names::parts(name) {
        // FAT and Windows drop dots and spaces at the end.
        let last = part.iter().rposition(|byte| !b". ".contains(byte));
        folded.push(b'/');
        folded.extend(fold_text(last.map_or(part, |last| &part[..=last])));
    }
    folded
}

/// Whether it looks like `ENV~1`, which FAT and Windows give a long name as its second.
fn is_short_name(part: &[u8]) -> bool {
    let stem = part.split(|byte| *byte == b'.').next().unwrap_or_default();
    let digits = stem.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    stem.len() <= 8 && digits != 0 && stem[..stem.len() - digits].ends_with(b"~")
}

fn is_mount_root(directory: &OwnedFd) -> bool {
    let status = fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::empty());
    status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn listing(directory: &OwnedFd) -> impl Iterator<Item = Vec<u8>> {
    let entries = fs::Dir::read_from(directory).into_iter().flatten().map_while(Result::ok);
    entries.map(|entry| entry.file_name().to_bytes().to_vec())
}

/// Whether `part` leads to a file that is stored under another spelling.
fn is_respelled(directory: &OwnedFd, part: &[u8]) -> bool {
    let exists = fs::statat(directory, part, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    exists && !listing(directory).any(|listed| listed == part)
}

/// Looks for one of a directory's names in the other case. `None` if it has no name to try.
fn try_a_name(directory: &OwnedFd) -> Option<Case> {
    let name = listing(directory).find(|name| name.iter().any(u8::is_ascii_alphabetic))?;
    let swap = |byte: &u8| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte };
    let swapped: Vec<_> = name.iter().map(swap).collect();
    Some(if is_respelled(directory, &swapped) { Case::Ignored } else { Case::Kept })
}

fn probe_open(directory: &OwnedFd) -> Option<Case> {
    let has_flag = fs::ioctl_getflags(directory).map(|flags| flags.bits() & CASEFOLD_FLAG != 0);
    let kind = fs::fstatfs(directory).ok()?.f_type;
    if has_flag == Ok(true) || [libc::MSDOS_SUPER_MAGIC, EXFAT_SUPER_MAGIC].contains(&kind) {
        return Some(Case::Ignored);
    }
    // 9p can give the kind of its server's filesystem, but has no flags.
    if has_flag == Ok(false) && FLAG_DECIDES.contains(&kind) {
        return Some(Case::Kept);
    }
    // Nothing can tell for an empty share, so it gets the stricter answer.
    let is_share = SERVER_DECIDES.contains(&kind) && is_mount_root(directory);
    try_a_name(directory).or(is_share.then_some(Case::Ignored))
}

/// `None` if only a directory above it can tell.
pub fn probe(directory: &[u8]) -> Option<Case> {
    probe_open(&names::open(directory, OFlags::DIRECTORY, Mode::empty()).ok()?)
}

/// Whether a directory, which is open for reading, may take `part` for another name.
pub fn may_respell(directory: &OwnedFd, part: &[u8]) -> bool {
    let is_on_share =
        fs::fstatfs(directory).is_ok_and(|status| SERVER_DECIDES.contains(&status.f_type));
    // A sandbox can spoil a try by deleting the name that is tried, but not a protected one.
    probe_open(directory) == Some(Case::Ignored) || is_on_share && is_respelled(directory, part)
}

impl Case {
    /// That of a directory, or else of the nearest one above that can tell.
    pub fn at(name: &[u8]) -> Self {
        let mut upwards = [name].into_iter().chain(names::directories(name).rev());
        upwards.find_map(probe).unwrap_or_default()
    }

    pub fn name(self, name: &[u8]) -> Cow<'_, [u8]> {
        match self {
            Self::Kept => Cow::Borrowed(name),
            Self::Ignored => Cow::Owned(fold_name(name)),
        }
    }

    /// For a pattern whose root is a name.
    pub fn pattern(self, pattern: &Pattern) -> Cow<'_, Pattern> {
        match self {
            Self::Kept => Cow::Borrowed(pattern),
            Self::Ignored => Cow::Owned(pattern.at(fold_name(&pattern.root)).respelled(fold_text)),
        }
    }
}

/// Whether to probe a mount that the command may never enter. NFS and other FUSE filesystems are
/// left out: they seldom ignore case, and a dead one would hang every sandbox above it.
pub fn is_worth_probing(kind: &[u8]) -> bool {
    const KINDS: &str = "9p bcachefs cifs exfat ext4 f2fs fuseblk hfsplus msdos ntfs ntfs3 smb3 \
                         tmpfs vboxsf vfat virtiofs xfs zfs";
    KINDS.split(' ').any(|known| known.as_bytes() == kind)
}

/// Makes the limits hold for every spelling, because `directory` ignores case.
pub fn ignore(rules: &mut Rules, directory: &[u8]) {
    rules.case = Case::Ignored;
    let folded = fold_name(directory);
    if may_have_short_names(&rules.host(directory)) {
        rules.with_short_names.push(folded.clone());
    }
    rules.without_case.push(folded);
}

/// For a directory that ignores case. Linux's own filesystems and exFAT have no short names.
pub fn may_have_short_names(directory: &[u8]) -> bool {
    let without =
        [libc::EXT4_SUPER_MAGIC, libc::F2FS_SUPER_MAGIC, libc::TMPFS_MAGIC, EXFAT_SUPER_MAGIC];
    !fs::statfs(names::path(directory)).is_ok_and(|status| without.contains(&status.f_type))
}

/// Whether a path may lead to a file whose real name it does not show.
pub fn has_short_name(path: &[u8]) -> bool {
    names::parts(path).any(is_short_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_meets_the_pattern() {
        let pattern = Pattern::parse("/Caf\u{e9}/**/Secrets.y*ml").unwrap();
        let pattern = Case::Ignored.pattern(&pattern);
        let matches = |name: &str| pattern.matches(&Case::Ignored.name(name.as_bytes()));
        for name in [
            "/caf\u{e9}/SECRETS.YML",
            "/CAFE\u{301}/a/secrets.yaml..",
            "/Caf\u{c9}./\u{17f}ec\u{200d}rets.yml",
        ] {
            assert!(matches(name), "{name}");
        }
        assert!(!matches("/cafe/secrets.yml") && !matches("/caf\u{e9}/secret.yml"));
    }

    #[test]
    fn short_names_are_told_from_backups() {
        let is_alias = |path: &str| has_short_name(path.as_bytes());
        assert!(["/ENV~1", "/git~1/hooks", "/SECRET~2.JSO"].into_iter().all(is_alias));
        assert!(!["/main.c~", "/main.c.~1~", "/version-1~2"].into_iter().any(is_alias));
    }
}
