//! sxn's presence in the kernel: objects, sets of programs, tables and rings. What each is for is
//! the protections' business.

mod held;
pub mod links;
#[allow(unsafe_code)]
pub mod mapped;
pub mod object;
mod program_set;
pub mod programs;
mod relocation;
mod ring;
pub mod tables;
mod targets;

use std::cell::RefCell;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use sxn_common::control::Word;
use sxn_host::control::Control;
use sxn_host::pins;

use self::object::Fit;
pub use self::object::release_memory;
pub use self::program_set::ProgramSet;
pub use self::ring::Ring;
use crate::errors::Unfit;

/// What all sets of programs have in common.
pub struct Kernel {
    pub control: Control,
    pub fit: Fit,
    pub seed: u64,
    pub run_dir: PathBuf,
    /// On the directory of the pins. It keeps a second daemon out.
    lock: RefCell<File>,
}

fn lock() -> Result<File> {
    let directory = File::open(pins::root())?;
    match directory.try_lock() {
        Ok(()) => Ok(directory),
        Err(TryLockError::WouldBlock) => bail!(Unfit("another sxnd is running".into())),
        Err(error) => Err(error.into()),
    }
}

impl Kernel {
    /// Attaches nothing.
    pub fn open(fit: Fit, run_dir: &Path) -> Result<Self> {
        pins::prepare()?;
        let lock = RefCell::new(lock()?);
        let control = match Control::open()? {
            Some(control) => control,
            None => {
                // Without their seed, the other maps mean nothing.
                fs::remove_dir_all(pins::maps())?;
                pins::prepare()?;
                Control::create()?
            }
        };
        let seed = control.get(Word::Seed)?;
        Ok(Self { control, fit, seed, run_dir: run_dir.to_owned(), lock })
    }

    /// Puts back the directory and the control map's pin, if they have been removed. Gives how many
    /// pins.
    pub fn repin(&self) -> Result<usize> {
        let had_directory = pins::root().exists();
        pins::prepare()?;
        if !had_directory {
            self.lock.replace(lock()?);
        }
        if Control::pin_path().exists() {
            return Ok(0);
        }
        self.control.pin()?;
        Ok(1)
    }

    /// Lets the next daemon in. An exit does not, while a thread is stuck in a filesystem.
    pub fn unlock(&self) -> Result<()> {
        Ok(self.lock.borrow().unlock()?)
    }

    /// Whether `sxnctl unload` has run while this daemon did not answer.
    pub fn was_unloaded(&self) -> bool {
        self.control.get(Word::Mode).is_ok_and(|mode| mode == pins::UNLOADED)
    }
}
