//! Readers of `/proc`. Users choose the names in it, so none has to be UTF-8.

#![forbid(unsafe_code)]

mod fields;
mod locks;
mod maps;
mod origin;
mod start;

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::{fs, io};

pub use self::fields::Fields;
pub use self::locks::Delegation;
pub use self::maps::{Area, is_nameless};
pub use self::origin::{Origin, login_of};
pub use self::start::Start;

pub fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The process that a thread is in.
pub fn process_of(tid: u32) -> io::Result<u32> {
    let process = Fields::status(tid).and_then(|status| status.number("Tgid"));
    process.map_err(|error| io::Error::new(error.kind(), format!("there is no process {tid}")))
}

/// A path that leads to the very file, even if that is a link. All threads must share their
/// descriptors.
pub fn link_to(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

/// A device's number as the kernel keeps it, which is not as `stat` gives it.
pub fn kernel_device((major, minor): (u32, u32)) -> u32 {
    major << 20 | minor
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// A path from a table of mounts, where a space, a tab, a line break and a backslash are written in
/// octal.
pub fn from_octal(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let digits = if *first == b'\\' { rest.get(..3) } else { None };
        let escaped =
            digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_path_comes_back_from_octal(
            path in prop::collection::vec(prop::sample::select(b" \t\n\\04a\xff"), 0..20),
        ) {
            let escape = |byte: &u8| {
                if b" \t\n\\".contains(byte) {
                    format!("\\{byte:03o}").into_bytes()
                } else {
                    vec![*byte]
                }
            };
            prop_assert_eq!(
                super::from_octal(&path.iter().flat_map(escape).collect::<Vec<_>>()),
                path
            );
        }
    }
}
