//! Findings of the call rules.

use sxn_api::event::{self, Event};
use sxn_common::calls::{Rule, origin};
use sxn_common::record::{self, Part};
use sxn_common::verdict::Action;
use sxn_syscalls::ways;

use super::finding::Record;

const NATIVE_ABI: &str = "x86_64";

/// What holds a call's instruction.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    File,
    Anonymous,
    Vdso,
    Unknown,
}

/// A system call that breaks a rule, or for [`Rule::Stale`] a file of code.
pub struct BadCall {
    rule: Rule,
    /// Its [`sxn_common::calls::index`].
    index: u32,
    call: record::RawCall,
    origin: Origin,
    /// What it was called on, or the stale file.
    path: Option<String>,
    /// The file that holds its site.
    file: Option<String>,
    is_killed: bool,
}

impl Origin {
    fn word(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Anonymous => "anonymous",
            Self::Vdso => "vdso",
            Self::Unknown => "unknown",
        }
    }
}

impl BadCall {
    pub(super) fn new(rule: Rule, record: &Record) -> Self {
        let header = &record.header;
        let path = |part| Some(record.path(part)).filter(|path| !path.is_empty());
        let origin = match header.call.object {
            origin::NOT_FOUND | origin::BUSY => Origin::Unknown,
            origin::ANONYMOUS => Origin::Anonymous,
            origin::VDSO => Origin::Vdso,
            _ => Origin::File,
        };
        Self {
            rule,
            index: header.operation,
            call: header.call,
            origin,
            path: path(Part::Path),
            file: path(Part::Target),
            is_killed: header.action == Action::Kill as u32,
        }
    }

    /// Fills in the event, and says what its process did.
    pub(super) fn describe(&self, event: &mut Event) -> String {
        event.kind = event::CALLS.into();
        event.rule = self.rule.word().into();
        event.prevented &= self.call.escaped == 0;
        event.path = self.path.clone();
        if self.rule == Rule::Stale {
            return self.stale_story(event.prevented);
        }
        let call = event::CallDetails {
            name: ways::name(self.index, self.call.number),
            number: self.call.number,
            abi: ways::abi(self.index).into(),
            arguments: ways::show_arguments(self.index, &self.call.arguments),
            origin: self.origin.word().into(),
            address: self.call.address,
            offset: (self.origin == Origin::File).then_some(self.call.offset),
        };
        let story = self.story(&call);
        event.operation = Some(call.name.clone());
        event.target = self.file.clone();
        event.call = Some(call);
        story
    }

    fn stale_story(&self, is_prevented: bool) -> String {
        let file = self.path.as_deref().unwrap_or("a program or library");
        let build = "a build that its profile does not know";
        if is_prevented {
            format!("went to load {file}, {build}")
        } else {
            format!("runs {file}, {build}, so its calls' sites are not checked")
        }
    }

    fn story(&self, call: &event::CallDetails) -> String {
        let called = match call.abi.as_str() {
            NATIVE_ABI => format!("{}({})", call.name, call.arguments.join(", ")),
            abi => format!("{} through the {abi} entry", call.name),
        };
        let site = match (self.origin, &self.file) {
            (Origin::File, Some(file)) => format!("{file}+{:#x}", self.call.offset),
            (Origin::Anonymous, _) => format!("anonymous or written memory at {:#x}", call.address),
            (Origin::Vdso, _) => "the vDSO".into(),
            _ => format!("{:#x}", call.address),
        };
        let path = self.path.as_deref().unwrap_or_default();
        let fault = match self.rule {
            Rule::Site => "which is not a site of that call",
            Rule::Argument => "with arguments that its policy does not allow",
            Rule::Path => &format!("on {path}, which matches none of its patterns"),
            Rule::Order => "out of order",
            Rule::State => "in a state that does not allow it",
            _ => "which its policy does not allow",
        };
        let mut story = format!("called {called} from {site}, {fault}");
        if self.is_killed && self.call.escaped != 0 {
            story += "; nothing was sure to stop the call, so it may have taken effect";
        }
        story
    }
}
