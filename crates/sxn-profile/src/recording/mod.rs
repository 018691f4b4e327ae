//! A recording: one JSON object to a line, from a header to an end.

pub mod print;
pub mod tracker;

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
const LINE_BYTES: u64 = 64 << 10;

/// Paths and strings are escaped as in events.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Line {
    Recording {
        version: u32,
        unit: Option<String>,
    },
    Call(Box<RecordedCall>),
    /// A thread starts a program, or is `running` one when the recording starts.
    Program {
        pid: u32,
        tid: u32,
        path: String,
        running: bool,
    },
    /// A process maps one of the objects as code.
    Load {
        pid: u32,
        build: usize,
    },
    Fork {
        pid: u32,
        child_pid: u32,
        child_tid: u32,
    },
    /// A handler starts.
    Signal {
        pid: u32,
        tid: u32,
        signal: String,
    },
    Exit {
        pid: u32,
        tid: u32,
    },
    /// These come last, since hashing takes time. One that could not be read has no digest.
    Object {
        build: usize,
        path: String,
        size: u64,
        sha256: Option<String>,
    },
    /// `complete` is false if the recorder went away before the end.
    End {
        calls: u64,
        lost: u64,
        complete: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordedCall {
    pub pid: u32,
    pub tid: u32,
    /// Since the first call.
    pub time_ns: u64,
    pub name: String,
    pub number: u32,
    pub abi: String,
    /// As C would spell them, and as numbers. Only names of files and the like are read from
    /// memory.
    pub arguments: Vec<String>,
    pub values: Vec<u64>,
    /// The objects that the kernel found for its paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<Option<String>>,
    /// `None` if it never returned. An error is negative, as the kernel gives it.
    pub result: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub duration_ns: u64,
    /// `None` for the exec that starts the recording.
    pub site: Option<Site>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    /// A path, or [`ANONYMOUS`], [`VDSO`] or [`UNKNOWN`].
    pub object: String,
    /// In the file; without one, the address.
    pub offset: u64,
    pub symbol: Option<String>,
    pub build: Option<usize>,
}

pub const ANONYMOUS: &str = "[anonymous]";
pub const VDSO: &str = "[vdso]";
pub const UNKNOWN: &str = "[unknown]";

/// Gives each line of a recording to `take`.
pub fn read(mut file: impl BufRead, mut take: impl FnMut(Line) -> Result<()>) -> Result<()> {
    let mut bytes = Vec::new();
    let mut started = false;
    let mut ended = false;
    for number in 1u64.. {
        bytes.clear();
        if file.by_ref().take(LINE_BYTES).read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if text.is_empty() {
            continue;
        }
        let line = serde_json::from_slice(text);
        match line {
            Ok(Line::Recording { version: VERSION, .. }) if !started || ended => started = true,
            Ok(Line::Recording { version, .. }) if version != VERSION => {
                bail!("it has version {version}, and this sxn reads version {VERSION}")
            }
            _ if !started => bail!("it is not a recording; `sxnctl record -o FILE` makes one"),
            Ok(Line::Recording { .. }) => {
                bail!("it has a gap: another recording starts at line {number}")
            }
            _ => ensure!(!ended, "line {number} comes after its end"),
        }
        let line = line.with_context(|| format!("line {number} is damaged or cut short"))?;
        ended = matches!(line, Line::End { .. });
        take(line)?;
    }
    ensure!(started, "it is empty");
    ensure!(ended, "it has a gap: it is cut short before its end");
    Ok(())
}
