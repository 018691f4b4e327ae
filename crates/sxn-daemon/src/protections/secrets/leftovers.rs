//! Stores the labels that the kernel has made since the daemon stopped, before it forgets them.

use anyhow::Result;
use sxn_common::component::Component;
use sxn_common::secrets::Word;
use sxn_host::pins;
use tokio::task::LocalSet;

use super::state::LabelState;
use crate::Options;
use crate::bpf::Kernel;
use crate::bpf::object::{Fit, Object};

/// Fails while a daemon runs.
pub fn store(options: &Options) -> Result<()> {
    if pins::count_links(Component::Secrets)? == 0 {
        return Ok(());
    }
    let kernel = Kernel::open(Fit::read(&options.run_dir)?, &options.run_dir)?;
    let object = Object::new(Component::Secrets, &kernel.fit, kernel.seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let state = LabelState::new(&options.state_dir)?;
        state.borrow_mut().inputs()?;
        LabelState::attach(&state, &object, 0)?;
        let mut state = state.borrow_mut();
        if let Some(labels) = state.labels() {
            // The last daemon may have been killed with steps that it had taken, but not stored.
            labels.set_word(Word::LostSteps, 1)?;
        }
        state.store_all()
    })
}
