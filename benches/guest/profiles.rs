//! What recording and call profiles cost, beyond the race rules.

use anyhow::Result;

use crate::machine::{Confinement, added, measure, sh};

const TOOLS: &str = "/bin/gzip /bin/tar /usr/bin/gcc /usr/bin/as /usr/bin/ld \
                     $(gcc -print-prog-name=cc1) $(gcc -print-prog-name=collect2)";

pub fn hold(programs: &str) -> Result<()> {
    sh(&format!(
        "for program in {programs}; do
             case $program in */ld) plugin=--library=$(gcc -print-file-name=liblto_plugin.so);; *) plugin=;; esac
             sxnctl profile analyze $program $plugin -o /etc/sxn/policy.d/${{program##*/}}.toml
         done > /dev/null 2>&1; sxnctl policy reload > /dev/null"
    ))
}

fn rows(title: &str, before: &[(String, f64)], after: &[(String, f64)]) {
    for ((name, before), (_, after)) in before.iter().zip(after) {
        println!("| {name}, {title} | {before:.0} | {} |", added(*before, *after));
    }
}

pub fn run() -> Result<()> {
    println!("\n| | Race rules only | Added |\n| --- | --: | --: |");
    let plain = |part| measure(&[part], Confinement::None);
    let calls = plain("checks")?;
    let tools = plain("tools")?;
    for (title, runner) in
        [("recorded", "sxnctl record -o /dev/null --"), ("under strace", "strace -o /dev/null")]
    {
        rows(title, &calls, &measure(&["checks"], Confinement::Under(runner))?);
    }
    hold(TOOLS)?;
    rows("beside a profile", &calls, &plain("checks")?);
    rows("under profiles", &tools, &plain("tools")?);
    hold("/usr/bin/guest-bench")?;
    rows("checked", &calls, &plain("checks")?);

    sh("rm /etc/sxn/policy.d/guest-bench.toml
        echo 'scope.programs = [\"/none\"]\ncalls.arguments.openat.path = \"/none\"' > /etc/sxn/policy.d/paths.toml
        sxnctl policy reload > /dev/null")?;
    rows("beside a profile with patterns", &calls, &plain("checks")?);
    // No figure counts if a profile has been in the way. The kernel takes a while to detach.
    sh(
        "[ -z \"$(sxnctl tail --no-follow --kind calls)\" ]; rm /etc/sxn/policy.d/*; sxnctl policy reload > /dev/null; sleep 120",
    )?;
    rows("after the last profile", &calls, &plain("checks")?);
    Ok(())
}
