//! Reads kernel memory at offsets that the daemon took from BTF.

use core::arch::asm;
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{
    bpf_probe_read_kernel, bpf_probe_read_user, bpf_probe_read_user_str,
};
use sxn_common::layout::{ABSENT, CONSTANT_PLACEHOLDER, Field, LOAD_PLACEHOLDER};

/// Declares a constant that the daemon sets at load. The verifier sees its value.
macro_rules! setting {
    ($(#[$meta:meta])* $vis:vis static $name:ident: $type:ty;) => {
        $(#[$meta])*
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        $vis static $name: aya_ebpf::Global<$type> = aya_ebpf::Global::new(0);
    };
}

/// `field` has to be a constant, since the daemon finds this by its value.
#[inline(always)]
pub fn offset(field: Field) -> u64 {
    opaque((CONSTANT_PLACEHOLDER + field as usize) as u64)
}

#[inline(always)]
pub fn has(field: Field) -> bool {
    offset(field) != u64::from(ABSENT)
}

/// Hides a value from the compiler, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: changes nothing. An empty block would give two source lines to one instruction,
    // which the kernel rejects.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// `value`, but at most `limit` in a way that the verifier sees.
#[inline(always)]
pub fn at_most(value: u32, limit: usize) -> usize {
    let mut value = u64::from(value);
    // SAFETY: only changes the output register.
    unsafe {
        asm!("if {0} <= {1} goto +1", "{0} = {1}", inout(reg) value, in(reg) limit,
             options(nomem, nostack));
    }
    if value as usize > limit {
        // SAFETY: the instructions above have just clamped it.
        unsafe { core::hint::unreachable_unchecked() }
    }
    value as usize
}

/// A pointer as a plain number, which may be compared, stored and passed to a `global!` function.
#[inline(always)]
pub fn number(mut pointer: u64) -> u64 {
    // SAFETY: two negations change nothing but the verifier's idea of the register.
    unsafe { asm!("{0} = -{0}", "{0} = -{0}", inout(reg) pointer, options(nomem, nostack, pure)) };
    pointer
}

#[inline(always)]
pub fn address_of<T>(place: &T) -> u64 {
    number(core::ptr::from_ref(place) as u64)
}

/// Integers, for which any bytes are valid.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for [u32; 3] {}

/// The value at any kernel address, or zero if it is not mapped.
#[inline(always)]
pub fn probe<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills the whole value, with zeros on a fault.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

/// Fills `to` from any kernel address, with zeros on a fault.
#[inline(always)]
pub fn copy<T: Plain>(to: &mut [T], address: u64) {
    // SAFETY: the helper writes exactly the slice.
    unsafe { bpf_probe_read_kernel(to.as_mut_ptr().cast(), size_of_val(to) as u32, address as _) };
}

/// Fills the first `bytes` of `to` from any kernel address.
#[inline(always)]
pub fn copy_bytes<T, const N: usize>(to: &mut [T; N], bytes: u32, address: u64)
where
    T: Plain,
{
    let bytes = at_most(bytes, size_of_val(to)) as u32;
    // SAFETY: the helper writes no more than the array.
    unsafe { bpf_probe_read_kernel(to.as_mut_ptr().cast(), bytes, address as _) };
}

/// Fills `to` from the current process's memory. Fails when a page is not resident.
#[inline(always)]
pub fn copy_from_user(to: &mut [u8], address: u64) -> bool {
    // SAFETY: the helper writes exactly the slice.
    unsafe { bpf_probe_read_user(to.as_mut_ptr().cast(), to.len() as u32, address as _) == 0 }
}

/// Copies a string of the current process's, or its start. Gives its length with the zero byte, or
/// a negative number when a page is not resident.
#[inline(always)]
pub fn string_from_user(to: &mut [u8], address: u64) -> i64 {
    // SAFETY: the helper writes no more than the slice.
    unsafe { bpf_probe_read_user_str(to.as_mut_ptr().cast(), to.len() as u32, address as _) }
}

/// A store that other CPUs see only after the ones before it. On x86 only the compiler would
/// reorder.
#[inline(always)]
pub fn publish(place: &mut u64, value: u64) {
    // SAFETY: a store to an aligned word.
    unsafe {
        asm!("*(u64 *)({} + 0) = {}", in(reg) core::ptr::from_mut(place), in(reg) value, options(nostack));
    }
}

/// Copies a value too large for inline code.
#[inline(always)]
pub fn assign<T: Copy>(to: &mut T, from: &T) {
    let to = core::ptr::from_mut(to);
    let from = core::ptr::from_ref(from);
    // SAFETY: both are whole values of a `Copy` type.
    unsafe { bpf_probe_read_kernel(to.cast(), size_of::<T>() as u32, from.cast()) };
}

/// A field of a structure. `TYPED` says that the verifier knows the pointer's type, which allows a
/// direct load: a tenth of the cost of a probe.
#[inline(always)]
pub fn read<T: Plain, const TYPED: bool>(pointer: u64, field: Field) -> T {
    read_at::<T, TYPED>(pointer, offset(field))
}

#[inline(always)]
pub fn read_at<T: Plain, const TYPED: bool>(pointer: u64, offset: u64) -> T {
    if TYPED {
        // SAFETY: the verifier checks the offset against BTF, and the JIT makes a fault read zero.
        unsafe { (pointer as *const u8).add(offset as usize).cast::<T>().read_volatile() }
    } else {
        probe(pointer + offset)
    }
}

/// For the readers of a `structure!`, whose field is a constant. A direct load is then one
/// instruction, into which the daemon writes the offset.
#[inline(always)]
pub fn member<T: TryFrom<u64> + Plain, const TYPED: bool, const FIELD: usize>(pointer: u64) -> T {
    if !TYPED {
        return probe(pointer + offset(Field::ALL[FIELD]));
    }
    let value: u64;
    macro_rules! load {
        ($instruction:literal) => {
            asm!($instruction, out(reg) value, in(reg) pointer, const LOAD_PLACEHOLDER + FIELD,
                 options(nostack, readonly))
        };
    }
    // SAFETY: the verifier checks the offset against BTF, and the JIT makes a fault read zero. A
    // load fills the rest of its register with zeros.
    unsafe {
        match size_of::<T>() {
            1 => load!("{} = *(u8 *)({} - {})"),
            2 => load!("{} = *(u16 *)({} - {})"),
            4 => load!("{} = *(u32 *)({} - {})"),
            _ => load!("{} = *(u64 *)({} - {})"),
        }
        T::try_from(value).unwrap_unchecked()
    }
}

/// The same pointer to a structure of the type `id`, as one that the verifier does not trust.
///
/// For each pointer that a program loads through a trusted one, Linux 6.2 and later search all of
/// their BTF, up to four times. That would be most of the cost of loading the programs. Through
/// the result a load costs about ten instructions more, and no helper takes it.
#[inline(always)]
pub fn distrust(pointer: u64, id: Field) -> u64 {
    const CAST: usize = CONSTANT_PLACEHOLDER + Field::Cast as usize;
    // SAFETY: a helper is called by its number. The daemon makes this one a call of
    // `bpf_rdonly_cast`, which has that signature.
    let cast = unsafe { core::mem::transmute::<usize, extern "C" fn(u64, u64) -> u64>(CAST) };
    cast(pointer, offset(id))
}

/// Gives structures the method `distrusted`.
macro_rules! distrustable {
    ($($name:ident: $id:ident),*) => {$(
        impl<const TYPED: bool> $name<TYPED> {
            /// For code that is in many programs, or runs seldom; see `memory::distrust`.
            #[inline(always)]
            pub fn distrusted(self) -> Self {
                let id = sxn_common::layout::Field::$id;
                if TYPED { Self($crate::kernel::memory::distrust(self.0, id)) } else { self }
            }
        }
    )*};
}

/// Declares a pointer to a kernel structure, typed or a plain number, and readers of its fields.
macro_rules! structure {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$field_meta:meta])* $reader:ident: $field:ident $(as $integer:ty)? $(=> $target:ident)?,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq)]
        #[repr(transparent)]
        pub struct $name<const TYPED: bool = false>(pub u64);

        #[allow(dead_code, reason = "not every structure is used in both forms")]
        impl<const TYPED: bool> $name<TYPED> {
            #[inline(always)]
            pub fn is_null(self) -> bool {
                self.0 == 0
            }

            #[inline(always)]
            pub fn untyped(self) -> $name {
                $name(if TYPED { $crate::kernel::memory::number(self.0) } else { self.0 })
            }

            /// The value of one of its fields that is a pointer, as a plain number.
            #[inline(always)]
            pub fn pointer(self, value: u64) -> u64 {
                if TYPED { $crate::kernel::memory::number(value) } else { value }
            }

            $($(#[$field_meta])*
            #[inline(always)]
            pub fn $reader(self) -> $($integer)? $($target<TYPED>)? {
                const FIELD: usize = sxn_common::layout::Field::$field as usize;
                $($target)? ($crate::kernel::memory::member::<_, TYPED, FIELD>(self.0))
            })*
        }
    };
}

