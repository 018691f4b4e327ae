//! What twins have written to pipes and sockets, kept beside what their processes have, until it is
//! read.

use std::collections::VecDeque;

/// Past these the oldest writes are forgotten, and their readers' twins get filler.
const MOST_BYTES: usize = 128 << 20;
const MOST_WRITES: usize = 1 << 14;

struct Write {
    /// That of the stream's label.
    key: u64,
    real: VecDeque<u8>,
    shadow: VecDeque<u8>,
}

#[derive(Default)]
pub struct Streams {
    writes: VecDeque<Write>,
    bytes: usize,
}

impl Streams {
    /// Before the write, since the reader may come before it returns.
    pub fn push(&mut self, key: u64, real: Vec<u8>, shadow: Vec<u8>) {
        self.bytes += real.len() + shadow.len();
        self.writes.push_back(Write { key, real: real.into(), shadow: shadow.into() });
        while self.bytes > MOST_BYTES || self.writes.len() > MOST_WRITES {
            self.remove(0);
        }
    }

    fn remove(&mut self, index: usize) {
        self.bytes -=
            self.writes.remove(index).map_or(0, |write| write.real.len() + write.shadow.len());
    }

    /// Takes back the end of the latest write, which has not gone out.
    pub fn shorten(&mut self, key: u64, real: usize, shadow: usize) {
        let Some(index) = self.writes.iter().rposition(|write| write.key == key) else {
            return;
        };
        if real == 0 {
            return;
        }
        let write = &mut self.writes[index];
        for (bytes, excess) in [(&mut write.real, real), (&mut write.shadow, shadow)] {
            self.bytes -= excess.min(bytes.len());
            bytes.truncate(bytes.len().saturating_sub(excess));
        }
        if write.real.is_empty() {
            self.remove(index);
        }
    }

    /// What stands for the bytes that have just been read, if those are the ones that were due.
    pub fn take(&mut self, key: u64, mut read: &[u8]) -> Option<Vec<u8>> {
        let mut shadow = Vec::new();
        while !read.is_empty() {
            let index = self.writes.iter().position(|write| write.key == key)?;
            let write = &mut self.writes[index];
            let length = read.len().min(write.real.len());
            if !write.real.range(..length).eq(&read[..length]) {
                self.remove(index);
                return None;
            }
            let is_whole = length == write.real.len();
            let share = if is_whole { write.shadow.len() } else { length.min(write.shadow.len()) };
            shadow.extend(write.shadow.drain(..share));
            write.real.drain(..length);
            self.bytes = self.bytes - length - share;
            read = &read[length..];
            if is_whole {
                self.remove(index);
            }
        }
        Some(shadow)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_reader_gets_the_shadows_in_order_however_it_reads(
            writes in vec((vec(0..128u8, 1..20), vec(128..=255u8, 0..20)), 1..8),
            size in 1..40usize,
        ) {
            let mut streams = Streams::default();
            for (real, shadow) in writes.clone() {
                streams.push(2, b"another stream".into(), b"unsent".into());
                streams.push(1, real, shadow);
                streams.shorten(2, 14, 6);
            }
            let (reals, shadows): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
            let got: Option<Vec<_>> =
                reals.concat().chunks(size).map(|read| streams.take(1, read)).collect();
            prop_assert_eq!(got.map(|got| got.concat()), Some(shadows.concat()));
            prop_assert_eq!((streams.bytes, streams.writes.len()), (0, 0));
        }
    }

    #[test]
    fn bytes_from_elsewhere_have_no_shadow() {
        let mut streams = Streams::default();
        streams.push(1, b"real".into(), b"xxxx".into());
        assert_eq!(streams.take(2, b"real"), None);
        assert_eq!(streams.take(1, b"else"), None);
    }
}
