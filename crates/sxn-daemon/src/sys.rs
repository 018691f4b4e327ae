//! The few calls that no crate offers safely.

use std::fs::File;
use std::num::NonZero;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Group, User};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Gives each user that the name service lists to `take`, as it comes.
pub fn list_users(mut take: impl FnMut(User)) {
    static CURSOR: Mutex<()> = Mutex::new(());
    let _only_reader = CURSOR.lock();
    // SAFETY: each entry is copied before the next call reuses it, and the lock keeps other threads
    // out.
    unsafe {
        libc::setpwent();
        while let Some(entry) = libc::getpwent().as_ref() {
            take(entry.into());
        }
        libc::endpwent();
    }
}

/// The same for groups.
pub fn list_groups(mut take: impl FnMut(Group)) {
    static CURSOR: Mutex<()> = Mutex::new(());
    let _only_reader = CURSOR.lock();
    // SAFETY: each entry is copied before the next call reuses it, and the lock keeps other threads
    // out.
    unsafe {
        libc::setgrent();
        while let Some(entry) = libc::getgrent().as_ref() {
            take(entry.into());
        }
        libc::endgrent();
    }
}

/// The supplementary groups that a socket's peer had when it connected.
pub fn peer_groups(socket: BorrowedFd) -> Vec<u32> {
    const MOST_GROUPS: usize = 65536;
    let mut groups = vec![0u32; MOST_GROUPS];
    let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes, which is the size of the buffer.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERGROUPS,
            groups.as_mut_ptr().cast(),
            &mut bytes,
        )
    };
    groups.truncate(if result == 0 { bytes as usize / size_of::<u32>() } else { 0 });
    groups
}

/// Maps the start of a file as code, and unmaps it again.
pub fn map_as_code(file: &File) -> nix::Result<()> {
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_EXEC;
    let flags = MapFlags::MAP_PRIVATE;
    // SAFETY: the kernel chooses a free address, and nothing reads or runs what is there.
    unsafe { munmap(mmap(None, NonZero::<usize>::MIN, protection, flags, file, 0)?, 1) }
}

/// Makes all threads share one heap, of which alone [`trim_heap`] can give back the end.
/// Huge pages would fill the gaps in it again.
pub fn use_one_heap() {
    // A failure costs only memory.
    _ = nix::sys::prctl::set_thp_disable(true);
    // SAFETY: takes only numbers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives freed memory back to the kernel; reading the kernel's BTF takes tens of megabytes.
pub fn trim_heap() {
    // SAFETY: takes only a number.
    unsafe { libc::malloc_trim(0) };
}

/// Has the kernel drop the pages of constant data, and read them from the program's file if they
/// are needed again.
pub fn page_out(data: &'static [u8]) {
    const PAGE: usize = 4096;
    let pages = data.get(data.as_ptr().align_offset(PAGE)..).unwrap_or_default();
    // SAFETY: this advice changes no content.
    unsafe { libc::madvise(pages.as_ptr().cast_mut().cast(), pages.len(), libc::MADV_PAGEOUT) };
}

/// The same for the program's code, most of which has run only to start it.
pub fn page_out_code() {
    // SAFETY: the linker defines both, at the start of the program and at the end of its code.
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let start = &raw const __executable_start;
    let length = (&raw const etext).addr().saturating_sub(start.addr());
    // SAFETY: this advice changes no content.
    unsafe { libc::madvise(start.cast_mut().cast(), length, libc::MADV_PAGEOUT) };
}

/// Lets a task wait until `descriptor` is readable.
pub fn readable(descriptor: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, so it stays open and the same for as long as the result.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?)
}

/// Raises the limit on open files to its ceiling, and that to `wanted` if it can.
pub fn allow_descriptors(wanted: u64) -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let set = |limit| setrlimit(Resource::RLIMIT_NOFILE, limit, limit);
    set(most.max(wanted)).or_else(|_| set(most))
}
