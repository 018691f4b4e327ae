//! Tells whether the current process accepts connections. One request for a secret would taint such
//! a process for life, and so cut off all its other clients.

use sxn_common::NO_USER;
use sxn_common::limits::SERVER_DESCRIPTORS;

use crate::kernel::fs::{FILE_TYPE, File, SOCKET};
use crate::kernel::memory::probe;
use crate::kernel::net::{LISTENING, Socket, family};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

#[inline(always)]
fn serves(file: File) -> bool {
    if file.is_null() || file.inode().mode() & FILE_TYPE != SOCKET {
        return false;
    }
    let sock = Socket::<false>(file.private()).inner();
    match sock.family() {
        family::INET | family::INET6 => sock.state() == LISTENING || sock.backlog() != 0,
        // In a login session, editors and terminals listen too.
        family::UNIX => sock.state() == LISTENING && Task::current_untyped().login_uid() == NO_USER,
        _ => false,
    }
}

global! {
    pub fn is_server(;) -> u32 {
        let table = Task::current_untyped().files().table();
        let count = table.size().min(SERVER_DESCRIPTORS);
        let slots = table.slots();
        // A round after the last descriptor, since an end in the very last round does not show.
        let is_found = repeat(count + 1, move |number| {
            number >= count || !serves(File(probe(slots + 8 * u64::from(number))))
        });
        is_found.into()
    }
}
