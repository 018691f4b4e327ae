//! The call rules.
//!
//! A process is *bound* to the policies whose scopes it is in (`scope`), and has a table of where
//! its code lies (`code`, `files`). Each call is judged as it enters the kernel (`enter`), and its
//! paths when they have been resolved (`paths`). A tracepoint cannot refuse, so a violation *dooms*
//! the call (`scratch`), and whichever hook or kprobe it meets next refuses it (`levers`). Those
//! hooks also notice a call whose tracepoint was skipped (`backstop`).

mod agents;
mod backstop;
mod callers;
mod code;
mod enter;
mod files;
mod levers;
mod paths;
mod scope;
mod scratch;
mod state;
mod unscoped;
mod updates;

named_programs!(super::paths::see_path);
