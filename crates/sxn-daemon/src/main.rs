use std::process::ExitCode;

use clap::Parser;
use sxn_daemon::{Options, errors, helpers, logging, serve};

fn main() -> ExitCode {
    let options = Options::parse();
    let result = match &options.helper {
        Some(helper) => helpers::run(helper, &options),
        None => {
            let log = logging::start();
            let result = serve(options);
            log.finish();
            result
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    logging::last_words(&format!("sxnd: {error:#}"));
    ExitCode::from(errors::exit_code(&error))
}
