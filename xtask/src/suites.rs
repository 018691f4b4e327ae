//! Runs the tests, and adds up their results.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::beside::beside;
use crate::guest::{Guest, quote};
use crate::kernel::{self, Kernel};
use crate::timing::timed;
use crate::{build, conformance, flawed, fleet, machine, setup, workstation};

/// Guests that run side by side.
const AT_ONCE: usize = 2;
/// The security modules of a kernel that leaves BPF out, as Ubuntu's does.
pub const WITHOUT_BPF: &str = "lsm=landlock,lockdown,yama,apparmor";
/// The longest come first, so that both guests stay busy until the end.
const SUITES: [&str; 16] = [
    "machine",
    "tx",
    "main",
    "workstation",
    "run",
    "calls",
    "backstop",
    "newest",
    "together",
    "secrets",
    "core",
    "twins",
    "sandbox",
    "upgrade",
    "no-ima",
    "no-lsm",
];
/// These spend much of their time in the verifier, which is four times as fast on Debian 13's kernel
/// as on the newest. So the quick run has them there.
const LOADS_MOST: [&str; 6] = ["machine", "calls", "together", "backstop", "no-ima", "no-lsm"];
/// `--full` runs these once more, with a thread for each CPU.
const IN_PARALLEL: [&str; 5] = ["tx", "main", "together", "calls", "secrets"];

#[derive(clap::Args, Default)]
pub struct Selection {
    /// Add the slow tests, and run every suite on every kernel
    #[arg(long)]
    pub full: bool,
    #[arg(long, help = kernel::HELP)]
    pub kernel: Vec<Kernel>,
    /// Emulate each CPU of a guest in a thread of its own, with Debian 13's QEMU
    #[arg(long)]
    pub parallel: bool,
    /// Run only this suite; see docs/development.md
    #[arg(long, value_parser = SUITES)]
    pub suite: Vec<String>,
    /// Leave out the tests whose names contain this
    #[arg(long, value_name = "TEXT")]
    pub skip: Vec<String>,
    /// Run only the tests whose names contain this
    pub filter: Option<String>,
}

#[derive(Default)]
pub struct Results {
    passed: u64,
    failed: u64,
    errors: Vec<String>,
}

/// One boot, or several of one machine. It gives each line of output to its argument.
pub type Job = Box<dyn FnOnce(&mut dyn FnMut(&str)) -> Result<()> + Send>;

impl Results {
    /// Counts a summary line in libtest's format.
    fn read(&mut self, line: &str) {
        let Some(summary) = line.strip_prefix("test result:") else { return };
        let count = |what| {
            let before = summary.split_once(what).and_then(|(before, _)| before.rsplit(' ').next());
            before.and_then(|number| number.parse().ok()).unwrap_or(0)
        };
        self.passed += count(" passed;");
        self.failed += count(" failed;");
    }

    pub fn conclude(self) -> Result<()> {
        println!("{} passed, {} failed", self.passed, self.failed);
        if !self.errors.is_empty() {
            bail!("{}", self.errors.join("\n"));
        }
        ensure!(self.failed == 0 && self.passed != 0, "no test matches");
        Ok(())
    }
}

impl Selection {
    /// The kernels on which to run a suite.
    pub fn kernels(&self, suite: &str) -> Vec<Kernel> {
        let is_asked_for = !self.suite.is_empty();
        let is_quick_run = self.kernel.is_empty() && !self.full;
        let mut kernels = self.kernel.clone();
        if kernels.is_empty() {
            let all = [kernel::NEWEST].into_iter().chain(kernel::OLDER).chain(kernel::OTHERS);
            kernels.extend(all.map(Kernel::named));
        }
        kernels.retain(|kernel| {
            let name = kernel.to_string();
            let is_older = kernel::OLDER.contains(&name.as_str());
            match suite {
                // Its tests are some of the other suites', which the quick run has on later kernels.
                "core" if is_quick_run => name == kernel::OLDER[1],
                "core" => is_asked_for,
                // The last release starts on no other.
                "upgrade" => is_older && (self.full || is_asked_for),
                // It takes an hour, and little in it depends on the kernel.
                "workstation" if self.kernel.is_empty() => name == kernel::OLDER[0],
                _ if is_quick_run && LOADS_MOST.contains(&suite) => name == kernel::OLDER[0],
                _ if is_quick_run => name == kernel::NEWEST,
                "newest" => kernel.is_at_least(kernel::NEWEST),
                _ => true,
            }
        });
        if self.has_suite(suite) { kernels } else { Vec::new() }
    }

    fn has_suite(&self, name: &str) -> bool {
        self.suite.is_empty() || self.suite.iter().any(|suite| suite == name)
    }

    /// What follows the name of a suite on the command line of the `suite` program.
    pub fn arguments(&self) -> Vec<String> {
        self.full
            .then(|| "--include-ignored".to_owned())
            .into_iter()
            .chain(self.skip.iter().map(|text| format!("--skip={text}")))
            .chain(self.filter.clone())
            .collect()
    }
}

