//! The current process.

use aya_ebpf::helpers::generated as helpers;
use sxn_common::layout::Field;
use sxn_common::{NO_USER, calls};

use super::code::Vdso;
use super::fs::{Dentry, File, Inode, Mount, Place, Walk};
use super::memory::{has, has_prefix, offset, probe, read};

pub const CLONE_THREAD: u64 = 0x1_0000;
const SIGCONT: u32 = 18;
const OPEN_TREE: u64 = 428;
const OPEN_TREE_ATTR: u64 = 467;
const OPEN_TREE_CLONE: u64 = 1;
const EXITING: u32 = 0x4;
const KERNEL_THREAD: u32 = 0x20_0000;

structure! {
    Task {
        /// Null unless some BPF program keeps storage for the task.
        storage: TaskStorage as u64,
        walk: TaskWalk => Walk,
        leader: TaskLeader => Task,
        parent: TaskParent => Task,
        /// What the task acts with; `access()`, overlayfs and io_uring replace it for a while.
        acting: TaskCred => Credentials,
        own: TaskRealCred => Credentials,
        pid: TaskTgid as u32,
        tid: TaskTid as u32,
        flags: TaskFlags as u32,
        start_time: TaskStart as u64,
        memory: TaskMemory => Memory,
        files: TaskFiles => Files,
        pids: TaskPid => Pids,
        cgroups: TaskCgroups => Cgroups,
        status: TaskStatus as u32,
        root: TaskRoot => Root,
        /// Zero unless it has a tracer.
        traced: TaskTraced as u32,
        exit_state: TaskExitState as u32,
        tracer: TaskTracer => Task,
        handlers: TaskHandlers as u64,
        blocked_signals: TaskBlocked as u64,
        /// Its latest seccomp filter, or null.
        filter: TaskFilter as u64,
    }
}

distrustable!(Task: TaskType);

structure! {
    /// An `fs_struct`.
    Root {
        mount: RootMount => Mount,
        dentry: RootDentry => Dentry,
        working_mount: WorkingMount => Mount,
        working_dentry: WorkingDentry => Dentry,
    }
}

structure! {
    Credentials {
        uid: CredUid as u32,
        saved_uid: CredSavedUid as u32,
        effective_uid: CredEffectiveUid as u32,
        fs_uid: CredFsUid as u32,
        gid: CredGid as u32,
        saved_gid: CredSavedGid as u32,
        fs_gid: CredFsGid as u32,
        namespace: CredNamespace => UserNamespace,
    }
}

structure! {
    UserNamespace {
        level: NamespaceLevel as u32,
        owner: NamespaceOwner as u32,
    }
}

structure! {
    Memory {
        program: MemoryProgram => File,
        /// The root of their tree.
        areas: MemoryAreas as u64,
        arguments_start: MemoryArgumentsStart as u64,
        arguments_end: MemoryArgumentsEnd as u64,
        vdso: MemoryVdso as u64,
        vdso_image: MemoryVdsoImage => Vdso,
    }
}

structure! {
    Files {
        table: FilesTable => FileTable,
        /// Every descriptor below this is taken.
        next: FilesNext as u32,
    }
}

structure! {
    FileTable {
        size: TableSize as u32,
        slots: TableFiles as u64,
    }
}

structure! {
    Pids {
        level: PidLevel as u32,
    }
}

structure! {
    Cgroups {
        unified: CgroupsUnified => Cgroup,
    }
}

structure! {
    Cgroup {
        node: CgroupNode => Node,
    }
}

structure! {
    /// A `kernfs_node`.
    Node {
        parent: NodeParent => Node,
        name_address: NodeName as u64,
    }
}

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

