//! Transactions. Each has a *keeper*: a process that makes its view, and later commits it.
//!
//! A view has one *layer* for each writable filesystem: an overlay whose upper half lies in a
//! *store* on that same filesystem, so that a commit is mostly renames. A commit is planned from
//! the upper halves, checked, staged and written to a journal. From then on it is only ever rolled
//! forward.

mod allocation;
pub mod apply;
mod attributes;
mod commit;
mod content;
mod flags;
pub mod isolation;
pub mod journal;
pub mod keeper;
mod layout;
mod members;
pub mod node;
mod packages;
mod plan;
pub mod protocol;
mod publish;
pub mod record;
pub mod recovery;
pub mod salvage;
mod selection;
mod standing;
mod steering;
mod store;
mod subvolumes;
mod sweeper;
#[allow(unsafe_code)]
mod sys;
pub mod undo;
mod users;
mod view;
mod watchdog;
