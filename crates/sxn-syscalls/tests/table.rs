use proptest::prelude::*;
use sxn_common::calls::index;
use sxn_syscalls::{all, by_name, groups, ways};

#[test]
fn numbers_agree_with_the_c_library() {
    for (name, number) in [
        ("read", libc::SYS_read),
        ("execve", libc::SYS_execve),
        ("getppid", libc::SYS_getppid),
        ("openat", libc::SYS_openat),
        ("rseq", libc::SYS_rseq),
        ("clone3", libc::SYS_clone3),
        ("mseal", libc::SYS_mseal),
    ] {
        assert_eq!(i64::from(by_name(name).unwrap().number), number, "{name}");
    }
}

#[test]
fn the_table_is_well_formed() {
    assert!(ways::all().is_sorted_by(|one, next| one.index < next.index));
    for call in all() {
        let strings = call.arguments.iter().filter(|argument| argument.kind.is_string()).count();
        assert!(call.arguments.len() <= 6 && strings <= 2, "{call:?}");
        for (position, argument) in call.arguments.iter().enumerate() {
            assert_eq!(call.position(argument.name), Some(position), "{call:?}");
        }
    }
    use groups::*;
    let plain = [VDSO, KERNELS_OWN, RESTARTING, FINAL, AMBIENT, SENSITIVE, SET_IDS, IN_IO_URING];
    for name in plain.iter().chain(FAMILIES).copied().flatten() {
        assert!(by_name(name).is_some(), "{name}");
    }
}

#[test]
fn narrow_calls_stand_for_native_ones() {
    for (number, first, native) in
        [(39, 0, "mkdir"), (212, 0, "chown"), (102, 3, "connect"), (117, 0x1_0015, "shmat")]
    {
        let way = ways::by_index(index::of(number, true, || first)).unwrap();
        assert_eq!((way.native.name, ways::abi(way.index)), (native, "i386"));
    }
}

#[test]
fn values_are_spelled_as_in_c() {
    let shown = |name, values| ways::show_arguments(by_name(name).unwrap().number, &values);
    assert_eq!(
        shown("openat", [-100i64 as u64, 0, 0xdead_0008_0041, 0o644, 0, 0]),
        ["AT_FDCWD", "NULL", "O_WRONLY|O_CREAT|O_CLOEXEC", "0644"]
    );
    assert_eq!(shown("mprotect", [0x1000, 4096, 0, 0, 0, 0]), ["0x1000", "4096", "PROT_NONE"]);
}

proptest! {
    #[test]
    fn what_is_shown_reads_back(call in 0..all().len(), value: u64, shift in 0..64) {
        for kind in all()[call].arguments.iter().map(|argument| argument.kind) {
            let text = kind.show(value >> shift);
            let value = value >> shift & kind.mask();
            prop_assert_eq!(kind.read(&text).map(|read| read & kind.mask()), Ok(value), "{}", text);
        }
    }
}

#[test]
fn a_number_names_a_call_before_and_after_the_table_has_it() {
    let known = by_name("syscall_0x1d8").unwrap();
    let unknown = by_name("syscall_0x1f0").unwrap();
    assert_eq!((known.name, known.is_named()), ("fchroot", true));
    assert_eq!((unknown.number, unknown.is_named()), (496, false));
    assert_eq!(unknown.name, ways::name(496, 496));
    assert_eq!(by_name("syscall_0x200"), None);
}