/// The jobs of one suite that runs under virtme-ng.
fn jobs_of(
    sh: &Shell,
    selection: &Selection,
    suite: &str,
    programs: &Path,
) -> Result<Vec<(String, Job)>> {
    let program = programs.join("suite");
    let arguments = &selection.arguments();
    let kernels = selection.kernels(suite);
    let tests = cmd!(sh, "{program} {suite} --list {arguments...}").read()?;
    let has_tests = tests.lines().any(|test| selection.full || !test.contains("::slow_"));
    if !has_tests || kernels.is_empty() {
        return Ok(Vec::new());
    }
    if selection.full && tests.contains("collector") {
        sh.copy_file(fleet::collector(sh)?, programs)?;
    }
    if selection.full && tests.contains("conformance") {
        for program in conformance::programs(sh)? {
            sh.copy_file(program, programs)?;
        }
    }
    if selection.full && (tests.contains("advisories") || tests.contains("races::rsync")) {
        flawed::add(sh, programs)?;
    }
    if suite == "upgrade" {
        build::add_released(sh, programs)?;
    }
    let mut runs: Vec<_> = kernels.into_iter().map(|kernel| (kernel, selection.parallel)).collect();
    if selection.full
        && selection.kernel.is_empty()
        && !selection.parallel
        && IN_PARALLEL.contains(&suite)
    {
        runs.push((Kernel::named(kernel::NEWEST), true));
    }
    let words: Vec<_> = arguments.iter().map(quote).collect();
    let mut jobs = Vec::new();
    for (kernel, is_parallel) in runs {
        let label = format!("{kernel} {suite}{}", if is_parallel { " parallel" } else { "" });
        let mut guest =
            Guest::new(sh, &kernel, label.clone(), if selection.full { 120 } else { 30 })?;
        match suite {
            "no-lsm" => guest = guest.with_kernel_argument(WITHOUT_BPF),
            // IMA cannot be left out at boot, but this makes it as useless.
            "no-ima" => guest = guest.with_kernel_argument("ima_hash=sha1"),
            "workstation" => guest = guest.with_disk(sh, &workstation::disk(sh)?)?,
            _ => {}
        }
        if is_parallel {
            guest = guest.in_parallel(sh)?;
        }
        let script = format!("{} {suite} {}", quote(&program), words.join(" "));
        jobs.push((
            label,
            Box::new(move |line: &mut dyn FnMut(&str)| guest.run(&script, line)) as Job,
        ));
    }
    Ok(jobs)
}

pub fn in_guests(sh: &Shell, selection: &Selection) -> Result<Results> {
    setup::all(sh)?;
    let programs = timed("the release build", || build::for_guests(sh))?;
    let mut jobs = machine::jobs(sh, selection, &programs)?;
    for suite in SUITES.into_iter().filter(|suite| *suite != "machine") {
        jobs.extend(jobs_of(sh, selection, suite, &programs)?);
    }
    Ok(timed("all guests", || side_by_side(jobs)))
}

fn side_by_side(jobs: Vec<(String, Job)>) -> Results {
    let jobs = Mutex::new(jobs.into_iter());
    let results = Mutex::new(Results::default());
    let next = || jobs.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some((label, job)) = next() {
                    println!("[{label}] booting");
                    let outcome = timed(&label, || {
                        job(&mut |line| {
                            println!("[{label}] {line}");
                            let mut results = results.lock().unwrap();
                            results.read(line);
                            // A log's end should say what has failed.
                            if line.starts_with("---- ") || line.starts_with("test panicked") {
                                results.errors.push(format!("[{label}] {line}"));
                            }
                        })
                    });
                    results
                        .lock()
                        .unwrap()
                        .errors
                        .extend(outcome.err().map(|error| format!("{error:#}")));
                }
            });
        }
    });
    results.into_inner().unwrap()
}

/// The release build runs beside the checks, since each leaves a CPU idle at times.
fn on_the_host(sh: &Shell) -> Result<Results> {
    let check = || {
        timed("the lints", || build::lint(sh))?;
        timed("the check of the alerts", || fleet::check_alerts(sh))?;
        timed("the unit tests", || unit_tests(sh))
    };
    let build = |sh: &Shell| timed("the release build", || build::for_guests(sh));
    beside(sh, build, check)
}

fn unit_tests(sh: &Shell) -> Result<Results> {
    let mut unit_tests =
        Command::from(build::cargo(sh, "test --locked --no-fail-fast").args(build::HOST));
    let mut child = unit_tests.stdout(Stdio::piped()).spawn()?;
    let mut units = Results::default();
    for line in BufReader::new(child.stdout.take().context("no pipe")?).lines() {
        let line = line?;
        println!("{line}");
        units.read(&line);
    }
    if !child.wait()?.success() {
        units.errors.push("the unit tests failed".into());
    }
    Ok(units)
}

pub fn everything(sh: &Shell) -> Result<()> {
    let units = setup::during(sh, || on_the_host(sh))?;
    if !units.errors.is_empty() {
        return units.conclude();
    }
    let guests = in_guests(sh, &Selection::default())?;
    Results { passed: units.passed + guests.passed, ..guests }.conclude()
}

pub fn demo(sh: &Shell, kernel: &Kernel, is_shell: bool) -> Result<()> {
    setup::all(sh)?;
    let program = build::for_guests(sh)?.join("suite");
    println!("Booting a guest with Linux {kernel}. Nothing is loaded into this machine's kernel.");
    let guest = Guest::new(sh, kernel, "demo".into(), if is_shell { 0 } else { 10 })?;
    if is_shell {
        return guest.interact(&format!("exec {} demo-shell", quote(program)));
    }
    guest.run(&format!("{} demo", quote(program)), |line| println!("{line}"))
}
