//! The control interface of `sxnd`, the schema of its events, and a client.

#![forbid(unsafe_code)]

pub mod client;
pub mod event;
pub mod filter;
pub mod keeper;
pub mod methods;
pub mod rebind;
pub mod secrets;
pub mod text;
pub mod tx;
pub mod varlink;

pub const RUN_DIR: &str = "/run/sxn";
pub const CONFIG_DIR: &str = "/etc/sxn";
/// The control socket's name in the run directory.
pub const SOCKET: &str = "control.sock";
