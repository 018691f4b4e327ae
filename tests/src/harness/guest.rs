//! Prepares the guest: users, filesystems, and the programs under test.

use std::{env, fs};

use super::stage::must;

pub const ROOT: u32 = 0;
/// The attacker.
pub const MALLORY: u32 = 60001;
/// A daemon's user, in the group `team`.
pub const SERVICE: u32 = 60002;
/// An ordinary user, in the group `team`.
pub const PEER: u32 = 60003;
/// In the group `sudo`.
pub const ADMIN: u32 = 60004;
pub const TEAM: u32 = 60010;

pub const TMPFS: &str = "/run/stages/tmpfs";
pub const EXT4: &str = "/run/stages/ext4";

const SETUP: &str = r#"
    mkdir -p /run/stages/tmpfs /run/stages/ext4
    mount -t tmpfs -o mode=755 stages /run/stages/tmpfs
    mount -t ext4 /dev/vda /run/stages/ext4
    for rule in symlinks hardlinks fifos regular; do echo 0 > /proc/sys/fs/protected_$rule; done
    mountpoint -q /sys/fs/cgroup || mount -t cgroup2 cgroup2 /sys/fs/cgroup
    ip link set lo up
    rm -rf /etc/sxn /var/lib/sxn
    # The guest's shadow file is a bind mount, which useradd could not replace.
    ! mountpoint -q /etc/shadow || umount /etc/shadow
    rm -f /etc/shadow /etc/gshadow
    sed -i -E '/^(sudo|wheel|sxn|team|mallory|service|peer|admin):/d' /etc/passwd /etc/group
    id=60000
    for name in mallory service peer admin; do
        id=$((id + 1))
        echo "$name:x:$id:$id::/:/bin/sh" >> /etc/passwd
        echo "$name:x:$id:" >> /etc/group
    done
    printf 'sudo:x:27:admin\nteam:x:60010:service,peer\nsxn:x:60011:\n' >> /etc/group
"#;

pub fn refuse_other_machines() {
    let command_line = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(
        command_line.contains("virtme"),
        "this changes users, mounts and the kernel: use `cargo xtask vm-test`"
    );
}

pub fn prepare() {
    refuse_other_machines();
    must(SETUP);
    let own = env::current_exe().unwrap();
    for program in [
        "sxnd", "sxnctl", "subject", "suite", "count", "show", "transfer", "handle", "stale",
        "escape", "racer", "nginx",
    ] {
        fs::copy(own.with_file_name(program), format!("/usr/bin/{program}")).unwrap();
    }
    fs::copy(own.with_file_name("libsxn.so"), "/usr/lib/libsxn.so.1").unwrap();
}

/// The kernel's flags for a warning, an oops and a soft lockup.
pub fn kernel_taint() -> u32 {
    let flags: u32 =
        fs::read_to_string("/proc/sys/kernel/tainted").unwrap().trim().parse().unwrap();
    flags & (1 << 9 | 1 << 7 | 1 << 14)
}

/// An emulated guest boots with fixed addresses, for speed. Any other keeps them random.
pub fn randomise_addresses(is_wanted: bool) {
    if fs::read_to_string("/proc/cmdline").unwrap().contains("norandmaps") {
        fs::write("/proc/sys/kernel/randomize_va_space", if is_wanted { "2" } else { "0" })
            .unwrap();
    }
}
