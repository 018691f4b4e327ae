use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use sxn_host::options::DaemonOptions;

use crate::Cli;
use crate::context::Exit;

#[derive(clap::Args)]
pub struct Arguments {
    directory: PathBuf,
}

pub fn run(Arguments { directory }: Arguments) -> Result<Exit> {
    fs::create_dir_all(&directory)?;
    for command in [Cli::command(), DaemonOptions::command()] {
        clap_mangen::generate_to(command, &directory)?;
    }
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "sxnctl", &directory)?;
    }
    Ok(Exit::Success)
}
