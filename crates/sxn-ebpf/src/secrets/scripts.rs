//! Remembers which script a process runs, or else which has started it.

use sxn_common::limits::NAME_BYTES;

use crate::kernel::code::Launch;
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{address_of, assign, copy_bytes, probe};
use crate::kernel::task::Task;
use crate::kernel::text::{Bytes, Text};

map! {
    /// At the process's first thread.
    static SCRIPTS_V1: TaskStorage<Script>;
}

map! {
    /// The script of an exec that may yet fail.
    static NEXT_SCRIPTS: TaskStorage<NextScript>;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Script {
    /// Zero if its path is too long.
    length: u32,
    /// Whether the process is the script itself.
    pub is_running: u16,
    /// Its first line names `env`, which is about to become the interpreter.
    awaits_interpreter: u16,
    bytes: [u8; NAME_BYTES],
}

#[repr(C)]
struct NextScript {
    /// Empty unless the exec is of a script.
    path: Bytes,
    text: Text,
}

impl Script {
    #[inline(always)]
    pub fn path(&self) -> Bytes {
        Bytes { address: address_of(&self.bytes), length: self.length, cut: 0 }
    }
}

#[inline(always)]
pub fn own() -> Option<&'static mut Script> {
    let leader = Task::current().leader();
    if leader.storage() == 0 { None } else { SCRIPTS_V1.of(leader) }
}

#[inline(always)]
pub fn inherit(child: Task<true>) {
    if let Some(own) = own()
        && let Some(copy) = SCRIPTS_V1.make(child)
    {
        assign(copy, own);
    }
}

/// The kernel is about to run a file: the one that was asked for, and then each interpreter.
#[inline(always)]
pub fn expect(launch: Launch) {
    if launch.name() != launch.interpreter() {
        return;
    }
    let task = Task::current();
    if launch.start() != u16::from_le_bytes(*b"#!") {
        if let Some(next) = NEXT_SCRIPTS.of(task) {
            next.path.length = 0;
        }
    } else if let Some(next) = NEXT_SCRIPTS.make(task) {
        next.text.clear();
        let span = next.text.path(launch.file().place());
        next.path = next.text.bytes(span);
    }
}

/// The exec has come to pass.
#[inline(always)]
pub fn begin(launch: Launch) {
    let task = Task::current();
    if task.storage() == 0 {
        return;
    }
    let Some(next) = NEXT_SCRIPTS.of(task).filter(|next| next.path.length != 0) else {
        if let Some(script) = SCRIPTS_V1.of(task) {
            script.is_running = core::mem::take(&mut script.awaits_interpreter);
        }
        return;
    };
    let length = core::mem::take(&mut next.path.length);
    let Some(script) = SCRIPTS_V1.make(task) else { return };
    script.length = if length < NAME_BYTES as u32 { length } else { 0 };
    copy_bytes(&mut script.bytes, script.length, next.path.address);
    script.is_running = 1;
    let interpreter = probe::<u32>(launch.file().dentry().name_address());
    script.awaits_interpreter = (interpreter == u32::from_le_bytes(*b"env\0")).into();
}
