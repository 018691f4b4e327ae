//! Entry points, separately verified functions, and loops.

use core::arch::asm;
use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_loop, bpf_override_return};

#[unsafe(no_mangle)]
static BACKSTOP: aya_ebpf::Global<u64> = aya_ebpf::Global::new(0);

#[unsafe(no_mangle)]
static MAY_MISS_SIGNALS: aya_ebpf::Global<u64> = aya_ebpf::Global::new(0);

pub const ALLOW: i32 = 0;
/// `-EACCES`, which the kernel's own link protections return too, or `-EPERM`, as is usual for a
/// filtered call.
pub const REFUSE: i32 = if cfg!(feature = "races") { -13 } else { -1 };

/// For a program that chooses its error.
pub const PASS: u32 = 0;

pub mod errno {
    pub const EPERM: u32 = 1;
    pub const EINTR: u32 = 4;
    pub const EAGAIN: u32 = 11;
    pub const ENOMEM: u32 = 12;
    pub const EACCES: u32 = 13;
    pub const EBUSY: u32 = 16;
    pub const ECONNRESET: u32 = 104;
    pub const ESTALE: u32 = 116;
    pub const EDQUOT: u32 = 122;
    pub const ECANCELED: u32 = 125;
}

/// Whether hints may be missing on this kernel; see `sxn_common::hooks`. The verifier drops the
/// code behind this where they cannot.
#[inline(always)]
pub fn has_backstop() -> bool {
    BACKSTOP.load() != 0
}

/// Whether the hint that a signal's handler starts may be missing too.
#[inline(always)]
pub fn may_miss_signals() -> bool {
    MAY_MISS_SIGNALS.load() != 0
}

/// The first error of several judgements.
#[inline(always)]
pub fn or_else(error: u32, next: impl FnOnce() -> u32) -> u32 {
    if error != PASS { error } else { next() }
}

/// Declares a program. Its name is its role and hook, from which the daemon attaches it.
macro_rules! entry {
    ($(#[$meta:meta])* $kind:ident $(.$sleepable:ident)? $name:ident($arguments:ident) $body:block) => {
        $(#[$meta])*
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        #[unsafe(link_section =
            concat!(stringify!($kind), $(".", stringify!($sleepable),)? "/", stringify!($name)))]
        extern "C" fn $name(context: *mut core::ffi::c_void) -> i32 {
            let $arguments = $crate::kernel::program::Arguments(context);
            $body
        }
    };
}

/// Declares a program whose body gives [`ALLOW`] or [`REFUSE`].
macro_rules! program {
    ($(#[$meta:meta])* $kind:ident $(.$sleepable:ident)? $name:ident($arguments:ident) $body:block) => {
        entry! { $(#[$meta])* $kind $(.$sleepable)? $name(arguments) {
            #[inline(always)]
            fn run($arguments: $crate::kernel::program::Arguments) -> i32 $body
            program!(@result $kind run(arguments))
        } }
    };
    // The verifier must see that the result is one of these two.
    (@result lsm $result:expr) => {
        if $crate::kernel::memory::opaque($result as u64) == 0 {
            $crate::kernel::program::ALLOW
        } else {
            $crate::kernel::program::REFUSE
        }
    };
    (@result $tracing:ident $result:expr) => {{
        _ = $result;
        $crate::kernel::program::ALLOW
    }};
}

/// Declares a program for an LSM hook that chooses its error: the body gives its number, or zero.
macro_rules! failing {
    ($(#[$meta:meta])* $name:ident($arguments:ident) $body:block) => {
        entry! { $(#[$meta])* lsm $name(arguments) {
            #[inline(always)]
            fn run($arguments: $crate::kernel::program::Arguments) -> u32 $body
            $crate::kernel::memory::as_result(run(arguments))
        } }
    };
}

/// Declares a function that the verifier checks once, not once for every path that calls it.
/// It takes references and numbers, and returns a number.
macro_rules! global {
    (
        $(#[$meta:meta])*
        $vis:vis fn $name:ident($($place:ident: &mut $target:ty),* ; $($value:ident: $type:ty),*)
            -> $result:ty $body:block
    ) => {
        $(#[$meta])*
        #[inline(always)]
        #[allow(unsafe_code)]
        $vis fn $name($($place: &mut $target,)* $($value: $type),*) -> $result {
            #[inline(never)]
            #[unsafe(no_mangle)]
            extern "C" fn $name($($place: *mut $target,)* $($value: $type),*) -> $result {
                #[inline(always)]
                fn run($($place: &mut $target,)* $($value: $type),*) -> $result $body
                // SAFETY: the pointers come from the references below. The verifier does not know
                // that, and wants them checked for null.
                $(let Some($place) = (unsafe { $place.as_mut() }) else { return 0 };)*
                run($($place,)* $($value),*)
            }
            $name($($place,)* $($value),*)
        }
    };
}

/// The arguments of the hooked function. For an fexit, its result follows them.
#[derive(Clone, Copy)]
pub struct Arguments(pub *mut c_void);

impl Arguments {
    #[inline(always)]
    pub fn get<const INDEX: usize>(self) -> u64 {
        let value;
        // SAFETY: the verifier checks the index against the hook's prototype. It wants a constant
        // offset in the load itself, which only assembly guarantees.
        unsafe {
            asm!("{} = *(u64 *)({} + {})", out(reg) value, in(reg) self.0, const 8 * INDEX,
                 options(nostack, readonly));
        }
        value
    }

    /// In a kprobe: the probed function returns [`REFUSE`] without running.
    #[inline(always)]
    pub fn refuse_function(self) {
        // SAFETY: the context of a kprobe is the registers that the helper takes.
        unsafe { bpf_override_return(self.0.cast(), REFUSE as u64) };
    }
}

/// Calls `step` with 0, 1, … until it returns false, at most `limit` times. Gives whether `step`
/// ended the loop before its last round.
///
/// State that changes belongs in a map, where the verifier does not follow it from step to step.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> bool>(limit: u32, mut step: F) -> bool {
    extern "C" fn callback<F: FnMut(u32) -> bool>(index: u32, step: *mut F) -> u64 {
        // SAFETY: this is the closure below, which outlives the loop.
        let go_on = unsafe { (*step)(index) };
        super::memory::opaque(u64::from(!go_on)) & 1
    }
    let callback = callback::<F> as *mut c_void;
    let step = (&raw mut step).cast();
    // SAFETY: the callback has the signature that the helper calls, and `step` is on the stack.
    unsafe { bpf_loop(limit, callback, step, 0) < i64::from(limit) }
}
