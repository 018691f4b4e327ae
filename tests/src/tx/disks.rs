//! Small filesystems that a test can fill, and whose power it can cut.

use crate::harness::prelude::*;
use crate::harness::sys;

pub struct Disk {
    pub kind: &'static str,
    pub path: String,
    image: String,
}

impl Disk {
    pub fn new(kind: &'static str, path: &str) -> Self {
        let path = full(path);
        let disk = Self { kind, image: format!("/dev/shm/{}", path.replace('/', "-")), path };
        let format = match kind {
            "tmpfs" => "16M $0",
            "ext4" => "16M $0; mkfs.ext4 -q -b 4096 -I 256 -E lazy_itable_init=0 $0",
            "xfs" => "300M $0; mkfs.xfs -q $0",
            _ => "120M $0; mkfs.btrfs -q $0",
        };
        must(&format!(
            "modprobe -qa loop {kind} || true; mkdir -p {}; truncate -s {}",
            disk.path,
            format.replace("$0", &disk.image)
        ));
        disk.mount();
        disk
    }

    pub fn mount(&self) {
        let options = if self.kind == "tmpfs" { "size=16M,mode=755" } else { "loop" };
        must(&format!("mount -t {} -o {options} {} {}", self.kind, self.image, self.path));
    }

    pub fn unmount(&self) {
        must(&format!("umount {}", self.path));
    }

    /// Nothing that is written from now on survives [`Self::restart`]. With `log_survives`, the
    /// filesystem has just written its own journal, but not the data that it holds back.
    pub fn cut(&self, log_survives: bool) {
        match self.kind {
            // It cannot be shut down, but its image holds only what has been sent to the disk.
            "btrfs" => _ = must(&format!("cp --sparse=always {0} {0}.cut", self.image)),
            _ => sys::shut_down(&self.path, log_survives),
        }
    }

    pub fn restart(&self) {
        self.unmount();
        if self.kind == "btrfs" {
            fs::rename(format!("{}.cut", self.image), &self.image).unwrap();
        }
        self.mount();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        sh(ROOT, &format!("sxnctl tx abort t || true; umount -l {}; rm {}", self.path, self.image));
    }
}
