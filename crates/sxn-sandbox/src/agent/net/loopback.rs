//! Lets a sandbox run servers on the loopback interface and reach them, but not the machine's own.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::io::Errno;
use sxn_policy::sandbox::Protocol;

use crate::locked;

/// With more sockets than this, those that have gone are forgotten.
const REMEMBERED: usize = 16_384;
const LISTENING: &str = "0A";

/// Who would get what is sent to a port.
#[derive(PartialEq)]
pub enum Holder {
    Nobody,
    Sandbox,
    Other,
}

/// The inodes of the sandbox's listening TCP sockets, and of its UDP sockets.
#[derive(Default)]
pub struct OwnSockets(Mutex<BTreeSet<u64>>);

/// The port and the inode of each socket that takes new peers.
fn receivers(protocol: Protocol) -> Result<Vec<(u16, u64)>, Errno> {
    let name = if protocol == Protocol::Tcp { "tcp" } else { "udp" };
    let mut found = Vec::new();
    for version in ["", "6"] {
        let table = match File::open(format!("/proc/net/{name}{version}")) {
            Ok(table) => table,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && version == "6" => {
                continue;
            }
            Err(_) => return Err(Errno::ACCESS),
        };
        for line in BufReader::new(table).lines().skip(1) {
            let line = line.map_err(|_| Errno::ACCESS)?;
            let fields: Vec<_> = line.split_whitespace().collect();
            let [_, local, _, state, _, _, _, _, _, inode, ..] = fields[..] else { continue };
            // The listeners come first.
            if protocol == Protocol::Tcp && state != LISTENING {
                break;
            }
            let port = local.rsplit(':').next().and_then(|port| u16::from_str_radix(port, 16).ok());
            found.extend(port.zip(inode.parse().ok()));
        }
    }
    Ok(found)
}

impl OwnSockets {
    pub fn add(&self, socket: &OwnedFd) -> Result<(), Errno> {
        let mut own = locked(&self.0);
        if own.len() >= REMEMBERED {
            let all = [receivers(Protocol::Tcp)?, receivers(Protocol::Udp)?].concat();
            *own =
                all.iter().map(|(_, inode)| *inode).filter(|inode| own.contains(inode)).collect();
        }
        own.insert(rustix::fs::fstat(socket)?.st_ino);
        Ok(())
    }

    /// A port that the sandbox shares with another, at another address, is that other's.
    pub fn holder(&self, protocol: Protocol, port: u16) -> Result<Holder, Errno> {
        let mut sockets = receivers(protocol)?;
        sockets.retain(|(own, _)| *own == port);
        let own = locked(&self.0);
        Ok(match sockets.iter().all(|(_, inode)| own.contains(inode)) {
            _ if sockets.is_empty() => Holder::Nobody,
            true => Holder::Sandbox,
            false => Holder::Other,
        })
    }
}
