//! Writes to the terminal. Colour follows the terminal and `NO_COLOR`.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;
use sxn_api::text::printable;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const FAINT: Style = Style::new().dimmed();

/// Like `println!`, but a closed pipe is an error and not a panic.
macro_rules! say {
    ($($format:tt)*) => {{
        use std::io::Write;
        writeln!(anstream::stdout(), $($format)*)?
    }};
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

/// Keeps line breaks and tabs, and escapes every other control character.
pub fn lines(text: &str) -> String {
    let line = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    text.trim_start_matches('\u{feff}').lines().map(line).collect::<Vec<_>>().join("\n")
}

/// Writes to standard error.
pub fn complain(style: Style, label: &str, message: &str) {
    _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {}", lines(message));
}

pub fn warn(message: &str) {
    complain(NOTABLE, "warning", message);
}

/// As in "1 event" and "2 events".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A path may hold anything, and is going to be pasted.
pub fn shell_word(text: &str) -> String {
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+@:".contains(&byte)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
