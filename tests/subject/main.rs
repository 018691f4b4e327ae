//! `subject STEP…`: the program that the tests of the call rules hold to a profile. It takes the
//! steps in order, and prints `ok` or an error's name for each.

#[allow(unsafe_code)]
mod raw;

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{SEEK_SET, SYS_lseek, SYS_mkdir};
use nix::sys::signal::{SigSet, Signal};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::getppid;

fn main() {
    let mut files = Vec::new();
    let steps: Vec<_> = std::env::args().skip(1).collect();
    for (index, step) in steps.iter().enumerate() {
        let words: Vec<_> = step.split(':').collect();
        let result = match words[..] {
            ["fork"] => raw::go_on_in_a_child(),
            ["exec", program] => Err(Command::new(program).args(&steps[index + 1..]).exec()),
            ["open", path] => File::open(path).map(|file| files.push(file)),
            ["close"] => {
                files.clear();
                Ok(())
            }
            _ => take(&words),
        };
        match result {
            Ok(()) => println!("ok"),
            Err(error) => println!("{:?}", Errno::from_raw(error.raw_os_error().unwrap_or(0))),
        }
    }
}

fn take(step: &[&str]) -> io::Result<()> {
    let number = |text: &str| text.parse::<u32>().expect("a number");
    match *step {
        // Two calls with effects that show from outside. No LSM hook sees the second.
        [route, "mkdir", path] => {
            raw::call(route, SYS_mkdir, [raw::below_4_gib(&CString::new(path)?), 0o755, 0])
        }
        [route, "lseek"] => raw::call(route, SYS_lseek, [0, 7, SEEK_SET as u64]),
        ["getppid", times] => {
            (0..number(times)).for_each(|_| _ = getppid());
            Ok(())
        }
        ["create", path] => fs::write(path, "the data"),
        ["rename", from, to] => fs::rename(from, to),
        ["unlink", path] => fs::remove_file(path),
        ["socket", domain] => raw::socket(number(domain)),
        ["filters", count] => (0..number(count)).try_for_each(|_| raw::add_an_empty_filter()),
        ["code"] => raw::generate(&[]).map(drop),
        ["uring"] => io_uring::IoUring::new(2).map(drop),
        ["wait"] => io::stdin().read_exact(&mut [0]),
        ["signal"] => raw::make_a_socket_in_a_handler(),
        ["block"] => Ok(SigSet::from(Signal::SIGUSR1).thread_block()?),
        ["sleep", milliseconds] => raw::sleep(number(milliseconds)),
        // Rust starts a program as vfork does.
        ["spawn", program] => Command::new(program).status().map(drop),
        // The vDSO has to ask the kernel for this clock.
        ["vdso"] => Ok(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(drop)?),
        ["dlopen", library] => thread::scope(|scope| {
            scope.spawn(|| raw::load_and_unload(&CString::new(library)?)).join().unwrap()
        }),
        ["churn", times] => beside(raw::map_and_unmap, || take(&["getppid", times])),
        ["flip", times, one, other] => flip(number(times), one, other),
        _ => panic!("there is no step {step:?}"),
    }
}

/// Runs `work` while another thread keeps repeating `nuisance`.
fn beside<T>(nuisance: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    let started = AtomicBool::new(false);
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                nuisance();
                started.store(true, Relaxed);
            }
        });
        while !started.load(Relaxed) {
            thread::sleep(Duration::from_millis(1));
        }
        let result = work();
        done.store(true, Relaxed);
        result
    })
}

/// Opens a path that another thread keeps changing, until that has worked `times` times. Prints
/// each text that it reads, once.
fn flip(times: u32, one: &str, other: &str) -> io::Result<()> {
    let path: Vec<_> = one.bytes().chain([0]).map(AtomicU8::new).collect();
    let change = || {
        for text in [other, one] {
            path.iter().zip(text.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
            thread::yield_now();
        }
    };
    let read = || raw::open(&path).and_then(io::read_to_string).ok();
    let texts: std::collections::BTreeSet<_> =
        beside(change, || std::iter::repeat_with(read).flatten().take(times as usize).collect());
    texts.iter().for_each(|text| print!("{text}"));
    Ok(())
}
