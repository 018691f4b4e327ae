//! The files that commands read and write, with the caller's own rights.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sxn_api::text::{printable, shown};
use sxn_api::varlink::ErrorKind;
use sxn_policy::diagnostic::Diagnostic;
use sxn_policy::ownership::{Fault, check_file};
use sxn_policy::source;
use tempfile::NamedTempFile;

/// The text of a policy or the like. `-` is standard input.
pub fn read(path: &Path) -> Result<String, Diagnostic> {
    if path == "-" {
        return source::read(io::stdin());
    }
    source::read(
        File::open(path)
            .map_err(|error| Diagnostic::new(format!("cannot open the file: {error}")))?,
    )
}

/// A file's text, and what `parse` makes of it.
pub fn parse<T>(path: &Path, parse: impl Fn(&str) -> Result<T, Diagnostic>) -> Result<(String, T)> {
    let invalid = |error: Diagnostic, text: &str| {
        ErrorKind::InvalidPolicy.because(error.render(&shown(path), text))
    };
    let text = read(path).map_err(|error| invalid(error, ""))?;
    let parsed = parse(&text).map_err(|error| invalid(error, &text))?;
    Ok((text, parsed))
}

/// `text` is what the error is about.
pub fn error_as_json(error: &Diagnostic, text: &str) -> Value {
    let (line, column) = error.position(text).unzip();
    let help = error.help.as_ref().map(printable);
    json!({ "message": printable(&error.message), "line": line, "column": column, "help": help })
}

/// A file that takes its place only when it is whole, and is opened before the work that fills it.
pub enum Output {
    Staged(NamedTempFile, PathBuf),
    /// Standard output, a device or a pipe.
    Direct(Box<dyn Write>),
}

impl Output {
    /// With `private`, only its owner can read it. Otherwise it has the mode of what it replaces.
    pub fn create(path: &Path, private: bool) -> Result<Self> {
        let create = || {
            let old = fs::metadata(path).ok();
            if path == "-" {
                return Ok(Self::Direct(Box::new(io::stdout())));
            } else if old.as_ref().is_some_and(|old| !old.is_file()) {
                return File::options()
                    .write(true)
                    .open(path)
                    .map(|file| Self::Direct(Box::new(file)));
            }
            // A link to a policy stays one.
            let path = if old.is_some() && !private {
                path.canonicalize()?
            } else {
                std::path::absolute(path)?
            };
            let file = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            if !private {
                file.as_file().set_permissions(
                    old.map_or(Permissions::from_mode(0o644), |old| old.permissions()),
                )?;
            }
            Ok(Self::Staged(file, path))
        };
        create()
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(|| format!("cannot write {}", shown(path)))
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Direct(mut file) => Ok(file.flush()?),
            Self::Staged(file, path) => {
                let placed = file.as_file().sync_all().and_then(|()| Ok(file.persist(&path)?));
                placed.map(drop).with_context(|| format!("cannot write {}", shown(&path)))
            }
        }
    }

    pub fn fill(mut self, text: &str) -> Result<()> {
        self.write_all(text.as_bytes())?;
        self.finish()
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Staged(file, _) => file.write(bytes),
            Self::Direct(file) => file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Staged(file, _) => file.flush(),
            Self::Direct(file) => file.flush(),
        }
    }
}

/// The same as [`read`], but what is installed for the daemon is refused as the daemon would.
pub fn read_as_daemon(path: &Path) -> Result<String, Diagnostic> {
    let text = read(path)?;
    if std::path::absolute(path).is_ok_and(|path| path.starts_with("/etc/sxn"))
        && let Ok(file) = std::fs::File::open(path)
        && let Err(Fault::Unsafe(cause)) = check_file(path, &file)
    {
        return Err(cause);
    }
    Ok(text)
}
