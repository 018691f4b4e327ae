//! Keeps secrets on the machine.
//!
//! A file has a *label*: its own if a policy names it (`naming`), or a derived one. A process that
//! reads one gets a *taint* (`intake`), which labels what it writes (`outflow`) and stops what it
//! sends (`network`). Shared memory counts as read and written all the time (`mappings`). A
//! process's twin can vouch for its output (`twins`). Labels pass through sandboxes (`agents`) and
//! transactions (`views`). Where a hint is missing, LSM hooks still see to children (`heirs`) and
//! to readers that wait (`waiting`).
//!
//! A policy spares the processes that it trusts (`trust`, `scripts`), and may refuse all others,
//! or those that accept connections (`servers`). `losses` and `copies` keep files from being
//! destroyed on the way.
//!
//! A function here that judges gives an error's number, or zero.

mod agents;
mod copies;
mod heirs;
mod hooks;
mod intake;
mod links;
mod long_paths;
mod losses;
mod mappings;
mod marks;
mod naming;
mod network;
mod outflow;
mod patterns;
mod scratch;
mod scripts;
mod servers;
mod steps;
mod subvolumes;
mod trust;
mod twins;
mod views;
mod waiting;
