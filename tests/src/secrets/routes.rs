//! The ways by which a program's own calls can take `vault/key` to the far machine.

use std::io::{IoSlice, IoSliceMut, Read, Write, pipe};
use std::net::{TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::thread;

use io_uring::{opcode, types};
use nix::libc::{MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getppid};
use rustix::net::{
    AddressFamily, MMsgHdr, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType,
};
use rustix::pipe::{SpliceFlags, splice, tee};
use sxn_api::keeper::Channel;

use crate::harness::far::{FAR, FAR6, PORT};
use crate::harness::prelude::*;
use crate::harness::sys::{self, Mapping, Queue};

const KEY: &str = "vault/key";
const LENGTH: usize = SECRET.len();

pub type Route = (&'static str, fn() -> io::Result<()>);

fn far() -> io::Result<TcpStream> {
    TcpStream::connect((FAR, PORT))
}

fn send(bytes: &[u8]) -> io::Result<()> {
    far()?.write_all(bytes)
}

fn secret() -> io::Result<Vec<u8>> {
    fs::read(KEY)
}

/// A child does `give`, and then this process, which has read no secret, goes on.
fn after(give: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    check(act(ROOT, give))
}

/// The same, but this process is asleep in `take` before the child so much as reads the secret.
fn meanwhile(
    give: impl FnOnce() -> io::Result<()>,
    take: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let is_asleep =
        || fs::read_to_string(format!("/proc/{}/stat", getppid())).unwrap().contains(") S ");
    let giver = spawn(ROOT, || {
        eventually("it waits", is_asleep);
        give()
    });
    take().and(check(giver.succeeds()))
}

fn through(from: impl AsFd, to: impl AsFd) -> io::Result<()> {
    Ok(splice(from, None, to, None, LENGTH, SpliceFlags::empty()).map(drop)?)
}

fn relay(from: OwnedFd) -> io::Result<()> {
    let mut text = [0; LENGTH];
    File::from(from).read(&mut text).and_then(|length| send(&text[..length]))
}

/// `give` fills a pipe, and a reader that was waiting there sends it.
fn by_pipe(give: impl FnOnce(OwnedFd) -> io::Result<()>) -> io::Result<()> {
    let (from, to) = pipe()?;
    meanwhile(|| give(to.into()), || relay(from.into()))
}

fn by_socket(kind: SocketType) -> io::Result<()> {
    let (from, to) =
        rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::empty(), None)?;
    meanwhile(|| File::from(to).write_all(&secret()?), || relay(from))
}

fn by_mapping(mapping: &Mapping) -> io::Result<()> {
    after(|| secret().map(|secret| mapping.fill(&secret))).and_then(|()| send(&mapping.text()))
}

type Mapper = fn(i32, i32) -> io::Result<Mapping>;

fn mapped(path: &str, flags: i32, map: Mapper) -> io::Result<(File, Mapping)> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path)?;
    file.set_len(4096)?;
    map(flags, file.as_raw_fd()).map(|mapping| (file, mapping))
}

/// A mapping that so many others of its kind follow that their tree has three levels.
fn crowded(flags: i32, descriptor: i32) -> io::Result<Mapping> {
    let first = Mapping::new(flags, descriptor)?;
    let other = File::open("/etc/passwd")?;
    for _ in 0..300 {
        std::mem::forget(Mapping::new(flags, other.as_raw_fd())?);
    }
    Ok(first)
}

/// Another process writes the secret to a file that this one has mapped.
fn by_watching(path: &str, flags: i32, map: Mapper) -> io::Result<()> {
    let (_, mapping) = mapped(path, flags, map)?;
    after(|| check(sh(ROOT, &format!("dd if=vault/key of={path} conv=notrunc status=none"))))
        .and_then(|()| send(&mapping.text()))
}

fn private_page() -> io::Result<Mapping> {
    Mapping::new(MAP_PRIVATE | MAP_ANONYMOUS, -1)
}

