//! Shows the kernel the files that running processes mapped before it watched them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use nix::libc::O_NONBLOCK;
use sxn_common::calls::NameHasher;
use sxn_host::pins::names_in;

/// Maps each such file that is `named` for a moment. The kernel hashes it then, as it does for a
/// process under a profile. A process whose files cannot be reached counts as stale.
pub fn identify_files(named: impl Fn(u64) -> bool, seed: u64) {
    let mut seen = BTreeSet::new();
    for process in names_in("/proc".as_ref()).unwrap_or_default() {
        let Ok(maps) = fs::read(format!("/proc/{process}/maps")) else { continue };
        for line in maps.split(|byte| *byte == b'\n') {
            let fields: Vec<_> = line.splitn(6, |byte| *byte == b' ').collect();
            let [range, [_, _, b'x', _], _, device, inode, path] = fields[..] else { continue };
            let path = path.trim_ascii_start();
            let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
            let file = [device, b" ", inode].concat();
            if !named(NameHasher::of(seed, path)) || seen.contains(&file) {
                continue;
            }
            // Unlike `maps`, `map_files` writes addresses without leading zeros.
            let range = String::from_utf8_lossy(range);
            let range: Vec<_> = range.split('-').map(|end| end.trim_start_matches('0')).collect();
            let link = format!("/proc/{process}/map_files/{}", range.join("-"));
            let opened = File::options().read(true).custom_flags(O_NONBLOCK).open(link);
            if opened.is_ok_and(|opened| crate::sys::map_as_code(&opened).is_ok()) {
                seen.insert(file);
            }
        }
    }
}
