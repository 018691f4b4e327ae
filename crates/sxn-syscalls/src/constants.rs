//! The names of arguments' values.

/// The bits of `field` hold one of several values, and every other bit is a flag.
#[derive(Debug)]
pub struct Set {
    name: &'static str,
    field: u32,
    values: &'static [(&'static str, u32)],
}

const CHOICE: u32 = u32::MAX;
const FLAGS: u32 = 0;

/// A value is libc's unless it is given. Among flags, one that includes another comes first.
macro_rules! sets {
    ($($name:literal $field:tt: $($constant:ident $(= $value:literal)?)*;)+) => {
        static SETS: &[Set] = &[$(Set {
            name: $name,
            field: $field,
            values: &[$((stringify!($constant), sets!(@value $constant $($value)?))),*],
        }),+];
    };
    (@value $constant:ident) => { libc::$constant as u32 };
    (@value $constant:ident $value:literal) => { $value };
}

sets! {
    "choice" CHOICE: ;
    "bits" FLAGS: ;
    "dirfd" CHOICE: AT_FDCWD;
    "open" 3: O_RDONLY O_WRONLY O_RDWR O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC
        O_DSYNC O_ASYNC O_DIRECT O_LARGEFILE = 0x8000 O_TMPFILE O_NOFOLLOW O_NOATIME O_CLOEXEC O_PATH
        O_DIRECTORY;
    "descriptor" FLAGS: O_NONBLOCK O_CLOEXEC;
    "at" FLAGS: AT_SYMLINK_NOFOLLOW AT_REMOVEDIR AT_EACCESS AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT
        AT_EMPTY_PATH AT_RECURSIVE;
    "access" FLAGS: F_OK R_OK W_OK X_OK;
    "whence" CHOICE: SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE;
    "fcntl" CHOICE: F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW F_SETOWN
        F_GETOWN F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_SETLEASE F_GETLEASE F_NOTIFY F_DUPFD_CLOEXEC
        F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS;
    "ioctl" CHOICE: TCGETS TCSETS TCSETSW TCSETSF TIOCSCTTY TIOCGPGRP TIOCSPGRP TIOCSTI TIOCGWINSZ
        TIOCSWINSZ TIOCLINUX FIONREAD FIONBIO FIONCLEX FIOCLEX FIOASYNC FICLONE;
    "prot" FLAGS: PROT_NONE PROT_READ PROT_WRITE PROT_EXEC PROT_GROWSDOWN PROT_GROWSUP;
    "map" 0xf: MAP_SHARED MAP_PRIVATE MAP_SHARED_VALIDATE MAP_FIXED MAP_ANONYMOUS MAP_32BIT
        MAP_GROWSDOWN MAP_DENYWRITE MAP_LOCKED MAP_NORESERVE MAP_POPULATE MAP_STACK MAP_HUGETLB
        MAP_FIXED_NOREPLACE;
    "mremap" FLAGS: MREMAP_MAYMOVE MREMAP_FIXED MREMAP_DONTUNMAP;
    "advice" CHOICE: MADV_NORMAL MADV_RANDOM MADV_SEQUENTIAL MADV_WILLNEED MADV_DONTNEED MADV_FREE
        MADV_REMOVE MADV_DONTFORK MADV_DOFORK MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_DONTDUMP MADV_DODUMP
        MADV_WIPEONFORK;
    "signal" CHOICE: SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1
        SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN
        SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS;
    "mask" CHOICE: SIG_BLOCK SIG_UNBLOCK SIG_SETMASK;
    "domain" CHOICE: AF_UNSPEC AF_UNIX AF_INET AF_INET6 AF_KEY AF_NETLINK AF_PACKET AF_CAN AF_TIPC
        AF_BLUETOOTH AF_ALG AF_VSOCK AF_XDP;
    "socket" 0xf: SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_SEQPACKET SOCK_CLOEXEC SOCK_NONBLOCK;
    "level" CHOICE: SOL_IP SOL_SOCKET SOL_TCP SOL_UDP SOL_IPV6 SOL_NETLINK SOL_PACKET;
    "message" FLAGS: MSG_OOB MSG_PEEK MSG_DONTROUTE MSG_TRUNC MSG_DONTWAIT MSG_EOR MSG_WAITALL
        MSG_ERRQUEUE MSG_NOSIGNAL MSG_MORE MSG_FASTOPEN MSG_CMSG_CLOEXEC;
    "clone" 0x7f: SIGCHLD CLONE_VM CLONE_FS CLONE_FILES CLONE_SIGHAND CLONE_PIDFD CLONE_PTRACE
        CLONE_VFORK CLONE_PARENT CLONE_THREAD CLONE_NEWNS CLONE_SYSVSEM CLONE_SETTLS
        CLONE_PARENT_SETTID CLONE_CHILD_CLEARTID CLONE_UNTRACED CLONE_CHILD_SETTID CLONE_NEWCGROUP
        CLONE_NEWUTS CLONE_NEWIPC CLONE_NEWUSER CLONE_NEWPID CLONE_NEWNET CLONE_IO
        CLONE_NEWTIME = 0x80;
    "futex" 0x7f: FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP FUTEX_LOCK_PI
        FUTEX_UNLOCK_PI FUTEX_TRYLOCK_PI FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET FUTEX_PRIVATE_FLAG
        FUTEX_CLOCK_REALTIME;
    "clock" CHOICE: CLOCK_REALTIME CLOCK_MONOTONIC CLOCK_PROCESS_CPUTIME_ID CLOCK_THREAD_CPUTIME_ID
        CLOCK_MONOTONIC_RAW CLOCK_REALTIME_COARSE CLOCK_MONOTONIC_COARSE CLOCK_BOOTTIME;
    "resource" CHOICE: RLIMIT_CPU RLIMIT_FSIZE RLIMIT_DATA RLIMIT_STACK RLIMIT_CORE RLIMIT_RSS
        RLIMIT_NPROC RLIMIT_NOFILE RLIMIT_MEMLOCK RLIMIT_AS;
    "prctl" CHOICE: PR_SET_PDEATHSIG PR_GET_DUMPABLE PR_SET_DUMPABLE PR_SET_KEEPCAPS PR_SET_NAME
        PR_GET_NAME PR_GET_SECCOMP PR_SET_SECCOMP PR_CAPBSET_READ PR_CAPBSET_DROP PR_GET_SECUREBITS
        PR_SET_SECUREBITS PR_SET_MM PR_SET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS PR_GET_NO_NEW_PRIVS
        PR_CAP_AMBIENT;
    "ptrace" CHOICE: PTRACE_TRACEME PTRACE_PEEKTEXT PTRACE_PEEKDATA PTRACE_POKETEXT PTRACE_POKEDATA
        PTRACE_CONT PTRACE_KILL PTRACE_SINGLESTEP PTRACE_GETREGS PTRACE_SETREGS PTRACE_ATTACH
        PTRACE_DETACH PTRACE_SYSCALL PTRACE_SETOPTIONS PTRACE_SEIZE PTRACE_INTERRUPT;
    "mount" FLAGS: MS_RDONLY MS_NOSUID MS_NODEV MS_NOEXEC MS_REMOUNT MS_NOATIME MS_BIND MS_MOVE
        MS_REC MS_SILENT MS_UNBINDABLE MS_PRIVATE MS_SLAVE MS_SHARED MS_RELATIME;
}

pub fn set(name: &str) -> Option<&'static Set> {
    SETS.iter().find(|set| set.name == name)
}

impl Set {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.values.iter().map(|(name, _)| *name)
    }

    /// In any letter case.
    pub fn value(&self, name: &str) -> Option<u32> {
        let found = self.values.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, value)| *value)
    }

    pub fn show(&self, value: u32) -> String {
        let choice = value & self.field;
        let mut flags = value & !self.field;
        let mut words = Vec::new();
        match self.values.iter().find(|(_, known)| *known == choice) {
            Some((name, _)) if self.field != FLAGS || value == 0 => words.push(name.to_string()),
            _ if choice as i32 > 0xfff => words.push(format!("{choice:#x}")),
            _ if choice != 0 || value == 0 => words.push((choice as i32).to_string()),
            _ => {}
        }
        for (name, flag) in self.values.iter().filter(|(_, known)| known & !self.field != 0) {
            if flags & flag == *flag {
                words.push(name.to_string());
                flags &= !flag;
            }
        }
        words.extend((flags != 0).then(|| format!("{flags:#x}")));
        words.join("|")
    }
}
