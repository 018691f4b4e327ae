//! Executable memory, and the files behind it.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_find_vma, bpf_ima_file_hash};
use sxn_common::layout::Field;

use super::fs::{Dentry, File, INTERNAL_MOUNT, Mount, Place};
use super::magic::OVERLAYFS;
use super::memory::{has, number, read};
use super::task::{Memory, Task};

structure! {
    /// A `vm_area_struct`.
    Area {
        memory: AreaMemory => Memory,
        start: AreaStart as u64,
        end: AreaEnd as u64,
        flags: AreaFlags as u64,
        first_page: AreaPage as u64,
        file: AreaFile => File,
        /// Null until a page has been written.
        copies: AreaCopies as u64,
        operations: AreaOperations as u64,
    }
}

structure! {
    Vdso {
        size: VdsoSize as u64,
    }
}

structure! {
    /// A `linux_binprm`.
    Launch {
        file: LaunchFile => File,
        name: LaunchName as u64,
        /// The same as `name` until `file` is an interpreter.
        interpreter: LaunchInterpreter as u64,
        /// The first two bytes of `file`.
        start: LaunchStart as u16,
    }
}

/// Both in an area's flags and in `mmap`'s protection.
pub const WRITABLE: u64 = 2;
pub const EXECUTABLE: u64 = 4;

impl<const TYPED: bool> Area<TYPED> {
    #[inline(always)]
    pub fn offset(self) -> u64 {
        self.first_page() << 12
    }
}

/// Gives `visit` the current process's area at `address`. Fails while another thread changes areas.
#[inline(always)]
pub fn find_area<F: FnMut(Area)>(address: u64, mut visit: F) -> bool {
    extern "C" fn callback<F: FnMut(Area)>(_task: u64, area: u64, visit: *mut F) -> u64 {
        // SAFETY: this is the closure below, which outlives the search.
        unsafe { (*visit)(Area(number(area))) };
        0
    }
    const EBUSY: i64 = -16;
    let callback = callback::<F> as *mut c_void;
    let visit = (&raw mut visit).cast();
    // SAFETY: the callback has the signature that the helper calls, and `visit` is on the stack.
    unsafe { bpf_find_vma(Task::current().0 as _, address, callback, visit, 0) != EBUSY }
}

impl File {
    /// Where a mapped file is for its process. Later kernels map the file in an overlay's layer,
    /// and keep the overlay's own path behind it.
    #[inline(always)]
    pub fn visible_place(self) -> Place {
        let place = self.place();
        if !has(Field::FileVisibleDentry) || place.mount.namespace() != INTERNAL_MOUNT {
            return place;
        }
        let dentry = Dentry(read::<_, false>(self.0, Field::FileVisibleDentry));
        let mount = Mount(read::<_, false>(self.0, Field::FileVisibleMount));
        if mount.filesystem().magic() == OVERLAYFS { Place { dentry, mount } } else { place }
    }
}

impl File<true> {
    /// Reads the whole file, so only a sleepable program may ask.
    #[inline(always)]
    pub fn sha256(self) -> Option<[u64; 4]> {
        const SHA256: i64 = 4;
        let mut digest = [0; 4];
        // SAFETY: the file is typed, and the helper writes no more than the digest.
        let algorithm = unsafe { bpf_ima_file_hash(self.0 as _, (&raw mut digest).cast(), 32) };
        (algorithm == SHA256).then_some(digest)
    }
}
