//! Shortens a path that is too long to be matched. Patterns name a path's start and its end, so it
//! is the middle that goes.

use sxn_common::limits::{DEPTH, TEXT_BYTES};

use super::scratch::Scratch;
use crate::kernel::fs::{Above, Name, Place};
use crate::kernel::program::repeat;

/// How much is kept of each end.
const END_BYTES: u32 = TEXT_BYTES as u32 / 2 - 1;

/// A climb from a file to the root.
#[repr(C)]
pub struct Climb {
    next: Place,
    /// The bytes of the path that it has passed, and those of the whole path.
    passed: u32,
    whole: u32,
}

impl Climb {
    /// Gives the name that it has passed, which is empty at a mount point. `None` at the root.
    #[inline(always)]
    fn step(&mut self) -> Option<Name> {
        match self.next.above() {
            Above::Nothing => None,
            Above::MountPoint(covered) => {
                self.next = covered;
                Some(Name::default())
            }
            Above::Parent(parent) => {
                let name = self.next.dentry.name();
                self.next.dentry = parent;
                self.passed += name.length + 1;
                Some(name)
            }
        }
    }
}

global! {
    /// Makes `scratch.path` the path of `scratch.thing` without its middle.
    pub fn abridge(scratch: &mut Scratch;) -> u32 {
        let Scratch { climb, text, thing, path, .. } = scratch;
        *climb = Climb { next: thing.place, passed: 0, whole: 0 };
        repeat(DEPTH, |_| climb.step().is_some());
        *climb = Climb { next: thing.place, passed: 0, whole: climb.passed };
        let span = text.rewrite(|text| {
            repeat(DEPTH, move |_| {
                let is_in_start = climb.whole - climb.passed <= END_BYTES;
                let Some(name) = climb.step() else { return false };
                if name.length != 0 && (is_in_start || climb.passed <= END_BYTES) {
                    text.prepend(name.address, name.length);
                }
                true
            });
        });
        *path = text.bytes(span);
        0
    }
}
