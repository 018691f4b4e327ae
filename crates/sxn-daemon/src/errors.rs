//! Tells the errors that may pass from those that another try would not cure.

use std::{fmt, io};

use nix::libc::{EAGAIN, EBUSY, EINTR, EMFILE, ENFILE, ENOMEM};
use sxn_api::varlink::{ErrorKind, Refusal};

/// `EX_TEMPFAIL`. The unit starts the daemon again after this one, and not after 1 or 2.
pub const TRY_AGAIN: u8 = 75;

/// Why the daemon cannot run on this machine as it is.
#[derive(Debug)]
pub struct Unfit(pub String);

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unfit {}

/// The system's number for the first cause that has one.
pub fn errno(error: &anyhow::Error) -> Option<i32> {
    error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
}

/// Whether the machine was short of something.
pub fn is_shortage(error: &anyhow::Error) -> bool {
    matches!(errno(error), Some(EAGAIN | EBUSY | EINTR | EMFILE | ENFILE | ENOMEM))
}

pub fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Refusal { kind: ErrorKind::InvalidPolicy, .. }) => 2,
        _ if error.is::<Unfit>() => 1,
        _ => TRY_AGAIN,
    }
}

#[cfg(test)]
mod tests {
    use aya::programs::ProgramError;
    use aya::sys::SyscallError;

    use super::*;

    fn failure_to_attach(number: i32) -> anyhow::Error {
        let io_error = io::Error::from_raw_os_error(number);
        ProgramError::from(SyscallError { call: "bpf_link_create", io_error }).into()
    }

    #[test]
    fn a_shortage_is_found_among_the_causes() {
        assert!(is_shortage(&failure_to_attach(EMFILE).context("cannot attach")));
        assert!(!is_shortage(&failure_to_attach(nix::libc::EINVAL)));
    }

    #[test]
    fn only_what_is_known_to_last_is_not_tried_again() {
        assert_eq!(exit_code(&Unfit("no BTF".into()).into()), 1);
        assert_eq!(exit_code(&ErrorKind::InvalidPolicy.because("a typo").into()), 2);
        assert_eq!(exit_code(&anyhow::anyhow!("anything else")), TRY_AGAIN);
    }
}
