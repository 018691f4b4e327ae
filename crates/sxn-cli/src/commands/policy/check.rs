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
                .help("check it in its place with `sxnctl policy reload --dry-run`")
        }
        Err(_) => error,
    })
}

impl Checked {
    fn new(path: &Path, name: Option<String>) -> Self {
        let read = files::read(path);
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

pub fn run(files: &[PathBuf], name: Option<String>, context: &Context) -> Result<Exit> {
    let is_named = name.is_some();
    let all = check(files, name)?;
    for (checked, path) in all.iter().zip(files) {
        let found =
            checked.policy.as_ref().map(|policy| warnings(policy, &ThisMachine, Timestamp::now()));
        let mut warnings = found.unwrap_or_default();
        if !is_named
            && path.is_file()
            && !path.starts_with("/dev")
            && source::name_of(path).is_none()
        {
            warnings.insert(
                "in policy.d it would be ignored, since its name does not end in .toml".into(),
            );
        }
        if context.json {
            let error = checked.policy.as_ref().err().map(|error| {
                let (line, column) = error.position(&checked.text).unzip();
                let help = error.help.as_ref().map(printable);
                json!({ "message": printable(&error.message), "line": line, "column": column, "help": help })
            });
            let (file, name) = (&checked.file, printable(&checked.name));
            output::json(
                &json!({ "file": file, "name": name, "valid": error.is_none(), "error": error, "warnings": warnings }),
            )?;
        } else if let Some(error) = checked.error() {
            output::complain(BAD, "error", &error);
        } else {
            warnings
                .iter()
                .for_each(|warning| output::warn(&format!("{}: {warning}", checked.file)));
            say!("{}: {GOOD}valid{GOOD:#}, as policy {}", checked.file, checked.name);
        }
    }
    Ok(if all.iter().all(|checked| checked.policy.is_ok()) { Exit::Success } else { Exit::Invalid })
}
