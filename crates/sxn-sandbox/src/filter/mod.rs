//! Which calls run, which fail, and which go to the agent. It judges registers only.

#![allow(non_upper_case_globals)]

mod bpf;

use std::ops::RangeInclusive;

use libc::*;

use self::bpf::Action::{Allow, Delegate, Fail};
use self::bpf::{Action, Rule, Test, is, is_null, masked};
use crate::Engine;
use crate::agent::{Duties, FIRST_SLOT, Watch};

/// The calls about which somebody has decided. Any other fails as on a kernel that lacks it.
const REVIEWED: [RangeInclusive<c_long>; 2] = [0..=336, 424..=FCHROOT];
/// These reach other processes, the mounts or the kernel itself.
#[rustfmt::skip]
const FORBIDDEN: &[c_long] = &[
    SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_process_madvise, SYS_process_mrelease,
    SYS_pidfd_getfd, SYS_kcmp, SYS_migrate_pages, SYS_move_pages, SYS_perf_event_open, SYS_userfaultfd,
    SYS_setns, SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_open_tree, SYS_move_mount,
    SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_open_by_handle_at,
    SYS_fanotify_init, SYS_fanotify_mark, SYS_add_key, SYS_request_key, SYS_keyctl, SYS_bpf,
    SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_kexec_load, SYS_kexec_file_load,
    SYS_reboot, SYS_swapon, SYS_swapoff, SYS_acct, SYS_quotactl, SYS_quotactl_fd, SYS_syslog,
    SYS_iopl, SYS_ioperm, SYS_vhangup, SYS_uselib, SYS_modify_ldt, FCHROOT,
];
/// These keep their arguments where a filter cannot see them. Programs do without, as on an older
/// kernel.
const ABSENT: &[c_long] = &[
    SYS_clone3,
    SYS_io_uring_setup,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    STATMOUNT,
    LISTMOUNT,
    OPEN_TREE_ATTR,
    LISTNS,
];
/// The same where the agent performs calls on files, and has no use for them either.
const ABSENT_IF_DELEGATED: &[c_long] =
    &[SYS_openat2, SYS_name_to_handle_at, 463, 464, 465, 466, 468, 469];
const STATMOUNT: c_long = 457;
const LISTMOUNT: c_long = 458;
const OPEN_TREE_ATTR: c_long = 467;
const LISTNS: c_long = 470;
const FCHROOT: c_long = 472;
/// Without a namespace these are shared with the whole machine.
#[rustfmt::skip]
const IPC: &[c_long] = &[
    SYS_shmget, SYS_shmat, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgget,
    SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink,
];
const NAMESPACES: c_int = CLONE_NEWNS
    | CLONE_NEWCGROUP
    | CLONE_NEWUTS
    | CLONE_NEWIPC
    | CLONE_NEWUSER
    | CLONE_NEWPID
    | CLONE_NEWNET;
const F_SETOWN_EX: c_int = 15;
/// FIOSETOWN and SIOCSPGRP, which take the pid for SIGIO from memory.
const OWNER_IOCTLS: [c_int; 2] = [0x8901, 0x8902];

fn when(cases: impl IntoIterator<Item = (Vec<Test>, Action)>, otherwise: Action) -> Rule {
    Rule { cases: cases.into_iter().collect(), otherwise }
}

fn has(argument: u32, flag: c_int) -> Test {
    masked(argument, flag as u32, flag as u32)
}

