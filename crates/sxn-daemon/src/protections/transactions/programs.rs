//! The programs that isolate transactions. The first keeper attaches them, so the daemon never
//! waits for that, and the daemon detaches them once they have been idle for a while.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sxn_common::component::Component;
use sxn_common::hooks::TX;
use sxn_host::pins;
use sxn_tx::isolation::{MAPS, Programs};

use crate::bpf::object::Fit;
use crate::bpf::programs;

pub fn programs(run_dir: &Path) -> Programs {
    let run_dir = run_dir.to_owned();
    Programs {
        directory: pins::root().join(concat!("tx-", env!("SXN_HASH_tx"))),
        attach: Box::new(move |directory| attach(directory, &Fit::read(&run_dir)?)),
    }
}

fn attach(directory: &Path, fit: &Fit) -> Result<()> {
    let support = &fit.support;
    let hooks = support.choose(Component::Tx, TX)?;
    ensure!(
        support.knows_overlayfs(),
        "this kernel has no overlayfs, or does not describe it; that needs CONFIG_DEBUG_INFO_BTF_MODULES=y"
    );
    let mut ebpf = fit.load(Component::Tx, |_| ())?;
    fit.verifier()?.verify(&hooks, &mut ebpf)?;
    let links = directory.join(pins::TX_LINKS);
    fs::create_dir(&links)?;
    for hook in &hooks {
        programs::attach(hook, &mut ebpf)?.pin(links.join(programs::name(hook)))?;
    }
    for name in MAPS {
        ebpf.map(name).context("a map is missing")?.pin(directory.join(name))?;
    }
    Ok(())
}
