//! The ranges of ids that users have for their rootless containers.

pub const FILE: &str = "/etc/subuid";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Range {
    /// A name or a number.
    pub owner: String,
    first: u64,
    count: u64,
}

impl Range {
    pub fn contains(&self, uid: u32) -> bool {
        u64::from(uid).checked_sub(self.first).is_some_and(|index| index < self.count)
    }
}

fn parse_line(line: &str) -> Option<Range> {
    let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..] else { return None };
    if owner.starts_with('#') {
        return None;
    }
    Some(Range { owner: owner.to_owned(), first: first.parse().ok()?, count: count.parse().ok()? })
}

/// A line that is no range is left out, as `newuidmap` does.
pub(super) fn parse(text: &[u8]) -> Vec<Range> {
    String::from_utf8_lossy(text).lines().filter_map(parse_line).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_range_is_found_among_other_lines(noise in "[^\n:]*", first: u32, count in 1..70_000_u32) {
            let text = format!("{noise}\n#bob:0:9\nalice:{first}:{count}\r\n{noise}:x:1");
            let [range] = &super::parse(text.as_bytes())[..] else { panic!("{text}") };
            prop_assert!(range.owner == "alice" && range.contains(first));
            prop_assert!(first.checked_add(count).is_none_or(|end| !range.contains(end)));
        }
    }
}
