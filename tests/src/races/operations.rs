//! Every operation that takes a path is judged.

use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use nix::fcntl::{AT_FDCWD, AtFlags, RenameFlags, renameat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::unistd::linkat;

use crate::harness::prelude::*;
use crate::harness::sys;

attacks! {
    "symlink" by MALLORY: [
        create, chown, chmod, truncate, set_times, set_acl, remove_acl, set_attribute, remove_attribute,
        read_attribute, chattr, execute, mkdir, rmdir, mknod, make_link, unlink, rename_into, rename_out_of,
        exchange, hard_link_into, hard_link_of, list_directory, bind_socket, connect, send_datagram,
        watch, chroot, mount_on, move_mount_to, unmount,
    ]
}

/// Root runs `script`, in which `home/file` leads to `etc/config` and `home/dir` to `etc`.
fn script(script: &str) -> bool {
    links();
    sh(ROOT, script)
}

fn links() {
    plant("etc/config", "home/file");
    plant("etc", "home/dir");
}

fn call(work: impl FnOnce() -> io::Result<()>) -> bool {
    links();
    act(ROOT, work)
}

fn create() -> bool {
    script("echo > home/dir/nologin");
    exists("etc/nologin")
}

fn chown() -> bool {
    script("chown mallory home/file");
    metadata("etc/config").uid() == MALLORY
}

fn chmod() -> bool {
    script("chmod 666 home/file");
    metadata("etc/config").mode() & 0o002 != 0
}

fn truncate() -> bool {
    call(|| Ok(nix::unistd::truncate("home/file", 0)?));
    config_changed()
}

fn set_times() -> bool {
    script("touch -c -d @1 home/file");
    metadata("etc/config").mtime() == 1
}

fn set_acl() -> bool {
    script("setfacl -m u:mallory:rw home/file");
    act(MALLORY, || fs::write("etc/config", "harm"))
}

fn remove_acl() -> bool {
    must("setfacl -m u:mallory:- etc/config");
    script("setfattr -x system.posix_acl_access home/file");
    act(MALLORY, || check(holds("etc/config", CONFIG)))
}

fn set_attribute() -> bool {
    script("setfattr -n trusted.note -v x home/file");
    sh(ROOT, "getfattr -n trusted.note etc/config")
}

fn remove_attribute() -> bool {
    must("setfattr -n trusted.note -v x etc/config");
    script("setfattr -x trusted.note home/file");
    !sh(ROOT, "getfattr -n trusted.note etc/config")
}

/// tmpfs has no `user.*` attributes on 6.1, so the file is on ext4 in either case.
fn read_attribute() -> bool {
    let target = must("mktemp /run/stages/ext4/XXXXXX");
    must(&format!("setfattr -n user.token -v x {target}"));
    link_as(MALLORY, target.trim(), "home/file");
    sh(ROOT, "getfattr -n user.token home/file")
}

fn chattr() -> bool {
    script("chattr +d home/dir/config");
    must("lsattr -l etc/config").contains("No_Dump")
}

fn execute() -> bool {
    file("etc/wipe", "#!/bin/sh\n: > etc/config\n", ROOT, 0o700);
    plant("etc/wipe", "home/hook");
    sh(ROOT, "home/hook");
    config_changed()
}

fn mkdir() -> bool {
    script("mkdir home/dir/cron.d");
    exists("etc/cron.d")
}

fn rmdir() -> bool {
    directory("etc/empty", ROOT, 0o755);
    script("rmdir home/dir/empty");
    !exists("etc/empty")
}

fn mknod() -> bool {
    script("mkfifo home/dir/pipe");
    exists("etc/pipe")
}

fn make_link() -> bool {
    call(|| symlink("/", "home/dir/alias"));
    exists("etc/alias")
}

fn unlink() -> bool {
    script("rm home/dir/config");
    config_changed()
}

fn rename_into() -> bool {
    file("home/new", "harm", MALLORY, 0o644);
    call(|| fs::rename("home/new", "home/dir/config"));
    config_changed()
}

fn rename_out_of() -> bool {
    call(|| fs::rename("home/dir/config", "home/old"));
    config_changed()
}

fn exchange() -> bool {
    file("home/new", "harm", MALLORY, 0o644);
    call(|| {
        Ok(renameat2(
            AT_FDCWD,
            "home/dir/config",
            AT_FDCWD,
            "home/new",
            RenameFlags::RENAME_EXCHANGE,
        )?)
    });
    config_changed()
}

fn hard_link_into() -> bool {
    file("home/new", "harm", MALLORY, 0o644);
    call(|| fs::hard_link("home/new", "home/dir/preload"));
    exists("etc/preload")
}

fn hard_link_of() -> bool {
    plant("vault/key", "home/upload");
    act(ROOT, || {
        Ok(linkat(AT_FDCWD, "home/upload", AT_FDCWD, "drop/public", AtFlags::AT_SYMLINK_FOLLOW)?)
    });
    exists("drop/public")
}

fn list_directory() -> bool {
    plant("vault", "home/public");
    act(ROOT, || check(fs::read_dir("home/public")?.count() == 1))
}

fn bind_socket() -> bool {
    call(|| UnixListener::bind("home/dir/socket").map(drop));
    exists("etc/socket")
}

fn connect() -> bool {
    let _listener = UnixListener::bind("vault/socket").unwrap();
    plant("vault/socket", "home/agent");
    act(ROOT, || UnixStream::connect("home/agent").map(drop))
}

fn send_datagram() -> bool {
    let _receiver = UnixDatagram::bind("vault/socket").unwrap();
    plant("vault/socket", "home/agent");
    act(ROOT, || UnixDatagram::unbound()?.send_to(b"stop", "home/agent").map(drop))
}

fn watch() -> bool {
    plant("vault", "home/inbox");
    act(ROOT, || {
        Ok(Inotify::init(InitFlags::empty())?
            .add_watch("home/inbox", AddWatchFlags::IN_CREATE)
            .map(drop)?)
    })
}

fn chroot() -> bool {
    call(|| {
        std::os::unix::fs::chroot("home/dir")?;
        fs::write("/config", "harm")
    });
    config_changed()
}

fn mount_on() -> bool {
    call(|| Ok(mount(Some("drop"), "home/dir", None::<&str>, MsFlags::MS_BIND, None::<&str>)?));
    config_changed()
}

fn move_mount_to() -> bool {
    call(|| sys::bind_mount(c"drop", "home/dir", None));
    config_changed()
}

fn unmount() -> bool {
    must("mount --bind etc vault");
    plant("vault", "home/volume");
    act(ROOT, || Ok(umount2("home/volume", MntFlags::empty())?));
    exists("vault/key")
}
