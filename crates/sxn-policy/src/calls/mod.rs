//! A policy's `[calls]` table.

mod arguments;
pub mod compile;
pub mod meta;
pub mod model;
pub(crate) mod parse;
pub mod write;
