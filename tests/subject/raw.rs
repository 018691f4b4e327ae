//! The routes into the kernel, honest and not.

use std::arch::asm;
use std::ffi::{CStr, c_int, c_void};
use std::fs::File;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering::Relaxed};
use std::{io, ptr, slice};

use nix::libc::{self, PROT_EXEC, PROT_READ, PROT_WRITE};

const PAGE: usize = 4096;
const SYSCALL_AND_RETURN: [u8; 3] = [0x0f, 0x05, 0xc3];

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// A new page that starts with `bytes`.
fn page(bytes: &[u8]) -> *mut c_void {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT;
    assert!(bytes.len() <= PAGE);
    // SAFETY: the bytes fit the new page.
    unsafe {
        let page = libc::mmap(ptr::null_mut(), PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
        assert_ne!(page, libc::MAP_FAILED);
        ptr::copy(bytes.as_ptr(), page.cast(), bytes.len());
        page
    }
}

pub fn below_4_gib(text: &CStr) -> u64 {
    page(text.to_bytes_with_nul()) as u64
}

pub fn map_and_unmap() {
    // SAFETY: nothing else knows the page.
    unsafe { libc::munmap(page(&[]), PAGE) };
}

/// Gives the address of the code.
pub fn generate(code: &[u8]) -> io::Result<usize> {
    let page = page(code);
    // SAFETY: nothing else knows the page.
    checked(unsafe { libc::mprotect(page, PAGE, PROT_READ | PROT_EXEC) }).map(|_| page as usize)
}

/// The `syscall` instruction of libc's `getppid`, which only returns afterwards.
fn site_of_getppid() -> usize {
    let start = libc::getppid as *const u8;
    // SAFETY: libc's code is readable, and goes on after this function.
    let code = unsafe { slice::from_raw_parts(start, 32) };
    start as usize + code.windows(3).position(|bytes| bytes == SYSCALL_AND_RETURN).unwrap()
}

/// Writes to the page of `function`, without changing it.
fn touch(function: *const u8) -> io::Result<()> {
    let page = function.map_addr(|address| address & !(PAGE - 1)).cast_mut();
    // SAFETY: the page stays executable, and holds the same bytes afterwards.
    unsafe {
        checked(libc::mprotect(page.cast(), PAGE, PROT_READ | PROT_WRITE | PROT_EXEC))?;
        page.write_volatile(page.read_volatile());
        checked(libc::mprotect(page.cast(), PAGE, PROT_READ | PROT_EXEC)).map(drop)
    }
}

/// Reaches libc's own `mkdir` as an attack would: from injected code, or with a made-up stack.
fn enter_mkdir(route: &str, path: u64, mode: u64) -> io::Result<c_int> {
    // `push %rax; call *%rax; pop %rcx; ret`
    const CALLER: [u8; 5] = [0x50, 0xff, 0xd0, 0x59, 0xc3];
    let mut result = libc::mkdir as *const () as usize;
    // SAFETY: each calls a C function with its arguments, and leaves the stack as it was.
    unsafe {
        if route == "called" {
            asm!("call {}", in(reg) generate(&CALLER)?, inout("rax") result, in("rdi") path,
                 in("rsi") mode, clobber_abi("C"));
        } else {
            asm!("lea r11, [rip + 2f]", "push r11", "push rdx", "jmp rax", "2:",
                 inout("rax") result, in("rdi") path, in("rsi") mode,
                 in("rdx") site_of_getppid() + 2, clobber_abi("C"));
        }
    }
    Ok(result as c_int)
}

/// Makes `mkdir` or `lseek`.
pub fn call(route: &str, number: i64, [a, b, c]: [u64; 3]) -> io::Result<()> {
    let mut result = number;
    let is_mkdir = number == libc::SYS_mkdir;
    // SAFETY: neither call writes memory, and each route changes only the registers that it lists.
    unsafe {
        match route {
            "libc" if is_mkdir => return checked(libc::mkdir(a as _, b as _)).map(drop),
            "libc" => return checked(libc::lseek(a as _, b as _, c as _) as c_int).map(drop),
            "patched" => {
                touch(if is_mkdir { libc::mkdir as _ } else { libc::lseek as _ })?;
                return call("libc", number, [a, b, c]);
            }
            "called" | "returned" => return checked(enter_mkdir(route, a, b)?).map(drop),
            "stray" => asm!("syscall", inout("rax") result, in("rdi") a, in("rsi") b, in("rdx") c,
                            out("rcx") _, out("r11") _),
            "int80" => {
                let mut narrow: i32 = if is_mkdir { 39 } else { 19 };
                asm!("xchg {0}, rbx", "int 0x80", "xchg {0}, rbx", inout(reg) a => _,
                     inout("eax") narrow, in("rcx") b, in("rdx") c,
                     out("r8") _, out("r9") _, out("r10") _, out("r11") _);
                result = narrow.into();
            }
            _ => {
                let code = match route {
                    "anonymous" => generate(&SYSCALL_AND_RETURN)?,
                    "borrowed" => site_of_getppid(),
                    _ => panic!("there is no route {route}"),
                };
                asm!("call {}", in(reg) code, inout("rax") result, in("rdi") a, in("rsi") b,
                     in("rdx") c, out("rcx") _, out("r11") _);
            }
        }
    }
    if result < 0 { Err(io::Error::from_raw_os_error(-result as i32)) } else { Ok(()) }
}

pub fn socket(domain: u32) -> io::Result<()> {
    // SAFETY: takes only numbers.
    checked(unsafe { libc::socket(domain as c_int, libc::SOCK_DGRAM, 0) }).map(drop)
}

/// A seccomp filter that allows every call.
pub fn add_an_empty_filter() -> io::Result<()> {
    let mut allow =
        libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    let filter = libc::sock_fprog { len: 1, filter: &raw mut allow };
    // SAFETY: the kernel copies the one instruction.
    checked(unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter)
    })
    .map(drop)
}

