//! How a keeper stands with the other protections, whose programs know it by its gids.

use std::io;

use nix::unistd::setresgid;
use rustix::fs::{OFlags, sendfile};
use sxn_common::secrets::PROBED;
use sxn_common::tx::KEEPER_GROUP;

use crate::node::Node;

/// From now on no secret taints this process, and the race rules take `uid` for the one who makes
/// its names.
pub fn act_for(uid: u32) -> io::Result<()> {
    Ok(setresgid(KEEPER_GROUP.into(), nix::unistd::getegid(), uid.into())?)
}

/// Gives `to` the label that `from` has derived from a secret, if any. Says whether `from` has any
/// label.
pub fn carry_label(from: &Node, to: &Node) -> io::Result<bool> {
    // The call itself cannot succeed, since a node is not open for writing.
    let answer = sendfile(to, from.open(OFlags::RDONLY)?, None, 0);
    Ok(answer.is_err_and(|errno| errno.raw_os_error() == PROBED as i32))
}

pub fn is_labelled(file: &Node) -> io::Result<bool> {
    carry_label(file, file)
}
