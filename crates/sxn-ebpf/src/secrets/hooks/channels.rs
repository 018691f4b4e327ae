//! Sockets, pipes and message queues.

use sxn_common::secrets::{Object, Operation, Rule};

use crate::kernel::fs::Transfer;
use crate::kernel::memory::number;
use crate::kernel::net::{Sock, Socket, family};
use crate::kernel::program::{ALLOW, Arguments, PASS, or_else};
use crate::secrets::marks::{drop_label, key, may_be_labelled, own_taint, socket_key};
use crate::secrets::{heirs, intake, network, outflow, scratch, twins, waiting};

failing! {
    lsm_socket_sendmsg(arguments) {
        or_else(intake::catch_up(), || {
            let Some(taint) = twins::outgoing() else { return PASS };
            scratch::with(|scratch| network::send(scratch, &taint.mark, number(arguments.get::<0>()), number(arguments.get::<1>())))
        })
    }
}

failing! {
    lsm_unix_may_send(arguments) {
        let Some(taint) = twins::outgoing() else { return PASS };
        let receiver = Socket::<true>(arguments.get::<1>()).untyped().inner();
        scratch::with(|scratch| {
            network::take_up_socket(scratch, receiver.0, receiver.owner());
            outflow::write(scratch, &taint.mark)
        })
    }
}

failing! {
    lsm_msg_queue_msgsnd(_arguments) {
        heirs::catch_up();
        let Some(taint) = own_taint() else { return PASS };
        scratch::with(|scratch| {
            scratch.take_up_other(Object::Name, 0);
            scratch.mark = taint.mark;
            scratch.add_finding(Rule::Route, Operation::Send, taint.mark.policies);
            scratch.judge()
        })
    }
}

#[inline(always)]
fn unix_socket(arguments: Arguments) -> Option<Sock> {
    let sock = Socket::<true>(arguments.get::<0>()).inner();
    (!sock.is_null() && sock.family() == family::UNIX).then(|| sock.untyped())
}

failing! {
    lsm_socket_recvmsg(arguments) {
        let Some(sock) = unix_socket(arguments) else { return PASS };
        heirs::catch_up();
        waiting::begin(|| socket_key(sock));
        let Some(label) = intake::notable(socket_key(sock)) else { return PASS };
        // It is tainted now, or does not read.
        waiting::end();
        scratch::with(|scratch| {
            network::take_up_socket(scratch, sock.0, 0);
            intake::read(scratch, 0, &label.derived)
        })
    }
}

/// The label can have come while it waited.
#[inline(always)]
fn has_received(arguments: Arguments) -> i32 {
    if let Some(sock) = unix_socket(arguments)
        && arguments.get::<4>() as i32 > 0
        && let Some(label) = intake::notable(socket_key(sock))
    {
        scratch::with(|scratch| {
            network::take_up_socket(scratch, sock.0, 0);
            intake::has_read(scratch, 0, &label.derived)
        });
    }
    waiting::end();
    ALLOW
}

program! { fexit fexit_unix_stream_recvmsg(arguments) { has_received(arguments) } }
program! { fexit fexit_unix_dgram_recvmsg(arguments) { has_received(arguments) } }
program! { fexit fexit_unix_seqpacket_recvmsg(arguments) { has_received(arguments) } }

#[inline(always)]
fn has_read_pipe(arguments: Arguments) -> i32 {
    let file = Transfer::<true>(arguments.get::<0>()).file();
    if arguments.get::<2>() as i64 > 0
        && may_be_labelled(file.inode())
        && let Some(label) = intake::notable(key(file.inode()))
    {
        scratch::with(|scratch| {
            scratch.take_up_file(file.untyped());
            intake::has_read(scratch, 0, &label.derived)
        });
    }
    waiting::end();
    ALLOW
}

program! { fexit fexit_pipe_read(arguments) { has_read_pipe(arguments) } }
program! { fexit fexit_anon_pipe_read(arguments) { has_read_pipe(arguments) } }
program! { fexit fexit_fifo_pipe_read(arguments) { has_read_pipe(arguments) } }

program! {
    lsm lsm_sk_free_security(arguments) {
        let sock = Sock::<true>(arguments.get::<0>());
        if sock.family() == family::UNIX {
            drop_label(socket_key(sock.untyped()));
        }
        ALLOW
    }
}
