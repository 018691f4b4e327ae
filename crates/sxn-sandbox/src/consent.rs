//! What the user allows during a run, when asked.

use std::collections::BTreeMap;
use std::sync::Mutex;

use sxn_policy::sandbox::{Endpoint, Rights};

use crate::journal::Need;
use crate::launch::Keyboard;
use crate::locked;
use crate::plan::names::{Name, within};
use crate::plan::network::Network;

/// Asks the user about a need of a program's. `None` if a signal has come before the answer.
pub type Ask = Box<dyn Fn(&Need, &str) -> Option<bool> + Send + Sync>;

pub struct Consent {
    ask: Ask,
    /// Held during a question, so that there is one at a time.
    answers: Mutex<BTreeMap<Need, bool>>,
    /// Each stands for all beneath it.
    paths: Mutex<Vec<(Name, Rights)>>,
}

impl Consent {
    pub fn new(ask: Ask) -> Self {
        Self { ask, answers: Mutex::default(), paths: Mutex::default() }
    }

    /// Without `rights`, the name only has to be on the way to something.
    pub fn covers(&self, name: &[u8], rights: Rights) -> bool {
        locked(&self.paths).iter().any(|(path, given)| {
            given.has(rights) && within(name, path).is_some()
                || rights.is_empty() && within(path, name).is_some()
        })
    }

    /// Whether the need is met now, so that its call can be tried again.
    pub fn seek(
        &self,
        need: &Need,
        thread: i32,
        keyboard: &Keyboard,
        network: &Network,
    ) -> Option<bool> {
        let mut answers = locked(&self.answers);
        if let Some(answer) = answers.get(need) {
            return Some(*answer);
        }
        let program = std::fs::read_link(format!("/proc/{thread}/exe")).unwrap_or_default();
        let program = sxn_api::text::shown(program.file_name().unwrap_or_default());
        let is_allowed = {
            let _paused = keyboard.pause();
            (self.ask)(need, &program)?
        };
        match need {
            Need::Path(name, _) if is_allowed => {
                let more = if need.key() == "write" { Rights::CHANGE } else { Rights::NONE };
                locked(&self.paths).push((name.clone(), Rights::READ | more));
            }
            Need::Connect(Endpoint::Inet(rule)) if is_allowed => network.grant(rule.clone()),
            _ => {}
        }
        answers.insert(need.clone(), is_allowed);
        Some(is_allowed)
    }
}
