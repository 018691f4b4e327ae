//! `sxnctl doctor`: what sxn needs from the machine, and the fix for each lack.

mod boot;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use sxn_api::text::printable;
use sxn_host::btf::Btf;
use sxn_host::checks::{self, Check, Level};

use super::status;
use crate::context::{Context, Exit};
use crate::output::{self, BAD, GOOD, NOTABLE};

/// A kernel's BTF has about a tenth of this.
const BTF_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Check another kernel, by a copy of its /sys/kernel/btf/vmlinux
    #[arg(long, value_name = "FILE")]
    btf: Option<PathBuf>,
    /// Show the boot loader's setting that sxn needs, and write it once you confirm
    #[arg(long, conflicts_with = "btf")]
    fix: bool,
}

fn daemon(context: &Context) -> Vec<Check> {
    match status::gather(context) {
        Err(error) => vec![Check::warning("sxnd", format!("{error:#}"), "run this as root")],
        Ok(status) if !status.running => {
            vec![Check::warning("sxnd", status::without_daemon(&status), "systemctl restart sxn")]
        }
        Ok(status) if status.problems.is_empty() => {
            vec![Check::ok("sxnd", format!("running in {} mode", status.mode))]
        }
        Ok(status) => {
            let fix = "correct this; a changed file takes effect at `sxnctl policy reload`";
            let fix_for = |problem: &str| {
                let is_the_kernels =
                    problem.contains("this kernel") || problem.contains("the kernel rejects");
                if is_the_kernels { checks::tested_kernel() } else { fix.into() }
            };
            status
                .problems
                .iter()
                .map(|problem| Check::failure("sxnd", problem, fix_for(problem)))
                .collect()
        }
    }
}

fn other_kernel(path: &Path) -> Result<Vec<Check>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(BTF_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= BTF_BYTES, "it has more than {} MiB", BTF_BYTES >> 20);
    Ok(checks::features(&Btf::parse(&bytes)?))
}

/// What needs attention, and one line for the rest.
fn show(checks: &[Check]) -> Result<()> {
    for Check { name, level, detail, fix } in checks {
        let (style, word) = match level {
            Level::Ok => continue,
            Level::Warning => (NOTABLE, "warning"),
            Level::Failure => (BAD, "FAILURE"),
        };
        say!("{style}{word:8}{style:#}{name}: {}", output::lines(detail));
        if let Some(fix) = fix {
            say!("        fix: {fix}");
        }
    }
    let passed: Vec<_> = checks.iter().filter(|check| check.level == Level::Ok).collect();
    let mut summary = format!("{} of {} checks passed", passed.len(), checks.len());
    for check in passed.iter().filter(|check| ["kernel", "sxnd"].contains(&check.name.as_str())) {
        summary += &format!("; {}: {}", check.name, output::lines(&check.detail));
    }
    if checks.iter().any(|check| check.level == Level::Failure) {
        say!("{summary}");
    } else {
        say!("{GOOD}ok      {GOOD:#}{summary}");
    }
    Ok(())
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<Exit> {
    ensure!(!(arguments.fix && context.json), "--fix asks a question, so it cannot print JSON");
    if arguments.fix
        && let Some(exit) = boot::offer_fix()?
    {
        return Ok(exit);
    }
    let checks = match &arguments.btf {
        Some(path) => other_kernel(path).with_context(|| {
            format!("cannot read {}", printable(path.as_os_str().as_encoded_bytes()))
        })?,
        None => [checks::kernel(), checks::sysctls(), daemon(context)].concat(),
    };
    let ok = checks.iter().all(|check| check.level != Level::Failure);
    if context.json {
        output::json(&json!({ "ok": ok, "checks": checks }))?;
    } else {
        show(&checks)?;
    }
    Ok(if ok { Exit::Success } else { Exit::NotEnforced })
}