#[inline(always)]
pub fn fetch_add(place: &mut u64, mut amount: u64) -> u64 {
    // SAFETY: an atomic operation on an aligned word.
    unsafe {
        asm!("{0} = atomic_fetch_add((u64 *)({1} + 0), {0})", inout(reg) amount,
             in(reg) core::ptr::from_mut(place), options(nostack));
    }
    amount
}

/// Stores `new` if `place` still holds `old`.
#[inline(always)]
pub fn compare_and_swap(place: &mut u64, old: u64, new: u64) -> bool {
    let found: u64;
    // SAFETY: an atomic operation on an aligned word.
    unsafe {
        asm!("r0 = cmpxchg_64({} + 0, r0, {})", in(reg) core::ptr::from_mut(place), in(reg) new,
             inout("r0") old => found, options(nostack));
    }
    found == old
}

/// Stores `value` before any later load, and gives what was there.
#[inline(always)]
pub fn exchange(place: &mut u64, mut value: u64) -> u64 {
    // SAFETY: an atomic operation on an aligned word.
    unsafe {
        asm!("{0} = xchg_64({1} + 0, {0})", inout(reg) value, in(reg) core::ptr::from_mut(place),
             options(nostack));
    }
    value
}

/// The same for half a word.
#[inline(always)]
pub fn exchange_32(place: &mut u32, value: u32) {
    // SAFETY: an atomic operation on an aligned half word.
    unsafe {
        asm!("w0 = xchg32_32({} + 0, w0)", in(reg) core::ptr::from_mut(place),
             inout("r0") u64::from(value) => _, options(nostack));
    }
}

