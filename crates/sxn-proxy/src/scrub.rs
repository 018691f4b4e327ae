//! Takes tokens out of a stream of replies, and leaves its length as it is.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use memchr::memmem::Finder;
use sxn_shadow::FILLER;

/// So many bytes that may start a token are let through at the end of a piece. A message ends in
/// fewer by chance, and to hold those back would stall a program that waits for it.
const LET_THROUGH: usize = 3;

#[derive(Clone)]
pub struct Replacement {
    finder: Finder<'static>,
    /// As long as what is looked for.
    by: Vec<u8>,
}

impl Replacement {
    pub fn new(private: &[u8], by: &[u8]) -> Self {
        let mut by = by.to_vec();
        by.resize(private.len(), FILLER);
        Self { finder: Finder::new(private).into_owned(), by }
    }

    /// The length of the longest end of `text` that may go on as a match.
    fn begun(&self, text: &[u8]) -> usize {
        let private = self.finder.needle();
        let end = &text[text.len().saturating_sub(private.len() - 1)..];
        let mut starts = memchr::memchr_iter(private[0], end);
        starts.find(|at| private.starts_with(&end[*at..])).map_or(0, |at| end.len() - at)
    }
}

pub struct Scrubber {
    replacements: Vec<Replacement>,
    /// The end of the stream so far, if it may start a token.
    pending: Vec<u8>,
    /// How much of that has been let through.
    sent: usize,
}

impl Scrubber {
    pub fn new(replacements: Vec<Replacement>) -> Self {
        Self { replacements, pending: Vec::new(), sent: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.replacements.is_empty()
    }

    pub fn whole(&self, text: &[u8]) -> Vec<u8> {
        let mut text = text.to_vec();
        for Replacement { finder, by } in &self.replacements {
            let places: Vec<_> = finder.find_iter(&text).collect();
            for at in places {
                text[at..at + by.len()].copy_from_slice(by);
            }
        }
        text
    }

    /// Takes the next piece, and gives what can be passed on now.
    pub fn feed(&mut self, mut piece: Bytes) -> Bytes {
        if !self.pending.is_empty() {
            piece = [&self.pending[..], &piece].concat().into();
        }
        if self.replacements.iter().any(|one| one.finder.find(&piece).is_some()) {
            piece = self.whole(&piece).into();
        }
        let begun = self.replacements.iter().map(|one| one.begun(&piece)).max().unwrap_or(0);
        let start = piece.len() - begun;
        let end = (start + begun.min(LET_THROUGH)).max(self.sent);
        let passed = piece.slice(self.sent..end);
        self.pending = piece[start..].to_vec();
        self.sent = end - start;
        passed
    }

    /// What is left at the end of the stream.
    pub fn finish(&mut self) -> Bytes {
        let pending = std::mem::take(&mut self.pending);
        Bytes::from(pending).slice(std::mem::take(&mut self.sent)..)
    }

    fn held(&self) -> usize {
        self.pending.len() - self.sent
    }
}

/// The body of a reply.
pub struct Scrubbed {
    /// `None` once it has ended.
    body: Option<Incoming>,
    scrubber: Scrubber,
}

impl Scrubbed {
    pub fn new(body: Incoming, scrubber: Scrubber) -> Self {
        Self { body: Some(body), scrubber }
    }
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while let Some(body) = &mut this.body {
            let passed = match ready!(Pin::new(body).poll_frame(context)) {
                Some(frame) if this.scrubber.is_idle() => return Poll::Ready(Some(frame)),
                // Trailers are dropped.
                Some(frame) => this.scrubber.feed(frame?.into_data().unwrap_or_default()),
                None => {
                    this.body = None;
                    this.scrubber.finish()
                }
            };
            if !passed.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(passed))));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.scrubber.held() == 0 && self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        let held = self.scrubber.held() as u64;
        left.map_or_else(SizeHint::default, |left| SizeHint::with_exact(left + held))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_split_lets_a_token_through(
            text in "(abcabdef|abc|ab|[a-f])*",
            sizes in prop::collection::vec(1..12_usize, 1..8),
        ) {
            let mut scrubber = Scrubber::new(vec![Replacement::new(b"abcabdef", b"STANDIN!")]);
            let mut rest = text.as_bytes();
            let mut passed = Vec::new();
            for size in sizes.iter().cycle() {
                let (piece, later) = rest.split_at(rest.len().min(*size));
                passed.extend(scrubber.feed(Bytes::copy_from_slice(piece)));
                rest = later;
                if rest.is_empty() {
                    break;
                }
            }
            passed.extend(scrubber.finish());
            let expected = text.replace("abcabdef", "STANDIN!");
            prop_assert_eq!(passed.len(), expected.len());
            for (got, wanted) in passed.iter().zip(expected.bytes()) {
                prop_assert!(*got == wanted || b"STAND".contains(&wanted));
            }
        }
    }
}
