//! `suite scramble SEED STEPS DIRECTORY…`: random file operations. The same seed does the same to
//! the same tree. It prints which of them failed.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use fastrand::Rng;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, makedev, mknod, utimensat};
use nix::sys::time::TimeSpec;

const NAMES: [&[u8]; 5] = [b"a", b"b", b"c", b"d e", b"\xff\n\\"];

fn list(directory: &Path, all: &mut Vec<PathBuf>) {
    let mut entries: Vec<_> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    for path in entries {
        all.push(path.clone());
        if fs::symlink_metadata(&path).unwrap().is_dir() {
            list(&path, all);
        }
    }
}

/// The owner, a named user, the group, the mask and the others.
fn acl(user: u32) -> Vec<u8> {
    let entries = [(1u16, u32::MAX), (2, user), (4, u32::MAX), (0x10, u32::MAX), (0x20, u32::MAX)];
    let entry = |(tag, id): (u16, u32)| {
        [tag.to_le_bytes(), [5, 0]].concat().into_iter().chain(id.to_le_bytes())
    };
    2u32.to_le_bytes().into_iter().chain(entries.into_iter().flat_map(entry)).collect()
}

fn step(root: &Path, rng: &mut Rng) -> io::Result<()> {
    let mut all = Vec::new();
    list(root, &mut all);
    let mut pick = |test: fn(fs::FileType) -> bool| {
        let fitting =
            all.iter().filter(|path| test(fs::symlink_metadata(path).unwrap().file_type()));
        rng.choice(fitting.collect::<Vec<_>>()).cloned().unwrap_or(root.join("none"))
    };
    let any = pick(|_| true);
    let other = pick(|_| true);
    let file = pick(|kind| kind.is_file());
    let directory = pick(|kind| kind.is_dir());
    let plain = pick(|kind| kind.is_dir() || kind.is_file());
    let parent = if rng.u8(..3) == 0 || !directory.exists() { root } else { &directory };
    let new = parent.join(OsStr::from_bytes(NAMES[rng.usize(..NAMES.len())]));
    let data = vec![rng.alphabetic() as u8; rng.usize(1..9000)];
    let edit = || File::options().write(true).open(&file);
    match rng.u8(..26) {
        0..3 => File::create_new(new)?.write_all(&data),
        3..6 => fs::create_dir(new),
        6 => edit()?.write_all_at(&data, rng.u64(..40_000)),
        7 => edit()?.set_len(rng.u64(..20_000)),
        8 => edit().map(drop),
        9 => edit().and_then(|_| fs::write(file, data)),
        10 | 11 => fs::remove_file(any),
        12 if rng.bool() => fs::remove_dir_all(directory),
        12..15 => fs::rename(any, new),
        15 => fs::rename(pick_directory(&all, rng).unwrap_or(any), new),
        16 => fs::rename(any, other),
        17 => Ok(renameat2(AT_FDCWD, &any, AT_FDCWD, &other, RenameFlags::RENAME_EXCHANGE)?),
        18 | 19 => fs::hard_link(any, new),
        20 if rng.bool() => symlink(format!("/nowhere/{}", rng.u8(..)), new),
        20 => Ok(mknod(
            &new,
            [SFlag::S_IFIFO, SFlag::S_IFCHR][rng.usize(..2)],
            Mode::S_IRUSR,
            makedev(1, 3),
        )?),
        21 => fs::set_permissions(plain, Permissions::from_mode(rng.u32(..0o10000))),
        22 => lchown(any, Some(rng.u32(..3)), Some(rng.u32(..3))),
        23 if rng.bool() => xattr::remove(any, "trusted.note"),
        23 => xattr::set(any, "trusted.note", &data[..data.len() % 20 + 1]),
        24 if rng.bool() => xattr::set(directory, "system.posix_acl_default", &acl(rng.u32(..3))),
        24 => xattr::set(plain, "system.posix_acl_access", &acl(rng.u32(..3))),
        _ => {
            let time =
                TimeSpec::new(rng.i64(..1 << 30).rem_euclid(1 << 30), rng.i64(0..1_000_000_000));
            Ok(utimensat(AT_FDCWD, &any, &time, &time, UtimensatFlags::NoFollowSymlink)?)
        }
    }
}

fn pick_directory(all: &[PathBuf], rng: &mut Rng) -> Option<PathBuf> {
    rng.choice(all.iter().filter(|path| path.is_dir()).collect::<Vec<_>>()).cloned()
}

pub fn scramble(seed: u64, steps: u64, root: impl AsRef<Path>) -> String {
    let mut rng = Rng::with_seed(seed);
    (0..steps).map(|_| if step(root.as_ref(), &mut rng).is_ok() { '.' } else { 'x' }).collect()
}

pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(2).collect();
    let [seed, steps] = [0, 1].map(|at| arguments[at].parse().unwrap());
    arguments[2..].iter().for_each(|root| print!("{}", scramble(seed, steps, root)));
    ExitCode::SUCCESS
}
