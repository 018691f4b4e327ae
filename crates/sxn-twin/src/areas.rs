//! How the mappings of two processes lie over each other.

pub use sxn_proc::Area;

pub const PAGE: u64 = 4096;

/// A stretch in which neither side changes from one area to another.
#[derive(Debug)]
pub struct Piece<'a> {
    pub start: u64,
    pub end: u64,
    pub ours: Option<&'a Area>,
    pub theirs: Option<&'a Area>,
}

pub fn at(areas: &[Area], address: u64) -> Option<&Area> {
    areas
        .get(areas.partition_point(|area| area.end <= address))
        .filter(|area| area.start <= address)
}

/// Covers all that either has mapped, but for what is special.
pub fn overlay<'a>(ours: &'a [Area], theirs: &'a [Area]) -> Vec<Piece<'a>> {
    let mut edges: Vec<_> =
        ours.iter().chain(theirs).flat_map(|area| [area.start, area.end]).collect();
    edges.sort_unstable();
    edges.dedup();
    let plain = |areas, address| at(areas, address).filter(|area| !area.is_special());
    let piece = |edges: &[u64]| Piece {
        start: edges[0],
        end: edges[1],
        ours: plain(ours, edges[0]),
        theirs: plain(theirs, edges[0]),
    };
    edges.windows(2).map(piece).filter(|piece| piece.ours.or(piece.theirs).is_some()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn layout() -> impl Strategy<Value = Vec<Area>> {
        prop::collection::vec((0..3u64, 1..4u64), 0..8).prop_map(|steps| {
            let mut end = 0;
            let area = |(gap, length)| {
                end += gap + length;
                Area { start: end - length, end, ..Area::default() }
            };
            steps.into_iter().map(area).collect()
        })
    }

    proptest! {
        #[test]
        fn each_mapped_address_is_in_one_piece(
            ours in layout(),
            theirs in layout(),
            address in 0..50u64,
        ) {
            let holder = |areas: &[Area]| {
                areas.iter().find(|area| (area.start..area.end).contains(&address)).cloned()
            };
            let pieces = overlay(&ours, &theirs);
            let found = pieces.iter().filter(|piece| (piece.start..piece.end).contains(&address));
            let found: Vec<_> =
                found.map(|piece| (piece.ours.cloned(), piece.theirs.cloned())).collect();
            let wanted =
                Some((holder(&ours), holder(&theirs))).filter(|both| *both != (None, None));
            prop_assert_eq!(found, Vec::from_iter(wanted));
        }
    }
}
