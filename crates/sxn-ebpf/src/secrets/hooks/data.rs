//! Reads, writes and mappings.

use sxn_common::secrets::{Mark, Object, Operation, Rule};

use super::processes;
use crate::kernel::fs::{
    BLOCK_DEVICE, CHARACTER_DEVICE, Core, FIFO, FILE_TYPE, File, MAP_SHARED, REGULAR, SOCKET, flag,
    may,
};
use crate::kernel::magic;
use crate::kernel::memory::{exchange_32, probe};
use crate::kernel::net::{Socket, family};
use crate::kernel::program::{ALLOW, Arguments, PASS, has_backstop, or_else};
use crate::kernel::signals::kill_current;
use crate::kernel::task::Task;
use crate::secrets::marks::{key, may_be_labelled, own_taint, socket_key};
use crate::secrets::scratch::{self, Scratch};
use crate::secrets::views::{self, SENDFILE};
use crate::secrets::{copies, heirs, intake, losses, network, outflow, twins, waiting};

const SPLICE: u64 = 275;

/// Whether it is a process's `mem` in `/proc`.
#[inline(always)]
fn is_memory(file: File) -> bool {
    probe::<u32>(file.dentry().name_address()) == u32::from_le_bytes(*b"mem\0")
}

global! {
    /// As [`outflow::examine`], for any kind of file.
    fn examine_file(scratch: &mut Scratch; file: u64) -> u64 {
        let file = File::<false>(file);
        let inode = file.inode();
        let is_kernels = magic::is_kernels(inode.filesystem().magic());
        match inode.mode() & FILE_TYPE {
            SOCKET => return network::examine_socket(scratch, file.private(), 0),
            REGULAR if inode.is_procfs() && is_memory(file) => {
                scratch.take_up_other(Object::Process, Task::of_proc(inode).pid().into());
                scratch.add_finding(Rule::Route, Operation::Trace, scratch.mark.policies);
                return 0;
            }
            REGULAR if is_kernels => return 0,
            CHARACTER_DEVICE if inode.is_harmless_device() => return 0,
            REGULAR | FIFO | CHARACTER_DEVICE | BLOCK_DEVICE => {}
            _ => return 0,
        }
        scratch.take_up_file(file);
        outflow::examine(scratch)
    }
}

#[inline(always)]
pub fn write(file: File, mark: &Mark) -> u32 {
    scratch::with(|scratch| {
        scratch.mark = *mark;
        let policies = examine_file(scratch, file.0);
        outflow::conclude(scratch, policies)
    })
}

#[inline(always)]
pub fn read(file: File<true>, key: u64) -> u32 {
    let Some(label) = intake::notable(key) else { return PASS };
    scratch::with(|scratch| {
        scratch.take_up_file(file.untyped());
        intake::read(scratch, label.own, &label.derived)
    })
}

global! {
    /// The pipe that the current call fills from a file, for which it passes no hook; or zero.
    fn spliced_into(;) -> u64 {
        let task = Task::current();
        let registers = task.registers();
        let descriptor = match registers.call() {
            SENDFILE => registers.di(),
            SPLICE => registers.dx(),
            _ => return 0,
        };
        let file = task.file(descriptor as u32);
        if file.inode().mode() & FILE_TYPE == FIFO && !task.in_32_bit_call() { file.0 } else { 0 }
    }
}

/// A plain write to a socket is judged as a message.
#[inline(always)]
fn becomes_message() -> bool {
    const WRITE: u64 = 1;
    const WRITEV: u64 = 20;
    let task = Task::current();
    matches!(task.registers().call(), WRITE | WRITEV) && !task.in_32_bit_call()
}

/// The key of a file that is being read, unless it surely has no label.
#[inline(always)]
fn source_key(file: File<true>) -> Option<u64> {
    const READ: u64 = 0;
    const PREAD: u64 = 17;
    // The real file comes here too, but a call that copies has passed the hook for its write by
    // then.
    if views::is_overlaid(file.inode())
        && !matches!(Task::current().registers().call(), READ | PREAD)
    {
        return Some(views::real_key(file.untyped().0));
    }
    may_be_labelled(file.inode()).then(|| key(file.inode()))
}

#[inline(always)]
fn in_splice_call() -> bool {
    let task = Task::current();
    task.registers().call() == SPLICE && !task.in_32_bit_call()
}

/// The key of a file that is about to be read, if it has a label.
#[inline(always)]
fn begin_read(file: File<true>) -> Option<u64> {
    let kind = file.inode().mode() & FILE_TYPE;
    if has_backstop() && kind == SOCKET && in_splice_call() {
        splice_from(file.untyped());
    }
    if kind == FIFO {
        waiting::begin(|| key(file.inode()));
        if copies::may_exist() {
            copies::read_copy(file.inode().untyped().0);
        }
    }
    let key = source_key(file).filter(|key| intake::is_labelled(*key))?;
    // It is tainted now, or does not read.
    waiting::end();
    Some(key)
}

