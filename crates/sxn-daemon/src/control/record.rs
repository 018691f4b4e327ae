//! Keeps a recording going for as long as its client is there. The client reads the kernel's ring
//! itself, so no recording can slow the daemon down.

use anyhow::{Result, bail};
use sxn_api::methods::{Record, Recording};
use sxn_api::varlink::{ErrorKind, Refusal, Reply};
use sxn_common::limits::NAME_BYTES;

use super::parameters::invalid;
use super::{Connection, Server};
use crate::bpf;
use crate::protections::calls::recorder::{Recorder, Target};
use crate::stall::in_background;

/// Each adds to the cost of every call on the machine.
pub const RECORDINGS: usize = 8;

fn target(request: Record, client: u32) -> Result<Target, Refusal> {
    match (request.pid, request.unit) {
        (None, None) => Ok(Target::ChildrenOf(client)),
        (Some(pid), None) if pid == client || pid == std::process::id() => {
            Err(invalid("pid", "a recording cannot be of its own reader or of sxnd"))
        }
        (Some(pid), None) => Ok(Target::Process(pid)),
        (None, Some(unit)) if (1..NAME_BYTES).contains(&unit.len()) => Ok(Target::Unit(unit)),
        _ => {
            let rule = "a recording is of a pid, or of a unit whose name has at most 255 bytes";
            Err(invalid("unit", rule))
        }
    }
}

pub async fn stream(
    request: Record,
    connection: &mut Connection,
    server: &Server,
) -> Result<Recording> {
    let bytes = request.buffer_bytes;
    let target = target(request, connection.peer.pid)?;
    if !bytes.is_power_of_two() || !(1 << 12..=1 << 30).contains(&bytes) {
        bail!(invalid(
            "buffer_bytes",
            "a recording's buffer is a power of two, from 4 KiB to 1 GiB"
        ));
    }
    let Ok(_place) = server.recordings.try_acquire() else {
        bail!(
            ErrorKind::LimitReached.because(format!("{RECORDINGS} recordings are running already"))
        );
    };
    let fit = server.daemon.fit();
    let recorder = in_background(move || {
        let recorder = Recorder::start(&fit, &target, bytes);
        bpf::release_memory();
        recorder
    });
    let recorder = recorder.await?;
    connection.send(&Reply::new(recorder.maps, true)).await?;
    connection.interrupted().await;
    Ok(recorder.maps)
}
