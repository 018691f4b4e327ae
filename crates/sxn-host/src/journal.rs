//! Writes to standard error. Where that is systemd's journal, each line carries its priority.

use std::io::{self, Write};
use std::sync::LazyLock;

/// syslog's numbers.
#[derive(Clone, Copy)]
pub enum Priority {
    Error = 3,
    Warning = 4,
    Notice = 5,
    Info = 6,
    Debug = 7,
}

/// The variable is inherited by processes whose output goes elsewhere, so it has to be compared.
pub fn is_connected() -> bool {
    static IS_CONNECTED: LazyLock<bool> = LazyLock::new(|| {
        let Ok(stream) = rustix::fs::fstat(io::stderr()) else { return false };
        let identity = format!("{}:{}", stream.st_dev, stream.st_ino);
        std::env::var("JOURNAL_STREAM") == Ok(identity)
    });
    *IS_CONNECTED
}

pub fn log(priority: Priority, message: &str) {
    let prefix = if is_connected() { format!("<{}>", priority as u8) } else { String::new() };
    let text: String = message.lines().map(|line| format!("{prefix}{line}\n")).collect();
    // There is nowhere to report this failure.
    _ = io::stderr().write_all(text.as_bytes());
}
