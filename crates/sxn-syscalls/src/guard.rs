//! Which calls an LSM hook can stop.

use crate::Call;

/// When a call is sure to meet one of its hooks before it has any effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guarded {
    Always,
    /// When an argument's bits under `mask` are among `values`; if `negated`, when they are not.
    When {
        argument: usize,
        mask: u64,
        negated: bool,
        values: &'static [u64],
    },
    /// The hooks, if there are any, may stop it, but nothing in its registers says that they will.
    Never,
}

impl Call {
    /// The names of its LSM hooks, each with whether a kernel may lack it.
    pub fn hooks(&self) -> impl Iterator<Item = (&'static str, bool)> {
        self.hooks.split_whitespace().map(|hook| (hook.trim_end_matches('?'), hook.ends_with('?')))
    }

    pub fn guarded(&self) -> Guarded {
        const INT: u64 = u32::MAX as u64;
        const NAMESPACES: u64 = 0x7e02_0080;
        let when =
            |argument, mask, negated, values| Guarded::When { argument, mask, negated, values };
        match self.name {
            _ if self.hooks.is_empty() => Guarded::Never,
            "open" => when(1, libc::O_PATH as u64, false, &[0]),
            // The handle of a process or a namespace needs no capability.
            "openat" | "open_by_handle_at" => when(2, libc::O_PATH as u64, false, &[0]),
            // It may hold O_PATH in memory.
            "openat2" => Guarded::Never,
            // TRACEME, ATTACH and SEIZE. The rest act on a process that is attached already.
            "ptrace" => when(0, u64::MAX, false, &[0, 16, 0x4206]),
            // A process needs no permission for itself.
            "process_vm_readv" | "process_vm_writev" | "pidfd_getfd" => Guarded::Never,
            // The operations that look up a key or make one.
            "keyctl" => when(0, INT, false, &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 15, 17, 21]),
            "unshare" => when(0, NAMESPACES, true, &[0]),
            "prlimit64" => when(2, u64::MAX, true, &[0]),
            _ => Guarded::Always,
        }
    }
}
