//! A pinned array, mapped into memory, whose words this process and the kernel change atomically.

use std::marker::PhantomData;
use std::num::NonZero;
use std::ops::Deref;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use sxn_common::secrets::pair::Pair;

/// # Safety
///
/// The type must consist of `AtomicU64`s alone.
pub unsafe trait Words {}

// SAFETY: it is one.
unsafe impl Words for AtomicU64 {}

// SAFETY: its fields are words and an array of words.
unsafe impl Words for Pair<AtomicU64> {}

pub struct Mapped<T>(NonNull<[T]>, PhantomData<T>);

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl<T: Words> Send for Mapped<T> {}

// SAFETY: the same.
unsafe impl<T: Words> Sync for Mapped<T> {}

impl<T: Words> Mapped<T> {
    pub fn open(pin: &Path) -> Result<Self> {
        let map = MapData::from_pin(pin)?;
        let info = map.info()?;
        let count = info.max_entries();
        ensure!(
            info.value_size() as usize == size_of::<T>(),
            "{} has another layout",
            pin.display()
        );
        let bytes = NonZero::new(count as usize * size_of::<T>()).context("the map is empty")?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses a free address.
        let start = unsafe { mmap(None, bytes, protection, MapFlags::MAP_SHARED, map.fd(), 0) }?;
        Ok(Self(NonNull::slice_from_raw_parts(start.cast(), count as usize), PhantomData))
    }
}

impl<T: Words> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: it is mapped until the drop, and atomics may hold any bits and change at any
        // time.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: no reference to it is left.
        _ = unsafe { munmap(self.0.cast(), self.0.len() * size_of::<T>()) };
    }
}
