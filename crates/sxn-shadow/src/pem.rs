//! PEM, OpenSSH and PGP armour: the markers and the layout of a block stay.

use crate::text::{fill, fill_line, is_base64, keep_listed, lines, span, split_eol};

const BEGIN: &[u8] = b"-----BEGIN ";
const END: &[u8] = b"-----END ";
const DASHES: &[u8] = b"-----";

#[rustfmt::skip]
const LABELS: &[&str] = &[
    "CERTIFICATE", "CERTIFICATE REQUEST", "CMS", "DH PARAMETERS", "DSA PARAMETERS", "DSA PRIVATE KEY",
    "EC PARAMETERS", "EC PRIVATE KEY", "ENCRYPTED PRIVATE KEY", "NEW CERTIFICATE REQUEST", "OPENSSH PRIVATE KEY",
    "PGP MESSAGE", "PGP PRIVATE KEY BLOCK", "PGP PUBLIC KEY BLOCK", "PGP SIGNATURE", "PKCS7", "PRIVATE KEY",
    "PUBLIC KEY", "RSA PRIVATE KEY", "RSA PUBLIC KEY", "SSH SIGNATURE", "TRUSTED CERTIFICATE", "X509 CRL",
    "AGE ENCRYPTED FILE", "OpenVPN Static key V1",
];
const HEADERS: &[&str] =
    &["Charset", "Comment", "DEK-Info", "Hash", "MessageID", "Proc-Type", "Version"];

/// A file with no block is malformed.
pub fn scrub(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut lines = lines(text);
    let mut at = 0;
    let mut done = 0;
    while let Some(line) = lines.next() {
        // A signed message has no end marker: it is text before its signature.
        if let Some(label) = label_of(line, BEGIN).filter(|&label| label != b"PGP SIGNED MESSAGE") {
            scrub_between(&text[done..at], out);
            scrub_marker(line, BEGIN, label, out);
            at += scrub_block(&mut lines, label, out)?;
            done = at + line.len();
        }
        at += line.len();
    }
    (done > 0).then(|| scrub_between(&text[done..], out))
}

fn label_of<'a>(line: &'a [u8], marker: &[u8]) -> Option<&'a [u8]> {
    line.trim_ascii().strip_prefix(marker)?.strip_suffix(DASHES)
}

fn scrub_between(text: &[u8], out: &mut Vec<u8>) {
    if text.trim_ascii().is_empty() { out.extend(text) } else { fill_line(out, text) }
}

fn scrub_marker(line: &[u8], marker: &[u8], label: &[u8], out: &mut Vec<u8>) {
    let (before, rest) = line.split_at(line.len() - line.trim_ascii_start().len() + marker.len());
    out.extend(before);
    keep_listed(out, LABELS, label);
    out.extend(&rest[label.len()..]);
}

/// Scrubs lines up to and with the end marker, and returns their length.
fn scrub_block<'a>(
    lines: impl Iterator<Item = &'a [u8]>,
    label: &[u8],
    out: &mut Vec<u8>,
) -> Option<usize> {
    let start = out.len();
    let mut digits = 0usize;
    for line in lines {
        if let Some(end) = label_of(line, END) {
            scrub_marker(line, END, end, out);
            return (end == label && digits.is_multiple_of(4)).then_some(out.len() - start);
        }
        let (indent, rest) = line.split_at(line.len() - line.trim_ascii_start().len());
        let (data, after) = rest.split_at(rest.trim_ascii_end().len());
        out.extend(indent);
        match span(data, |byte| is_base64(byte) || b"=-".contains(&byte)) {
            // PGP's checksum.
            ([b'=', _, _, _, _], []) => {
                out.push(b'=');
                fill(out, 4);
            }
            // Padding goes too, as it tells the length of the key.
            (_, []) if !data.contains(&b'-') => {
                fill(out, data.len());
                digits += data.len();
            }
            (name, [b':', ..]) if digits == 0 => {
                scrub_header(name, &rest[name.len() + 1..], out);
                continue;
            }
            _ => return None,
        }
        out.extend(after);
    }
    None
}

fn scrub_header(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    keep_listed(out, HEADERS, name);
    out.push(b':');
    let (space, value) = value.split_at(split_eol(value).0.len().min(1));
    out.extend(space.iter().map(|_| b' '));
    fill_line(out, value);
}
