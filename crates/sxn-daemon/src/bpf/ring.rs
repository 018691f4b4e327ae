//! A ring buffer in which the kernel leaves records.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};

use super::tables::open;

pub struct Ring(RingBuf<MapData>);

impl Ring {
    pub fn open(pin: &Path) -> Result<Self> {
        open(pin).map(Self)
    }

    /// Readable while records wait.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        Ok(self.0.as_fd().try_clone_to_owned()?)
    }

    /// Gives at most `limit` records to `take`, and says whether more may wait. A record stays in
    /// the ring if `take` fails.
    pub fn drain<E>(
        &mut self,
        limit: usize,
        mut take: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        for _ in 0..limit {
            let Some(record) = self.0.next() else { return Ok(false) };
            if let Err(error) = take(&record) {
                // Dropping it is what consumes it.
                std::mem::forget(record);
                return Err(error);
            }
        }
        Ok(true)
    }
}
