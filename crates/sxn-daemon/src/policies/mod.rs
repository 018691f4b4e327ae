//! The policies and the settings as values: the set, the disk, and edits. Nothing here touches the
//! kernel.

pub mod builds;
mod desired;
pub mod disk;
pub mod edits;
pub mod overrides;
pub mod rebinder;
pub mod secret_inputs;
pub mod set;
pub mod settings;
pub mod start;
#[cfg(test)]
mod tests;

pub use self::desired::Desired;
