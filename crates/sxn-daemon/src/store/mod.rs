//! What the daemon keeps in its state directory. A full or hung disk costs nothing that fits in
//! memory.

mod database;
mod history;
mod rows;

pub(crate) use self::database::{Database, Schema, on_state_disk};
pub use self::history::{History, Origin, Page, Share};
