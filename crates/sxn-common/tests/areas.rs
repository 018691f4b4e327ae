//! The walk over a process's areas, on trees that are built as the kernel's are.

use std::cell::Cell;

use proptest::prelude::*;
use sxn_common::areas::{ALLOCATION_RANGE, LEAF, NODE_WORDS, Step, Tree, Walk};

const PAGE: u64 = 4096;

/// An area's pointer is its start, and a node's address is 256 times its index.
#[derive(Default)]
struct Model {
    nodes: Vec<[u64; NODE_WORDS]>,
    root: u64,
    /// So many of the next copies of a leaf have their slots one place off.
    torn: Cell<u32>,
    leaves: usize,
}

/// The last address of a slot, and what it holds.
type Slot = (u64, u64);

impl Model {
    /// Each area has a gap before it, which may be empty, and a length. Both are in pages.
    fn new(sizes: &[(u64, u64)], fill: usize) -> (Self, Vec<u64>) {
        let mut slots = vec![(PAGE - 1, 0)];
        let mut areas = Vec::new();
        let mut address = PAGE;
        for (gap, length) in sizes {
            address += gap * PAGE;
            if *gap != 0 {
                slots.push((address - 1, 0));
            }
            areas.push(address);
            slots.push((address + length * PAGE - 1, address));
            address += length * PAGE;
        }
        slots.push((u64::MAX, 0));
        let mut model = Self::default();
        slots = model.add_level(&slots, LEAF, fill);
        model.leaves = slots.len();
        while slots.len() > 1 {
            slots = model.add_level(&slots, ALLOCATION_RANGE, fill);
        }
        model.root = slots[0].1;
        (model, areas)
    }

    fn add_level(&mut self, slots: &[Slot], kind: u64, fill: usize) -> Vec<Slot> {
        let first = self.first_slot(kind == ALLOCATION_RANGE) as usize;
        let mut parents = Vec::new();
        for chunk in slots.chunks(fill.min(first)) {
            let mut node = [0; NODE_WORDS];
            for (index, (last, entry)) in chunk.iter().enumerate() {
                let is_implied = index + 1 == chunk.len() && self.nodes.len().is_multiple_of(2);
                if index + 1 < first && (index == 0 || !is_implied) {
                    node[index + 1] = *last;
                }
                node[first + index] = *entry;
            }
            parents.push((chunk[chunk.len() - 1].0, (self.nodes.len() as u64) << 8 | kind << 3));
            self.nodes.push(node);
        }
        parents
    }

    /// The areas, and the step with which the walk has ended.
    fn walk(&self) -> (Vec<u64>, Step) {
        let mut walk = Walk::default();
        walk.begin();
        let mut areas = Vec::new();
        loop {
            match walk.step(self) {
                Step::Area(area) => areas.push(area),
                Step::Nothing => {}
                last => return (areas, last),
            }
        }
    }
}

impl Tree for Model {
    fn root(&self) -> u64 {
        self.root
    }

    fn first_slot(&self, is_allocation_range: bool) -> u32 {
        if is_allocation_range { 10 } else { 16 }
    }

    fn copy_node(&self, address: u64, to: &mut [u64; NODE_WORDS]) {
        let index = address as usize >> 8;
        *to = self.nodes[index];
        if index < self.leaves && self.torn.get() != 0 {
            self.torn.set(self.torn.get() - 1);
            to[16..].rotate_right(1);
        }
    }

    fn start_of(&self, area: u64) -> Option<u64> {
        Some(area)
    }
}

proptest! {
    #[test]
    fn each_area_is_given_once_and_in_order(
        sizes in prop::collection::vec((0..3u64, 1..4u64), 1..400),
        fill in 2..=16usize,
    ) {
        let (model, areas) = Model::new(&sizes, fill);
        prop_assert_eq!(model.walk(), (areas, Step::End));
    }

    #[test]
    fn a_torn_copy_is_taken_again(
        sizes in prop::collection::vec((0..3u64, 1..4u64), 4..100),
        fill in 6..=16usize,
        torn in 1..5u32,
    ) {
        let (model, areas) = Model::new(&sizes, fill);
        model.torn.set(torn);
        prop_assert_eq!(model.walk(), (areas, Step::End));
    }
}

#[test]
fn a_tree_of_an_unknown_form_is_not_taken_for_empty() {
    let (mut model, _) = Model::new(&[(1, 1)], 16);
    model.root |= 0xf << 3;
    assert_eq!(model.walk(), (Vec::new(), Step::Lost));
}
