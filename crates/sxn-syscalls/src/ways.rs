//! Every way into the kernel from an x86-64 process: the native calls and the 32-bit ones.

use std::sync::LazyLock;

use sxn_common::calls::index::{I386, IPC, SOCKETCALL, UNKNOWN, X32};

use crate::{Call, by_name, lines};

#[derive(Debug)]
pub struct Way {
    /// As `sxn_common::calls::index` numbers it.
    pub index: u32,
    pub name: &'static str,
    /// The kernel's function.
    pub entry: String,
    /// The x86-64 call that does the same.
    pub native: &'static Call,
}

/// What `socketcall` and `ipc` do, by their first argument.
const SOCKET_CALLS: &str = "- socket bind connect listen accept getsockname getpeername socketpair \
    sendto recvfrom sendto recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg \
    sendmmsg";
const IPC_CALLS: &str = "- semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl \
    - - - - - - shmat shmdt shmget shmctl";

static WAYS: LazyLock<Vec<Way>> = LazyLock::new(|| {
    let native = crate::all().iter().map(|call| Way {
        index: call.number,
        name: call.name,
        entry: format!("__x64_sys_{}", call.entry),
        native: call,
    });
    let narrow = lines(include_str!("i386.txt")).map(|line| {
        let words: Vec<_> = line.split(' ').collect();
        let number = words[0].parse::<u32>().expect("a call has a number");
        let name = words[1];
        let entry = words.get(2).map_or(format!("sys_{name}"), ToString::to_string);
        let native = by_name(words.get(3).unwrap_or(&name)).expect("a native call does the same");
        Way { index: I386 + number, name, entry: format!("__ia32_{entry}"), native }
    });
    let multiplexed = |first: u32, name, calls: &'static str| {
        (first..).zip(calls.split(' ')).filter_map(move |(index, native)| {
            let entry = format!("__ia32_compat_sys_{name}");
            Some(Way { index, name, entry, native: by_name(native)? })
        })
    };
    let sockets = multiplexed(SOCKETCALL, "socketcall", SOCKET_CALLS);
    native.chain(narrow).chain(sockets).chain(multiplexed(IPC, "ipc", IPC_CALLS)).collect()
});

/// In the order of their indexes.
pub fn all() -> &'static [Way] {
    &WAYS
}

pub fn by_index(index: u32) -> Option<&'static Way> {
    all().binary_search_by_key(&index, |way| way.index).ok().map(|position| &all()[position])
}

/// The name of the entry that `index` goes through.
pub fn abi(index: u32) -> &'static str {
    match index {
        X32 => "x32",
        ..I386 | UNKNOWN => "x86_64",
        _ => "i386",
    }
}

/// The call's name, or for an unknown one its `number` as strace writes it.
pub fn name(index: u32, number: u32) -> String {
    by_index(index).map_or_else(|| format!("syscall_{number:#x}"), |way| way.name.to_owned())
}

/// A call's arguments as C would spell them, pointers as numbers.
pub fn show_arguments(index: u32, values: &[u64; 6]) -> Vec<String> {
    match by_index(index) {
        Some(way) if index < I386 => {
            let typed = way.native.arguments.iter().zip(values);
            typed.map(|(argument, value)| argument.kind.show(*value)).collect()
        }
        _ => values.iter().map(|value| format!("{value:#x}")).collect(),
    }
}
