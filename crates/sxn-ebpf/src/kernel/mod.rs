//! The only code that knows the kernel's structures and helpers, and the only `unsafe`.
//!
//! The verifier proves every access here before a program runs. The safety comments say why it
//! accepts an access, or why the access means what Rust assumes.

#[macro_use]
pub mod program;
mod roles;
#[macro_use]
pub mod maps;
#[macro_use]
pub mod memory;

mod areas;
pub mod btrfs;
pub mod clock;
pub mod code;
pub mod filter;
pub mod fs;
pub mod idmap;
pub mod lookahead;
pub mod magic;
pub mod net;
pub mod overlay;
pub mod signals;
mod storage;
pub mod syscall;
pub mod task;
pub mod text;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
