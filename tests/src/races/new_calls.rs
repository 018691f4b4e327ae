//! Attacks through calls that only the newest kernel has.

use std::os::fd::AsRawFd;

use nix::fcntl::{OFlag, open};
use nix::libc::AT_FDCWD;
use nix::sys::stat::Mode;

use super::mounts::{WRITABLE, mount_volume};
use crate::harness::prelude::*;
use crate::harness::sys;
use crate::harness::sys::Argument::{Number, Text, Words};

attacks! {
    "symlink" by MALLORY: [file_setattr, fchroot, open_tree_attr]
}

fn file_setattr() -> bool {
    plant("etc/config", "home/file");
    act(ROOT, || sys::file_setattr(c"home/file"));
    must("lsattr -l etc/config").contains("No_Dump")
}

fn fchroot() -> bool {
    plant("etc", "home/dir");
    act(ROOT, || {
        let directory = open("home/dir", OFlag::O_PATH, Mode::empty())?;
        sys::call(472, &[Number(directory.as_raw_fd())])?;
        check(exists("/secret"))
    })
}

fn open_tree_attr() -> bool {
    mount_volume();
    let arguments =
        [Number(AT_FDCWD), Text(c"home/volume"), Number(0), Words(&WRITABLE), Number(32)];
    act(ROOT, || sys::call(467, &arguments).map(drop));
    fs::write("volume/data", "harm").is_ok()
}