fn ioctl(duties: &Duties) -> Rule {
    let refused = |test| (vec![test], Fail(EPERM));
    let mut cases =
        [TIOCSTI, TIOCLINUX, TIOCSETD].map(|request| refused(is(1, request as c_int))).to_vec();
    if duties.engine == Engine::Delegate {
        cases.extend(OWNER_IOCTLS.map(|request| refused(is(1, request))));
        // With no read-only mount in the way, a file's owner can change it through any descriptor.
        // So of the filesystems' requests only these stay, and those that pass nothing in.
        const FIEMAP: Ioctl = 0xc020_660b;
        cases.extend(
            [FICLONE, FICLONERANGE, FIEMAP].map(|request| (vec![is(1, request as c_int)], Allow)),
        );
        let kind = |kind: u8, mask: u32, direction: u32| {
            masked(1, mask << 30 | 0xff00, direction << 30 | u32::from(kind) << 8)
        };
        // The common ones and ext4's, inode versions, XFS, Btrfs and F2FS.
        for letter in [b'f', b'v', b'X', 0x94, 0xf5] {
            cases.extend([refused(kind(letter, 1, 1)), refused(kind(letter, 3, 0))]);
        }
        // Setting an encryption policy is numbered as if it read one.
        cases.push(refused(is(1, 0x800c_6613_u32 as c_int)));
    } else if duties.watch != Watch::Nothing {
        // `chattr +F` would make a directory in which a protected name has other spellings.
        cases.push(refused(is(1, FS_IOC_SETFLAGS as c_int)));
    }
    when(cases, Allow)
}

/// Options that send packets by way of other hosts, or change a socket's family.
fn setsockopt() -> Rule {
    let option = |level, name, action| (vec![is(1, level), is(2, name)], action);
    let refused = [IPV6_RTHDR, IPV6_2292RTHDR, IPV6_2292PKTOPTIONS, IPV6_ADDRFORM]
        .map(|name| option(SOL_IPV6, name, Fail(EPERM)));
    let others = [option(SOL_IP, IP_OPTIONS, Fail(EPERM)), option(SOL_IPV6, IPV6_V6ONLY, Delegate)];
    when(refused.into_iter().chain(others), Allow)
}

/// `at` is the argument that has the flags.
fn open(at: u32, duties: &Duties) -> Rule {
    // Such a descriptor cannot be handed over. It only shows a file's status, as `fstat` does.
    let mut cases = vec![(vec![has(at, O_PATH)], Allow)];
    if duties.watch == Watch::Changes {
        cases.push((vec![masked(at, (O_ACCMODE | O_CREAT | O_TRUNC) as u32, 0)], Allow));
    }
    when(cases, Delegate)
}

/// The agent gives the status of a shadow, which has one of a few descriptor numbers.
fn status(number: c_long, duties: &Duties) -> Rule {
    let mut cases = Vec::new();
    if duties.disguises {
        cases.push((vec![masked(0, !63, FIRST_SLOT as u32)], Delegate));
    }
    if number == SYS_fstat || duties.engine == Engine::View {
        return when(cases, Allow);
    }
    cases.push((vec![has(3, AT_EMPTY_PATH)], Allow));
    when(cases, Delegate)
}

