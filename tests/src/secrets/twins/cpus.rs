//! A process and its twin on different CPUs. The kernel writes each one's CPU into its `rseq` area,
//! and a recent one kills a thread if anyone else does.

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![with_twins: a_twin_survives_a_comparison_and_a_move, a_process_survives_a_swap_and_a_move]
}

/// Registers an area as glibc does from 2.41 on, reads a secret on CPU 0, and waits for a byte.
const OPENING: &str = "import ctypes, mmap, os, socket
libc = ctypes.CDLL(None)
area = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
address = ctypes.byref(ctypes.c_char.from_buffer(area))
RSEQ, AT_RSEQ_FEATURE_SIZE = 334, 27
assert libc.syscall(RSEQ, address, max(32, libc.getauxval(AT_RSEQ_FEATURE_SIZE)), 0, 0) == 0
out = socket.create_connection(('192.0.2.2', 9000))
steps = os.open('steps', os.O_RDWR)
os.sched_setaffinity(0, [0])
secret = os.read(os.open('vault/app.env', os.O_RDONLY), 99)
os.read(steps, 1)";

fn move_to(cpu: u32, pid: u32) {
    must(&format!("taskset -p -c {cpu} {pid}"));
}

fn step() {
    fs::write("steps", "1").unwrap();
}

/// Runs `rest` on CPU 1, with the twin left on CPU 0. Gives what it sends.
fn apart(rest: &str, meanwhile: impl FnOnce()) -> String {
    must("mkfifo steps");
    fs::write("script", format!("{OPENING}\n{rest}")).unwrap();
    let receiver = Receiver::new();
    let sender =
        start_as(ROOT, "GLIBC_TUNABLES=glibc.pthread.rseq=0 exec /usr/bin/python3 -S script");
    let pid = sender.0.as_raw() as u32;
    eventually("it has a twin", || paired() == [pid]);
    move_to(1, pid);
    step();
    meanwhile();
    String::from_utf8(receiver.collect(sender)).unwrap()
}

fn a_twin_survives_a_comparison_and_a_move() {
    settings();
    let rest = "for _ in range(8): os.getppid()
open('compared', 'w')
os.read(steps, 1)
out.sendall(b'report')";
    let got = apart(rest, || {
        eventually("the two have been compared", || exists("compared"));
        move_to(1, twin_pids()[0]);
        step();
    });
    assert_eq!(got, "report");
}

fn a_process_survives_a_swap_and_a_move() {
    settings();
    keep_with_twins("on_leak = 'swap'");
    let rest = "out.sendall(secret)
os.sched_setaffinity(0, [0])
out.sendall(b'alive')";
    assert_eq!(apart(rest, || {}), format!("{SCRUBBED}alive"));
}
