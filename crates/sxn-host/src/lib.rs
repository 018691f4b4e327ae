//! The running kernel as `sxnd` and `sxnctl` both see it. Nothing here needs the daemon, which is
//! why `sxnctl doctor`, `mode` and `unload` work without one.

#![forbid(unsafe_code)]

pub mod attached;
pub mod btf;
pub mod calls;
pub mod checks;
pub mod clock;
pub mod control;
pub mod cost;
pub mod hubs;
pub mod options;
pub mod pins;
pub mod preemption;
pub mod secrets;
pub mod traces;
