//! The running kernel as `sxnd` and `sxnctl` both see it. Nothing here needs the daemon, which is
//! why `sxnctl doctor`, `mode` and `unload` work without one.

#![forbid(unsafe_code)]

pub mod btf;
pub mod calls;
pub mod checks;
pub mod clock;
pub mod control;
pub mod cost;
pub mod hashes;
pub mod journal;
pub mod links;
pub mod lsm;
mod migration;
pub mod mounts;
pub mod options;
pub mod pins;
pub mod preemption;
pub mod release;
pub mod secrets;
pub mod stall;
pub mod support;
pub mod traces;
