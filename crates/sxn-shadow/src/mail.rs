//! Mail: the messages of an mbox, the tree of MIME parts and standard header names stay.

mod body;
mod header;
mod media;

use self::header::Block;
use crate::text::{fill, first_line, is_blank, lines, span, split_eol};

/// Each level reads its parts once more, so this bounds time as well as the stack.
const MAX_DEPTH: u8 = 20;
const POSTMARK: &[u8] = b"From ";
const POSTMARK_DATE: &[u8] = b" Thu Jan  1 00:00:00 1970";

pub fn is_mbox(text: &[u8]) -> bool {
    starts_message(split_empty_lines(text).1)
}

/// One standard header will do if the file is `named` like a message.
pub fn is_message(text: &[u8], named: bool) -> bool {
    Block::split(text).is_some_and(|(block, _)| block.standard_names() >= if named { 1 } else { 2 })
}

pub fn scrub_message(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    scrub_entity(text, 0, false, out)
}

pub fn scrub_mbox(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (empty, mut text) = split_empty_lines(text);
    out.extend(empty);
    while !text.is_empty() {
        let (postmark, rest) = text.split_at(first_line(text).len());
        let mut length = 0;
        while length < rest.len() && !starts_message(&rest[length..]) {
            length += first_line(&rest[length..]).len();
        }
        let (message, gap) = match split_eol(&rest[..length]) {
            (message @ [.., b'\n'], gap) => (message, gap),
            _ => (&rest[..length], &[][..]),
        };
        scrub_postmark(postmark, out);
        scrub_message(message, out)?;
        out.extend(gap);
        text = &rest[length..];
    }
    Some(())
}

fn split_empty_lines(text: &[u8]) -> (&[u8], &[u8]) {
    span(text, |byte| matches!(byte, b'\r' | b'\n'))
}

/// A `From ` line with no headers after it is somebody's sentence.
fn starts_message(text: &[u8]) -> bool {
    text.starts_with(POSTMARK)
        && Block::split(&text[first_line(text).len()..]).is_some_and(|(block, _)| !block.is_empty())
}

fn scrub_postmark(line: &[u8], out: &mut Vec<u8>) {
    let (private, eol) = split_eol(&line[POSTMARK.len()..]);
    let date = if private.len() > POSTMARK_DATE.len() { POSTMARK_DATE } else { &[] };
    out.extend(POSTMARK);
    fill(out, private.len() - date.len());
    out.extend(date);
    out.extend(eol);
}

/// Scrubs a message or a part. In a digest, a part is a message unless it says otherwise.
fn scrub_entity(text: &[u8], depth: u8, in_digest: bool, out: &mut Vec<u8>) -> Option<()> {
    (depth <= MAX_DEPTH).then_some(())?;
    let (block, body) = Block::split(text)?;
    block.scrub(depth, out)?;
    let media = block.media();
    match &media {
        Some(media) if media.is("multipart") => {
            scrub_parts(body, media.boundary?, depth, media.is("multipart/digest"), out)?;
        }
        _ if block.is_base64() => body::base64(body, block.eol, out),
        Some(media) if media.is("message/delivery-status") => scrub_status(body, depth, out)?,
        _ if media.as_ref().map_or(in_digest, |media| media.is("message")) => {
            scrub_entity(body, depth + 1, false, out)?;
        }
        _ => body::text(body, block.eol, out),
    }
    Some(())
}

/// A delivery report is a series of header blocks.
fn scrub_status(mut text: &[u8], depth: u8, out: &mut Vec<u8>) -> Option<()> {
    while !text.is_empty() {
        let (block, rest) = Block::split(text)?;
        block.scrub(depth, out)?;
        text = rest;
    }
    Some(())
}

fn scrub_parts(
    text: &[u8],
    boundary: &[u8],
    depth: u8,
    digest: bool,
    out: &mut Vec<u8>,
) -> Option<()> {
    let mut at = 0;
    let mut start = 0;
    for line in lines(text) {
        let end = at;
        at += line.len();
        let Some(tail) = line.strip_prefix(b"--").and_then(|line| line.strip_prefix(boundary))
        else {
            continue;
        };
        let closing = tail.strip_prefix(b"--");
        if !split_eol(closing.unwrap_or(tail)).0.iter().copied().all(is_blank) {
            continue;
        }
        match (start, closing) {
            (0, Some(_)) => return None,
            (0, None) => body::text(&text[..end], split_eol(line).1, out),
            _ => scrub_entity(&text[start..end], depth + 1, digest, out)?,
        }
        out.extend(b"--");
        media::boundary(depth, boundary.len(), out);
        out.extend(tail);
        if closing.is_some() {
            body::text(&text[at..], split_eol(line).1, out);
            return Some(());
        }
        start = at;
    }
    None
}
