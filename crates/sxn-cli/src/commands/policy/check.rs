//! Reads policy files with the caller's own rights; the daemon only ever gets their text.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use jiff::Timestamp;
use nix::unistd::User;
use serde_json::json;
use sxn_api::methods::PolicyText;
use sxn_api::text::printable;
use sxn_api::varlink::ErrorKind;
use sxn_policy::compile::{Scheduled, compile};
use sxn_policy::diagnostic::Diagnostic;
use sxn_policy::host::{Host, warnings};
use sxn_policy::model::{Account, Policy};
use sxn_policy::sandbox::Sandbox;
use sxn_policy::signers::signature_of;
use sxn_policy::{config, source};

use crate::context::{Context, Exit};
use crate::files;
use crate::output::{self, BAD, GOOD};

/// Groups' members do not make a policy invalid, so they are left out.
struct ThisMachine;

impl Host for ThisMachine {
    fn uid(&self, name: &str) -> Option<u32> {
        Some(User::from_name(name).ok()??.uid.as_raw())
    }

    fn members(&self, _: &Account) -> Vec<u32> {
        Vec::new()
    }
}

struct Checked {
    file: String,
    name: String,
    text: String,
    policy: Result<Policy, Diagnostic>,
}

fn parse(text: &str) -> Result<Policy, Diagnostic> {
    sxn_policy::parse(text).map_err(|error| match Sandbox::parse(text) {
        Ok(_) => Diagnostic::new("this is in Ostia's language, which is only for sandboxes")
            .help("check it with `sxnctl sandbox explain --policy FILE`"),
        Err(_) if config::parse(text).is_ok() => {
            Diagnostic::new("this is the daemon's configuration, not a policy")
                .help("check it with `sxnctl config check`")
        }
        Err(_) => error,
    })
}

impl Checked {
    fn new(path: &Path, name: Option<String>) -> Self {
        let read = files::read_as_daemon(path);
        let own_name = || path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = name.or_else(|| (path == "-").then(|| "stdin".into()));
        let name = name.or_else(|| source::name_of(path)).unwrap_or_else(own_name);
        let text = read.clone().unwrap_or_default();
        let policy = read.and_then(|text| parse(&text)).and_then(|policy| {
            source::check_name(&name)?;
            let alone = [Scheduled::always(&name, &policy)];
            compile(&alone, &ThisMachine, 0, Timestamp::now()).map_err(Diagnostic::new)?;
            Ok(policy)
        });
        Self { file: printable(path.as_os_str().as_encoded_bytes()), name, text, policy }
    }

    fn error(&self) -> Option<String> {
        self.policy.as_ref().err().map(|error| error.render(&self.file, &self.text))
    }
}

fn check(files: &[PathBuf], name: Option<String>) -> Result<Vec<Checked>> {
    if name.is_some() && files.len() > 1 {
        bail!(ErrorKind::InvalidParameter.because("--name goes with one file"));
    }
    Ok(files.iter().map(|file| Checked::new(file, name.clone())).collect())
}

pub fn all_valid(files: &[PathBuf], name: Option<String>) -> Result<Vec<PolicyText>> {
    let checked = check(files, name)?;
    let errors: Vec<_> = checked.iter().filter_map(Checked::error).collect();
    if !errors.is_empty() {
        bail!(ErrorKind::InvalidPolicy.because(errors.join("\n")));
    }
    let signed = |(Checked { name, text, .. }, file): (_, &PathBuf)| PolicyText {
        name,
        text,
        signature: files::read(&signature_of(file)).ok(),
    };
    Ok(checked.into_iter().zip(files).map(signed).collect())
}

impl Checked {
    /// Prints the verdict, and gives whether it is valid.
    fn report(&self, more_warnings: Option<String>, context: &Context) -> Result<bool> {
        let found =
            self.policy.as_ref().map(|policy| warnings(policy, &ThisMachine, Timestamp::now()));
        let mut warnings = found.unwrap_or_default();
        warnings.extend(more_warnings);
        let file = &self.file;
        let valid = self.policy.is_ok();
        if context.json {
            let error =
                self.policy.as_ref().err().map(|error| files::error_as_json(error, &self.text));
            let name = printable(&self.name);
            output::json(
                &json!({ "file": file, "name": name, "valid": valid, "error": error, "warnings": warnings }),
            )?;
        } else if let Some(error) = self.error() {
            output::complain(BAD, "error", &error);
        } else {
            warnings.iter().for_each(|warning| output::warn(&format!("{file}: {warning}")));
            say!("{file}: {GOOD}valid{GOOD:#}, as policy {}", self.name);
        }
        Ok(valid)
    }
}

fn would_be_ignored(path: &Path) -> bool {
    path.is_file() && !path.starts_with("/dev") && source::name_of(path).is_none()
}

pub fn run(files: &[PathBuf], name: Option<String>, context: &Context) -> Result<Exit> {
    const IGNORED: &str = "in policy.d it would be ignored, since its name does not end in .toml";
    let is_named = name.is_some();
    let mut are_valid = true;
    for (checked, path) in check(files, name)?.iter().zip(files) {
        if !is_named && path.ends_with(config::FILE) && checked.policy.is_err() {
            are_valid &= crate::commands::config::check(path, context)?;
            continue;
        }
        let warning = (!is_named && would_be_ignored(path)).then(|| IGNORED.to_owned());
        are_valid &= checked.report(warning, context)?;
    }
    Ok(if are_valid { Exit::Success } else { Exit::Invalid })
}