fn rule(number: c_long, duties: &Duties, reaper: i32) -> Rule {
    let is_delegate = duties.engine == Engine::Delegate;
    let unless = |tests: Vec<Test>, otherwise| when([(tests, Allow)], otherwise);
    let is_handled = duties.handler(number).is_some();
    match number {
        _ if !REVIEWED.iter().any(|range| range.contains(&number)) => Fail(ENOSYS).into(),
        _ if FORBIDDEN.contains(&number) || is_delegate && IPC.contains(&number) => {
            Fail(EPERM).into()
        }
        _ if ABSENT.contains(&number) => Fail(ENOSYS).into(),
        _ if duties.watch != Watch::Nothing && ABSENT_IF_DELEGATED.contains(&number) => {
            Fail(ENOSYS).into()
        }
        SYS_clone => unless(vec![masked(0, NAMESPACES as u32, 0)], Fail(EPERM)),
        SYS_unshare => unless(vec![masked(0, (NAMESPACES | CLONE_NEWTIME) as u32, 0)], Fail(EPERM)),
        // A listener of its own could answer in the place of an agent that has died.
        SYS_seccomp => {
            unless(vec![masked(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as u32, 0)], Fail(EPERM))
        }
        SYS_ioctl => ioctl(duties),
        SYS_setsockopt => setsockopt(),
        SYS_socketpair => unless(vec![is(0, AF_UNIX)], Fail(EAFNOSUPPORT)),
        // The agent could no longer read its memory.
        SYS_prctl if is_delegate => {
            when([(vec![is(0, PR_SET_DUMPABLE), is(1, 0)], Fail(EPERM))], Allow)
        }
        // In the reaper's group, `kill(0)` would reach the reaper.
        SYS_setpgid if is_delegate => when([(vec![is(1, reaper)], Fail(EPERM))], Allow),
        _ if !is_handled => Allow.into(),
        SYS_socket if !duties.has_abstract => unless(vec![is(0, AF_UNIX)], Delegate),
        SYS_open => open(1, duties),
        SYS_openat => open(2, duties),
        SYS_fstat | SYS_newfstatat if !(is_delegate && duties.emulates_ids) => {
            status(number, duties)
        }
        SYS_statx if !duties.emulates_ids => unless(vec![has(2, AT_EMPTY_PATH)], Delegate),
        SYS_sendto | SYS_recvfrom => unless(is_null(4), Delegate),
        SYS_fcntl => when(
            [(vec![is(1, F_SETOWN)], Delegate), (vec![is(1, F_SETOWN_EX)], Fail(EPERM))],
            Allow,
        ),
        // Zero is the caller, or for `kill` its group, which lies in the sandbox's own session.
        SYS_kill
        | SYS_prlimit64
        | SYS_sched_setaffinity
        | SYS_sched_setparam
        | SYS_sched_setscheduler
        | SYS_sched_setattr => unless(vec![is(0, 0)], Delegate),
        _ => Delegate.into(),
    }
}

pub fn program(duties: &Duties, reaper: i32) -> Vec<sock_filter> {
    let [.., newest] = &REVIEWED;
    let rules = (0..=*newest.end()).map(|number| rule(number, duties, reaper));
    bpf::assemble(rules, Fail(ENOSYS))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn duties(engine: Engine) -> Duties {
        Duties {
            engine,
            watch: if engine == Engine::View { Watch::Nothing } else { Watch::Everything },
            disguises: false,
            has_loopback: false,
            accepts: false,
            resolves: false,
            emulates_ids: false,
            signals: false,
            remaps: false,
            has_abstract: false,
        }
    }

    #[test]
    fn a_call_that_nobody_has_reviewed_fails() {
        for number in [337, 423, FCHROOT + 1, 511] {
            assert_eq!(rule(number, &duties(Engine::View), 1), Fail(ENOSYS).into());
        }
        for number in REVIEWED.into_iter().flatten() {
            assert!(sxn_syscalls::by_number(number as u64).unwrap().is_named(), "{number}");
        }
    }

    #[test]
    fn the_delegate_engine_lets_no_path_through() {
        let duties = duties(Engine::Delegate);
        let takes_text =
            |call: &&sxn_syscalls::Call| call.arguments.iter().any(|one| one.kind.is_string());
        let calls = sxn_syscalls::all().iter().filter(takes_text);
        let passed: Vec<_> = calls
            .filter(|call| rule(call.number.into(), &duties, 1).otherwise == Allow)
            .map(|call| call.name)
            .collect();
        // The second one's text is an attribute's name, for a file that is open already.
        assert_eq!(passed, ["chdir", "fgetxattr"]);
    }

    #[test]
    fn the_numbered_calls_are_the_ones_meant() {
        let name = |number: &c_long| sxn_syscalls::by_number(*number as u64).unwrap().name;
        let names: Vec<_> = ABSENT[4..]
            .iter()
            .chain(&ABSENT_IF_DELEGATED[2..])
            .chain([&FCHROOT])
            .map(name)
            .collect();
        let meant = "statmount listmount open_tree_attr listns setxattrat getxattrat listxattrat removexattrat file_getattr file_setattr fchroot";
        assert_eq!(names.join(" "), meant);
    }
}
