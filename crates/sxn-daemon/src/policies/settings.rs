//! `sxnd.toml` and the kernel's command line.

use std::fs;
use std::path::Path;

use sxn_api::text::shown;
use sxn_common::control::Mode;
use sxn_policy::compile::kernel_mode;
use sxn_policy::config::{self, Config};

use super::disk::Fault;
use crate::files::{self, Unreadable};

#[derive(Clone, Default)]
pub struct Settings {
    pub config: Config,
    pub text: String,
    /// Why the last good file is in use.
    pub problem: Option<String>,
    /// What follows `sxn.mode=` on the kernel's command line.
    pub boot_argument: Option<String>,
}

/// The last one counts, and what follows `--` is for init.
fn boot_argument(command_line: &str) -> Option<String> {
    let words = command_line.split_whitespace().take_while(|word| *word != "--");
    let words = words.map(|word| word.replace('"', "").to_lowercase());
    words.filter_map(|word| word.strip_prefix("sxn.mode=").map(str::to_owned)).last()
}

impl Settings {
    /// A missing file is an empty one. Not for the main thread.
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let name = shown(path);
        let unreadable = |error| Fault::about(&name, error);
        let text = files::read_trusted(path).map_err(unreadable)?.unwrap_or_default();
        // Its lines can hold tokens, and the group sxn sees the daemon's problems.
        let config = config::parse(&text).map_err(|error| error.summary(&name, &text))?;
        let command_line = fs::read_to_string("/proc/cmdline")
            .map_err(|error| Fault::about("/proc/cmdline", Unreadable::from(error)))?;
        Ok(Self { config, text, problem: None, boot_argument: boot_argument(&command_line) })
    }

    /// The mode that the kernel's command line asks for.
    pub fn boot_mode(&self) -> Option<Mode> {
        Mode::from_word(self.boot_argument.as_ref()?)
    }

    /// The mode in force without an override.
    pub fn mode(&self) -> Mode {
        self.boot_mode().unwrap_or(kernel_mode(self.config.mode))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_kernels_argument() {
        assert_eq!(boot_argument("ro sxn.mode=off sxn.mode=\"Audit\"\n").as_deref(), Some("audit"));
        assert_eq!(boot_argument("ro xsxn.mode=off -- sxn.mode=off"), None);
    }
}
