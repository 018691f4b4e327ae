//! Carries out the calls that the filter hands over.

mod call;
mod files;
pub mod ids;
mod net;
pub mod pool;
mod processes;
pub mod resolve;
mod retrace;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use libc::c_long;
use rustix::io::Errno;

use self::call::{Notification, Reply, Result};
use self::ids::Emulation;
pub use self::net::dns::Resolver;
use crate::Engine;
use crate::journal::Journal;
use crate::plan::Plan;
use crate::plan::names::Name;
use crate::plan::rules::Rules;
use crate::sys::seccomp::Listener;

type Handler = fn(&Notification) -> Result<Reply>;

/// What the agent does beyond the network calls, which it always has.
#[derive(Clone, Copy, Debug)]
pub struct Duties {
    pub engine: Engine,
    /// There is an `accept` list.
    pub accepts: bool,
    /// It answers DNS queries.
    pub resolves: bool,
    pub emulates_ids: bool,
    /// Neither a namespace nor Landlock keeps signals inside.
    pub signals: bool,
    pub remaps: bool,
    /// Some rule is about abstract sockets, which belong to a network namespace.
    pub has_abstract: bool,
}

impl Duties {
    pub fn handler(&self, number: c_long) -> Option<Handler> {
        let is_delegate = self.engine == Engine::Delegate;
        (self.emulates_ids.then(|| ids::handler(number)).flatten())
            .or_else(|| is_delegate.then(|| files::handler(number, self)).flatten())
            .or_else(|| net::handler(number, self))
            .or_else(|| is_delegate.then(|| processes::handler(number, self)).flatten())
            .or((number == libc::SYS_memfd_create).then_some(files::memory_file))
    }
}

/// What is known before the command starts.
pub struct Brief {
    pub plan: Arc<Plan>,
    /// The plan's, and those that the engine adds.
    pub rules: Rules,
    pub duties: Duties,
    pub journal: Arc<Journal>,
    pub ids: Option<Emulation>,
    pub resolver: OnceLock<Resolver>,
    /// The sandbox's own terminal.
    pub terminal: Option<Name>,
}

pub struct Agent {
    pub brief: Arc<Brief>,
    listener: Listener,
    /// The process between the agent and the command.
    reaper: i32,
    /// Until then, every process inside has the agent's own.
    has_other_umask: AtomicBool,
    /// Held while a directory is made or anything is moved, so that a file stays a file until it
    /// has moved.
    moving: Mutex<()>,
    /// Held from the verdict on a socket's own address to the call that depends on it.
    binding: Mutex<()>,
}

impl Agent {
    pub fn new(brief: Arc<Brief>, listener: Listener, reaper: i32) -> Self {
        _ = listener.hand_over();
        let has_other_umask = AtomicBool::new(brief.duties.engine == Engine::View);
        Self {
            brief,
            listener,
            reaper,
            has_other_umask,
            moving: Default::default(),
            binding: Default::default(),
        }
    }

    fn perform(&self, call: &Notification) -> Result<Reply, Errno> {
        let handler = self.brief.duties.handler(call.number).ok_or(Errno::NOSYS)?;
        let takes_nothing = call.number == libc::SYS_socket
            || ids::handler(call.number).is_some() && self.brief.duties.emulates_ids
            || processes::handler(call.number, &self.brief.duties).is_some();
        if takes_nothing {
            call.knock()?;
        }
        handler(call).map_err(|failure| call.note(failure))
    }
}