structure! {
    /// A `k_sigaction`.
    Handler {
        /// Zero and one are the default action and none.
        address: HandlerAddress as u64,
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

impl Task {
    /// For code that runs only after a finding.
    #[inline(always)]
    pub fn current_untyped() -> Self {
        // SAFETY: takes no arguments.
        Self(unsafe { helpers::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn login_uid(self) -> u32 {
        if has(Field::TaskLoginUid) {
            read::<_, false>(self.0, Field::TaskLoginUid)
        } else {
            NO_USER
        }
    }

    #[inline(always)]
    pub fn working_directory(self) -> Place {
        let root = self.root();
        Place { dentry: root.working_dentry(), mount: root.working_mount() }
    }

    /// Whether it still runs the program that it was forked from.
    #[inline(always)]
    pub fn is_mere_fork(self) -> bool {
        const FORKED_WITHOUT_EXEC: u32 = 0x40;
        self.flags() & FORKED_WITHOUT_EXEC != 0
    }

    /// Whether the name of its command starts with `text`, of which eight bytes count.
    #[inline(always)]
    pub fn is_named(self, text: &[u8]) -> bool {
        has_prefix(self.0 + offset(Field::TaskName), text)
    }

    /// The host's pid of its session's leader.
    #[inline(always)]
    pub fn session(self) -> u32 {
        const PIDTYPE_SID: u64 = 3;
        let signals = read::<u64, false>(self.0, Field::TaskSignals);
        let pids = probe::<u64>(signals + offset(Field::SignalsPids) + 8 * PIDTYPE_SID);
        read::<_, false>(pids, Field::PidNumbers)
    }

    /// The inode number of the task's PID namespace, or zero for the host's. A sandbox's view
    /// counts as the host, whose users and paths it has.
    #[inline(always)]
    pub fn container(self) -> u32 {
        let pids = self.pids();
        let level = u64::from(pids.level());
        if level == 0 {
            return 0;
        }
        // Each level is a pid, padding, and the namespace's address.
        let namespace = probe(pids.0 + offset(Field::PidNumbers) + 16 * level + 8);
        if level == 1 && Self(read::<_, false>(namespace, Field::PidNamespaceInit)).is_reaper() {
            return 0;
        }
        read::<_, false>(namespace, Field::PidNamespaceInode)
    }
}

impl Task<true> {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: takes no arguments.
        Self(unsafe { helpers::bpf_get_current_task_btf() } as u64)
    }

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

    /// False for the kernel's own threads, and for one that is on its way out.
    #[inline(always)]
    pub fn makes_calls(self) -> bool {
        self.flags() & (EXITING | KERNEL_THREAD) == 0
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

    #[inline(always)]
    pub fn file(self, descriptor: u32) -> File {
        let table = self.distrusted().files().table();
        File(if descriptor < table.size() {
            probe(table.pointer(table.slots()) + 8 * u64::from(descriptor))
        } else {
            0
        })
    }
}

/// Of the current task's cgroup in the unified hierarchy. No two cgroups ever have the same.
#[inline(always)]
pub fn cgroup_id() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_get_current_cgroup_id() }
}

/// Fails for init, which the kernel protects.
#[inline(always)]
pub fn kill_current() -> bool {
    // SAFETY: takes only a number.
    unsafe { helpers::bpf_send_signal(9) == 0 }
}

/// What a hook returns to have its call made again, after [`prepare_restart`]: `ERESTARTNOINTR`.
pub const RESTART: u32 = 513;

/// The kernel restarts a call only on its way to deliver a signal. SIGSTOP sends it that way, and
/// SIGCONT takes the SIGSTOP back. Fails for init, the kernel's threads and one that is exiting.
#[inline(always)]
pub fn prepare_restart() -> bool {
    const SIGSTOP: u32 = 19;
    // SAFETY: takes only a number.
    let send = |signal| unsafe { helpers::bpf_send_signal_thread(signal) == 0 };
    // Where preemption is off, each CPU has room for one signal until its next interrupt.
    send(SIGSTOP) && super::program::repeat(1 << 20, |_| !send(SIGCONT))
}

impl Task {
    /// The one in whose directory of `/proc` a file lies.
    #[inline(always)]
    pub fn of_proc(inode: Inode) -> Self {
        let pid = read::<u64, false>(inode.0 - offset(Field::ProcPublic), Field::ProcPid);
        Self(read::<u64, false>(pid, Field::PidTasks).wrapping_sub(offset(Field::TaskPidLinks)))
    }

    #[inline(always)]
    pub fn handles(self, signal: u32) -> bool {
        const ACTION_BYTES: u64 = 32;
        let actions = self.handlers() + offset(Field::HandlersActions);
        Handler::<false>(actions + ACTION_BYTES * u64::from(signal - 1)).address() > 1
    }

    /// Whether the signal with which [`prepare_restart`] ends would run a handler.
    #[inline(always)]
    pub fn handles_restart(self) -> bool {
        self.handles(SIGCONT)
    }

    /// Whether it is init, or has no way back to a program.
    #[inline(always)]
    pub fn is_unstoppable(self) -> bool {
        self.pid() == 1 || self.flags() & (EXITING | KERNEL_THREAD) != 0
    }
}

impl Task<true> {
    /// Whether it is running requests of io_uring, which passes a hook's result on as it is.
    #[inline(always)]
    pub fn in_io_uring(self) -> bool {
        const IO_WORKER: u32 = 0x10;
        const IO_URING_ENTER: u64 = 426;
        self.flags() & IO_WORKER != 0 || self.registers().call() == IO_URING_ENTER
    }

    #[inline(always)]
    pub fn is_dumping_core(self) -> bool {
        self.flags() & 0x200 != 0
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

/// Nanoseconds of `CLOCK_BOOTTIME`.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_boot_ns() }
}

/// Nanoseconds of `CLOCK_MONOTONIC`, which is cheaper to read.
#[inline(always)]
pub fn monotonic() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

setting! {
    pub static TICKS_PER_SECOND: u64;
}

/// Jiffies, which cost one load.
#[inline(always)]
pub fn ticks() -> u32 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_jiffies64() as u32 }
}
