//! Findings about secrets.

use std::net::{Ipv6Addr, SocketAddr};

use nix::libc::{SOCK_DGRAM, SOCK_STREAM};
use sxn_api::event::{self, Event, Process};
use sxn_api::secrets::{Reader, Trust};
use sxn_common::record::Part;
use sxn_common::secrets::pair::{Obstacle, ticket};
use sxn_common::secrets::{self, Mark, Object, Operation, Rule};
use sxn_policy::secrets::trust;

use super::finding::Record;

pub struct Leak {
    rule: Rule,
    operation: Option<Operation>,
    raw: secrets::Leak,
    destination: String,
    is_refused: bool,
    /// The path of the secret with which [`Self::taint`] began. The kernel does not know it.
    pub secret: Option<String>,
    /// The process that read that, unless it is the one at hand and has yet to.
    pub first_reader: Option<Reader>,
    script: Option<String>,
    /// The leader of the process's session.
    pub session: u32,
}

/// For what has no path, as `/proc/PID/fd` would show it.
pub fn object_name(object: u32, number: u64, path: &str) -> String {
    match Object::from_number(object) {
        _ if !path.is_empty() => path.to_owned(),
        Some(Object::Pipe) => format!("pipe:[{number}]"),
        // Its number is an address in the kernel.
        Some(Object::Socket) => "a Unix socket".into(),
        Some(Object::Process) if number == 0 => "a new process".into(),
        Some(Object::Process) => format!("the memory of process {number}"),
        Some(Object::Name) => "a message queue".into(),
        _ => "shared memory".into(),
    }
}

fn destination(leak: &secrets::Leak, path: &str) -> String {
    if leak.family == 0 {
        return object_name(leak.object, leak.number, path);
    }
    if leak.has_address == 0 {
        return format!("a socket of family {}", leak.family);
    }
    let address = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(leak.address)).to_canonical();
    match i32::from(leak.socket_type) {
        SOCK_STREAM => format!("tcp://{}", SocketAddr::new(address, leak.port)),
        SOCK_DGRAM => format!("udp://{}", SocketAddr::new(address, leak.port)),
        _ => format!("a raw socket to {address}"),
    }
}

impl Leak {
    pub(super) fn new(rule: Rule, record: &Record) -> Self {
        let raw = bytemuck::cast(record.header.call);
        Self {
            rule,
            operation: Operation::from_number(record.header.operation),
            destination: destination(&raw, &record.path(Part::Path)),
            raw,
            is_refused: record.is_refusal(),
            secret: None,
            first_reader: None,
            script: Some(record.text(Part::Target)).filter(|script| !script.is_empty()),
            session: record.header.victim_pid,
        }
    }

    pub fn taint(&self) -> &Mark {
        &self.raw.from
    }

    /// The inode number of a socket that the daemon is to shut down.
    pub fn socket_to_close(&self) -> Option<u64> {
        let closes = self.is_refused && self.raw.closes != 0 && self.raw.remedy == 0;
        closes.then_some(self.raw.number)
    }

    /// The word for a denial.
    pub(super) fn kind_of_refusal(&self) -> &'static str {
        match self.raw.remedy.into() {
            ticket::SWAP => event::SWAPPED,
            ticket::SCRUB => event::SCRUBBED,
            _ if self.raw.closes != 0 => event::CLOSED,
            _ => event::DENIED,
        }
    }

    /// Why no twin has vouched for an output, or why a read could not be swapped.
    fn obstacle(&self) -> Option<Obstacle> {
        let obstacle = Obstacle::from_number(self.raw.obstacle.into());
        match self.operation? {
            Operation::Send | Operation::Write => obstacle,
            Operation::Read if self.rule == Rule::Leak && self.raw.remedy == 0 => obstacle,
            Operation::Read | Operation::Trace | Operation::Open | Operation::Replace => None,
        }
    }

    /// The trust that would have let `process` go on. There is none for one that has merely been
    /// handed the data by another program or service.
    fn missing_trust(&self, process: &Process) -> Option<Trust> {
        if !matches!(self.rule, Rule::Leak | Rule::Guard) {
            return None;
        }
        let Some(first) = &self.first_reader else {
            let is_open = self.operation == Some(Operation::Open);
            let reader = Reader {
                uid: process.euid,
                exe: process.exe.clone(),
                script: self.script.clone(),
                runs_script: self.raw.runs_script != 0,
                unit: process.unit.clone(),
                in_container: process.pid_namespace.is_some(),
            };
            return if is_open { trust::suggest(&reader) } else { None };
        };
        let is_same_service =
            first.unit == process.unit && first.unit.as_deref().is_some_and(trust::is_own_service);
        if is_same_service || first.exe == process.exe { trust::suggest(first) } else { None }
    }

    /// Fills in the event, and says what its process did.
    pub(super) fn describe(&self, event: &mut Event) -> String {
        event.kind = event::SECRETS.into();
        event.rule = self.rule.word().into();
        event.operation = self.operation.map(|operation| operation.word().into());
        event.twin = self.obstacle().map(|obstacle| obstacle.word().into());
        event.trust = event.process.as_ref().and_then(|process| self.missing_trust(process));
        event.path = self.secret.clone();
        event.target = Some(self.destination.clone());
        self.story()
    }

    fn story(&self) -> String {
        let secret = self.secret.as_deref().unwrap_or("a secret");
        let target = &self.destination;
        let went_to = |verb| format!("has data from {secret}, and went to {verb} {target}");
        let mut story = match self.operation {
            Some(Operation::Read) if secret == target => format!("went to read {secret}"),
            Some(Operation::Read) => format!("went to read {target}, which derives from {secret}"),
            Some(Operation::Open) if self.first_reader.is_none() => {
                format!("went to open {target}")
            }
            Some(Operation::Open) => format!("went to open {target}, which derives from {secret}"),
            Some(Operation::Replace) => format!("went to replace or delete {target}"),
            Some(Operation::Send) => went_to("send to"),
            Some(Operation::Trace) => went_to("reach into"),
            Some(Operation::Write) | None => went_to("write to"),
        };
        story += match (self.rule, self.operation) {
            (Rule::Leak, Some(Operation::Write)) => ", where no label can follow it",
            (Rule::Leak, Some(Operation::Open)) => ", which would taint a server for life",
            (Rule::Leak, _) => "",
            (Rule::Guard, _) => ", which is for trusted programs only",
            (Rule::History, _) => ", which would taint each later run",
            (Rule::Shadow, _) => ", and may have only its shadow to put in its place",
            (Rule::Spread, Some(Operation::Read)) => "; another user would have tainted it by that",
            (Rule::Spread, _) => ", which is another user's",
            (Rule::Route, _) => ", from where it could go on unseen",
            (Rule::Quota, _) => ", but there is no room for another label or taint",
        };
        match self.obstacle() {
            None | Some(Obstacle::Off) => story,
            Some(obstacle) => format!("{story}; {}", obstacle.cause()),
        }
    }
}
