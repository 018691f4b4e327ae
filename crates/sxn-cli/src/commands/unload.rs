use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use sxn_api::methods::{Changes, Unload};
use sxn_common::component::Component;
use sxn_host::pins;

use crate::context::{Context, Exit, require_root};

/// Those that the kernel has made while no daemon ran would go with its programs.
fn store_labels(context: &Context) -> Result<()> {
    if pins::count_links(Component::Secrets)? == 0 {
        return Ok(());
    }
    let mut sxnd = Command::new(std::env::current_exe()?.with_file_name("sxnd"));
    sxnd.arg("--run-dir").arg(&context.run_dir);
    if let Ok(state_dir) = context.run_dir.join(pins::STATE_LINK).read_link() {
        sxnd.arg("--state-dir").arg(state_dir);
    }
    let status = sxnd.arg("store-labels").status().context("cannot run sxnd")?;
    ensure!(status.success(), "`sxnd store-labels` has failed");
    Ok(())
}

pub fn run(context: &Context) -> Result<Exit> {
    require_root()?;
    let changes = match context.try_call(&Unload {})? {
        Some(changes) => changes,
        None => {
            // Nothing may keep root from unloading.
            let unstored = store_labels(context).err();
            let warning =
                unstored.map(|error| format!("the latest labels are not stored: {error:#}"));
            let change = if pins::unload(&context.run_dir)? {
                "sxn is unloaded: nothing is enforced until sxnd starts again"
            } else {
                "sxn was not loaded"
            };
            Changes { changes: vec![change.into()], warnings: warning.into_iter().collect() }
        }
    };
    context.show(&changes)
}
