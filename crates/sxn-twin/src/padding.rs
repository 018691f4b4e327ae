//! The gaps that the kernel leaves between records. They keep what the buffer held, which may be a
//! secret.

/// Clears each record past what it uses. `measure` gives that and its whole length.
fn clear(mut records: &mut [u8], measure: fn(&[u8]) -> Option<(usize, usize)>) {
    while let Some((used, length)) = measure(records).filter(|(_, length)| *length != 0) {
        let record;
        (record, records) = records.split_at_mut(length.min(records.len()));
        record.get_mut(used..).unwrap_or_default().fill(0);
    }
}

/// For `linux_dirent64`.
pub fn clear_entries(entries: &mut [u8]) {
    const NAME: usize = 19;
    clear(entries, |entry| {
        let length = u16::from_ne_bytes(*entry.get(16..)?.first_chunk()?);
        Some((NAME + entry.get(NAME..)?.iter().position(|byte| *byte == 0)?, length.into()))
    });
}

/// For `cmsghdr`.
pub fn clear_controls(controls: &mut [u8]) {
    clear(controls, |control| {
        let used = usize::from_ne_bytes(*control.first_chunk()?);
        Some((used, used.checked_next_multiple_of(8)?))
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn padded(mut record: Vec<u8>, gap: u8) -> Vec<u8> {
        record.resize(record.len().next_multiple_of(8), gap);
        record
    }

    fn entry(name: &[u8], gap: u8) -> Vec<u8> {
        let length = (20 + name.len() as u16).next_multiple_of(8).to_ne_bytes();
        padded([&[1; 16][..], &length, &[4], name, &[0]].concat(), gap)
    }

    fn control(data: &[u8], gap: u8) -> Vec<u8> {
        padded([&(16 + data.len()).to_ne_bytes()[..], &[1; 8], data].concat(), gap)
    }

    proptest! {
        #[test]
        fn the_gaps_alone_are_cleared(
            all in prop::collection::vec(prop::collection::vec(1..=255u8, 1..20), 0..6),
        ) {
            let records = |make: fn(&[u8], u8) -> Vec<u8>, gap| {
                all.iter().flat_map(|one| make(one, gap)).collect::<Vec<_>>()
            };
            let mut entries = records(entry, 7);
            let mut controls = records(control, 7);
            clear_entries(&mut entries);
            clear_controls(&mut controls);
            prop_assert_eq!((entries, controls), (records(entry, 0), records(control, 0)));
        }

        #[test]
        fn any_bytes_are_kept_or_cleared(
            bytes in prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 0..80),
        ) {
            for tidy in [clear_entries, clear_controls] {
                let mut after = bytes.clone();
                tidy(&mut after);
                prop_assert!(after.iter().zip(&bytes).all(|(now, then)| now == then || *now == 0));
            }
        }
    }
}