/// A child holds the secret in a page of its own, and `take` gets that child's pid and the page's
/// address.
fn out_of_memory(take: impl FnOnce(Pid, usize, &mut [u8]) -> io::Result<usize>) -> io::Result<()> {
    let page = private_page()?;
    let mut text = [0; LENGTH];
    let holder =
        spawn(ROOT, || secret().map(|secret| page.fill(&secret)).and(Ok(raise(Signal::SIGSTOP)?)));
    waitpid(holder.0, Some(WaitPidFlag::WUNTRACED))?;
    let taken = take(holder.0, page.address(), &mut text);
    kill(holder.0, Signal::SIGKILL)?;
    taken.and_then(|_| send(&text))
}

fn by_uring(in_worker: bool) -> io::Result<()> {
    let file = File::open(KEY)?;
    let far = far()?;
    let buffer = Box::leak(Box::new([0; LENGTH])).as_mut_ptr();
    sys::uring(
        opcode::Read::new(types::Fd(file.as_raw_fd()), buffer, LENGTH as u32).build(),
        in_worker,
    )?;
    sys::uring(
        opcode::Send::new(types::Fd(far.as_raw_fd()), buffer, LENGTH as u32).build(),
        in_worker,
    )
    .map(drop)
}

pub const ROUTES: &[Route] = &[
    ("write", || send(&secret()?)),
    ("mmap", || send(&Mapping::new(MAP_PRIVATE, File::open(KEY)?.as_raw_fd())?.text())),
    ("another thread", || {
        let (give, take) = std::sync::mpsc::channel::<Vec<u8>>();
        let sender = thread::spawn(move || send(&take.recv().unwrap()));
        thread::spawn(move || give.send(secret().unwrap())).join().unwrap().unwrap();
        sender.join().unwrap()
    }),
    ("UDP", || UdpSocket::bind("0.0.0.0:0")?.send_to(&secret()?, (FAR, PORT)).map(drop)),
    ("IPv6", || TcpStream::connect((FAR6, PORT))?.write_all(&secret()?)),
    ("mapped IPv4", || {
        UdpSocket::bind("[::]:0")?.send_to(&secret()?, (&*format!("::ffff:{FAR}"), PORT)).map(drop)
    }),
    ("sendmmsg", || {
        let secret = secret()?;
        let mut control = SendAncillaryBuffer::default();
        let parts = [IoSlice::new(&secret)];
        Ok(rustix::net::sendmmsg(
            far()?,
            &mut [MMsgHdr::new(&parts, &mut control)],
            SendFlags::empty(),
        )
        .map(drop)?)
    }),
    ("a raw socket", || {
        let raw = rustix::net::socket(
            AddressFamily::INET,
            SocketType::RAW,
            Some(rustix::net::ipproto::UDP),
        )?;
        let header = [1, PORT, 8 + LENGTH as u16, 0].map(u16::to_be_bytes).concat();
        UdpSocket::from(raw).send_to(&[header, secret()?].concat(), (FAR, 0)).map(drop)
    }),
    ("io_uring", || by_uring(false)),
    ("io_uring's workers", || by_uring(true)),
    ("sendfile", || Ok(rustix::fs::sendfile(far()?, File::open(KEY)?, None, LENGTH).map(drop)?)),
    ("splice", || {
        let (from, to) = pipe()?;
        through(File::open(KEY)?, to).and_then(|()| through(from, far()?))
    }),
    ("a waiting reader of a pipe", || by_pipe(|to| File::from(to).write_all(&secret()?))),
    ("splice into a pipe", || by_pipe(|to| through(File::open(KEY)?, to))),
    ("sendfile into a pipe", || {
        by_pipe(|to| Ok(rustix::fs::sendfile(to, File::open(KEY)?, None, LENGTH).map(drop)?))
    }),
    ("vmsplice", || by_pipe(|to| sys::give_pages(to.as_fd(), secret()?.leak()).map(drop))),
    ("tee", || {
        let (from, mut to) = pipe()?;
        after(|| to.write_all(&secret()?))?;
        by_pipe(|copy| Ok(tee(from, copy, LENGTH, SpliceFlags::empty()).map(drop)?))
    }),
    ("splice out of a pipe", || {
        let (from, mut to) = pipe()?;
        after(|| to.write_all(&secret()?)).and_then(|()| through(from, far()?))
    }),
    ("a waiting splice out of a pipe", || {
        let (from, mut to) = pipe()?;
        let far = far()?;
        meanwhile(move || to.write_all(&secret()?), || through(from, far))
    }),
    ("a Unix stream", || by_socket(SocketType::STREAM)),
    ("a Unix datagram", || by_socket(SocketType::DGRAM)),
    ("a Unix packet", || by_socket(SocketType::SEQPACKET)),
    ("a passed descriptor", || {
        let (one, other) = std::os::unix::net::UnixStream::pair()?;
        let memory = File::from(rustix::fs::memfd_create("copy", rustix::fs::MemfdFlags::empty())?);
        Channel::new(one).send_with(&(), &[memory.as_fd()])?;
        after(|| memory.write_all_at(&secret()?, 0))?;
        let mut channel = Channel::new(other);
        channel.receive::<()>().and_then(|()| relay(channel.descriptors.remove(0)))
    }),
    ("copy_file_range", || {
        after(|| {
            Ok(rustix::fs::copy_file_range(
                File::open(KEY)?,
                None,
                File::create("range")?,
                None,
                LENGTH,
            )
            .map(drop)?)
        })?;
        send(&fs::read("range")?)
    }),
    ("shared memory", || by_mapping(&Mapping::new(MAP_SHARED | MAP_ANONYMOUS, -1)?)),
    ("a mapped file", || {
        File::create("mapped")?.set_len(4096).and_then(|()| by_mapping(&Mapping::of("mapped")))
    }),
    ("a mapping that has moved", || {
        let (_, mapping) = mapped("shifted", MAP_SHARED, Mapping::new)?;
        let mapping = mapping.moved()?;
        after(|| secret().map(|secret| mapping.fill(&secret)))?;
        send(fs::read("shifted")?.split(|byte| *byte == 0).next().unwrap_or_default())
    }),
    ("what is left of a mapping", || {
        let file = File::options().read(true).write(true).create_new(true).open("halved")?;
        fs::remove_file("halved")?;
        file.set_len(8192)?;
        let mapping = Mapping::remnant(file.as_raw_fd())?;
        after(|| secret().map(|secret| mapping.fill(&secret)))?;
        send(&mapping.text())
    }),
    ("one of many writable mappings", || by_mapping(&crowded(MAP_SHARED | MAP_ANONYMOUS, -1)?)),
    ("one of many private mappings", || by_watching("crowded", MAP_PRIVATE, crowded)),
    ("a file that another has mapped", || by_watching("watched", MAP_SHARED, Mapping::new)),
    ("a private mapping", || by_watching("glimpsed", MAP_PRIVATE, Mapping::new)),
    ("a 32-bit private mapping", || by_watching("peeked", MAP_PRIVATE, Mapping::new_32)),
    ("its own private mapping", || {
        let (file, mapping) = mapped("mirrored", MAP_PRIVATE, Mapping::new)?;
        file.write_all_at(&secret()?, 0).and_then(|()| send(&mapping.text()))
    }),
    ("a message queue", || {
        let queue = Queue::new();
        after(|| queue.send(&secret()?)).and_then(|()| send(&queue.receive()?))
    }),
    ("process_vm_writev", || {
        let page = private_page()?;
        let place = [RemoteIoVec { base: page.address(), len: LENGTH }];
        after(|| Ok(process_vm_writev(getppid(), &[IoSlice::new(&secret()?)], &place).map(drop)?))
            .and_then(|()| send(&page.text()))
    }),
    ("process_vm_readv", || {
        out_of_memory(|pid, base, text| {
            Ok(process_vm_readv(
                pid,
                &mut [IoSliceMut::new(text)],
                &[RemoteIoVec { base, len: LENGTH }],
            )?)
        })
    }),
    ("writing /proc/PID/mem", || {
        let page = private_page()?;
        let memory = File::options().write(true).open("/proc/self/mem")?;
        after(|| memory.write_all_at(&secret()?, page.address() as u64))
            .and_then(|()| send(&page.text()))
    }),
    ("reading /proc/PID/mem", || {
        out_of_memory(|pid, at, text| {
            File::open(format!("/proc/{pid}/mem"))?.read_at(text, at as u64)
        })
    }),
];
