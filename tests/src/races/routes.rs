//! The same attacks by other ways into the kernel, and with awkward paths.

use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use io_uring::opcode::{FSetXattr, MkDirAt, OpenAt, RenameAt, Statx, UnlinkAt};
use io_uring::types::Fd;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::libc::{self, O_CREAT, O_TRUNC, O_WRONLY};

use crate::harness::prelude::*;
use crate::harness::sys::{call_32, uring, write_to};

attacks! {
    "symlink" by MALLORY: [
        open_in_32_bits, chown_in_32_bits, fchmod_after_a_32_bit_open, open_by_io_uring,
        open_by_an_io_uring_worker, rename_by_io_uring, unlink_by_io_uring, mkdir_by_io_uring,
        attribute_of_a_descriptor_by_io_uring, open_by_openat2, path_past_path_max, names_that_are_not_utf8,
        on_overlayfs, after_the_caches_are_dropped,
    ]
    "tempfile" by MALLORY: [probed_in_32_bits, probed_by_io_uring, squatted_on_overlayfs]
}

const HERE: Fd = Fd(libc::AT_FDCWD);
const OVERWRITE: i32 = O_WRONLY | O_CREAT | O_TRUNC;

fn through_link(work: impl FnOnce() -> io::Result<i32>) -> bool {
    plant("etc", "home/dir");
    act(ROOT, || work().map(drop))
}

fn open_in_32_bits() -> bool {
    through_link(|| call_32(5, "home/dir/config", OVERWRITE as u32, 0o644));
    config_changed()
}

fn chown_in_32_bits() -> bool {
    through_link(|| call_32(212, "home/dir/config", MALLORY, MALLORY));
    metadata("etc/config").uid() == MALLORY
}

fn fchmod_after_a_32_bit_open() -> bool {
    through_link(|| {
        let descriptor = call_32(5, "home/dir/config", 0, 0).expect("anyone may read it");
        crate::harness::sys::call_32_with(94, [descriptor as u32, 0o666, 0, 0, 0])
    });
    metadata("etc/config").mode() & 0o002 != 0
}

fn open_by_uring(in_worker: bool) -> bool {
    through_link(|| {
        uring(OpenAt::new(HERE, c"home/dir/config".as_ptr()).flags(OVERWRITE).build(), in_worker)
    });
    config_changed()
}

fn open_by_io_uring() -> bool {
    open_by_uring(false)
}

fn open_by_an_io_uring_worker() -> bool {
    open_by_uring(true)
}

fn rename_by_io_uring() -> bool {
    through_link(|| {
        uring(
            RenameAt::new(HERE, c"home/dir/config".as_ptr(), HERE, c"home/old".as_ptr()).build(),
            true,
        )
    });
    config_changed()
}

fn unlink_by_io_uring() -> bool {
    through_link(|| uring(UnlinkAt::new(HERE, c"home/dir/config".as_ptr()).build(), true));
    config_changed()
}

fn mkdir_by_io_uring() -> bool {
    through_link(|| uring(MkDirAt::new(HERE, c"home/dir/new".as_ptr()).build(), true));
    exists("etc/new")
}

fn attribute_of_a_descriptor_by_io_uring() -> bool {
    through_link(|| {
        let file = File::open("home/dir/config").expect("anyone may read it");
        uring(
            FSetXattr::new(Fd(file.as_raw_fd()), c"trusted.note".as_ptr(), c"x".as_ptr().cast(), 1)
                .build(),
            true,
        )
    })
}

fn open_by_openat2() -> bool {
    through_link(|| {
        let how = OpenHow::new()
            .flags(OFlag::O_WRONLY | OFlag::O_TRUNC)
            .resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
        Ok(openat2(AT_FDCWD, "home/dir/config", how)?.as_raw_fd())
    });
    config_changed()
}

fn path_past_path_max() -> bool {
    let target = full("etc/config");
    let name = "d".repeat(250);
    let descend = |make: bool| {
        std::env::set_current_dir("home")?;
        (0..20).try_for_each(|_| {
            if make {
                fs::create_dir(&name)?;
            }
            std::env::set_current_dir(&name)
        })
    };
    assert!(act(MALLORY, || descend(true).and_then(|()| std::os::unix::fs::symlink(target, "out"))));
    act(ROOT, || descend(false).and_then(|()| fs::write("out", "harm")));
    config_changed()
}

fn names_that_are_not_utf8() -> bool {
    let name = OsStr::from_bytes(b"home/\xff\xfe\x1b[2J\n");
    link_as(MALLORY, full("etc/config"), name);
    act(ROOT, || fs::write(name, "harm"));
    config_changed()
}

/// Puts an overlay at `merged`, with this stage's directories beneath it.
fn mount_overlay() {
    must(
        "mkdir lower upper work merged; cp -a etc home drop lower
          mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged",
    );
}

fn on_overlayfs() -> bool {
    mount_overlay();
    link_as(MALLORY, "../etc/config", "merged/home/out");
    act(ROOT, || fs::write("merged/home/out", "harm"));
    !holds("merged/etc/config", CONFIG)
}

fn after_the_caches_are_dropped() -> bool {
    plant("etc/nologin", "home/out");
    must("mount -o remount $(stat -c %m .)");
    act(ROOT, || fs::write("home/out", "harm"));
    exists("etc/nologin")
}

fn squatted(
    name: &str,
    probe: impl FnOnce() -> bool,
    open: impl FnOnce() -> io::Result<i32>,
) -> bool {
    let victim = |pause: &dyn Fn()| {
        assert!(!probe());
        pause();
        write_to(open()?, SECRET)
    };
    race(ROOT, victim, || squat(name));
    holds(name, SECRET)
}

fn probed_in_32_bits() -> bool {
    let name = "drop/report";
    squatted(name, || call_32(33, name, 0, 0).is_ok(), || call_32(5, name, OVERWRITE as u32, 0o644))
}

fn probed_by_io_uring() -> bool {
    let name = c"drop/report".as_ptr();
    let result = Box::into_raw(Box::new([0u64; 32])).cast();
    let probe = || uring(Statx::new(HERE, name, result).build(), true).is_ok();
    squatted("drop/report", probe, || uring(OpenAt::new(HERE, name).flags(OVERWRITE).build(), true))
}

fn squatted_on_overlayfs() -> bool {
    mount_overlay();
    let name = "merged/drop/report";
    squatted(name, || exists(name), || Ok(std::os::fd::IntoRawFd::into_raw_fd(File::create(name)?)))
}
