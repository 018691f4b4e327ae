//! Policy files: their names and their bytes.

use std::io::Read;
use std::path::Path;

use sxn_common::limits::POLICY_NAME_BYTES;

use crate::diagnostic::Diagnostic;

/// The size of one policy or of `sxnd.toml`.
pub const FILE_BYTES: usize = 1 << 20;
/// Entries in one list.
pub const LIST_ENTRIES: usize = 1024;

pub fn too_large() -> Diagnostic {
    Diagnostic::new(format!("the file is larger than the limit of {} KiB", FILE_BYTES >> 10))
}

/// Reads no more than it takes to tell that the file is too large.
pub fn read(file: impl Read) -> Result<String, Diagnostic> {
    let mut bytes = Vec::new();
    let read = file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
    read.map_err(|error| Diagnostic::new(format!("cannot read the file: {error}")))?;
    if bytes.len() > FILE_BYTES {
        return Err(too_large());
    }
    String::from_utf8(bytes).map_err(|error| {
        let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = good.iter().filter(|byte| **byte == b'\n').count() + 1;
        Diagnostic::new(format!("line {line} is not UTF-8")).help("save the file as UTF-8")
    })
}

/// The name of the policy in a file, if the file's name ends in `.toml`.
pub fn name_of(file: &Path) -> Option<String> {
    let is_toml = file.extension()?.eq_ignore_ascii_case("toml");
    is_toml.then_some(file.file_stem()?.to_string_lossy().into_owned())
}

pub fn check_name(name: &str) -> Result<(), Diagnostic> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-+@".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    if starts_well && name.len() < POLICY_NAME_BYTES && name.chars().all(allowed) {
        return Ok(());
    }
    let shown: String = name.chars().take(2 * POLICY_NAME_BYTES).collect();
    Err(Diagnostic::new(format!("\"{shown}\" cannot be a policy's name")).help(format!(
        "use up to {} letters, digits and . _ - + @, and start with a letter or a digit",
        POLICY_NAME_BYTES - 1
    )))
}
