//! Labels and taints, as clients see them. Every text is printable.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A labelled file, or a directory that has been added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    /// Where it is, or else where it was last seen. Empty if that was never learnt.
    pub path: String,
    /// It could not be found, as on a filesystem that is not mounted.
    #[serde(default)]
    pub is_missing: bool,
    /// `pattern`, `added` or `derived`.
    pub source: String,
    pub policies: Vec<String>,
    /// The secret that it derives from.
    pub from: Option<String>,
}

/// A process, by all that a policy can trust it for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reader {
    pub uid: u32,
    pub exe: String,
    /// The script that it is, or else the latest that has led to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub runs_script: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Its paths are then the container's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_container: bool,
}

impl Reader {
    /// A script stands for itself, and not for its interpreter.
    pub fn program(&self) -> &str {
        match &self.script {
            Some(script) if self.runs_script => script,
            _ => &self.exe,
        }
    }
}

/// An entry for one of the lists of trust in `[secrets]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Trust {
    pub key: String,
    pub value: String,
}

/// One step on the way from a secret to a label or a taint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub time: Timestamp,
    pub pid: u32,
    #[serde(flatten)]
    pub process: Reader,
    /// `read` or `wrote`.
    pub deed: String,
    /// A path, or something like `pipe:[81]`.
    pub object: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trail {
    pub secret: String,
    /// From the secret on. A long one has lost hops after its first.
    pub hops: Vec<Hop>,
    #[serde(default)]
    pub omitted: u64,
}

/// Why a file has a label, or a process a taint. With both lists empty, it has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Why {
    /// The policies whose own secret it is, and the path under which it became that.
    pub secret_of: Vec<String>,
    pub named: Option<String>,
    /// The policies from whose secrets it derives, and how.
    pub derived_from: Vec<String>,
    pub trail: Option<Trail>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Secrets {
    pub secrets: Vec<Secret>,
}

/// How a file's shadow is made.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scrubbing {
    /// A policy's, in place of the built-in formats.
    pub command: Option<Vec<String>>,
    /// Its shadow is then all filler.
    pub is_derived: bool,
}

/// A process that the tracer has taken on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Twin {
    pub pid: u32,
    /// `capturing` or `paired`, or for a moment `diverged`, `swapped` or `retired`.
    pub state: String,
}
