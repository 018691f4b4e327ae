//! The LSM hooks that show which objects a call's paths name. A path's text is never judged:
//! another thread could change it after the look.

use crate::kernel::fs::{Dentry, File, Path, Place};
use crate::kernel::magic;

/// Which of a call's paths an object is for, and how the call uses it.
pub mod naming {
    pub const FIRST: u32 = 0;
    pub const SECOND: u32 = 1;
    /// The program to run. A script's interpreter comes next, and is not the caller's choice.
    pub const PROGRAM: u32 = 2;
    /// A name that an open will create, unless the filesystem turns out to have it.
    pub const PERHAPS_NEW: u32 = 4;
}

/// A pipe, as behind /dev/stdin, has no path.
#[inline(always)]
pub fn is_pipe(file: File<true>) -> bool {
    file.inode().untyped().filesystem().magic() == magic::PIPEFS
}

/// A name in the directory `directory`.
#[inline(always)]
pub fn entry(directory: u64, name: u64) -> Place {
    Place::new(Dentry(name), Path::<true>(directory).mount())
}

/// Declares the programs. Each gives `$see` a [`naming`], a dentry and a mount, which gives an
/// error's number or zero.
macro_rules! named_programs {
    ($see:path) => {
        mod named_programs {
            use $crate::kernel::code::Launch;
            use $crate::kernel::fs::{Dentry, File, Path, Place, flag};
            use $crate::kernel::program::{PASS, or_else};
            use $crate::kernel::task::Task;
            use $crate::named::naming::*;
            use $crate::named::{entry, is_pipe};

            #[inline(always)]
            fn see(naming: u32, place: impl FnOnce() -> Place) -> u32 {
                let task = Task::current();
                if task.storage() == 0 || task.acts_for_another() {
                    return PASS;
                }
                let place = place();
                $see(naming, place.dentry.0, place.mount.0)
            }

            named_programs! { @each
                named_file_open(a) {
                    let file = File::<true>(a.get::<0>());
                    let is_exempt = Task::current().storage() == 0 || file.flags() & flag::EXECUTE != 0 || is_pipe(file);
                    if is_exempt { PASS } else { see(FIRST, || file.place()) }
                }
                named_file_receive(a) {
                    let file = File::<true>(a.get::<0>());
                    if is_pipe(file) { PASS } else { see(FIRST, || file.place()) }
                }
                named_bprm_check_security(a) { see(PROGRAM, || Launch::<true>(a.get::<0>()).file().place()) }
                named_path_mknod(a) {
                    let unsure = Dentry::<true>(a.get::<1>()).hashed() == 0 && !Task::current().walk().is_null();
                    see(if unsure { PERHAPS_NEW } else { FIRST }, || entry(a.get::<0>(), a.get::<1>()))
                }
                named_path_mkdir(a) { see(FIRST, || entry(a.get::<0>(), a.get::<1>())) }
                named_path_symlink(a) { see(FIRST, || entry(a.get::<0>(), a.get::<1>())) }
                named_path_unlink(a) { see(FIRST, || entry(a.get::<0>(), a.get::<1>())) }
                named_path_rmdir(a) { see(FIRST, || entry(a.get::<0>(), a.get::<1>())) }
                named_path_link(a) {
                    let first = see(FIRST, || entry(a.get::<1>(), a.get::<0>()));
                    or_else(first, || see(SECOND, || entry(a.get::<1>(), a.get::<2>())))
                }
                named_path_rename(a) {
                    let first = see(FIRST, || entry(a.get::<0>(), a.get::<1>()));
                    or_else(first, || see(SECOND, || entry(a.get::<2>(), a.get::<3>())))
                }
                named_path_chmod(a) { see(FIRST, || Path::<true>(a.get::<0>()).place()) }
                named_path_chown(a) { see(FIRST, || Path::<true>(a.get::<0>()).place()) }
                named_path_truncate(a) { see(FIRST, || Path::<true>(a.get::<0>()).place()) }
                named_path_chroot(a) { see(FIRST, || Path::<true>(a.get::<0>()).place()) }
            }
        }
    };
    (@each $($name:ident($arguments:ident) $body:block)+) => {
        $(failing! { $name($arguments) $body })+
    };
}
