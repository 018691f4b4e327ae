//! Knows whether every process inside still has the agent's own umask. Otherwise each new file
//! costs a look into /proc.

use std::sync::Mutex;

use rustix::fs::Mode;

use crate::locked;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Own,
    /// A thread has set zero, as one does to read its umask. No process has been started since the
    /// one with this id.
    Reading {
        thread: i32,
        last_pid: u32,
    },
    Other,
}

impl State {
    fn after(
        self,
        thread: i32,
        is_own: bool,
        is_zero: bool,
        last_pid: impl FnOnce() -> Option<u32>,
    ) -> Self {
        match self {
            Self::Own if is_own => Self::Own,
            Self::Own if is_zero => {
                last_pid().map_or(Self::Other, |last_pid| Self::Reading { thread, last_pid })
            }
            Self::Reading { thread: reader, last_pid: before }
                if is_own && reader == thread && last_pid() == Some(before) =>
            {
                Self::Own
            }
            _ => Self::Other,
        }
    }
}

pub struct Umasks {
    own: Mode,
    state: Mutex<State>,
}

fn last_pid() -> Option<u32> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

impl Umasks {
    /// `is_told` says whether the agent hears of each change.
    pub fn new(is_told: bool) -> Self {
        let own = rustix::process::umask(Mode::RWXG | Mode::RWXO);
        rustix::process::umask(own);
        Self { own, state: Mutex::new(if is_told { State::Own } else { State::Other }) }
    }

    /// A thread is about to set `mask`.
    pub fn note(&self, thread: i32, mask: u32) {
        let mask = mask & 0o777;
        let mut state = locked(&self.state);
        *state = state.after(thread, mask == self.own.bits(), mask == 0, last_pid);
    }

    /// That of every process, if they all have the same.
    pub fn common(&self) -> Option<Mode> {
        (*locked(&self.state) == State::Own).then_some(self.own)
    }
}

#[cfg(test)]
mod tests {
    use super::State;

    #[test]
    fn only_a_reading_leaves_no_trace() {
        let reading = State::Own.after(7, false, true, || Some(100));
        assert_eq!(reading.after(7, true, false, || Some(100)), State::Own);
        assert_eq!(reading.after(7, true, false, || Some(101)), State::Other);
        assert_eq!(reading.after(8, true, false, || Some(100)), State::Other);
        assert_eq!(State::Own.after(7, false, false, || Some(100)), State::Other);
    }
}
