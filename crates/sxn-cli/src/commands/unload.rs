use anyhow::Result;
use sxn_api::methods::{Changes, Unload};
use sxn_host::pins;

use crate::context::{Context, Exit, require_root};

pub fn run(context: &Context) -> Result<Exit> {
    require_root()?;
    let changes = match context.try_call(&Unload {})? {
        Some(changes) => changes,
        None => {
            let change = if pins::unload(&context.run_dir)? {
                "sxn is unloaded: nothing is enforced until sxnd starts again"
            } else {
                "sxn was not loaded"
            };
            Changes { changes: vec![change.into()], warnings: Vec::new() }
        }
    };
    context.show(&changes)
}
