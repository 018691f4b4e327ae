//! `sxnd.toml` and the kernel's command line.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sxn_api::varlink::{ErrorKind, Refusal};
use sxn_common::control::Mode;
use sxn_policy::compile::kernel_mode;
use sxn_policy::config::{self, Config};

use crate::{Options, files};

const FILE: &str = "sxnd.toml";

pub struct Settings {
    pub config: Config,
    pub text: String,
    /// Why the last good file is in use.
    pub problem: Option<String>,
    /// What follows `sxn.mode=` on the kernel's command line.
    pub boot_argument: Option<String>,
}

fn last_good(options: &Options) -> PathBuf {
    options.state_dir.join("last-good").join(FILE)
}

/// The last one counts, and what follows `--` is for init.
fn boot_argument(command_line: &str) -> Option<String> {
    let words = command_line.split_whitespace().take_while(|word| *word != "--");
    let words = words.map(|word| word.replace('"', "").to_lowercase());
    words.filter_map(|word| word.strip_prefix("sxn.mode=").map(str::to_owned)).last()
}

impl Settings {
    pub fn read(options: &Options) -> Result<Self, Refusal> {
        Self::from_file(&options.config_dir.join(FILE))
    }

    fn from_file(path: &Path) -> Result<Self, Refusal> {
        let name = path.to_string_lossy();
        let text = files::read_text(path).map_err(|error| error.render(&name, ""));
        let text =
            text.map_err(|error| ErrorKind::InvalidPolicy.because(error))?.unwrap_or_default();
        let config = config::parse(&text)
            .map_err(|error| ErrorKind::InvalidPolicy.because(error.render(&name, &text)))?;
        let boot_argument = boot_argument(&fs::read_to_string("/proc/cmdline").unwrap_or_default());
        Ok(Self { config, text, problem: None, boot_argument })
    }

    /// With no good version to go back to, a mistake is an error: the mode must not be guessed.
    pub fn at_start(options: &Options) -> Result<Self, Refusal> {
        Self::read(options).or_else(|error| {
            let good = Some(last_good(options)).filter(|path| path.exists());
            let good = good.and_then(|path| Self::from_file(&path).ok()).ok_or(error.clone())?;
            let problem = format!("{FILE} is invalid, so its last good version is in use: {error}");
            Ok(Self { problem: Some(problem), ..good })
        })
    }

    pub fn remember(&self, options: &Options) -> Result<()> {
        files::keep(&last_good(options), &self.text)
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
