//! Decodes a record from the kernel.

use anyhow::{Context, Result, ensure};
use sxn_api::event::{self, Container, Event, Process, User};
use sxn_api::text::{ELLIPSIS, escape, printable};
use sxn_common::record::{Header, PARTS, Part, VERSION};
use sxn_common::verdict::Action;
use sxn_common::{NO_USER, calls, races, secrets};
use sxn_host::clock;
use sxn_policy::config::Config;

use super::calls::BadCall;
use super::leaks::Leak;
use super::races::Race;
use super::{cgroup, redact};
use crate::machine::Facts;

/// The event's field for each [`Part`].
const FIELDS: [&str; PARTS] = ["path", "target", "exe", "cgroup", "argv"];

/// A record's header, and its texts.
pub(super) struct Record<'a> {
    pub header: Header,
    texts: [&'a [u8]; PARTS],
}

/// What is particular to a protection's findings.
pub enum Detail {
    Race(Race),
    Call(BadCall),
    Leak(Leak),
}

/// An operation that the kernel has audited, denied or killed.
pub struct Finding<'a> {
    pub(super) record: Record<'a>,
    pub detail: Detail,
}

pub(super) fn user(uid: u32, facts: &Facts) -> User {
    User { uid, user: facts.name(uid), subordinate_of: facts.owner_of_subordinate(uid) }
}

fn outcome(action: u32) -> &'static str {
    match Action::from_number(action) {
        Some(Action::Deny) => event::DENIED,
        Some(Action::Kill) => event::KILLED,
        _ => event::ALLOWED,
    }
}

impl<'a> Record<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (header, mut rest) =
            bytes.split_at_checked(size_of::<Header>()).context("it is too short")?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        ensure!(header.version == VERSION, "it has version {}", header.version);
        let mut texts = [&[][..]; PARTS];
        for (text, length) in texts.iter_mut().zip(header.lengths) {
            (*text, rest) =
                rest.split_at_checked(length as usize).context("a text is cut short")?;
        }
        Ok(Self { header, texts })
    }

    pub fn is_cut(&self, part: Part) -> bool {
        self.header.cut >> part as u32 & 1 != 0
    }

    pub fn text(&self, part: Part) -> String {
        escape(self.texts[part as usize])
    }

    /// A path that was too long keeps its end.
    pub fn path(&self, part: Part) -> String {
        let start = if self.is_cut(part) { ELLIPSIS } else { "" };
        format!("{start}{}", self.text(part))
    }

    /// Whether the kernel refused the operation, or killed its process.
    pub fn is_refusal(&self) -> bool {
        self.header.action > Action::Audit as u32
    }

    fn arguments(&self, config: &Config) -> Vec<String> {
        let all = self.texts[Part::Arguments as usize];
        let all = all.strip_suffix(&[0]).unwrap_or(all);
        if all.is_empty() {
            return Vec::new();
        }
        redact::redact(all.split(|byte| *byte == 0).map(escape).collect(), &config.redact)
    }

    fn process(&self, config: &Config, facts: &Facts) -> Process {
        let header = &self.header;
        // Backslashes stay, since they are part of the names that systemd gives units.
        let cgroup = printable(self.texts[Part::Cgroup as usize]);
        let pid_namespace = (header.container != 0).then_some(header.container);
        let nameless =
            |inode| Container { id: format!("pid:[{inode}]"), runtime: "unknown".into() };
        Process {
            pid: header.pid,
            ppid: header.ppid,
            uid: header.uid,
            euid: header.euid,
            user: facts.name(header.euid),
            loginuid: (header.loginuid != NO_USER).then_some(header.loginuid),
            exe: self.path(Part::Program),
            argv: Some(self.arguments(config)),
            unit: event::unit_of(&cgroup).map(str::to_owned),
            container: cgroup::container(&cgroup).or(pid_namespace.map(nameless)),
            pid_namespace,
            cgroup,
        }
    }
}

