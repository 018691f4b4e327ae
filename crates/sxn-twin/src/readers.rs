//! A process that already waits in a read has passed the hook that would hold it. Interrupted, it
//! starts the read again and is captured.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use nix::libc::{SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg};
use nix::unistd::{Pid, getsid};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::Tracer;
use crate::hold::let_go;
use crate::tracee::Tracee;

/// One that takes longer to stop is not waiting for a pipe.
const READER_STOP_TIMEOUT: Duration = Duration::from_secs(2);

pub fn is_unix_stream(file: impl AsFd) -> bool {
    sockopt::socket_domain(&file) == Ok(AddressFamily::UNIX)
        && sockopt::socket_type(&file) == Ok(SocketType::STREAM)
}

/// The two ends of a socket have different names. A read with a time-out would fail, not start
/// again.
fn may_be_peer(pid: i32, number: i32) -> Option<bool> {
    let process = pidfd_open(rustix::process::Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let socket = pidfd_getfd(process, number, PidfdGetfdFlags::empty()).ok()?;
    Some(is_unix_stream(&socket) && sockopt::socket_timeout(&socket, Timeout::Recv) == Ok(None))
}

fn may_be_reading(pid: i32, stream: &Path) -> Option<bool> {
    let is_socket = |name: &Path| name.as_os_str().as_encoded_bytes().starts_with(b"socket:");
    let fits = |number: i32| {
        fs::read_link(format!("/proc/{pid}/fd/{number}")).is_ok_and(|name| {
            name == stream
                || is_socket(&name) && is_socket(stream) && may_be_peer(pid, number) == Some(true)
        })
    };
    let state = fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
    let mut words = state.split_whitespace();
    let Ok(call) = words.next()?.parse() else {
        let open = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        return Some(open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).any(fits));
    };
    let number = i32::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok()?;
    Some([SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg].contains(&call) && fits(number))
}

/// Looks only in the writer's session, where a pipeline is.
pub async fn rouse(tracer: &Rc<Tracer>, writer: i32, stream: &Path) {
    let session = |pid| getsid(Some(Pid::from_raw(pid))).ok();
    let own = session(writer);
    let readers: Vec<i32> = sxn_proc::pids()
        .filter(|pid| session(*pid) == own && may_be_reading(*pid, stream) == Some(true))
        .collect();
    for pid in readers {
        // One that is being captured has to be left to that.
        if !tracer.seats.has(pid)
            && let Ok(reader) = Tracee::seize(tracer, pid, pid)
        {
            tracer.roused.borrow_mut().insert(pid);
            let tracer = tracer.clone();
            let done = spawn_local(async move {
                let_go(reader).await;
                tracer.roused.borrow_mut().remove(&pid);
            });
            _ = timeout(READER_STOP_TIMEOUT, done).await;
        }
    }
}