#[inline(always)]
fn overwrite(file: File<true>) -> u32 {
    if !copies::may_exist() {
        return PASS;
    }
    copies::write_copy(file.untyped().0);
    if file.flags() & flag::APPEND != 0 || !losses::may_lose_label(file.inode()) {
        return PASS;
    }
    losses::judge(file.place(), false)
}

failing! {
    lsm_file_permission(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let inode = file.inode();
        let target = if arguments.get::<1>() & may::WRITE != 0 {
            if inode.mode() & FILE_TYPE == SOCKET && becomes_message() {
                return PASS;
            }
            if has_backstop() && in_splice_call() {
                splice_from(Task::current().file(Task::current().registers().di() as u32));
            }
            let error = or_else(intake::catch_up(), || overwrite(file));
            if error != PASS {
                return error;
            }
            file.untyped()
        } else if inode.is_procfs() {
            return if is_memory(file.untyped()) { processes::look_into(Task::of_proc(inode.untyped())) } else { PASS };
        } else if let Some(key) = begin_read(file) {
            heirs::catch_up();
            if Task::current().own().is_keepers() {
                return views::carry(key);
            }
            match read(file, key) {
                PASS => File(spliced_into()),
                error => return error,
            }
        } else {
            return PASS;
        };
        match twins::outgoing() {
            Some(taint) if !target.is_null() => write(target, &taint.mark),
            _ => PASS,
        }
    }
}

failing! {
    lsm_mmap_file(arguments) {
        let file = File::<true>(arguments.get::<0>());
        if file.is_null() || file.inode().mode() & FILE_TYPE != REGULAR {
            return PASS;
        }
        heirs::catch_up();
        let can_write = arguments.get::<3>() & MAP_SHARED != 0 && file.is_for_writing();
        let key = if views::is_overlaid(file.inode()) { views::real_key(file.untyped().0) } else { key(file.inode()) };
        or_else(read(file, key), || match can_write.then(own_taint).flatten() {
            Some(taint) => write(file.untyped(), &taint.mark),
            None => PASS,
        })
    }
}

program! {
    /// A core that goes to a handler. The open of one that goes to a file has been judged.
    fentry fentry_dump_emit(arguments) {
        let file = Core::<true>(arguments.get::<0>()).untyped().file();
        heirs::catch_up();
        if let Some(taint) = own_taint()
            && file.inode().mode() & FILE_TYPE != REGULAR
            && write(file, &taint.mark) != PASS
        {
            // The kernel writes no more of a core after this signal.
            kill_current();
        }
        ALLOW
    }
}

/// The process is about to take data from a file by `splice` or the like, for as long as it likes.
#[inline(always)]
fn splice_from(file: File) {
    let kind = file.inode().mode() & FILE_TYPE;
    let sock = Socket::<false>(file.private()).inner();
    let is_channel = kind == FIFO || kind == SOCKET && sock.family() == family::UNIX;
    let key = if kind == SOCKET { socket_key(sock) } else { key(file.inode()) };
    if !is_channel && intake::notable(key).is_none() {
        return;
    }
    scratch::with(|scratch| {
        if kind == SOCKET {
            network::take_up_socket(scratch, sock.0, 0);
        } else {
            scratch.take_up_file(file)
        }
        let uid = Task::current_untyped().own().uid();
        let Some(label) = outflow::label_of(scratch, uid) else { return outflow::unfollowed() };
        exchange_32(&mut label.is_spliced, is_channel.into());
        intake::has_read(scratch, label.own, &label.derived)
    });
}

program! { fentry fentry_get_pipe_info(arguments) { splice(arguments) } }
program! { fentry fentry_backup_get_pipe_info(arguments) { splice(arguments) } }

/// `splice`, `tee`, `vmsplice` and `sendfile` ask `get_pipe_info` of their files, the source first.
/// They read and write pipes past every LSM hook. Doing this twice changes nothing.
#[inline(always)]
fn splice(arguments: Arguments) -> i32 {
    let file = File::<true>(arguments.get::<0>());
    let kind = file.inode().mode() & FILE_TYPE;
    let is_sendfile = Task::current().registers().call() == SENDFILE;
    // `sendfile` asks only of its target.
    if arguments.get::<1>() as u8 == 0 || is_sendfile && kind != FIFO {
        return ALLOW;
    }
    heirs::catch_up();
    let file = file.untyped();
    if file.is_for_reading() && !is_sendfile {
        splice_from(file);
    }
    if kind == FIFO
        && file.is_for_writing()
        && let Some(taint) = twins::outgoing()
    {
        scratch::with(|scratch| {
            scratch.take_up_file(file);
            scratch.mark = taint.mark;
            outflow::has_written(scratch);
            PASS
        });
    }
    ALLOW
}
