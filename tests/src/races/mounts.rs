//! The calls that move a mount or change its settings. Kernels differ in how they walk their paths.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::fcntl::{OFlag, open};
use nix::libc::*;
use nix::sys::stat::Mode;

use crate::harness::prelude::*;
use crate::harness::sys::Argument::{Number, Text, Words};
use crate::harness::sys::{self, Argument};

attacks! {
    "symlink" by MALLORY: [
        move_from_a_link, move_to_a_link, move_from_a_link_to_a_descriptor, move_to_a_marked_descriptor,
        move_from_a_marked_descriptor, clear_read_only, pick_a_filesystem,
    ]
}

const HERE: Argument = Number(AT_FDCWD);
/// A `mount_attr` that makes a mount writable.
pub const WRITABLE: [u64; 4] = [0, MOUNT_ATTR_RDONLY, 0, 0];

/// `volume` is a read-only mount that `home/volume` leads to, and `home/dir` leads to `etc`.
pub fn mount_volume() {
    must(
        "mkdir volume free; mount --make-private $(stat -c %m .); mount -t tmpfs -o mode=700 none volume
         touch volume/data; mount -o remount,bind,ro volume",
    );
    plant("volume", "home/volume");
    plant("etc", "home/dir");
}

fn handle(path: &CStr) -> OwnedFd {
    open(path, OFlag::O_PATH, Mode::empty()).unwrap()
}

/// Whether root moves the volume. An end that `is_opened` is given as a descriptor.
fn moves(from: &CStr, to: &CStr, is_opened: [bool; 2]) -> bool {
    const FLAGS: u32 = MOVE_MOUNT_F_SYMLINKS
        | MOVE_MOUNT_T_SYMLINKS
        | MOVE_MOUNT_F_EMPTY_PATH
        | MOVE_MOUNT_T_EMPTY_PATH;
    mount_volume();
    act(ROOT, || {
        let handles = [(from, is_opened[0]), (to, is_opened[1])]
            .map(|(path, is_opened)| (path, is_opened.then(|| handle(path))));
        let mut arguments = Vec::new();
        for (path, handle) in &handles {
            arguments.extend(match handle {
                Some(handle) => [Number(handle.as_raw_fd()), Text(c"")],
                None => [HERE, Text(path)],
            });
        }
        arguments.push(Number(FLAGS as i32));
        sys::call(SYS_move_mount, &arguments).map(drop)
    });
    !exists("volume/data")
}

fn move_from_a_link() -> bool {
    moves(c"home/volume", c"free", [false, false])
}

fn move_to_a_link() -> bool {
    moves(c"volume", c"home/dir", [false, false])
}

fn move_from_a_link_to_a_descriptor() -> bool {
    moves(c"home/volume", c"free", [false, true])
}

fn move_to_a_marked_descriptor() -> bool {
    moves(c"volume", c"home/dir", [false, true])
}

fn move_from_a_marked_descriptor() -> bool {
    moves(c"home/volume", c"free", [true, false])
}

fn clear_read_only() -> bool {
    mount_volume();
    let arguments = [HERE, Text(c"home/volume"), Number(0), Words(&WRITABLE), Number(32)];
    act(ROOT, || sys::call(SYS_mount_setattr, &arguments).map(drop));
    fs::write("volume/data", "harm").is_ok()
}

fn pick_a_filesystem() -> bool {
    mount_volume();
    act(ROOT, || sys::call(SYS_fspick, &[HERE, Text(c"home/volume"), Number(0)]).map(drop))
}
