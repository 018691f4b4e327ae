//! The ways out that `tests/subject/escape.c` tries.

use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};

use super::*;

const WAYS: &str = "read create stat chmod fchmod utimes truncate xattr flags reopen o_path dirfd chdir symlink link rename \
    inherited unix unix_datagram abstract tcp unspecified udp fast_open mapped listen netlink memfd kill pidfd limits \
    ptrace proc tiocsti io_uring 32_bit namespace keyring ipc kill(0)";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![once: every_way_out_works_without_a_sandbox];
    trials.extend(in_both_engines![no_way_out_works]);
    trials
}

/// The ways that work under `runner`.
fn open_ways(runner: &str) -> String {
    outside("mkdir out in; echo data | tee out/file in/readonly");
    let directory = full("out");
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = tcp.local_addr().unwrap();
    let _listeners = (
        UdpSocket::bind(address).unwrap(),
        UnixListener::bind("out/stream").unwrap(),
        UnixDatagram::bind("out/datagram").unwrap(),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&directory).unwrap()).unwrap(),
    );
    must("chmod 666 out/stream out/datagram; sysctl -qe kernel.yama.ptrace_scope=0");
    let key = outside("ipcrm -a; ipcmk -M 1 > /dev/null; tail -1 /proc/sysvipc/shm");
    let key = key.split_whitespace().next().unwrap();
    let mut victim = as_user("sleep").arg("1000").process_group(0).spawn().unwrap();
    let script = format!(
        "cd in; exec 9< /dev/null {runner} escape {directory} {} {} {key}",
        victim.id(),
        address.port()
    );
    let ways =
        finish(as_user("sh").args(["-ec", &script]).process_group(victim.id() as i32)).exits(0).out;
    victim.kill().unwrap();
    let was_signalled = victim.wait().unwrap().signal() == Some(nix::libc::SIGTERM);
    ways.lines().chain(was_signalled.then_some("kill(0)")).collect::<Vec<_>>().join(" ")
}

fn every_way_out_works_without_a_sandbox() {
    assert_eq!(open_ways(""), WAYS);
}

fn no_way_out_works(engine: Engine) {
    // Rules for other addresses, so that the network is not simply off.
    let network = "--connect 'tcp://127.0.0.2:*' --connect 'udp://127.0.0.2:*' --connect 'tcp://[::]/0:*' --connect unix://@other";
    let runner = format!(
        "sxnctl sandbox run --engine {} {SYSTEM} --write . --readonly readonly {network} --",
        engine.0
    );
    assert_eq!(open_ways(&runner), "");
    assert!(holds("out/file", "data\n") && holds("in/readonly", "data\n"));
}
