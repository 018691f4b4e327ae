//! What the reaper and the agent say to each other.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

pub enum Message {
    /// At which the command's calls wait.
    Listener(OwnedFd),
    /// Why the sandbox could not be built. Nothing has run.
    Unbuilt(String),
    /// The error of `execve`.
    NotRun(i32),
    /// The command has turned to its terminal for input.
    Reads,
    Stopped,
    /// With the status that `wait` gave.
    Ended(i32),
    /// For the command.
    Signal(i32),
}

pub struct Channel(OwnedFd);

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (one, other) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    /// If the other side has gone, the next `receive` says so.
    pub fn send(&self, message: Message) {
        let (tag, body) = match message {
            Message::Listener(file) => {
                let files = [file.as_fd()];
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                control.push(SendAncillaryMessage::ScmRights(&files));
                _ = net::sendmsg(self, &[IoSlice::new(b"L")], &mut control, SendFlags::NOSIGNAL);
                return;
            }
            Message::Unbuilt(why) => (b'U', why.into_bytes()),
            Message::NotRun(errno) => (b'N', errno.to_ne_bytes().into()),
            Message::Reads => (b'R', Vec::new()),
            Message::Stopped => (b'S', Vec::new()),
            Message::Ended(status) => (b'E', status.to_ne_bytes().into()),
            Message::Signal(number) => (b'K', number.to_ne_bytes().into()),
        };
        // Unlike `sendmsg`, this does not wait for the agent once the filter is on.
        _ = net::send(self, &[&[tag], &body[..]].concat(), SendFlags::NOSIGNAL);
    }

    /// `None` when the other side has gone.
    pub fn receive(&self) -> Option<Message> {
        let mut bytes = [0; 8192];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut receive = || {
            retry_on_intr(|| {
                net::recvmsg(
                    self,
                    &mut [IoSliceMut::new(&mut bytes)],
                    &mut control,
                    RecvFlags::CMSG_CLOEXEC,
                )
            })
        };
        // A side that leaves with a message unread causes one error, ahead of its own last
        // messages.
        let length = receive().or_else(|_| receive()).ok()?.bytes;
        let (tag, body) = bytes[..length].split_first()?;
        let number = || body.first_chunk().copied().map(i32::from_ne_bytes);
        Some(match tag {
            b'L' => match control.drain().next()? {
                RecvAncillaryMessage::ScmRights(mut files) => Message::Listener(files.next()?),
                _ => return None,
            },
            b'U' => Message::Unbuilt(String::from_utf8_lossy(body).into_owned()),
            b'N' => Message::NotRun(number()?),
            b'R' => Message::Reads,
            b'S' => Message::Stopped,
            b'E' => Message::Ended(number()?),
            _ => Message::Signal(number()?),
        })
    }
}