impl<'a> Finding<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let record = Record::parse(bytes)?;
        let rule = record.header.rule;
        let detail = if let Some(rule) = calls::Rule::from_number(rule) {
            Detail::Call(BadCall::new(rule, &record))
        } else if let Some(rule) = secrets::Rule::from_number(rule) {
            Detail::Leak(Leak::new(rule, &record))
        } else {
            let rule = races::Rule::from_number(rule).context("its rule is unknown")?;
            Detail::Race(Race::new(rule, &record))
        };
        Ok(Self { record, detail })
    }

    /// The users whom its event names.
    pub fn uids(&self) -> impl Iterator<Item = u32> {
        let Header { euid, culprit, victim_uid, .. } = self.record.header;
        [euid, culprit, victim_uid].into_iter().filter(|uid| *uid != NO_USER)
    }

    /// The event, without its id and host.
    pub fn event(&self, config: &Config, facts: &Facts) -> Event {
        let header = &self.record.header;
        let process = self.record.process(config, facts);
        let unit = process.unit.as_ref().map(|unit| format!(", {unit}")).unwrap_or_default();
        let who = format!("{} ({}{unit})", process.program(), process.effective_user().label());
        let cut = FIELDS.iter().enumerate().filter(|(part, _)| header.cut >> part & 1 != 0);
        let mut event = Event {
            version: event::VERSION,
            time: clock::timestamp(header.time),
            count: 1,
            prevented: self.record.is_refusal(),
            policy: header.policy.split(|byte| *byte == 0).next().map(escape),
            process: Some(process),
            truncated: cut.map(|(_, field)| (*field).to_owned()).collect(),
            ..Event::default()
        };
        let word = |action| match &self.detail {
            Detail::Leak(leak) if action == Action::Deny as u32 => leak.kind_of_refusal(),
            _ => outcome(action),
        };
        if event.prevented {
            event.action = word(header.action).into();
        } else {
            event.action = event::AUDITED.into();
            event.would = Some(word(header.would).into());
        }
        let story = match &self.detail {
            Detail::Race(race) => race.describe(&mut event, facts),
            Detail::Call(call) => call.describe(&mut event),
            Detail::Leak(leak) => leak.describe(&mut event),
        };
        event.message = format!("{who} {story}");
        event
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use proptest::prelude::*;
    use sxn_api::text::unescape;

    use super::*;

    fn rules() -> Vec<(u32, &'static str, &'static str)> {
        let mut all = Vec::new();
        all.extend(races::Rule::ALL.iter().map(|rule| (*rule as u32, event::RACES, rule.word())));
        all.extend(calls::Rule::ALL.iter().map(|rule| (*rule as u32, event::CALLS, rule.word())));
        let secrets = secrets::Rule::ALL.iter();
        all.extend(secrets.map(|rule| (*rule as u32, event::SECRETS, rule.word())));
        all
    }

    proptest! {
        #[test]
        fn hostile_texts_stay_printable_and_paths_reversible(
            texts: [Vec<u8>; PARTS],
            (rule, kind, word) in prop::sample::select(rules()),
        ) {
            let lengths = texts.each_ref().map(|text| text.len() as u32);
            let header = Header { version: VERSION, rule, lengths, ..Header::zeroed() };
            let bytes = [bytemuck::bytes_of(&header), &texts.concat()].concat();
            let event =
                Finding::parse(&bytes).unwrap().event(&Config::default(), &Facts::default());
            prop_assert_eq!((&*event.kind, &*event.rule), (kind, word));
            if kind == event::RACES {
                prop_assert_eq!(&unescape(event.path.as_ref().unwrap()), &texts[0]);
                prop_assert_eq!(&unescape(event.target.as_ref().unwrap()), &texts[1]);
            }
            prop_assert!(!event.message.contains(char::is_control));
            prop_assert!(Finding::parse(&bytes[..bytes.len() - 1]).is_err());
        }
    }
}
