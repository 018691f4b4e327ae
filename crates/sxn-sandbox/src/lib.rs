//! Runs a command with only the paths and addresses that it was given, with neither root nor sxnd.
//!
//! No call is checked and then left to run. Either the kernel decides, or the *agent*, which is the
//! calling process, carries the call out on its own copy of the arguments.

mod agent;
pub mod consent;
pub mod dns_packet;
pub mod explain;
mod filter;
pub mod journal;
pub mod launch;
pub mod learn;
pub mod plan;
#[allow(unsafe_code)]
mod sys;

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// One thread's panic must not stop the others from answering.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// Namespaces and Landlock judge paths.
    View,
    /// The agent performs each call that takes a path.
    Delegate,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::View { "view" } else { "delegate" })
    }
}

/// A policy with a rule that cannot be enforced.
#[derive(Debug)]
pub struct Unenforceable(pub String);

impl fmt::Display for Unenforceable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unenforceable {}
