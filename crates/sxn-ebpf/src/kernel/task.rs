//! Tasks, and what they hold.

use aya_ebpf::helpers::generated as helpers;
use sxn_common::NO_USER;
use sxn_common::layout::Field;

use super::code::Vdso;
use super::fs::{Dentry, File, Inode, Mount, Place, Walk};
use super::memory::{has, has_prefix, offset, probe, read};

pub const CLONE_THREAD: u64 = 0x1_0000;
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

    /// The one in whose directory of `/proc` a file lies.
    #[inline(always)]
    pub fn of_proc(inode: Inode) -> Self {
        let pid = read::<u64, false>(inode.0 - offset(Field::ProcPublic), Field::ProcPid);
        Self(read::<u64, false>(pid, Field::PidTasks).wrapping_sub(offset(Field::TaskPidLinks)))
    }

    /// Whether it is init, or has no way back to a program.
    #[inline(always)]
    pub fn is_unstoppable(self) -> bool {
        self.pid() == 1 || self.flags() & (EXITING | KERNEL_THREAD) != 0
    }
}

impl Task<true> {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: takes no arguments.
        Self(unsafe { helpers::bpf_get_current_task_btf() } as u64)
    }

    /// False for the kernel's own threads, and for one that is on its way out.
    #[inline(always)]
    pub fn makes_calls(self) -> bool {
        self.flags() & (EXITING | KERNEL_THREAD) == 0
    }

    #[inline(always)]
    pub fn is_dumping_core(self) -> bool {
        const DUMPING_CORE: u32 = 0x200;
        self.flags() & DUMPING_CORE != 0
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
