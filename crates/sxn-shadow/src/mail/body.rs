//! Bodies, laid out afresh: where the lines of a letter end is private too.

use crate::text::{fill, split_eol};

const WIDTH: usize = 72;
/// Three fillers in base64.
const QUAD: &[u8] = b"eHh4";

/// Plain text, which is valid quoted-printable too.
pub fn text(body: &[u8], eol: &[u8], out: &mut Vec<u8>) {
    let (private, last) = split_eol(body);
    wrap(private.len(), eol, out);
    out.extend(last);
}

/// Appends `length` bytes: lines of fillers with `gap` between them, the last one not empty.
pub fn wrap(mut length: usize, gap: &[u8], out: &mut Vec<u8>) {
    while length > WIDTH + gap.len() {
        fill(out, WIDTH);
        out.extend(gap);
        length -= WIDTH + gap.len();
    }
    fill(out, length);
}

pub fn base64(body: &[u8], eol: &[u8], out: &mut Vec<u8>) {
    let (private, last) = split_eol(body);
    if let Some(room) = private.len().checked_sub(QUAD.len()) {
        let line = WIDTH + eol.len();
        let full_lines = room / line;
        let left = room % line;
        // What makes no whole quad becomes empty lines, which decoders skip.
        let spare = left % QUAD.len();
        out.extend(if eol.len() == 2 && spare.is_multiple_of(2) {
            &b"\r\n"[..spare]
        } else {
            &b"\n\n\n"[..spare]
        });
        for _ in 0..full_lines {
            out.extend(QUAD.iter().cycle().take(WIDTH));
            out.extend(eol);
        }
        out.extend(QUAD.iter().cycle().take(left - spare + QUAD.len()));
    } else {
        out.extend(private.iter().map(|&byte| if byte == b'\r' { byte } else { b'\n' }));
    }
    out.extend(last);
}
