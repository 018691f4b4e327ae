//! The JSON-lines file. It is opened for each write, so logrotate needs no signal.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use sxn_api::event::Event;

use crate::files;

/// More than the longest event takes.
const LINE_BYTES: u64 = 64 << 10;

/// Writes all of the events or none.
pub fn append(path: &Path, events: &[Event]) -> Result<()> {
    let mut lines = Vec::new();
    for event in events {
        serde_json::to_writer(&mut lines, event)?;
        lines.push(b'\n');
    }
    files::make_directory(path.parent().unwrap_or(path), 0o750)?;
    let write = || {
        let mut file = File::options().create(true).append(true).mode(0o600).open(path)?;
        let length = file.metadata()?.len();
        // If it cannot be cut back either, the first error is the one to report.
        file.write_all(&lines).inspect_err(|_| _ = file.set_len(length))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The id of the file's last event.
pub fn last_id(path: &Path) -> Option<String> {
    let mut file = files::open(path).ok()?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(LINE_BYTES))).ok()?;
    let mut end = Vec::new();
    file.take(LINE_BYTES).read_to_end(&mut end).ok()?;
    let line = end.trim_ascii_end().rsplit(|byte| *byte == b'\n').next()?;
    Some(serde_json::from_slice::<Event>(line).ok()?.id)
}
