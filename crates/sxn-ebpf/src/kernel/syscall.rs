//! The system call that a task is in.

use aya_ebpf::helpers::generated as helpers;
use sxn_common::calls;

use super::task::Task;

const OPEN_TREE: u64 = 428;
const OPEN_TREE_ATTR: u64 = 467;
const OPEN_TREE_CLONE: u64 = 1;

structure! {
    /// The registers with which the task entered the kernel.
    Registers {
        call: RegistersCall as u64,
        /// `-ENOSYS` until the call returns.
        result: RegistersResult as u64,
        di: RegistersDi as u64,
        si: RegistersSi as u64,
        bx: RegistersBx as u64,
        cx: RegistersCx as u64,
        dx: RegistersDx as u64,
        bp: RegistersBp as u64,
        sp: RegistersSp as u64,
        r8: RegistersR8 as u64,
        r9: RegistersR9 as u64,
        r10: RegistersR10 as u64,
        /// The address after the instruction that made the call.
        ip: RegistersIp as u64,
    }
}

impl Registers<true> {
    #[inline(always)]
    pub fn arguments(self, narrow: bool) -> [u64; 6] {
        if narrow {
            let low = |register: u64| register & u64::from(u32::MAX);
            [
                low(self.bx()),
                low(self.cx()),
                low(self.dx()),
                low(self.si()),
                low(self.di()),
                low(self.bp()),
            ]
        } else {
            [self.di(), self.si(), self.dx(), self.r10(), self.r8(), self.r9()]
        }
    }
}

impl Task<true> {
    #[inline(always)]
    pub fn registers(self) -> Registers<true> {
        // SAFETY: the task is typed.
        Registers(unsafe { helpers::bpf_task_pt_regs(self.0 as _) } as u64)
    }

    #[inline(always)]
    pub fn in_32_bit_call(self) -> bool {
        const TS_COMPAT: u32 = 2;
        self.status() & TS_COMPAT != 0
    }

    #[inline(always)]
    pub fn call_index(self, number: u32) -> u32 {
        calls::index::of(number, self.in_32_bit_call(), || self.registers().bx())
    }

    /// Stays the same throughout one system call, and tells it from other kinds of call.
    #[inline(always)]
    pub fn call_signature(self) -> u64 {
        let at = self.registers();
        (at.call() << 48) ^ at.di() ^ (at.si() << 8) ^ (at.bx() << 16) ^ (at.cx() << 24) | 1 << 63
    }

    #[inline(always)]
    pub fn first_argument(self) -> u64 {
        let at = self.registers();
        let compat = self.in_32_bit_call();
        let native = at.di();
        let narrow = at.bx();
        if compat { narrow } else { native }
    }

    #[inline(always)]
    pub fn third_argument(self) -> u64 {
        self.registers().dx()
    }

    /// False in a fault, while a signal is delivered, and on its way out.
    #[inline(always)]
    pub fn is_in_call(self) -> bool {
        const ENOSYS: i64 = -38;
        let at = self.registers();
        at.result() as i64 == ENOSYS && at.call() as i64 >= 0 && self.makes_calls()
    }

    #[inline(always)]
    pub fn in_mmap_call(self) -> bool {
        self.registers().call() == if self.in_32_bit_call() { 192 } else { 9 }
    }

    #[inline(always)]
    pub fn in_chdir_call(self) -> bool {
        let call = self.registers().call();
        if self.in_32_bit_call() { call == 12 || call == 133 } else { call == 80 || call == 81 }
    }

    #[inline(always)]
    pub fn in_readlink_call(self) -> bool {
        let call = self.registers().call();
        if self.in_32_bit_call() { call == 85 || call == 305 } else { call == 89 || call == 267 }
    }

    /// Whether it is in a `mount` whose first argument is a path to bind or to move.
    #[inline(always)]
    pub fn mounts_a_path(self) -> bool {
        const REMOUNT: u64 = 0x20;
        const BIND_OR_MOVE: u64 = 0x3000;
        let is_narrow = self.in_32_bit_call();
        if self.registers().call() != if is_narrow { 21 } else { 165 } {
            return false;
        }
        let flags = self.registers().arguments(is_narrow)[3];
        flags & BIND_OR_MOVE != 0 && flags & REMOUNT == 0
    }

    /// Whether it is in a call that makes a bind mount, for `move_mount` to attach.
    #[inline(always)]
    pub fn clones_mount(self) -> bool {
        let call = self.registers().call();
        (call == OPEN_TREE || call == OPEN_TREE_ATTR)
            && self.third_argument() & OPEN_TREE_CLONE != 0
    }

    /// Whether it is in one of the calls that change an existing mount's settings by its path.
    #[inline(always)]
    pub fn reconfigures_mount(self) -> bool {
        const FSPICK: u64 = 433;
        const MOUNT_SETATTR: u64 = 442;
        match self.registers().call() {
            FSPICK | MOUNT_SETATTR => true,
            OPEN_TREE_ATTR => {
                let arguments = self.registers().arguments(self.in_32_bit_call());
                arguments[2] & OPEN_TREE_CLONE == 0 && arguments[3] != 0
            }
            _ => false,
        }
    }

    /// The descriptor that the open under way is going to give. It is taken before the walk, and
    /// gets its file after it.
    #[inline(always)]
    pub fn reserved_descriptor(self) -> Option<u32> {
        let latest = self.distrusted().files().next().checked_sub(1)?;
        self.file(latest).is_null().then_some(latest)
    }

    #[inline(always)]
    pub fn in_unlink_call(self) -> bool {
        let call = self.registers().call();
        if self.in_32_bit_call() { call == 10 || call == 301 } else { call == 87 || call == 263 }
    }

    /// Whether it is running requests of io_uring, which passes a hook's result on as it is.
    #[inline(always)]
    pub fn in_io_uring(self) -> bool {
        const IO_WORKER: u32 = 0x10;
        const IO_URING_ENTER: u64 = 426;
        self.flags() & IO_WORKER != 0 || self.registers().call() == IO_URING_ENTER
    }

    /// Whether it is in a call that sends a signal to a group, or to all.
    #[inline(always)]
    pub fn signals_many(self) -> bool {
        const PIDFD_SEND_SIGNAL: u64 = 424;
        const PIDFD_SIGNAL_PROCESS_GROUP: u64 = 4;
        let at = self.registers();
        let is_narrow = self.in_32_bit_call();
        if at.call() == PIDFD_SEND_SIGNAL {
            return at.arguments(is_narrow)[3] & PIDFD_SIGNAL_PROCESS_GROUP != 0;
        }
        let kill = if is_narrow { 37 } else { 62 };
        at.call() == kill && self.first_argument() as i32 <= 0
    }
}
