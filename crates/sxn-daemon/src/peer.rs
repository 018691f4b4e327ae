//! A client of the control socket, as the kernel names it.

use sxn_api::methods::Right;

#[derive(Clone, Copy, PartialEq)]
pub struct Peer {
    pub uid: u32,
    pub pid: u32,
    pub right: Right,
}
