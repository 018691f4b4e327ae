//! Adds to the kernel's hash maps.
//!
//! An entry comes from a small stock for each CPU, which is filled up in the background. A real-time
//! kernel leaves that to a thread, so a run of insertions can empty the stock while memory is free.

use std::borrow::BorrowMut;
use std::thread;
use std::time::{Duration, Instant};

use aya::Pod;
use aya::maps::{HashMap, MapData, MapError};
use nix::libc::ENOMEM;

const PAUSE: Duration = Duration::from_millis(1);
/// After this, memory is really short.
const PATIENCE: Duration = Duration::from_secs(2);

fn lacks_memory(error: &MapError) -> bool {
    matches!(error, MapError::SyscallError(call) if call.io_error.raw_os_error() == Some(ENOMEM))
}

/// Adds an entry or replaces it.
pub fn put<K: Pod, V: Pod>(
    map: &mut HashMap<impl BorrowMut<MapData>, K, V>,
    key: K,
    value: V,
) -> Result<(), MapError> {
    let mut first_failure = None;
    loop {
        let error = match map.insert(key, value, 0) {
            Err(error) if lacks_memory(&error) => error,
            outcome => return outcome,
        };
        if first_failure.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return Err(error);
        }
        thread::sleep(PAUSE);
    }
}
