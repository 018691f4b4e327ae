//! Ordinary users' transactions: who the caller is, what they may use, and how their commands
//! start.

mod caller;
mod quota;
mod spawn;

pub use self::caller::Caller;
pub use self::quota::{Budget, FENCE, KEYS, KEYS_OF_ALL, OVERLAYS, check_space, check_work};
pub use self::spawn::spawn;
