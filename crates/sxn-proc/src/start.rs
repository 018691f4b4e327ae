//! Where the kernel has put a program's arguments.

use std::fmt::Display;
use std::{fs, io};

/// Each is an address in the process.
pub struct Start {
    /// The text of all arguments.
    pub command_line: u64,
    /// The three arguments of its `execve`.
    pub path: u64,
    pub arguments: u64,
    pub environment: u64,
}

impl Start {
    pub fn of(pid: impl Display) -> io::Result<Self> {
        const AT_EXECFN: u64 = 31;
        const WORD: u64 = 8;
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        let stat = String::from_utf8_lossy(&stat);
        // The name is the second field.
        let rest = stat.rsplit_once(')').unwrap_or_default().1;
        let field = |number: usize| {
            let word = rest.split_whitespace().nth(number - 3);
            word.and_then(|word| word.parse::<u64>().ok()).ok_or(io::ErrorKind::InvalidData)
        };
        let vector = fs::read(format!("/proc/{pid}/auxv"))?;
        let words: Vec<_> = vector.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        let path = words.as_chunks().0.iter().find(|[key, _]| *key == AT_EXECFN);
        let line = fs::read(format!("/proc/{pid}/cmdline"))?;
        let count = line.iter().filter(|byte| **byte == 0).count() as u64;
        // The stack begins with their count, and a null pointer ends them.
        let arguments = field(28)? + WORD;
        Ok(Self {
            command_line: field(48)?,
            path: path.ok_or(io::ErrorKind::InvalidData)?[1],
            arguments,
            environment: arguments + (count + 1) * WORD,
        })
    }
}
