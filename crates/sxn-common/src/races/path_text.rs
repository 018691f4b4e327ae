//! Reads the shape of a path, or of a link's text, a byte at a time.

use bytemuck::{Pod, Zeroable};

/// Where a name is in the text. It has no length if there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    pub start: u32,
    pub length: u32,
}

/// A *name* is a component other than `.` and `..`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    pub is_absolute: u32,
    pub names: u32,
    /// How often `..` comes before the first name, and after the last.
    pub leading_ups: u32,
    pub trailing_ups: u32,
    /// Set when `..` comes after any name.
    pub winds: u32,
    pub first: Extent,
    pub last: Extent,
    /// The name right before the last.
    pub previous: Extent,
    /// The component that is being read, and how many dots it has.
    current: Extent,
    dots: u32,
}

impl Shape {
    /// Takes the byte at `index`. A zero byte has to end the text.
    #[inline(always)]
    pub fn step(&mut self, index: u32, byte: u8) {
        if byte != b'/' && byte != 0 {
            self.current.length += 1;
            self.dots += u32::from(byte == b'.');
            return;
        }
        if index == 0 && byte == b'/' {
            self.is_absolute = 1;
        }
        self.end_component();
        self.current = Extent { start: index + 1, length: 0 };
        self.dots = 0;
    }

    #[inline(always)]
    fn end_component(&mut self) {
        let length = self.current.length;
        if length != self.dots || length > 2 {
            self.previous = if self.trailing_ups == 0 { self.last } else { Extent::default() };
            if self.names == 0 {
                self.first = self.current;
            }
            self.last = self.current;
            self.names += 1;
            self.trailing_ups = 0;
        } else if length == 2 && self.names == 0 {
            self.leading_ups += 1;
        } else if length == 2 {
            self.trailing_ups += 1;
            self.winds = 1;
        }
    }
}
