//! Who gains: could a suspect have done an operation without the victim?

use super::Rule;

/// What the climb from an object to the root found out about one suspect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach(pub u32);

impl Reach {
    /// The suspect lacks a permission on the object, or search permission on the way.
    pub const UNABLE: u32 = 1;
    /// The suspect owns a directory above the object, on the same mount, or the object itself is
    /// their directory.
    pub const TERRITORY: u32 = 2;
    /// The object is a file with other names, so it may have been brought here from anywhere.
    pub const HARD_LINKED: u32 = 4;
    /// The walker is not root, and the object is their own, in a sticky directory.
    pub const WALKERS_TEMPORARY: u32 = 8;
    /// The mark was inherited from a directory that the object does not lie beneath.
    pub const OUTSIDE: u32 = 16;

    /// Of the `rules` that a suspect is under, those that can still fire for this object.
    #[inline(always)]
    pub const fn live(self, rules: u32) -> u32 {
        if self.0 & Self::OUTSIDE != 0 {
            return 0;
        }
        // In their own tree a user can move things into place anyway, so a link adds nothing.
        let at_home = self.0 & (Self::TERRITORY | Self::HARD_LINKED) == Self::TERRITORY;
        if at_home || self.0 & Self::WALKERS_TEMPORARY != 0 {
            rules & Rule::Swap.bit()
        } else {
            rules & (Rule::Swap.bit() | Rule::Symlink.bit())
        }
    }

    /// Of the `rules` that a suspect is under, those that fire.
    #[inline(always)]
    pub const fn fired(self, rules: u32) -> u32 {
        if self.0 & Self::UNABLE != 0 { self.live(rules) } else { 0 }
    }
}
