//! What the daemon says to the helper that rebinds a profile. The answer is the policy's new text,
//! or why there is none.

use serde::{Deserialize, Serialize};

/// The helper is `sxnctl` with these arguments.
pub const COMMAND: [&str; 2] = ["profile", "serve-rebind"];

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub text: String,
    /// The files that its processes have been seen to run, escaped as in events.
    pub seen: Vec<String>,
}

pub type Answer = Result<String, String>;
