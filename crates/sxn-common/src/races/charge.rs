//! What a suspect is under, in one word.

use super::{Route, Rule};

const RULES: u32 = 0xff;
const ROUTE_SHIFT: u32 = 8;
const DEPTH_SHIFT: u32 = 16;
const DEPTHS: u32 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Charge(pub u32);

impl Charge {
    /// The evidence is too weak to hold against an operation that only reads.
    pub const ONLY_CHANGES: u32 = 1 << 12;
    /// It is too weak for a refusal.
    pub const ONLY_AUDIT: u32 = 1 << 13;

    /// `rules` has a bit for each rule.
    #[inline(always)]
    pub const fn new(rules: u32, route: Route) -> Self {
        Self(rules | (route as u32) << ROUTE_SHIFT)
    }

    #[inline(always)]
    pub const fn rules(self) -> u32 {
        self.0 & RULES
    }

    /// The number of a [`Route`].
    #[inline(always)]
    pub const fn route(self) -> u32 {
        self.0 >> ROUTE_SHIFT & 0xf
    }

    #[inline(always)]
    pub const fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    /// Whether it is about a link that the kernel has followed, and about nothing else.
    #[inline(always)]
    pub const fn is_plain_link(self) -> bool {
        self.at_depth(0).0 == Rule::Symlink.bit()
    }

    /// How many names the object lies beneath where the link leads. Zero if that is not known.
    #[inline(always)]
    pub const fn depth(self) -> u32 {
        self.0 >> DEPTH_SHIFT & DEPTHS
    }

    #[inline(always)]
    pub const fn at_depth(self, depth: u32) -> Self {
        let depth = if depth > DEPTHS { DEPTHS } else { depth };
        Self(self.0 & !(DEPTHS << DEPTH_SHIFT) | depth << DEPTH_SHIFT)
    }
}
