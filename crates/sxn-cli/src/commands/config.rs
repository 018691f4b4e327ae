//! Checks `sxnd.toml` without the daemon.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use sxn_api::text::shown;
use sxn_policy::config::{self, Config};
use sxn_policy::diagnostic::Diagnostic;

use crate::context::{Context, Exit};
use crate::files;
use crate::output::{self, BAD, GOOD};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check the daemon's configuration; needs neither root nor sxnd
    Check {
        /// `-` is standard input
        #[arg(default_value = "/etc/sxn/sxnd.toml")]
        file: PathBuf,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        let Self::Check { file } = self;
        Ok(if check(&file, context)? { Exit::Success } else { Exit::Invalid })
    }
}

fn parse(text: &str) -> Result<Config, Diagnostic> {
    config::parse(text).map_err(|error| match sxn_policy::parse(text) {
        Ok(_) => Diagnostic::new("this is a policy, not the daemon's configuration")
            .help("check it with `sxnctl policy check`"),
        Err(_) => error,
    })
}

/// The files that it names and this machine lacks. It may be meant for another.
fn warnings(config: &Config) -> Vec<String> {
    let Some(otlp) = &config.otlp else { return Vec::new() };
    let identity = otlp.identity.iter().flat_map(|(certificate, key)| [certificate, key]);
    let mut files: Vec<_> = otlp.ca_file.iter().chain(identity).collect();
    files.retain(|file| file.try_exists().is_ok_and(|exists| !exists));
    files.into_iter().map(|file| format!("there is no file {} yet", shown(file))).collect()
}

/// Prints the verdict, and gives whether the file is valid.
pub fn check(path: &Path, context: &Context) -> Result<bool> {
    let file = shown(path);
    let read = files::read_as_daemon(path);
    let text = read.clone().unwrap_or_default();
    let parsed = read.and_then(|text| parse(&text));
    let warnings = parsed.as_ref().map(warnings).unwrap_or_default();
    if context.json {
        let error = parsed.as_ref().err().map(|error| files::error_as_json(error, &text));
        let valid = parsed.is_ok();
        output::json(
            &json!({ "file": file, "valid": valid, "error": error, "warnings": warnings }),
        )?;
        return Ok(valid);
    }
    match &parsed {
        Ok(config) => {
            warnings.iter().for_each(|warning| output::warn(&format!("{file}: {warning}")));
            say!("{file}: {GOOD}valid{GOOD:#}, and sets {} mode", config.mode.word());
        }
        Err(error) => output::complain(BAD, "error", &error.render(&file, &text)),
    }
    Ok(parsed.is_ok())
}
