//! The race rules.
//!
//! A path walk collects suspects in a *mark* (`mark`, `walks`), helped by the memory of what
//! processes saw at each name (`names`). A descriptor or working directory keeps the mark of the
//! walk that led to it (`held`, `sweep`). The hook of the operation itself then asks whether each
//! suspect could have done it (`judge`, `survey`), and the policies what to do (`scratch`).
//!
//! A walk has suspects without following a link (`indirect`) if its program has resolved one by
//! itself (`resolving`, `resolved`), or if it climbs out of a directory that was moved (`moves`).
//! No hook is shown the source of a bind mount, so that is judged apart (`sources`).
//!
//! Only tracing programs see where a walk ends (`looks`), so the `backstop` makes up for them.

mod backstop;
mod held;
mod hooks;
mod indirect;
mod judge;
mod looks;
mod mark;
mod moves;
mod names;
mod path_text;
mod resolved;
mod resolving;
mod scratch;
mod sources;
mod survey;
mod sweep;
mod walks;
