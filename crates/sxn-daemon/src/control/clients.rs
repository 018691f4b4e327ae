//! Who a client is, and whether there is a place for it.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;

use sxn_api::methods::Right;
use sxn_api::varlink::{ErrorKind, Refusal};
use tokio::net::UnixStream;

use crate::daemon::Daemon;
use crate::peer::Peer;
use crate::sys;

/// Each right has this many places, so that those with fewer rights cannot crowd out the rest.
const CLIENTS_PER_RIGHT: usize = 128;
const CLIENTS_PER_USER: usize = 16;
/// So many can wait for their user to be looked up. Any more are judged by what is known.
const WAITING_CLIENTS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
struct Client {
    right: Right,
    /// Whose limit it counts against.
    account: u32,
}

#[derive(Default)]
pub struct Clients {
    admitted: RefCell<Vec<Client>>,
    waiting: Cell<usize>,
}

/// A client's place, which is free again when this is dropped.
pub struct Place {
    clients: Rc<Clients>,
    client: Client,
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut admitted = self.clients.admitted.borrow_mut();
        if let Some(index) = admitted.iter().position(|client| *client == self.client) {
            admitted.swap_remove(index);
        }
    }
}

impl Clients {
    pub async fn identify(&self, stream: &UnixStream, daemon: &Rc<Daemon>) -> io::Result<Peer> {
        let credentials = stream.peer_cred()?;
        let uid = credentials.uid();
        let pid = credentials.pid().unwrap_or(0) as u32;
        if uid == 0 {
            return Ok(Peer { uid, pid, right: Right::Change });
        }
        if daemon.has_to_look_up(uid) && self.waiting.get() < WAITING_CLIENTS {
            self.waiting.update(|count| count + 1);
            daemon.meet(uid).await;
            self.waiting.update(|count| count - 1);
        }
        let is_in =
            |gid| credentials.gid() == gid || sys::peer_groups(stream.as_fd()).contains(&gid);
        let right = if daemon.viewers().is_some_and(is_in) { Right::Look } else { Right::Own };
        Ok(Peer { uid, pid, right })
    }

    pub fn admit(self: &Rc<Self>, right: Right, account: u32) -> Result<Place, Refusal> {
        let mut admitted = self.admitted.borrow_mut();
        let own = admitted.iter().filter(|other| other.account == account).count();
        if right != Right::Change && own >= CLIENTS_PER_USER {
            let message = format!("one user may have {CLIENTS_PER_USER} connections to sxnd");
            return Err(ErrorKind::LimitReached.because(message));
        }
        if admitted.iter().filter(|other| other.right == right).count() >= CLIENTS_PER_RIGHT {
            let message = format!("sxnd has {CLIENTS_PER_RIGHT} such clients already");
            return Err(ErrorKind::LimitReached.because(message));
        }
        let client = Client { right, account };
        admitted.push(client);
        Ok(Place { clients: self.clone(), client })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_crowds_out_another_user_or_a_higher_right() {
        let clients = Rc::new(Clients::default());
        let fill =
            |account| std::iter::from_fn(|| clients.admit(Right::Own, account).ok()).collect();
        let mut places: Vec<Vec<_>> = (1000..1009).map(fill).collect();
        let counts: Vec<_> = places.iter().map(Vec::len).collect();
        assert_eq!(counts, [16, 16, 16, 16, 16, 16, 16, 16, 0]);
        assert!(clients.admit(Right::Look, 2000).is_ok());
        assert!(clients.admit(Right::Change, 0).is_ok());
        places[0].pop();
        assert!(clients.admit(Right::Own, 1001).is_err());
        assert!(clients.admit(Right::Own, 1008).is_ok());
    }
}
