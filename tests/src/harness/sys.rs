//! The system calls that the standard library and nix do not offer safely.

use std::arch::asm;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use io_uring::{IoUring, squeue};
use nix::errno::Errno;
use nix::libc;
use nix::unistd::{ForkResult, Pid};

/// The exit code of a child that panicked.
pub const PANICKED: i32 = 101;

/// Runs `child` in a new process, which exits with its result.
pub fn fork(child: impl FnOnce() -> i32) -> Pid {
    // SAFETY: the suite has one thread, so the child may do anything.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        // SAFETY: takes only a number.
        ForkResult::Child => unsafe {
            libc::_exit(catch_unwind(AssertUnwindSafe(child)).unwrap_or(PANICKED))
        },
    }
}

/// Puts `/dev/null` in the place of each socket that listens.
pub fn close_listeners() {
    let null = std::fs::File::open("/dev/null").unwrap();
    for number in 3..256 {
        let mut is_listening = 0i32;
        let mut size = 4;
        let place = (&raw mut is_listening).cast();
        // SAFETY: the kernel writes at most `size` bytes, and the descriptor's number stays taken.
        unsafe {
            libc::getsockopt(number, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, place, &raw mut size);
            if is_listening != 0 {
                libc::dup3(std::os::fd::AsRawFd::as_raw_fd(&null), number, libc::O_CLOEXEC);
            }
        }
    }
}

pub fn before_exec(
    command: &mut Command,
    step: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: the suite has one thread, so the child may do anything.
    unsafe { command.pre_exec(step) };
}

/// The address of a copy that 32-bit calls can reach, with zeros after it.
pub fn low_copy(bytes: &[u8]) -> u32 {
    let page = Mapping::new(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT, -1).unwrap();
    assert!(bytes.len() < 4096);
    page.fill(bytes);
    std::mem::ManuallyDrop::new(page).address() as u32
}

/// A call through the 32-bit entry, whose first argument is a path.
pub fn call_32(number: u32, path: &str, second: u32, third: u32) -> io::Result<i32> {
    call_32_with(number, [low_copy(path.as_bytes()), second, third, 0, 0])
}

/// A call through the 32-bit entry that writes none of the caller's memory. Its sixth argument is
/// zero.
pub fn call_32_with(
    number: u32,
    [first, second, third, fourth, fifth]: [u32; 5],
) -> io::Result<i32> {
    let mut result = number as i32;
    // SAFETY: only the listed registers change. rbx and rbp are reserved, so they are put back.
    unsafe {
        asm!("push rbp", "xor ebp, ebp", "xchg r12, rbx", "int 0x80", "xchg r12, rbx", "pop rbp",
             inout("r12") u64::from(first) => _, inout("eax") result, in("ecx") second, in("edx") third,
             in("esi") fourth, in("edi") fifth, out("r8") _, out("r9") _, out("r10") _, out("r11") _);
    }
    if (-4095..0).contains(&result) {
        Err(io::Error::from_raw_os_error(-result))
    } else {
        Ok(result)
    }
}

/// Runs one io_uring request, which may point only at static data. With `in_worker`, one of the
/// kernel's threads does the work.
pub fn uring(request: squeue::Entry, in_worker: bool) -> io::Result<i32> {
    let mut ring = IoUring::new(2).expect("the kernel has io_uring");
    let request = if in_worker { request.flags(squeue::Flags::ASYNC) } else { request };
    // SAFETY: static data outlasts the request.
    unsafe { ring.submission().push(&request) }.unwrap();
    ring.submit_and_wait(1)?;
    let result = ring.completion().next().unwrap().result();
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}

pub fn write_to(descriptor: i32, text: &str) -> io::Result<()> {
    // SAFETY: the caller has just been given the descriptor, and it stays open.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    Ok(nix::unistd::write(descriptor, text.as_bytes()).map(drop)?)
}

/// Mounts `source` at `target` with the new mount calls, with the ids of a user namespace if given.
pub fn bind_mount(source: &CStr, target: &str, ids: Option<BorrowedFd>) -> io::Result<()> {
    const FOLLOW_TARGET: u32 = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_SYMLINKS;
    let target = CString::new(target)?;
    let here = libc::AT_FDCWD;
    // SAFETY: each pointer is a string or a structure that outlives its call, and the descriptor is
    // new.
    unsafe {
        let tree = Errno::result(libc::syscall(
            libc::SYS_open_tree,
            here,
            source.as_ptr(),
            libc::OPEN_TREE_CLONE,
        ))?;
        let tree = OwnedFd::from_raw_fd(tree as i32);
        if let Some(ids) = ids {
            let change = [libc::MOUNT_ATTR_IDMAP, 0, 0, ids.as_raw_fd() as u64];
            let call = libc::SYS_mount_setattr;
            let flags = libc::AT_EMPTY_PATH;
            Errno::result(libc::syscall(
                call,
                tree.as_raw_fd(),
                c"".as_ptr(),
                flags,
                &change,
                size_of_val(&change),
            ))?;
        }
        Errno::result(libc::syscall(
            libc::SYS_move_mount,
            tree.as_raw_fd(),
            c"".as_ptr(),
            here,
            target.as_ptr(),
            FOLLOW_TARGET,
        ))?;
    }
    Ok(())
}

