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
    folder: PathBuf,
}

pub fn run(Arguments { folder }: Arguments) -> Result<Exit> {
    fs::create_dir_all(&folder)?;
    for command in [Cli::command(), DaemonOptions::command()] {
        clap_mangen::generate_to(command, &folder)?;
    }
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "sxnctl", &folder)?;
    }
    Ok(Exit::Success)
}
