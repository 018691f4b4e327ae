//! Sends that can name a destination. `sendmsg` keeps its own in memory, so the agent makes every
//! one.

#![allow(non_upper_case_globals)]

use std::os::fd::{AsRawFd, OwnedFd};

use libc::*;
use nix::sys::uio::RemoteIoVec;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketAddrAny, recvfrom};
use sxn_policy::sandbox::Protocol;

use super::{Route, Socket, address};
use crate::agent::call::{Notification, Reply, Result, fail, field};
use crate::sys::process::signal_thread;
use crate::sys::socket::{self as raw, ADDRESS_BYTES};

/// A longer send to a stream is cut short. No datagram can be so long.
const DATA_BYTES: usize = 16 << 20;
const CONTROL_BYTES: usize = 20 << 10;
const DATAGRAM_BYTES: usize = 65_536;
const VECTORS: usize = 1024;
const HEADER: usize = size_of::<cmsghdr>();
const UDP_SEGMENT: c_int = 103;

#[derive(Default)]
struct Message {
    /// Where the address is, and its length.
    to: (u64, i32),
    pieces: Vec<RemoteIoVec>,
    control: Vec<u8>,
}

fn word(bytes: &[u8], at: usize) -> usize {
    usize::from_ne_bytes(field(bytes, at))
}

fn read_message(call: &Notification, at: u64) -> Result<Message> {
    let header = call.read(at, size_of::<msghdr>())?;
    let count = word(&header, 24);
    let control_bytes = word(&header, 40);
    if count > VECTORS || control_bytes > CONTROL_BYTES {
        return fail(if count > VECTORS { Errno::MSGSIZE } else { Errno::NOBUFS });
    }
    let vectors = call.read(word(&header, 16) as u64, count * size_of::<iovec>())?;
    let piece = |vector: &[u8]| RemoteIoVec { base: word(vector, 0), len: word(vector, 8) };
    Ok(Message {
        to: (
            word(&header, 0) as u64,
            i32::from_ne_bytes(field(&header, 8)).min(ADDRESS_BYTES as i32),
        ),
        pieces: vectors.chunks(size_of::<iovec>()).map(piece).collect(),
        control: call.read(word(&header, 32) as u64, control_bytes)?,
    })
}

/// Spells the control messages anew, with the agent's copies of any descriptors, which it also
/// gives.
fn translate(call: &Notification, mut rest: &[u8]) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut control = Vec::new();
    let mut files = Vec::new();
    while rest.len() >= HEADER {
        let length = word(rest, 0);
        let mut data = rest.get(HEADER..length).ok_or(Errno::INVAL)?.to_vec();
        match [8, 12].map(|at| i32::from_ne_bytes(field(rest, at))) {
            [SOL_SOCKET, SCM_RIGHTS] => {
                for number in data.as_chunks_mut().0 {
                    let file = call.descriptor(i32::from_ne_bytes(*number))?;
                    *number = file.as_raw_fd().to_ne_bytes();
                    files.push(file);
                }
            }
            [SOL_SOCKET, SCM_CREDENTIALS] if data.len() == size_of::<ucred>() => {
                let own = [
                    std::process::id(),
                    nix::unistd::getuid().as_raw(),
                    nix::unistd::getgid().as_raw(),
                ];
                data = own.map(u32::to_ne_bytes).concat();
            }
            [SOL_IP, IP_PKTINFO | IP_TOS | IP_TTL]
            | [SOL_IPV6, IPV6_PKTINFO | IPV6_TCLASS | IPV6_HOPLIMIT]
            | [SOL_UDP, UDP_SEGMENT] => {}
            _ => return fail(Errno::PERM),
        }
        control.extend([&rest[..HEADER], &data].concat());
        control.resize(control.len().next_multiple_of(8), 0);
        rest = rest.get(length.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok((control, files))
}

fn send(call: &Notification, socket: &Socket, mut message: Message, flags: i32) -> Result<i64> {
    // Fast Open would connect. Programs take this error for a kernel without it.
    if flags & MSG_FASTOPEN != 0 {
        return fail(Errno::OPNOTSUPP);
    }
    let Route(to, _held) = match message.to {
        (at, length) if at == 0 || length == 0 || socket.protocol == Some(Protocol::Tcp) => {
            Route(Vec::new(), None)
        }
        (at, length) => call.route(socket, call.address(at, length)?)?,
    };
    let mut room = DATA_BYTES;
    for piece in &mut message.pieces {
        piece.len = piece.len.min(room);
        room -= piece.len;
    }
    let data = call.gather(&message.pieces)?;
    let (control, _files) = translate(call, &message.control)?;
    let sent = raw::send(&socket.file, &to, &data, &control, flags & !MSG_ZEROCOPY | MSG_NOSIGNAL);
    if sent == Err(Errno::PIPE) && flags & MSG_NOSIGNAL == 0 {
        let process = call.process()?;
        call.confirm()?;
        signal_thread(process, call.thread, SIGPIPE)?;
    }
    Ok(sent?)
}

pub fn send_to(call: &Notification) -> Result<Reply> {
    let pieces =
        vec![RemoteIoVec { base: call.arguments[1] as usize, len: call.arguments[2] as usize }];
    let message = Message { to: (call.arguments[4], call.int(5)), pieces, ..Message::default() };
    send(call, &call.socket()?, message, call.int(3)).map(Reply::Value)
}

pub fn send_one(call: &Notification) -> Result<Reply> {
    send(call, &call.socket()?, read_message(call, call.arguments[1])?, call.int(2))
        .map(Reply::Value)
}

pub fn send_many(call: &Notification) -> Result<Reply> {
    let socket = call.socket()?;
    let count = (call.int(2) as u32).min(VECTORS as u32);
    for done in 0..u64::from(count) {
        let at = call.arguments[1].wrapping_add(done * size_of::<mmsghdr>() as u64);
        let send_next = || {
            let message = read_message(call, at)?;
            let whole =
                message.pieces.iter().fold(0, |sum: usize, piece| sum.saturating_add(piece.len));
            let sent = send(call, &socket, message, call.int(3))?;
            call.write(at.wrapping_add(size_of::<msghdr>() as u64), &(sent as u32).to_ne_bytes())?;
            Ok(sent as usize == whole)
        };
        match send_next() {
            Ok(true) => {}
            Ok(false) => return Ok(Reply::Value(done as i64 + 1)),
            Err(failure) if done == 0 => return Err(failure),
            Err(_) => return Ok(Reply::Value(done as i64)),
        }
    }
    Ok(Reply::Value(count.into()))
}

/// A resolver checks that an answer comes from the server that it asked. Nothing is refused here.
pub fn receive_from(call: &Notification) -> Result<Reply> {
    let socket = call.descriptor(call.int(0))?;
    let resolver = call.agent.brief.resolver.get();
    let Some((resolver, server)) =
        resolver.and_then(|resolver| Some((resolver, resolver.asked_by(&socket)?)))
    else {
        return Ok(Reply::Run);
    };
    let mut data = vec![0; DATAGRAM_BYTES.min(call.arguments[2] as usize)];
    let (kept, length, from) =
        recvfrom(&socket, &mut data[..], RecvFlags::from_bits_retain(call.int(3) as u32))?;
    let from = from.map(SocketAddrAny::try_into).and_then(Result::ok);
    let from = from.map(|from| address::bytes(if resolver.is_at(from) { server } else { from }));
    call.write(call.arguments[1], &data[..kept])?;
    call.put_address(4, &from.unwrap_or_default())?;
    Ok(Reply::Value(length as i64))
}
