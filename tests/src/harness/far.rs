//! Another machine: a network namespace at the far end of a veth pair.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};

use super::stage::{Process, exists, must};

/// This machine, the far one, and a second address of the far one's.
pub const NEAR: &str = "192.0.2.1";
pub const FAR: &str = "192.0.2.2";
pub const FRIEND: &str = "192.0.2.130";
pub const FAR6: &str = "2001:db8::2";
pub const PORT: u16 = 9000;
/// Runs a command there.
pub const THERE: &str = "nsenter --net=/run/netns/far";

pub fn connect() {
    if !exists("/run/netns/far") {
        must(&format!(
            "ip netns add far; ip link add near type veth peer name far netns far
             ip address add {NEAR}/24 dev near; ip address add 2001:db8::1/64 dev near nodad; ip link set near up
             {THERE} sh -ec 'for address in {FAR}/24 {FRIEND}/24; do ip address add $address dev far; done
                             ip address add {FAR6}/64 dev far nodad; ip link set far up; ip link set lo up'"
        ));
    }
}

/// Listens at [`PORT`] on every address of the far machine, and at the next one for HTTP.
pub struct Receiver(TcpListener, UdpSocket, TcpListener);

static RECEIVERS: AtomicUsize = AtomicUsize::new(0);

impl Drop for Receiver {
    fn drop(&mut self) {
        RECEIVERS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// For a child of the suite, which would count as a server while it has their sockets.
pub fn leave_receivers() {
    if RECEIVERS.swap(0, Ordering::Relaxed) != 0 {
        super::sys::close_listeners();
    }
}

impl Receiver {
    pub fn new() -> Self {
        connect();
        let home = File::open("/proc/self/ns/net").unwrap();
        setns(File::open("/run/netns/far").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        let sockets = (TcpListener::bind(("::", PORT)), UdpSocket::bind(("::", PORT)));
        let web = TcpListener::bind(("::", PORT + 1));
        setns(home, CloneFlags::CLONE_NEWNET).unwrap();
        let receiver = Self(sockets.0.unwrap(), sockets.1.unwrap(), web.unwrap());
        RECEIVERS.fetch_add(1, Ordering::Relaxed);
        receiver.2.set_nonblocking(true).unwrap();
        receiver.0.set_nonblocking(true).and(receiver.1.set_nonblocking(true)).unwrap();
        receiver
    }

    /// All bytes that arrive until `sender` has ended, without any header of HTTP's.
    pub fn collect(&self, sender: Process) -> Vec<u8> {
        let mut got = Vec::new();
        let mut streams = Vec::new();
        let mut block = [0; 4096];
        let mut has_ended = false;
        while !has_ended || !streams.is_empty() {
            has_ended = has_ended
                || waitpid(sender.0, Some(WaitPidFlag::WNOHANG)) != Ok(WaitStatus::StillAlive);
            std::thread::sleep(Duration::from_millis(20));
            // After a refused write, nc waits until the other side has no more to say.
            let mute =
                || self.0.accept().inspect(|(stream, _)| _ = stream.shutdown(Shutdown::Write));
            while let Ok((stream, _)) = mute().or_else(|_| self.2.accept()) {
                stream.set_nonblocking(true).unwrap();
                streams.push(stream);
            }
            while let Ok(length) = self.1.recv(&mut block) {
                got.extend(&block[..length]);
            }
            streams.retain_mut(|stream| match stream.read(&mut block) {
                Ok(length @ 1..) => {
                    got.extend(&block[..length]);
                    // curl waits for an answer.
                    if got.starts_with(b"PUT") && !got.ends_with(b"\r\n\r\n") {
                        _ = stream.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n");
                    }
                    true
                }
                other => other.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
            });
        }
        let header = if got.starts_with(b"PUT") {
            got.windows(4).position(|end| end == b"\r\n\r\n")
        } else {
            None
        };
        got.split_off(header.map_or(0, |end| end + 4))
    }
}
