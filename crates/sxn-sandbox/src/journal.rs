//! What a run was refused or, while learning, what it used.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Mutex;

use sxn_policy::sandbox::{Endpoint, Pattern, Rights, Sandbox};

use crate::locked;
use crate::plan::names::{self, Name};
use crate::plan::protections::{Protection, Protections};
use crate::plan::rules::Rules;

/// Different refusals that are kept.
const REFUSALS: usize = 1000;
/// Different uses that are kept.
const USES: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Without rights: to see that it is there.
    Path(Name, Rights),
    Connect(Endpoint),
    Listen(Endpoint),
    Accept(IpAddr),
    Resolve(String),
    /// A request or a connection that no rule could allow, with the cause.
    Malformed(&'static str),
}

impl Need {
    /// The key of the `[sandbox]` table that allows it.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Path(_, rights) if rights.has(Rights::EXEC) => "exec",
            Self::Path(_, rights) if !(*rights & Rights::CHANGE).is_empty() => "write",
            Self::Path(..) => "read",
            Self::Connect(_) | Self::Resolve(_) | Self::Malformed(_) => "connect",
            Self::Listen(_) => "listen",
            Self::Accept(_) => "accept",
        }
    }

    pub fn object(&self) -> String {
        match self {
            Self::Path(name, _) => names::shown(name),
            Self::Connect(endpoint) | Self::Listen(endpoint) => endpoint.to_string(),
            Self::Accept(address) => address.to_string(),
            Self::Resolve(name) => name.clone(),
            Self::Malformed(_) => "a connection".into(),
        }
    }

    /// What takes it away on purpose.
    pub fn limit(
        &self,
        given: &Sandbox,
        rules: &Rules,
        protections: &Protections,
    ) -> Option<String> {
        let name = match self {
            Self::Path(name, _) => name,
            Self::Malformed(cause) => return Some(format!("its form: {cause}")),
            _ => return None,
        };
        if rules.is_alias(name) {
            return Some("its form: a short name can stand for any file".into());
        }
        let is_change = self.key() == "write";
        let mut limits: Vec<_> = given.hide.iter().map(|limit| ("hide", limit)).collect();
        if is_change {
            limits.extend(given.readonly.iter().map(|limit| ("readonly", limit)));
            limits.extend(given.shadow.iter().map(|limit| ("shadow", limit)));
        }
        if let Some((key, limit)) = limits.iter().find(|(_, it)| rules.reach(it, name).matches) {
            return Some(format!("{key} {limit}"));
        }
        let is_kept = is_change && !protections.taken(name).is_empty();
        let cause = match protections.disguise(name) {
            Some(Protection::Shadow | Protection::Values)
                if is_kept && !protections.is_guarded(name) =>
            {
                "the secrets in it"
            }
            _ if is_kept => "what it could run later",
            Some(_) if protections.git.is_in_working_tree(name) => {
                "its shadow, which git would commit"
            }
            None if !is_change && protections.must_be_public(name) => "the secrets it may hold",
            _ => return None,
        };
        Some(cause.into())
    }

    /// The narrowest entry under [`Self::key`].
    pub fn entry(&self) -> String {
        match self {
            Self::Path(name, _) => {
                let mut pattern = Pattern::tree(name.clone());
                pattern.beneath = self.key() != "read" || !names::leads_to_directory(name);
                pattern.to_string()
            }
            Self::Resolve(name) => format!("tcp://{name}:*"),
            _ => self.object(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub need: Need,
    /// These three tell of the first time.
    pub call: &'static str,
    pub pid: u32,
    pub program: String,
    pub count: u64,
    /// [`Need::limit`], once the run has ended.
    pub limit: Option<String>,
}

/// Hears of each different refusal as it happens. It must not wait.
pub type Witness = Box<dyn Fn(&Refusal) + Send + Sync>;

#[derive(Default)]
pub struct Notes {
    /// In the order in which they first came.
    pub refusals: Vec<Refusal>,
    places: BTreeMap<Need, usize>,
    /// With whether the run made what it names.
    pub uses: BTreeMap<Need, bool>,
    /// What found no room.
    pub lost: u64,
    /// The files whose shadows it has read.
    pub shadows: BTreeSet<Name>,
    /// Whether the agent has made a symbolic link.
    pub has_link: bool,
    /// Whether it has made a file setuid or setgid.
    pub has_set_id: bool,
}

pub struct Journal {
    pub is_learning: bool,
    witness: Witness,
    notes: Mutex<Notes>,
}

impl Journal {
    pub fn new(is_learning: bool, witness: Witness) -> Self {
        Self { is_learning, witness, notes: Mutex::default() }
    }

    /// `thread` is zero if nobody in particular has asked.
    pub fn refused(&self, need: Need, call: &'static str, thread: i32) {
        self.refused_by(None, need, call, thread);
    }

    /// The same, with a `limit` that the plan does not show.
    pub fn refused_by(&self, limit: Option<String>, need: Need, call: &'static str, thread: i32) {
        let notes = &mut *locked(&self.notes);
        if let Some(place) = notes.places.get(&need) {
            notes.refusals[*place].count += 1;
        } else if notes.refusals.len() >= REFUSALS {
            notes.lost += 1;
        } else {
            let program = std::fs::read_link(format!("/proc/{thread}/exe")).unwrap_or_default();
            let program = sxn_api::text::shown(program);
            let refusal = Refusal { need, call, pid: thread as u32, program, count: 1, limit };
            (self.witness)(&refusal);
            notes.places.insert(refusal.need.clone(), notes.refusals.len());
            notes.refusals.push(refusal);
        }
    }

    pub fn used(&self, need: impl FnOnce() -> Need, is_new: bool) {
        if self.is_learning {
            let need = need();
            let notes = &mut *locked(&self.notes);
            if notes.uses.len() < USES {
                *notes.uses.entry(need).or_default() |= is_new;
            } else if !notes.uses.contains_key(&need) {
                notes.lost += 1;
            }
        }
    }

    pub fn gave_shadow(&self, name: &[u8]) {
        let shadows = &mut locked(&self.notes).shadows;
        if shadows.len() < REFUSALS {
            shadows.insert(name.to_vec());
        }
    }

    pub fn made_link(&self) {
        locked(&self.notes).has_link = true;
    }

    pub fn made_set_id(&self) {
        locked(&self.notes).has_set_id = true;
    }

    pub fn has_used(&self, need: &Need) -> bool {
        locked(&self.notes).uses.contains_key(need)
    }

    pub fn take(&self) -> Notes {
        std::mem::take(&mut locked(&self.notes))
    }
}
