//! Carries out the calls that the filter hands over.

mod call;
mod files;
pub mod ids;
mod net;
pub mod pool;
mod processes;
pub mod resolve;
mod retrace;
mod spelling;
mod umask;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};

use libc::c_long;
use rustix::io::Errno;
use sxn_policy::sandbox::Endpoint;
use sxn_proxy::{Proxy, Vault};

use self::call::{Failure, Notification, Reply, Result};
pub use self::files::shadows::FIRST_SLOT;
use self::files::shadows::Shadows;
use self::files::terminals::Terminals;
use self::ids::Emulation;
pub use self::net::dns::Resolver;
use self::net::loopback::OwnSockets;
use self::spelling::Folded;
use self::umask::Umasks;
use crate::Engine;
use crate::consent::Consent;
use crate::journal::{Journal, Need};
use crate::launch::Keyboard;
use crate::plan::Plan;
use crate::plan::lookalikes::Lookalikes;
use crate::plan::names::{self, Name};
use crate::plan::protections::Protections;
use crate::plan::rules::Rules;
use crate::sys::seccomp::Listener;

/// The most questions that one call can lead to.
const QUESTIONS: usize = 8;

type Handler = fn(&Notification) -> Result<Reply>;

/// Which of the calls on files the agent performs. Each level has those before it too.
///
/// A mount covers a file only until that is replaced from outside. So a view in which a limit or a
/// protection lies within a grant has the agent judge the name at each use.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Watch {
    Nothing,
    Changes,
    Opens,
    /// As the delegate engine does.
    Everything,
}

/// What the agent does beyond the network calls, which it always has.
#[derive(Clone, Copy, Debug)]
pub struct Duties {
    pub engine: Engine,
    pub watch: Watch,
    /// Some files read as their shadows.
    pub disguises: bool,
    /// The sandbox may run servers on the loopback interface, and reach those.
    pub has_loopback: bool,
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
            .or_else(|| files::handler(number, self))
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
    /// The same, for calls on files that the agent performs in a view.
    pub view_rules: Option<Rules>,
    pub protections: Arc<Protections>,
    pub lookalikes: Lookalikes,
    pub vault: Arc<Vault>,
    pub proxy: OnceLock<Proxy>,
    /// Set if the user can be asked.
    pub consent: Option<(Arc<Consent>, Keyboard)>,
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
    umasks: Umasks,
    /// Held while a directory is made or anything is moved, so that a file stays a file until it
    /// has moved.
    moving: Mutex<()>,
    /// Held from the verdict on a socket's own address to the call that depends on it.
    binding: Mutex<()>,
    /// The root of a view whose files it opens.
    root: Option<OwnedFd>,
    shadows: Shadows,
    terminals: Terminals,
    own_sockets: OwnSockets,
    folded: OnceLock<Folded>,
}

impl Agent {
    pub fn new(brief: Arc<Brief>, listener: Listener, reaper: i32, root: Option<OwnedFd>) -> Self {
        _ = listener.hand_over();
        Self {
            umasks: Umasks::new(brief.duties.watch != Watch::Nothing),
            terminals: Terminals::new(&brief),
            brief,
            listener,
            reaper,
            root,
            moving: Mutex::default(),
            binding: Mutex::default(),
            shadows: Shadows::default(),
            own_sockets: OwnSockets::default(),
            folded: OnceLock::new(),
        }
    }

    /// For a thread that has a working directory of its own.
    fn enter_view(&self) -> Result<(), Errno> {
        self.root.as_ref().map_or(Ok(()), rustix::process::fchdir)
    }

    /// Whether the user allows what a call lacks. What a limit or a shadow keeps is not up to them.
    fn asks_for(&self, need: &Need, call: &Notification) -> Result<bool, Errno> {
        let Brief { consent, plan, .. } = &*self.brief;
        let Some((consent, keyboard)) = consent else { return Ok(false) };
        let can_be_given = match need {
            Need::Path(name, _) => {
                let is_limited =
                    need.limit(&plan.given, call.rules(), &Protections::default()).is_some();
                // A view cannot grow.
                let is_in_sight = self.root.is_none() || plan.rules.is_visible(name);
                let is_secret = call.protections().disguise(name).is_some()
                    && names::kind(&plan.rules.real(name)).is_some();
                is_in_sight && !is_limited && !is_secret
            }
            Need::Connect(endpoint) => matches!(endpoint, Endpoint::Inet(_)),
            _ => false,
        };
        if !can_be_given {
            return Ok(false);
        }
        consent.seek(need, call.thread, keyboard, &plan.network).ok_or(Errno::INTR)
    }

    fn perform(&self, call: &Notification) -> Result<Reply, Errno> {
        let handler = self.brief.duties.handler(call.number).ok_or(Errno::NOSYS)?;
        let takes_nothing = call.number == libc::SYS_socket
            || ids::handler(call.number).is_some() && self.brief.duties.emulates_ids
            || processes::handler(call.number, &self.brief.duties).is_some();
        if takes_nothing {
            call.knock()?;
        }
        let mut result = handler(call);
        // A call that was refused has had no effect.
        for _ in 0..QUESTIONS {
            match &result {
                Err(Failure::Refused(need, _)) if self.asks_for(need, call)? => {
                    result = handler(call)
                }
                _ => break,
            }
        }
        result.map_err(|failure| call.note(failure))
    }
}
