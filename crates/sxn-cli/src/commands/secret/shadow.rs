//! `sxnctl secret shadow`.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use sxn_api::methods::{ClearSecret, ExplainSecret, FindScrubber};
use sxn_api::secrets::Scrubbing;
use sxn_api::text::{printable, shown};
use sxn_twin::scrubber::{self, MOST_BYTES};

use crate::context::{Context, Exit};
use crate::output;

fn shadow(path: &Path, context: &Context) -> Result<Vec<u8>> {
    let path = path.canonicalize()?;
    let about = fs::metadata(&path)?;
    ensure!(about.is_file(), "it is not a file");
    ensure!(about.len() <= MOST_BYTES, "it has more than {} MiB", MOST_BYTES >> 20);
    let Scrubbing { command, is_derived } = context.change(&FindScrubber { path: shown(&path) })?;
    if is_derived {
        return Ok(vec![sxn_shadow::FILLER; about.len() as usize]);
    }
    let built_in = || ["/proc/self/exe", "secret", "scrub"].map(String::from).into();
    let command = command.unwrap_or_else(built_in);
    let pid = Some(std::process::id());
    let was_clean = context.call(&ExplainSecret { path: None, pid })?.derived_from.is_empty();
    let secret = fs::read(&path)?;
    let shadow = scrubber::run(&command, path.as_os_str(), &secret)?;
    // Only the shadow is printed, and that may go wherever a twin's output could.
    if was_clean {
        context.change(&ClearSecret { path: None, pid })?;
    }
    Ok(shadow)
}

pub fn run(path: &Path, context: &Context) -> Result<Exit> {
    let shadow = shadow(path, context)
        .with_context(|| format!("cannot make the shadow of {}", shown(path)))?;
    if context.json {
        output::json(&serde_json::json!({ "shadow": printable(&shadow) }))?;
    } else if io::stdout().is_terminal() {
        for line in shadow.strip_suffix(b"\n").unwrap_or(&shadow).split(|byte| *byte == b'\n') {
            say!("{}", printable(line));
        }
    } else {
        io::stdout().write_all(&shadow).and_then(|()| io::stdout().flush())?;
    }
    Ok(Exit::Success)
}