/// Sets bits, and gives what was there.
#[inline(always)]
pub fn fetch_or(place: &mut u64, mut bits: u64) -> u64 {
    // SAFETY: an atomic operation on an aligned word.
    unsafe {
        asm!("{0} = atomic_fetch_or((u64 *)({1} + 0), {0})", inout(reg) bits,
             in(reg) core::ptr::from_mut(place), options(nostack));
    }
    bits
}

/// What another CPU may have stored since the last look.
#[inline(always)]
pub fn load(place: &u64) -> u64 {
    // SAFETY: a reference.
    unsafe { core::ptr::read_volatile(place) }
}

/// An error's number as a hook returns it. The verifier loses the range of what is merely negated.
#[inline(always)]
pub fn as_result(error: u32) -> i32 {
    let mut result = 0u64;
    // SAFETY: only changes the output register.
    unsafe {
        asm!("{} -= {}", inout(reg) result, in(reg) at_most(error, 4095), options(nomem, nostack));
    }
    result as i32
}

/// Whether the kernel's memory at `address` starts with `text`, of which eight bytes count.
#[inline(always)]
pub fn has_prefix(address: u64, text: &[u8]) -> bool {
    probe::<u64>(address).to_le_bytes().iter().zip(text).all(|(found, wanted)| found == wanted)
}
