//! Walks a process's memory areas, which the kernel keeps in a maple tree. Linux 6.1 has no helper
//! for that, and the later one fails while another thread changes an area.
//!
//! The walk takes no lock. It works on a copy of each node, and checks each area against the range
//! that the copy gives it. If they disagree it goes down again from the root.

/// The words of a node: its parent, its pivots, and then one more slot than it has pivots. A pivot
/// is the last address of its slot.
pub const NODE_WORDS: usize = 32;
/// A pointer to a node has the node's type in its low byte.
const TYPE_BYTE: u64 = 0xff;
const TYPE_SHIFT: u64 = 3;
const TYPE_MASK: u64 = 0xf;
pub const LEAF: u64 = 1;
/// The two types of inner node. The second has fewer slots, and notes the gaps beneath each.
pub const RANGE: u64 = 2;
pub const ALLOCATION_RANGE: u64 = 3;
/// A thread that is preempted amid a change can keep a node and an area at odds.
const RETRIES: u32 = 8;

pub trait Tree {
    fn root(&self) -> u64;
    /// The index of the first slot among the words of a node.
    fn first_slot(&self, is_allocation_range: bool) -> u32;
    fn copy_node(&self, address: u64, to: &mut [u64; NODE_WORDS]);
    /// `None` unless `area` is one of this process's.
    fn start_of(&self, area: u64) -> Option<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Area(u64),
    Nothing,
    End,
    /// The tree makes no sense, so some areas may have been missed.
    Lost,
}

#[derive(Default)]
#[repr(C)]
pub struct Walk {
    node: [u64; NODE_WORDS],
    /// All areas below this address have been given.
    wanted: u64,
    /// The first address of the next slot, and the last of the node.
    start: u64,
    last: u64,
    /// The index of the next slot's pivot. Zero stands for the root.
    next: u32,
    first_slot: u32,
    is_leaf: u32,
    /// Since the last area.
    retries: u32,
}

impl Walk {
    #[inline(always)]
    pub fn begin(&mut self) {
        self.wanted = 0;
        self.next = 0;
        self.retries = 0;
    }

    /// Looks at one slot.
    #[inline(always)]
    pub fn step(&mut self, tree: &impl Tree) -> Step {
        if self.next == 0 {
            self.start = 0;
            return self.enter(tree, tree.root(), u64::MAX);
        }
        let pivot = self.node[self.next as usize % NODE_WORDS];
        let entry = self.node[(self.first_slot + self.next - 1) as usize % NODE_WORDS];
        // The last slot has no pivot. In a node that is not full, its pivot can be zero.
        let is_last = self.next >= self.first_slot || pivot == 0 && self.next > 1;
        let end = if is_last { self.last } else { pivot };
        let start = self.start;
        if end >= self.wanted && self.is_leaf == 0 {
            return self.enter(tree, entry, end);
        }
        let holds_area = end >= self.wanted && entry != 0;
        if holds_area {
            let found = tree.start_of(entry);
            if found.is_none() || found != Some(start) && self.retries < RETRIES {
                return self.retry();
            }
            self.wanted = end.wrapping_add(1);
            self.retries = 0;
        }
        // No area reaches the last address.
        if end == u64::MAX {
            return Step::End;
        }
        self.start = end + 1;
        self.next += 1;
        if end >= self.last {
            self.wanted = end + 1;
            self.next = 0;
        }
        if holds_area { Step::Area(entry) } else { Step::Nothing }
    }

    /// Goes down to the node that ends at `last`.
    #[inline(always)]
    fn enter(&mut self, tree: &impl Tree, pointer: u64, last: u64) -> Step {
        let kind = pointer >> TYPE_SHIFT & TYPE_MASK;
        if !matches!(kind, LEAF | RANGE | ALLOCATION_RANGE) {
            return self.retry();
        }
        tree.copy_node(pointer & !TYPE_BYTE, &mut self.node);
        self.first_slot = tree.first_slot(kind == ALLOCATION_RANGE);
        self.is_leaf = u32::from(kind == LEAF);
        self.last = last;
        self.next = 1;
        Step::Nothing
    }

    #[inline(always)]
    fn retry(&mut self) -> Step {
        self.retries += 1;
        self.next = 0;
        if self.retries > 2 * RETRIES { Step::Lost } else { Step::Nothing }
    }
}
