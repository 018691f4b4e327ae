//! A terminal to type at.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use nix::pty::{Winsize, openpty};

use super::eventually;

pub struct Screen {
    master: File,
    text: String,
}

impl Screen {
    /// Starts an interactive bash, whose prompt is `out> `, by way of `setsid`.
    pub fn with_bash(mut setsid: Command) -> (Self, Child) {
        let pty = openpty(&Winsize { ws_row: 33, ws_col: 222, ws_xpixel: 0, ws_ypixel: 0 }, None)
            .unwrap();
        let end = || pty.slave.try_clone().unwrap();
        setsid.args(["-c", "bash", "--norc"]).env("PS1", "out> ");
        let shell = setsid.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        rustix::io::ioctl_fionbio(&pty.master, true).unwrap();
        (Self { master: pty.master.into(), text: String::new() }, shell)
    }

    /// Types, and waits for something to be shown.
    #[track_caller]
    pub fn types(&mut self, keys: &str, shown: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
        eventually(&format!("{shown:?} is shown after {keys:?}"), || {
            let mut bytes = Vec::new();
            _ = self.master.read_to_end(&mut bytes);
            self.text += &String::from_utf8_lossy(&bytes);
            self.text.contains(shown)
        });
        self.text.drain(..self.text.find(shown).unwrap() + shown.len());
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the screen has: {:?}", self.text);
        }
    }
}
