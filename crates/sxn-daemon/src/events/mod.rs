//! From the kernel's ring to a typed finding, its message and the history.

mod aftermath;
mod calls;
mod cgroup;
mod finding;
pub(crate) mod intake;
mod leaks;
mod log;
mod races;
mod redact;
mod sandbox;

pub use self::aftermath::Sighting;
pub use self::finding::{Detail, Finding};
pub use self::leaks::object_name;
pub use self::log::{EventLog, Topic};
