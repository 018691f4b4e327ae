//! `sxnctl doctor --fix`: has the boot loader add `bpf` to the kernel's security modules.

use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use sxn_host::lsm::Modules;

use crate::context::{Exit, require_root};

const GRUB_SETTINGS: &str = "/etc/default/grub";
const DROP_INS: &str = "/etc/default/grub.d";
/// Drop-ins are read in the order of their names, and a cloud image's replaces the whole line.
const DROP_IN: &str = "/etc/default/grub.d/zz-sxn.cfg";

struct Fix {
    /// The text of [`DROP_IN`].
    drop_in: Option<String>,
    /// What puts the setting into the boot entries. Empty if no such program is installed.
    command: Vec<String>,
}

fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    directories
        .map(|directory| directory.join(name))
        .find(|file| file.is_absolute() && file.is_file())
}

/// The kernel obeys the last `lsm=`, and GRUB puts its second variable last, so that loses its own.
fn drop_in(argument: &str) -> String {
    format!(
        "# sxn's programs run only if bpf is among the kernel's security modules.\n\
         GRUB_CMDLINE_LINUX=\"$GRUB_CMDLINE_LINUX {argument}\"\n\
         GRUB_CMDLINE_LINUX_DEFAULT=$(printf %s \"$GRUB_CMDLINE_LINUX_DEFAULT\" | sed -E 's/(^| )lsm=[^ ]*//g')\n"
    )
}

impl Fix {
    fn choose(argument: &str) -> Result<Self> {
        let command = |name: &str, arguments: &[&str]| {
            let program = find_program(name)?.to_str()?.to_owned();
            Some([program].into_iter().chain(arguments.iter().map(|one| one.to_string())).collect())
        };
        if let Some(command) =
            command("grubby", &["--update-kernel=ALL", &format!("--args={argument}")])
        {
            return Ok(Self { drop_in: None, command });
        }
        let update = command("update-grub", &[]);
        let update = update.or_else(|| command("grub-mkconfig", &["-o", "/boot/grub/grub.cfg"]));
        if update.is_none() && !Path::new(GRUB_SETTINGS).exists() && !Path::new(DROP_INS).exists() {
            bail!(
                "this machine has neither GRUB nor grubby: add {argument} to the kernel's command line by hand"
            );
        }
        Ok(Self { drop_in: Some(drop_in(argument)), command: update.unwrap_or_default() })
    }

    fn show(&self) -> Result<()> {
        if let Some(text) = &self.drop_in {
            say!("Write {DROP_IN}:");
            for line in text.lines() {
                say!("    {line}");
            }
        }
        if !self.command.is_empty() {
            say!("Run:\n    {}", self.command.join(" "));
        }
        Ok(())
    }

    fn apply(&self) -> Result<()> {
        if let Some(text) = &self.drop_in {
            let written = fs::create_dir_all(DROP_INS).and_then(|()| fs::write(DROP_IN, text));
            written.with_context(|| format!("cannot write {DROP_IN}"))?;
        }
        let Some((program, arguments)) = self.command.split_first() else {
            say!("The setting is written. Have GRUB make its configuration anew, and reboot.");
            return Ok(());
        };
        let status = Command::new(program).args(arguments).status();
        let status = status.with_context(|| format!("cannot run {program}"))?;
        ensure!(
            status.success(),
            "{program} failed ({status}), so the boot entries may lack the setting"
        );
        say!("The setting is written. It takes effect at the next boot.");
        Ok(())
    }
}

fn is_confirmed() -> Result<bool> {
    write!(io::stderr(), "Do this? [y/N] ")?;
    let mut answer = Vec::new();
    io::stdin().lock().read_until(b'\n', &mut answer)?;
    Ok(matches!(&answer.trim_ascii().to_ascii_lowercase()[..], b"y" | b"yes"))
}

/// `None` if the kernel needs no such fix.
pub fn offer_fix() -> Result<Option<Exit>> {
    require_root()?;
    let modules = Modules::active()?;
    if modules.has("bpf") {
        say!("The boot loader needs no change: bpf is among the active security modules.");
        return Ok(None);
    }
    let fix = Fix::choose(&modules.argument_with_bpf())?;
    say!("bpf is not among the active security modules ({modules}). To add it:");
    fix.show()?;
    if !is_confirmed()? {
        say!("Nothing was changed.");
        return Ok(Some(Exit::NotEnforced));
    }
    fix.apply()?;
    Ok(Some(Exit::Success))
}
