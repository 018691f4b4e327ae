//! Makes the kernel seem to lack functions or fields. Its BTF keeps every number, so programs still
//! load.

use std::fs;

use sxn_host::btf::PATH;

use super::stage::must;

fn position(bytes: &[u8], name: &str) -> Option<usize> {
    let text = format!("\0{name}\0");
    Some(bytes.windows(text.len()).position(|found| found == text.as_bytes())? + 1)
}

pub fn has(name: &str) -> bool {
    position(&fs::read(PATH).unwrap(), name).is_some()
}

/// The kernel's BTF with the last letter of each name changed.
pub fn without(names: &[&str]) -> Vec<u8> {
    let mut bytes = fs::read(PATH).unwrap();
    for name in names {
        if let Some(start) = position(&bytes, name) {
            bytes[start + name.len() - 1] = b'X';
        }
    }
    bytes
}

/// The kernel's BTF, in which two names of one length have changed places.
pub fn with_names_traded(one: &str, other: &str) -> Vec<u8> {
    let mut bytes = fs::read(PATH).unwrap();
    let starts = [one, other].map(|name| position(&bytes, name).unwrap());
    for (start, name) in starts.into_iter().zip([other, one]) {
        bytes[start..][..one.len()].copy_from_slice(name.as_bytes());
    }
    bytes
}

/// Every program sees these bytes as the kernel's BTF, until [`restore`].
pub fn replace(bytes: &[u8]) {
    fs::write("/run/changed.btf", bytes).unwrap();
    must(&format!("mount --bind /run/changed.btf {PATH}"));
}

pub fn hide(names: &[&str]) {
    replace(&without(names));
}

pub fn restore() {
    must(&format!("umount {PATH}"));
}
