//! From a policy's text to the rows that the kernel reads.

#![forbid(unsafe_code)]

pub mod calls;
pub mod compile;
pub mod config;
pub mod diagnostic;
pub mod host;
pub mod model;
pub mod ownership;
mod parse;
mod reader;
pub mod sandbox;
pub mod secrets;
pub mod signers;
pub mod source;
pub mod suggest;

pub use parse::{parse, parse_template};

/// The policies that are in force unless a file has the same name.
pub const BUILT_IN: [(&str, &str); 2] = [
    ("containers", include_str!("../../../policies/containers.toml")),
    ("default", include_str!("../../../policies/default.toml")),
];

/// The same, but only while `sxnctl secret add` has labelled something for no other policy.
pub const ADDED: (&str, &str) = ("secrets", include_str!("../../../policies/secrets.toml"));

/// What starts the names of the policies that `sxnctl secret scan` loads.
pub const FOUND: &str = "found-";

/// A JSON Schema of policies, for editors.
pub const SCHEMA: &str = include_str!("schema.json");
