//! The race rules.
//!
//! A path walk collects suspects in a *mark* (`mark`, `walks`), helped by the memory of what
//! processes saw at each name (`names`). A descriptor or working directory keeps the mark of the
//! walk that led to it (`held`). The hook of the operation itself then asks whether each suspect
//! could have done it (`judge`, `survey`), and the policies what to do (`scratch`).
//!
//! Only tracing programs see where a walk ends (`looks`), so the `backstop` makes up for them.

mod backstop;
mod held;
mod hooks;
mod judge;
mod looks;
mod mark;
mod names;
mod scratch;
mod survey;
mod walks;
