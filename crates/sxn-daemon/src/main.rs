use std::process::ExitCode;

use clap::Parser;
use sxn_api::varlink::{ErrorKind, Refusal};
use sxn_daemon::{Options, logging, serve};

fn main() -> ExitCode {
    let options = Options::parse();
    let log = logging::start();
    let result = serve(options);
    log.finish();
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("sxnd: {error:#}");
    match error.downcast_ref() {
        Some(Refusal { kind: ErrorKind::InvalidPolicy, .. }) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}
