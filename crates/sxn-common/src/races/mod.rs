//! The race rules' vocabulary and their pure parts.

pub mod charge;
pub mod names;
pub mod path_text;
pub mod reach;

crate::words! {
    /// When several fire on one operation with the same action, the first is reported.
    Rule {
        Tempfile = 0 "tempfile",
        Symlink = 1 "symlink",
        Swap = 2 "swap",
        Squat = 3 "squat",
        Plant = 4 "plant",
    }
}

impl Rule {
    #[inline(always)]
    pub const fn bit(self) -> u32 {
        1 << self as u32
    }
}

crate::words! {
    /// How a culprit had a hand in where a path led.
    Route {
        Direct = 0 "direct",
        Resolved = 1 "resolved",
        MovedLink = 2 "moved_link",
        MovedDirectory = 3 "moved_directory",
    }
}

crate::words! {
    Operation {
        Open = 1 "open",
        Create = 2 "create",
        Execute = 3 "exec",
        Mknod = 4 "mknod",
        Mkdir = 5 "mkdir",
        Symlink = 6 "symlink",
        Link = 7 "link",
        Unlink = 8 "unlink",
        Rmdir = 9 "rmdir",
        Rename = 10 "rename",
        Chmod = 11 "chmod",
        Chown = 12 "chown",
        Truncate = 13 "truncate",
        Utimes = 14 "utimes",
        Setxattr = 15 "setxattr",
        Removexattr = 16 "removexattr",
        Getxattr = 17 "getxattr",
        Chattr = 18 "chattr",
        Mount = 19 "mount",
        Umount = 20 "umount",
        Chroot = 21 "chroot",
        Connect = 22 "connect",
        Watch = 23 "watch",
        Bind = 24 "bind",
    }
}
