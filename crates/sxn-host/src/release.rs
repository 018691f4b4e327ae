//! The running kernel's version, and the range that sxn is tested on.

use std::{fmt, fs};

pub const OLDEST_TESTED: Series = Series(6, 1);
pub const NEWEST_TESTED: Series = Series(7, 3);

/// The first two numbers of a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series(pub u32, pub u32);

/// As `uname -r` prints it. Empty without `/proc`.
pub fn name() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned()
}

impl Series {
    pub fn of(release: &str) -> Option<Self> {
        let mut numbers = release.split(|one: char| !one.is_ascii_digit());
        Some(Self(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }

    pub fn running() -> Option<Self> {
        Self::of(&name())
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_compare_by_number() {
        assert!(Series::of("6.12.3+deb13-amd64") > Series::of("6.2.16"));
        assert_eq!(Series::of("7.4-rc1"), Some(Series(7, 4)));
        assert_eq!(Series::of(""), None);
    }
}
