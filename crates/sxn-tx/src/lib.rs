//! Transactions. Each has a *keeper*: a process that makes its view, and later commits it.
//!
//! A view has one *layer* for each writable filesystem: an overlay whose upper half lies in a
//! *store* on that same filesystem, so that a commit is mostly renames. A commit is planned from
//! the upper halves, checked, staged and written to a journal. From then on it is only ever rolled
//! forward.

pub mod apply;
mod attributes;
mod commit;
mod content;
pub mod isolation;
pub mod journal;
pub mod keeper;
mod layout;
mod members;
pub mod node;
mod plan;
pub mod protocol;
pub mod record;
pub mod recovery;
mod standing;
mod store;
#[allow(unsafe_code)]
mod sys;
mod users;
mod view;
