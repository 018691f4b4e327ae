//! One number for each way into the kernel. A native call's is its own.

/// The calls of the 32-bit entry start here.
pub const I386: u32 = 512;
/// That entry's `socketcall` and `ipc`, by their first argument.
pub const SOCKETCALL: u32 = 1024;
pub const IPC: u32 = 1056;
pub const X32: u32 = 1088;
/// A number that no kernel has.
pub const UNKNOWN: u32 = 1089;
/// An index fits in this many bits.
pub const BITS: u32 = 11;

pub const MUNMAP: u32 = 11;
pub const SIGRETURN: u32 = 15;
pub const MREMAP: u32 = 25;
pub const MKDIR: u32 = 83;
pub const GETPGID: u32 = 121;

/// `narrow` says that the call came through the 32-bit entry.
#[inline(always)]
pub fn of(number: u32, narrow: bool, first_argument: impl FnOnce() -> u64) -> u32 {
    if !narrow {
        return match number {
            ..I386 => number,
            _ if number >> 30 == 1 => X32,
            _ => UNKNOWN,
        };
    }
    if number != 102 && number != 117 {
        return if number < I386 { I386 + number } else { UNKNOWN };
    }
    // The upper half of ipc's first argument is a version.
    let (first, mask) = if number == 102 { (SOCKETCALL, u32::MAX) } else { (IPC, 0xffff) };
    let inner = first_argument() as u32 & mask;
    if inner < 32 { first + inner } else { UNKNOWN }
}
