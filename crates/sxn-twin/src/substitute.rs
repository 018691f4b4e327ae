//! Points a process's descriptor at a copy of a shadow.

use std::fs::{FileTimes, Permissions};
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::libc;
use rustix::fs::{SealFlags, fcntl_add_seals};

use crate::end::Outcome;
use crate::tracee::Tracee;

/// The copy has the file's position, mode and times. It is sealed, so that no write seems to
/// succeed.
pub async fn descriptor(process: &mut Tracee, number: u64, shadow: &[u8]) -> Outcome {
    let mut real = process.descriptor(number)?;
    let position = real.stream_position()?;
    let about = real.metadata()?;
    let ends_at_exec = process.make(libc::SYS_fcntl, &[number, libc::F_GETFD as u64]).await? != 0;
    let flags = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING).into();
    let spare = process.make(libc::SYS_memfd_create, &[process.name_address(), flags]).await?;
    let fill = || -> Outcome {
        let mut copy = process.descriptor(spare)?;
        copy.write_all(shadow)?;
        copy.seek(SeekFrom::Start(position))?;
        copy.set_permissions(Permissions::from_mode(about.mode() & 0o666))?;
        copy.set_times(FileTimes::new().set_modified(about.modified()?))?;
        Ok(fcntl_add_seals(&copy, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?)
    };
    let flags = if ends_at_exec { libc::O_CLOEXEC as u64 } else { 0 };
    let moved = match fill() {
        Ok(()) => process.make(libc::SYS_dup3, &[spare, number, flags]).await.map(drop),
        failure => failure,
    };
    process.make(libc::SYS_close, &[spare]).await.and(moved)
}
