//! Which calls have their wrapper's caller checked, and what an honest return address looks like.

/// When a call's caller is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Never,
    Always,
    /// If this argument has any of these bits.
    With(u32, u32),
}

/// For the calls that start programs, change rights, map code, open sockets or change files.
#[inline(always)]
pub const fn check_of(index: u32) -> Check {
    const PROT_EXEC: u32 = 4;
    // O_WRONLY, O_RDWR and O_CREAT.
    const CHANGING: u32 = 0x43;
    match index {
        // mmap, mprotect and pkey_mprotect; open; openat.
        9 | 10 | 329 => Check::With(2, PROT_EXEC),
        2 => Check::With(1, CHANGING),
        257 => Check::With(2, CHANGING),
        _ if starts_program(index) => Check::Always,
        // shmat and memfd_create.
        30 | 319 => Check::Always,
        // socket, connect, accept, bind, listen, socketpair and accept4.
        41..=43 | 49 | 50 | 53 | 288 => Check::Always,
        // ptrace, the ids and groups, capset, chroot, mount, unshare and setns.
        101 | 105 | 106 | 113 | 114 | 116 | 117 | 119 | 122 | 123 | 126 | 161 | 165 | 272 | 308 => {
            Check::Always
        }
        // rename, mkdir, rmdir, creat, link, unlink, symlink, chmod and chown, and their kin.
        82..=88 | 90..=94 | 258 | 260 | 263..=266 | 268 | 316 | 452 => Check::Always,
        _ => Check::Never,
    }
}

/// clone, fork, execve, execveat and clone3.
#[inline(always)]
pub const fn starts_program(index: u32) -> bool {
    matches!(index, 56 | 57 | 59 | 322 | 435)
}

/// `before` and `after` are the eight bytes on either side of a return address. It has to follow a
/// call, or be the code with which a signal's handler returns.
#[inline(always)]
pub const fn is_return_point(before: u64, after: u64) -> bool {
    const DIRECT: u8 = 0xe8;
    // `mov $15, %rax` and `mov $15, %eax`, each up to the `syscall`.
    const SIGRETURN: u64 = u64::from_le_bytes([0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f]);
    const SHORT_SIGRETURN: u64 = u64::from_le_bytes([0xb8, 15, 0, 0, 0, 0x0f, 0x05, 0]);

    #[inline(always)]
    const fn is_indirect(before: u64, length: u32) -> bool {
        // The opcode 0xff, with 2 in the middle of the next byte.
        (before >> (64 - 8 * length)) & 0x38ff == 0x10ff
    }
    ((before >> 24) as u8 == DIRECT)
        | is_indirect(before, 2)
        | is_indirect(before, 3)
        | is_indirect(before, 4)
        | is_indirect(before, 6)
        | is_indirect(before, 7)
        | (after == SIGRETURN)
        | (after << 8 == SHORT_SIGRETURN << 8)
}
