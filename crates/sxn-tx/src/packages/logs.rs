//! Keeps dpkg's and apt's logs true. They are passed through, so an abort does not take them back.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::{Deserialize, Serialize};
use sxn_host::journal::{Priority, log};

const DPKG: &str = "/var/log/dpkg.log";
const HISTORY: &str = "/var/log/apt/history.log";
/// These keep what was written: the commands' output, and lines that need none of dpkg's locks.
const OTHERS: [&str; 2] = ["/var/log/apt/term.log", "/var/log/alternatives.log"];

/// The end of a log at some time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    path: String,
    /// `None` if there was no such file.
    inode: Option<u64>,
    size: u64,
}

pub fn mark() -> Vec<Mark> {
    let mark = |path: &str| {
        let found = fs::symlink_metadata(path).ok();
        let size = found.as_ref().map_or(0, MetadataExt::size);
        Mark { path: path.to_owned(), inode: found.as_ref().map(MetadataExt::ino), size }
    };
    [DPKG, HISTORY].into_iter().chain(OTHERS).map(mark).collect()
}

/// On some systems, others than root can make names in `/var/log`.
fn open(path: &str) -> io::Result<Option<File>> {
    let file = match File::options().append(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let found = file.metadata()?;
    Ok((found.is_file() && found.nlink() == 1).then_some(file))
}

fn append(mut file: &File, path: &str, sentence: &str) -> io::Result<()> {
    let now = TimeZone::system().to_datetime(Timestamp::now());
    let text = if path == HISTORY {
        let time = now.strftime("%F  %T");
        format!(
            "\nStart-Date: {time}\nCommandline: sxnctl tx\nError: {sentence}\nEnd-Date: {time}\n"
        )
    } else {
        format!("{} sxn: {sentence}\n", now.strftime("%F %T"))
    };
    file.write_all(text.as_bytes())
}

fn correct(mark: &Mark, sentence: &str, has_lock: bool) -> io::Result<()> {
    let Some(file) = open(&mark.path)? else { return Ok(()) };
    let found = file.metadata()?;
    let is_same_file = mark.inode.is_none_or(|inode| inode == found.ino());
    if is_same_file && found.size() == mark.size {
        return Ok(());
    }
    if has_lock && is_same_file && found.size() > mark.size && !OTHERS.contains(&&*mark.path) {
        file.set_len(mark.size)?;
    }
    append(&file, &mark.path, sentence)
}

fn report(path: &str, outcome: io::Result<()>) {
    if let Err(error) = outcome {
        log(Priority::Warning, &format!("sxnd: cannot correct {path}: {error}"));
    }
}

/// Says in each log that has grown that the transaction was aborted. If dpkg's lock has been held
/// since the marks were made, what has been added is the transaction's alone, and is removed.
pub fn retract(marks: &[Mark], id: &str, has_lock: bool) {
    let sentence = format!("transaction {id} was aborted, and has changed no package");
    for mark in marks {
        report(&mark.path, correct(mark, &sentence, has_lock));
    }
}

pub fn note_undo(undone: &str) {
    let sentence = format!("transaction {undone} was undone, with its changes to packages");
    for path in [DPKG, HISTORY] {
        let noted =
            open(path).and_then(|file| file.map_or(Ok(()), |file| append(&file, path, &sentence)));
        report(path, noted);
    }
}
