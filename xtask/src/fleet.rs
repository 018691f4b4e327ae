//! The programs that a fleet has around sxn, against which it is tested.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::cache;
use crate::setup::unpack;

const COLLECTOR: &str = "tests/collector";

pub fn check_alerts(sh: &Shell) -> Result<()> {
    // Installing it would start it on this machine.
    let directory =
        cache::entry(sh, "prometheus", |directory| unpack(sh, "prometheus", directory))?;
    let promtool = directory.join("usr/bin/promtool");
    cmd!(sh, "{promtool} check rules packaging/prometheus/sxn.rules.yml").run()?;
    Ok(cmd!(sh, "{promtool} test rules packaging/prometheus/tests.yml").run()?)
}

/// An OpenTelemetry Collector, built on first use.
pub fn collector(sh: &Shell) -> Result<PathBuf> {
    let _inside = sh.push_dir(COLLECTOR);
    let recipe = (sh.read_file("go.sum")?, sh.read_file("main.go")?);
    let directory = cache::entry(sh, &cache::keyed("collector", recipe), |directory| {
        let built = cmd!(sh, "go build -buildvcs=false -ldflags=-s -o {directory}/otelcol")
            .env("CGO_ENABLED", "0")
            .run();
        ensure!(
            built.is_ok(),
            "the Collector did not build; it needs the Go of {COLLECTOR}/go.mod"
        );
        Ok(())
    })?;
    Ok(directory.join("otelcol"))
}