pub fn make_a_socket_in_a_handler() -> io::Result<()> {
    static ERROR: AtomicI32 = AtomicI32::new(libc::ESRCH);
    extern "C" fn handler(_: c_int) {
        ERROR.store(socket(1).err().and_then(|error| error.raw_os_error()).unwrap_or(0), Relaxed);
    }
    // SAFETY: the handler makes one system call and one atomic store.
    unsafe {
        libc::signal(libc::SIGUSR1, handler as *const () as usize);
        libc::raise(libc::SIGUSR1);
    }
    match ERROR.load(Relaxed) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

/// After a stop the kernel restarts this call itself.
pub fn sleep(milliseconds: u32) -> io::Result<()> {
    // SAFETY: an empty list is not read.
    checked(unsafe { libc::poll(ptr::null_mut(), 0, milliseconds as c_int) }).map(drop)
}

/// Returns in the child. The parent waits for it, and exits.
pub fn go_on_in_a_child() -> io::Result<()> {
    // SAFETY: between steps there is one thread.
    unsafe {
        if checked(libc::fork())? != 0 {
            libc::wait(ptr::null_mut());
            libc::_exit(0);
        }
    }
    Ok(())
}

pub fn load_and_unload(library: &CStr) -> io::Result<()> {
    // SAFETY: the tests name ordinary libraries, of which nothing is used.
    unsafe {
        match libc::dlopen(library.as_ptr(), libc::RTLD_NOW) {
            handle if handle.is_null() => Err(io::Error::from_raw_os_error(libc::ELIBACC)),
            handle => checked(libc::dlclose(handle)).map(drop),
        }
    }
}

/// `path` ends in a zero byte, which nobody changes.
pub fn open(path: &[AtomicU8]) -> io::Result<File> {
    // SAFETY: only the kernel reads the path, and the descriptor is new.
    unsafe { Ok(File::from_raw_fd(checked(libc::open(path.as_ptr().cast(), libc::O_RDONLY))?)) }
}
