//! Takes a commit back.
//!
//! Before its commit point, a commit copies the data that it is going to destroy, and writes a
//! *manifest*: what the tree was like, and what it is going to be like. An undo is a new
//! transaction. It checks the tree against the second, builds an upper half from the first, and is
//! then committed like any other.
//!
//! Copies are kept, and not the old files themselves. So those are gone for whoever has them open
//! or watches them, and their link counts are right.

mod capture;
pub mod expiry;
pub mod history;
pub mod manifest;
mod rebuild;
mod verify;

pub(crate) use self::capture::{Keeping, keep};
pub(crate) use self::rebuild::rebuild;
pub(crate) use self::verify::{Verifier, changed_since};
