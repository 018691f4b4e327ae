//! Findings of the race rules.

use std::path::Path;

use sxn_api::event::{self, Event, Planted, Victim};
use sxn_api::text::ELLIPSIS;
use sxn_common::NO_USER;
use sxn_common::races::{Operation, Route, Rule};
use sxn_common::record::Part;

use super::finding::{Record, user};
use crate::machine::Facts;

pub struct Race {
    pub rule: Rule,
    operation: Option<Operation>,
    route: Route,
    pub path: String,
    pub target: String,
    leads_to: Option<String>,
    pub culprit: u32,
    /// The pid and the uid of the process that saw the name missing.
    victim: Option<(u32, u32)>,
    /// The event in which the link was made.
    pub planted: Option<Planted>,
}

fn verb(operation: Option<Operation>) -> &'static str {
    use Operation::*;
    match operation {
        Some(Open) => "open",
        Some(Create | Mknod | Mkdir | Symlink) => "create",
        Some(Execute) => "run",
        Some(Link) => "hard-link",
        Some(Unlink | Rmdir) => "remove",
        Some(Rename) => "rename",
        Some(Chmod) => "change the mode of",
        Some(Chown) => "change the owner of",
        Some(Truncate) => "truncate",
        Some(Utimes) => "change the times of",
        Some(Setxattr | Removexattr | Chattr) => "change attributes of",
        Some(Getxattr) => "read attributes of",
        Some(Mount) => "mount on",
        Some(Bind) => "bind-mount",
        Some(Umount) => "unmount",
        Some(Chroot) => "chroot to",
        Some(Connect) => "connect to",
        Some(Watch) => "watch",
        None => "use",
    }
}

impl Race {
    pub(super) fn new(rule: Rule, record: &Record) -> Self {
        let header = &record.header;
        // The text of a new link that was too long keeps its start.
        let target = if rule == Rule::Plant && record.is_cut(Part::Target) {
            record.text(Part::Target) + ELLIPSIS
        } else {
            record.path(Part::Target)
        };
        let (route, depth) = header.route_and_depth();
        let above = Path::new(&target).ancestors().nth(depth as usize);
        let leads_to = above.filter(|above| depth != 0 && above.has_root());
        Self {
            rule,
            route: Route::from_number(route).unwrap_or(Route::Direct),
            leads_to: leads_to.and_then(Path::to_str).map(str::to_owned),
            operation: Operation::from_number(header.operation),
            path: record.path(Part::Path),
            target,
            culprit: header.culprit,
            victim: (header.victim_uid != NO_USER)
                .then_some((header.victim_pid, header.victim_uid)),
            planted: None,
        }
    }

    /// Fills in the event, and says what its process did.
    pub(super) fn describe(&self, event: &mut Event, facts: &Facts) -> String {
        event.kind = event::RACES.into();
        event.rule = self.rule.word().into();
        event.operation = self.operation.map(|operation| operation.word().into());
        event.path = Some(self.path.clone());
        event.target = Some(self.target.clone());
        event.route = (self.route != Route::Direct).then(|| self.route.word().into());
        event.leads_to = self.leads_to.clone();
        event.culprit = Some(user(self.culprit, facts));
        event.victim = self.victim.map(|(pid, uid)| Victim { pid, user: user(uid, facts) });
        event.planted = self.planted.clone();
        let story = self.story(facts);
        match &self.planted {
            Some(Planted { id, pid, exe }) => {
                format!("{story}; {exe} (pid {pid}) made the link in event {id}")
            }
            None => story,
        }
    }

    fn story(&self, facts: &Facts) -> String {
        let Self { path, target, .. } = self;
        let culprit = user(self.culprit, facts).label();
        let verb = verb(self.operation);
        let there =
            if path == target { "another file".to_owned() } else { format!("a link to {target}") };
        match self.rule {
            Rule::Tempfile => format!(
                "saw {path} missing and went to write it, but {culprit} had put {there} in its place"
            ),
            Rule::Symlink if path == target && self.route != Route::Resolved => format!(
                "went to {verb} what {path} leads to, a link that {culprit} can point anywhere"
            ),
            Rule::Symlink if self.route == Route::Resolved => {
                let link =
                    if path == target { "a link".to_owned() } else { format!("{path}, a link") };
                format!(
                    "went to {verb} {target}, which {culprit} cannot do, just after it or its script had resolved {link} of {culprit}'s that leads there"
                )
            }
            Rule::Symlink if self.route == Route::MovedLink => format!(
                "followed {path}, a link that {culprit} has moved there, to {verb} {target}, which {culprit} cannot do"
            ),
            Rule::Swap if self.route == Route::MovedDirectory => format!(
                "climbed out of {path} by `..` after {culprit} had moved it there, and went to {verb} {target}, which {culprit} cannot do"
            ),
            Rule::Symlink => format!(
                "followed {path}, a link owned by {culprit}, to {verb} {target}, which {culprit} cannot do"
            ),
            Rule::Swap => format!(
                "checked {path} and went to {verb} it, but {culprit} had swapped it for {there}"
            ),
            Rule::Squat => format!(
                "went to create {path} in a world-writable directory, but {culprit} owns a file of that name"
            ),
            Rule::Plant => {
                let label = |(pid, uid)| format!("{pid} ({})", user(uid, facts).label());
                let victim = self.victim.map(label).unwrap_or_default();
                format!(
                    "went to link {path} to {target} just after process {victim} saw that name missing"
                )
            }
        }
    }
}
