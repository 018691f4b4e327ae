//! Writes paths, from their last component backwards.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use sxn_common::limits::{DEPTH, NAME_BYTES, TEXT_BYTES};

use super::fs::{Above, Dentry, Mount, Name, Place};
use super::memory::{address_of, at_most, copy};
use super::program::repeat;
use super::task::Node;

/// A buffer that fills from its end, and may hold several paths.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Text {
    /// What is left to write; here rather than on the stack, to spare the verifier.
    next: Place,
    free: u32,
    cut: u32,
    /// The verifier cannot tell that a name fits, so there is room for one more.
    bytes: [u8; TEXT_BYTES + NAME_BYTES],
}

/// A path's position in its [`Text`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Span {
    start: u16,
    length: u16,
    cut: u32,
}

/// A string anywhere in kernel memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bytes {
    pub address: u64,
    pub length: u32,
    /// Set when part of it is missing.
    pub cut: u32,
}

impl Bytes {
    pub const NOTHING: Self = Self { address: 0, length: 0, cut: 0 };

    /// Copies it to the place `at` among the texts of a message. Gives its length.
    #[inline(always)]
    pub fn copy_to<const BYTES: usize>(self, texts: &mut [u8; BYTES], at: u32) -> u32 {
        let place = &mut texts[at_most(at, BYTES - TEXT_BYTES)..];
        copy(&mut place[..at_most(self.length, TEXT_BYTES)], self.address);
        self.length
    }
}

impl Text {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.free = TEXT_BYTES as u32;
    }

    /// Frees the room of a path, if it was the last to be added.
    #[inline(always)]
    pub fn take_back(&mut self, span: Span) {
        if u32::from(span.start) == self.free {
            self.free += u32::from(span.length);
        }
    }

    /// Adds the path of `place`, from the root of its mount namespace.
    #[inline(always)]
    pub fn path(&mut self, place: Place) -> Span {
        let end = self.free;
        write_path(self, place.dentry.0, place.mount.0);
        self.span_to(end)
    }

    /// Adds the path that `name` has in the directory `place`.
    #[inline(always)]
    pub fn path_in(&mut self, place: Place, name: Name) -> Span {
        let end = self.free;
        self.prepend(name.address, name.length);
        write_path(self, place.dentry.0, place.mount.0);
        self.span_to(end)
    }

    /// Adds `@` and a name, as an abstract socket is written.
    #[inline(always)]
    pub fn at_name(&mut self, name: Name) -> Span {
        let end = self.free;
        self.cut = 0;
        self.prepend(name.address, name.length);
        self.bytes[at_most(self.free, TEXT_BYTES)] = b'@';
        self.span_to(end)
    }

    #[inline(always)]
    pub fn cgroup(&mut self, node: Node) -> Span {
        let end = self.free;
        write_cgroup(self, node.0);
        self.span_to(end)
    }

    /// Replaces everything with what `write` prepends.
    #[inline(always)]
    pub fn rewrite(&mut self, write: impl FnOnce(&mut Self)) -> Span {
        self.clear();
        self.cut = 0;
        write(self);
        self.span_to(TEXT_BYTES as u32)
    }

    /// Replaces everything with the start of a string that ends in a zero byte.
    #[inline(always)]
    pub fn string(&mut self, address: u64) -> Span {
        let length = read_string::<{ TEXT_BYTES + 2 }>(&mut self.bytes, address) as usize;
        self.free = 0;
        Span {
            start: 0,
            length: length.min(TEXT_BYTES) as u16,
            cut: u32::from(length > TEXT_BYTES),
        }
    }

    #[inline(always)]
    pub fn bytes(&self, span: Span) -> Bytes {
        let address = address_of(&self.bytes) + u64::from(span.start);
        Bytes { address, length: span.length.into(), cut: span.cut }
    }

    #[inline(always)]
    fn span_to(&mut self, end: u32) -> Span {
        if self.free == end && self.cut == 0 {
            self.prepend(0, 0);
        }
        Span { start: self.free as u16, length: (end - self.free) as u16, cut: self.cut }
    }

    /// Puts a slash and a name in front.
    #[inline(always)]
    pub fn prepend(&mut self, address: u64, length: u32) -> bool {
        if length >= self.free {
            self.cut = 1;
            return false;
        }
        self.free -= length + 1;
        let start = at_most(self.free, TEXT_BYTES);
        let length = at_most(length, NAME_BYTES - 1);
        self.bytes[start] = b'/';
        copy(&mut self.bytes[start + 1..][..length], address);
        true
    }
}

/// Copies a string of less than `LIMIT` bytes, or its start, and gives the length copied.
#[inline(always)]
pub fn read_string<const LIMIT: usize>(to: &mut [u8], address: u64) -> u32 {
    let to = &mut to[..LIMIT];
    // SAFETY: the helper writes no more than the slice.
    let read =
        unsafe { bpf_probe_read_kernel_str(to.as_mut_ptr().cast(), LIMIT as u32, address as _) };
    (read.max(1) - 1) as u32
}

global! {
    fn write_path(text: &mut Text; dentry: u64, mount: u64) -> u32 {
        text.next = Place { dentry: Dentry(dentry), mount: Mount(mount) };
        text.cut = 0;
        repeat(DEPTH, move |_| match text.next.above() {
            Above::Nothing => false,
            Above::MountPoint(covered) => {
                text.next = covered;
                true
            }
            Above::Parent(parent) => {
                let name = core::mem::replace(&mut text.next.dentry, parent).name();
                text.prepend(name.address, name.length)
            }
        });
        0
    }
}

global! {
    fn write_cgroup(text: &mut Text; node: u64) -> u32 {
        text.next.dentry.0 = node;
        text.cut = 0;
        repeat(DEPTH, move |_| {
            let node = Node::<false>(text.next.dentry.0);
            text.next.dentry.0 = node.parent().0;
            if text.next.dentry.is_null() {
                return false;
            }
            let name = node.name_address();
            let length = read_string::<NAME_BYTES>(&mut text.bytes[TEXT_BYTES..], name);
            if length >= text.free {
                // The head names the unit, so it is the tail that has to go.
                text.free = TEXT_BYTES as u32;
                text.cut = 0;
            }
            text.prepend(name, length)
        });
        0
    }
}