/// An argument of [`call`].
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Number(i32),
    Text(&'a CStr),
    Words(&'a [u64]),
}

/// A call that libc does not know, and that writes none of the caller's memory.
pub fn call(number: i64, arguments: &[Argument]) -> io::Result<i64> {
    let mut registers = [0; 5];
    for (register, argument) in registers.iter_mut().zip(arguments) {
        *register = match argument {
            Argument::Number(number) => *number as usize,
            Argument::Text(text) => text.as_ptr() as usize,
            Argument::Words(words) => words.as_ptr() as usize,
        };
    }
    let [first, second, third, fourth, fifth] = registers;
    // SAFETY: the kernel only reads what the arguments borrow.
    Ok(Errno::result(unsafe { libc::syscall(number, first, second, third, fourth, fifth) })?)
}

/// Sets the flag "no dump", as `chattr +d` does, but by a path.
pub fn file_setattr(path: &CStr) -> io::Result<()> {
    use Argument::{Number, Text, Words};
    const NO_DUMP: u64 = 0x80;
    call(469, &[Number(libc::AT_FDCWD), Text(path), Words(&[NO_DUMP, 0, 0]), Number(24)]).map(drop)
}

/// Makes ext4 or XFS stop writing at once. With `flush_log`, its metadata still gets to the disk.
pub fn shut_down(directory: &str, flush_log: bool) {
    const SHUTDOWN: libc::c_ulong = 0x8004_587d;
    let directory = std::fs::File::open(directory).unwrap();
    let how = if flush_log { 1u32 } else { 2 };
    // SAFETY: the request reads one number.
    assert_eq!(unsafe { libc::ioctl(directory.as_raw_fd(), SHUTDOWN, &raw const how) }, 0);
}

/// A writable mapping of a page.
pub struct Mapping(*mut u8);

impl Mapping {
    pub fn of(path: &str) -> Self {
        let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
        Self::new(libc::MAP_SHARED, file.as_raw_fd()).unwrap()
    }

    pub fn new(flags: i32, descriptor: i32) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses a free address.
        let page = unsafe { libc::mmap(std::ptr::null_mut(), 1, access, flags, descriptor, 0) };
        if page == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self(page.cast()))
        }
    }

    /// As a 32-bit program makes it.
    pub fn new_32(flags: i32, descriptor: i32) -> io::Result<Self> {
        const MMAP2: u32 = 192;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let page = call_32_with(MMAP2, [0, 1, access as u32, flags as u32, descriptor as u32])?;
        Ok(Self(page as u32 as usize as *mut u8))
    }

    /// The same at another address.
    pub fn moved(self) -> io::Result<Self> {
        let place = Self::new(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
        let how = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both pages are ours, and nothing refers to either.
        let page = unsafe { libc::mremap(self.0.cast(), 1, 1, how, place.0) };
        std::mem::forget(self);
        if page == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(place) }
    }

    /// The second page of a file, which is what is left of a shared mapping of its first two.
    pub fn remnant(descriptor: i32) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let anywhere = std::ptr::null_mut();
        // SAFETY: the kernel chooses a free address.
        let pages = unsafe { libc::mmap(anywhere, 8192, access, libc::MAP_SHARED, descriptor, 0) };
        if pages == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let first = Self(pages.cast());
        Ok(Self(first.0.wrapping_add(4096)))
    }

    pub fn address(&self) -> usize {
        self.0 as usize
    }

    pub fn store(&self, byte: u8) {
        self.fill(&[byte]);
    }

    pub fn fill(&self, bytes: &[u8]) {
        // SAFETY: it is within the page, and the tests keep the file from shrinking to nothing.
        (0..4096).zip(bytes).for_each(|(at, byte)| unsafe { self.0.add(at).write_volatile(*byte) });
    }

    /// Up to its first zero byte.
    pub fn text(&self) -> Vec<u8> {
        // SAFETY: as above.
        (0..4096)
            .map(|at| unsafe { self.0.add(at).read_volatile() })
            .take_while(|byte| *byte != 0)
            .collect()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to it.
        unsafe { libc::munmap(self.0.cast(), 1) };
    }
}

/// Puts `bytes` in a pipe with `vmsplice`.
pub fn give_pages(pipe: BorrowedFd, bytes: &'static [u8]) -> io::Result<usize> {
    let part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: the bytes stay as they are for good.
    Ok(Errno::result(unsafe { libc::vmsplice(pipe.as_raw_fd(), &raw const part, 1, 0) })? as usize)
}

/// A System V message queue.
#[derive(Clone, Copy)]
pub struct Queue(i32);

impl Queue {
    pub fn new() -> Self {
        // SAFETY: takes only numbers.
        Self(unsafe { libc::msgget(libc::IPC_PRIVATE, 0o600) })
    }

    pub fn send(self, text: &[u8]) -> io::Result<()> {
        let message = [&1i64.to_ne_bytes(), text].concat();
        // SAFETY: a message is its type and then its text.
        Ok(Errno::result(unsafe { libc::msgsnd(self.0, message.as_ptr().cast(), text.len(), 0) })
            .map(drop)?)
    }

    pub fn receive(self) -> io::Result<Vec<u8>> {
        let mut message = [0; 264];
        // SAFETY: there is room for the type and that much text.
        let length = Errno::result(unsafe {
            libc::msgrcv(self.0, message.as_mut_ptr().cast(), 256, 0, libc::IPC_NOWAIT)
        })?;
        Ok(message[8..][..length as usize].into())
    }
}

/// Sends the first real-time signal, of which nix knows nothing.
pub fn send_queued_signal(to: Pid) -> io::Result<()> {
    // SAFETY: takes only numbers.
    super::stage::check(unsafe { libc::kill(to.as_raw(), libc::SIGRTMIN()) } == 0)
}
