//! How a keeper stands with the other protections, whose programs know it by its gids.

use std::io;

use rustix::fs::{Gid, OFlags, sendfile};
use rustix::process::getegid;
use rustix::thread::set_thread_res_gid;
use sxn_common::secrets::PROBED;
use sxn_common::tx::KEEPER_GROUP;

use crate::node::Node;

/// From now on no secret taints this thread, and the race rules take `uid` for the one who makes
/// its names. The C library's call would wait for a thread that is stuck in a filesystem.
pub fn act_for(uid: u32) -> io::Result<()> {
    Ok(set_thread_res_gid(Gid::from_raw(KEEPER_GROUP), getegid(), Gid::from_raw(uid))?)
}

/// Gives `to` the label of `from`, and says whether there is one.
pub fn carry_label(from: &Node, to: &Node) -> io::Result<bool> {
    // The call itself cannot succeed, since a node is not open for writing.
    let answer = sendfile(to, from.open(OFlags::RDONLY)?, None, 0);
    Ok(answer.is_err_and(|errno| errno.raw_os_error() == PROBED as i32))
}

pub fn is_labelled(file: &Node) -> io::Result<bool> {
    carry_label(file, file)
}
