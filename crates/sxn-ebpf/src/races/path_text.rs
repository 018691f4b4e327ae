//! A copy of a path, or of a link's text, and its shape.

use sxn_common::races::path_text::{Extent, Shape};

use super::names;
use crate::control;
use crate::kernel::fs::Name;
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{address_of, at_most, copy_from_user, string_from_user};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;
use crate::kernel::text::read_string;
use sxn_common::control::Counter;

pub const PATH_MAX: usize = 4096;

map! {
    static PATH_TEXTS: TaskStorage<PathText>;
}

#[repr(C)]
pub struct PathText {
    pub shape: Shape,
    pub length: u32,
    bytes: [u8; PATH_MAX],
}

impl PathText {
    /// The thread's own, for the time of one program.
    #[inline(always)]
    pub fn room() -> Option<&'static mut Self> {
        let text = PATH_TEXTS.make(Task::current());
        if text.is_none() {
            control::count(Counter::NoStorage);
        }
        text
    }

    #[inline(always)]
    pub fn read_string(&mut self, address: u64) {
        self.length = read_string::<PATH_MAX>(&mut self.bytes, address);
    }

    #[inline(always)]
    pub fn read_users_string(&mut self, address: u64) {
        self.length = (string_from_user(&mut self.bytes, address).max(1) - 1) as u32;
    }

    #[inline(always)]
    pub fn read_users_bytes(&mut self, address: u64, length: u32) {
        let is_read = copy_from_user(&mut self.bytes[..at_most(length, PATH_MAX)], address);
        self.length = if is_read { length } else { 0 };
    }

    #[inline(always)]
    pub fn byte(&self, index: u32) -> u8 {
        if index < self.length { self.bytes[at_most(index, PATH_MAX - 1)] } else { 0 }
    }

    #[inline(always)]
    pub fn name(&self, Extent { start, length }: Extent) -> Name {
        Name { address: address_of(&self.bytes) + u64::from(start), length }
    }

    /// Of its length and its start.
    #[inline(always)]
    pub fn hash(&self) -> u64 {
        names::hash_text(self.name(Extent { start: 0, length: self.length }))
    }
}

global! {
    fn take_byte(text: &mut PathText; index: u32) -> u32 {
        let byte = text.byte(index);
        text.shape.step(index, byte);
        0
    }
}

global! {
    pub fn find_shape(text: &mut PathText;) -> u32 {
        text.shape = Shape::default();
        repeat(text.length + 1, move |index| take_byte(text, index) == 0);
        0
    }
}

/// A search for one name in a text.
#[repr(C)]
struct Search {
    name: u64,
    /// Where the name at hand starts.
    start: u32,
    has_found: u32,
}

global! {
    fn search_byte(text: &mut PathText, search: &mut Search; index: u32) -> u32 {
        let byte = text.byte(index);
        if matches!(byte, 0 | b'/' | b' ' | b'"' | b'\'' | b':' | b',' | b';') {
            let name = text.name(Extent { start: search.start, length: index - search.start });
            search.has_found = (names::hash(name) == search.name).into();
        }
        if matches!(byte, 0 | b'/') {
            search.start = index + 1;
        }
        search.has_found
    }
}

/// Whether a path among a program's arguments has the name with this hash in it.
#[inline(always)]
pub fn has_name(text: &mut PathText, name: u64) -> bool {
    let mut search = Search { name, start: 0, has_found: 0 };
    repeat(text.length, |index| search_byte(text, &mut search, index) == 0);
    search.has_found != 0
}
