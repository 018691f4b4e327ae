//! `sxn-survey DIRECTORY…`: what sxn lacks on each kernel, and what it does not know of. A
//! directory is laid out as `/sys/kernel/btf` is. `cargo xtask kernels` runs this.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result};
use sxn_common::component::Component;
use sxn_common::hooks::{self, Attachment, Hook};
use sxn_common::layout::{ABSENT, Field};
use sxn_host::btf::{Btf, Files};
use sxn_host::support::Support;
use sxn_syscalls::ways;

/// The LSM hooks and calls' functions that somebody has looked at, and that sxn has no use for.
fn unused() -> impl Iterator<Item = &'static str> {
    let lines = include_str!("unused.txt").lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace)
}

fn all_hooks() -> impl Iterator<Item = Hook> {
    Component::ALL.iter().flat_map(|component| component.hooks()).flat_map(Hook::alternatives)
}

fn unknown_hooks<'a>(btf: &Btf<'a>) -> BTreeSet<&'a str> {
    let attached =
        all_hooks().filter(|hook| hook.attachment == Attachment::Lsm).map(|hook| hook.target);
    let guards = sxn_syscalls::all().iter().flat_map(|call| call.hooks()).map(|(hook, _)| hook);
    let known: BTreeSet<_> = attached.chain(guards).chain(unused()).collect();
    btf.functions("bpf_lsm_").filter(|hook| !known.contains(hook)).collect()
}

/// A call with no arguments has only the second of these functions.
fn calls_of<'a>(btf: &Btf<'a>) -> BTreeSet<&'a str> {
    btf.functions("__x64_sys_").chain(btf.functions("__do_sys_")).collect()
}

fn unknown_calls<'a>(btf: &Btf<'a>) -> BTreeSet<&'a str> {
    let entries = ways::all().iter().filter_map(|way| Some(way.entry.split_once("sys_")?.1));
    let known: BTreeSet<_> = entries.chain(unused()).collect();
    calls_of(btf).into_iter().filter(|call| !known.contains(call)).collect()
}

/// The hooks on which the table counts to stop a call that this kernel has.
fn missing_guards(btf: &Btf) -> BTreeSet<String> {
    let calls = calls_of(btf);
    let mut missing = BTreeSet::new();
    for way in ways::all() {
        if !way.entry.strip_prefix("__x64_sys_").is_some_and(|entry| calls.contains(entry)) {
            continue;
        }
        for (hook, is_optional) in way.native.hooks() {
            if !is_optional && btf.check(&hooks::guard(hook)).is_err() {
                missing.insert(format!(
                    "this kernel has no LSM hook {hook}, so nothing stops {}",
                    way.name
                ));
            }
        }
    }
    missing
}

fn stand_ins(support: &Support) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for component in Component::ALL {
        for wanted in component.hooks() {
            if let Ok(Some(hook)) = support.resolve(*component, wanted)
                && hook.target != wanted.target
            {
                found.insert(format!("{} stands in for {}", hook.target, wanted.target));
            }
        }
    }
    found
}

/// Gives whether all is well.
fn survey(directory: &Path) -> Result<bool> {
    let files = Files {
        kernel: fs::read(directory.join("vmlinux"))?,
        overlayfs: fs::read(directory.join("overlay")).ok(),
    };
    let btf = files.parse()?;
    let support = Support::of(&btf, true);
    let gaps = Component::ALL.iter().flat_map(|component| support.gaps(*component));
    let mut findings: Vec<_> =
        gaps.map(|gap| gap.to_string()).chain(missing_guards(&btf)).collect();
    if files.overlayfs.is_some() && !support.knows_overlayfs() {
        findings.push("overlayfs has other fields, so transactions cannot run".into());
    }
    findings.extend(unknown_calls(&btf).iter().map(|call| format!("unknown system call: {call}")));
    findings.extend(unknown_hooks(&btf).iter().map(|hook| format!("unknown LSM hook: {hook}")));

    let verdict =
        if findings.is_empty() { "nothing is missing or unknown" } else { "needs attention" };
    println!("{}: {verdict}", directory.file_name().unwrap_or_default().display());
    for line in findings.iter().chain(&stand_ins(&support)) {
        println!("    {line}");
    }
    let absent = Field::ALL.iter().filter(|field| btf.offset(**field) == Some(ABSENT));
    let absent: Vec<_> = absent.map(|field| field.sources()[0]).collect();
    println!("    optional fields that are absent: {}", absent.join(" "));
    if files.overlayfs.is_none() {
        println!("    overlayfs was not checked, since its module is not to be had");
    }
    Ok(findings.is_empty())
}

fn main() -> Result<ExitCode> {
    let mut is_well = true;
    for directory in env::args_os().skip(1).map(PathBuf::from) {
        is_well &=
            survey(&directory).with_context(|| format!("cannot survey {}", directory.display()))?;
    }
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
