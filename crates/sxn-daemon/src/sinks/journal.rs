//! systemd's journal, with a field for each fact. Without one, events go to the daemon's log.

use std::fmt::Display;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::Context;
use sxn_api::event::Event;
use sxn_host::journal::Priority;

use super::follower::Written;

const SOCKET: &str = "/run/systemd/journal/socket";

pub fn write(events: &[Event]) -> Written {
    if !Path::new(SOCKET).exists() {
        events.iter().for_each(|event| tracing::info!("{}", event.sentence()));
        return Written::all(events);
    }
    let mut count = 0;
    let mut send_all = || {
        let socket = UnixDatagram::unbound()?;
        for event in events {
            socket.send_to(Entry::of(event).0.as_bytes(), SOCKET)?;
            count += 1;
        }
        std::io::Result::Ok(())
    };
    let failure = send_all().with_context(|| format!("cannot send to {SOCKET}")).err();
    Written { count, failure, ..Written::default() }
}

#[derive(Default)]
struct Entry(String);

impl Entry {
    /// An event's texts hold no line breaks, so no value can start a field of its own.
    fn add(&mut self, name: &str, value: impl Display) {
        self.0 += &format!("{name}={value}\n");
    }

    fn add_if_any(&mut self, name: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.add(name, value);
        }
    }

    fn of(event: &Event) -> Self {
        let priority = if event.is_alarming() { Priority::Warning } else { Priority::Notice };
        let mut entry = Self::default();
        entry.add("MESSAGE", event.sentence());
        entry.add("PRIORITY", priority as u8);
        entry.add("SYSLOG_IDENTIFIER", "sxnd");
        entry.add("SXN_ID", &event.id);
        entry.add("SXN_TIME", format!("{:.6}", event.time));
        entry.add("SXN_KIND", &event.kind);
        entry.add("SXN_RULE", &event.rule);
        entry.add("SXN_ACTION", &event.action);
        entry.add_if_any("SXN_WOULD", event.would.as_ref());
        entry.add("SXN_PREVENTED", event.prevented);
        entry.add("SXN_COUNT", event.count);
        entry.add_if_any("SXN_POLICY", event.policy.as_ref());
        entry.add_if_any("SXN_OPERATION", event.operation.as_ref());
        entry.add_if_any("SXN_PATH", event.path.as_ref());
        entry.add_if_any("SXN_TARGET", event.target.as_ref());
        if let Some(process) = &event.process {
            entry.add("SXN_PID", process.pid);
            entry.add("SXN_UID", process.uid);
            entry.add("SXN_EUID", process.euid);
            entry.add("SXN_EXE", &process.exe);
            entry.add_if_any("SXN_UNIT", process.unit.as_ref());
            entry.add_if_any("SXN_CONTAINER", process.container.as_ref().map(|one| &one.id));
            entry.add_if_any("SXN_ARGV", process.argv.as_ref().map(|argv| argv.join(" ")));
        }
        if let Some(call) = &event.call {
            entry.add("SXN_ABI", &call.abi);
            entry.add("SXN_ORIGIN", &call.origin);
        }
        if let Some(culprit) = &event.culprit {
            entry.add("SXN_CULPRIT_UID", culprit.uid);
            entry.add_if_any("SXN_CULPRIT", culprit.user.as_ref());
        }
        entry
    }
}
