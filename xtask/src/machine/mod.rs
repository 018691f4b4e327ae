//! Runs the `machine` suite: several boots of one disk, with systemd as init and no network.

pub mod image;
mod initramfs;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::guest::{EMULATOR, WHEN_EMULATED, kvm_works, quote, show_console};
use crate::kernel::Kernel;
use crate::suites::{Job, Selection, WITHOUT_BPF};
use crate::timing::timed;
use crate::{build, deb};

/// The suite of each boot, and its kernel argument. The first leaves sxn installed for the others,
/// and the next two end with a power cut.
const BOOTS: &[(&str, &str)] = &[
    ("machine", ""),
    ("machine-off", "sxn.mode=off"),
    ("machine-audit", "sxn.mode=audit"),
    ("machine-reboot", ""),
    ("machine-no-lsm", WITHOUT_BPF),
];
/// The suite refuses to run without `suite.machine`.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 panic=-1 systemd.getty_auto=no suite.machine";
/// Starts the guest's last line.
const EXIT: &str = "the suite exited with ";
/// Or else this is.
const CUT: &str = "cut the power";

struct Machine {
    label: String,
    directory: PathBuf,
    kernel: PathBuf,
    root: PathBuf,
    /// What the guest finds in `/opt/suite`, and under which name.
    files: Vec<(PathBuf, &'static str)>,
    arguments: Vec<String>,
    minutes: u32,
}

/// One job for each kernel. `programs` is the directory of what runs in guests.
pub fn jobs(sh: &Shell, selection: &Selection, programs: &Path) -> Result<Vec<(String, Job)>> {
    let suite = programs.join("suite");
    let arguments = selection.arguments();
    let mut boots = Vec::new();
    for boot @ (name, _) in BOOTS {
        let arguments = &arguments;
        let tests = cmd!(sh, "{suite} {name} --list {arguments...}").read()?;
        if tests.lines().any(|test| selection.full || !test.contains("::slow_")) {
            boots.push(boot);
        }
    }
    let kernels = selection.kernels("machine");
    if boots.is_empty() || kernels.is_empty() {
        return Ok(Vec::new());
    }
    if boots.contains(&&BOOTS[3]) {
        boots.insert(usize::from(boots[0] == &BOOTS[0]), &BOOTS[1]);
    }
    boots.insert(0, &BOOTS[0]);
    boots.dedup();

    let root = image::root(sh, selection.full)?;
    let package = deb::assemble(sh, programs, programs)?;
    let files = vec![(suite, "suite"), (package, "sxn.deb")];
    let job = |kernel: &Kernel| {
        let machine = Machine {
            label: format!("{kernel} machine"),
            directory: build::target(sh).join(format!("guest/{kernel}-machine")),
            kernel: kernel.image(sh)?,
            root: root.clone(),
            files: files.clone(),
            arguments: arguments.clone(),
            // Under emulation, the hundred services alone take most of two hours.
            minutes: if selection.full { 240 } else { 30 },
        };
        let label = machine.label.clone();
        let boots = boots.clone();
        Ok((label, Box::new(move |line: &mut dyn FnMut(&str)| machine.run(&boots, line)) as Job))
    };
    kernels.iter().map(job).collect()
}

impl Machine {
    fn run(&self, boots: &[&(&str, &str)], line: &mut dyn FnMut(&str)) -> Result<()> {
        let sh = Shell::new()?;
        let root = &self.root;
        let disk = self.directory.join("disk.img");
        sh.remove_path(&self.directory)?;
        sh.create_dir(&self.directory)?;
        cmd!(sh, "cp --reflink=auto {root} {disk}").quiet().run()?;
        let second = self.directory.join("second.img");
        cmd!(sh, "/sbin/mkfs.ext4 -q {second} 16M").quiet().ignore_stdout().run()?;
        let result = boots.iter().try_for_each(|(suite, argument)| {
            timed(&format!("{}, boot {suite}", self.label), || {
                self.boot(&sh, suite, argument, line)
            })
        });
        fs::remove_file(disk)?;
        result
    }

    fn boot(
        &self,
        sh: &Shell,
        suite: &str,
        kernel_argument: &str,
        line: &mut dyn FnMut(&str),
    ) -> Result<()> {
        let words: Vec<_> = self.arguments.iter().map(quote).collect();
        let script = format!(
            "exec >/dev/ttyS1 2>&1\n/opt/suite/suite {suite} --color never {}\necho \"{EXIT}$?\"\n",
            words.join(" ")
        );
        let initramfs = initramfs::build(sh, &self.directory, &self.kernel, &self.files, &script)?;
        let console = format!("{suite}.log");
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", &format!("{}m", self.minutes), "qemu-system-x86_64"]);
        qemu.args(["-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"]);
        qemu.args(["-m", "2G", "-smp", "2", "-device", "virtio-rng-pci"]);
        qemu.args(if kvm_works() {
            &["-accel", "kvm", "-cpu", "host"][..]
        } else {
            &["-accel", EMULATOR]
        });
        qemu.args(["-drive", "file=disk.img,format=raw,if=virtio,cache=unsafe"]);
        qemu.args(["-drive", "file=second.img,format=raw,if=virtio,cache=unsafe"]);
        qemu.args(["-pidfile", "qemu.pid"]);
        qemu.args(["-serial", &format!("file:{console}"), "-serial", "stdio"]);
        qemu.arg("-kernel").arg(&self.kernel).arg("-initrd").arg(initramfs);
        let emulated = if kvm_works() { "" } else { WHEN_EMULATED };
        qemu.arg("-append").arg(format!("{KERNEL_ARGUMENTS} {emulated} {kernel_argument}"));
        qemu.current_dir(&self.directory).stdin(Stdio::null()).stdout(Stdio::piped());

        let mut child = qemu.spawn().context("cannot run QEMU")?;
        let mut passed = false;
        for text in BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n') {
            let text = String::from_utf8_lossy(&text?).into_owned();
            match text.trim_end().strip_prefix(EXIT) {
                Some(code) => passed = code == "0",
                None if text.trim_end() == CUT => {
                    let pid = sh.read_file(self.directory.join("qemu.pid"))?;
                    cmd!(sh, "sh -c 'kill -KILL $0'").arg(pid.trim()).quiet().run()?;
                    return Ok(child.wait().map(drop)?);
                }
                None => line(text.trim_end()),
            }
        }
        let status = child.wait()?;
        let label = &self.label;
        if !passed || !status.success() {
            show_console(label, &self.directory.join(console))?;
        }
        ensure!(status.code() != Some(124), "guest {label} ran out of time in the boot {suite}");
        ensure!(passed && status.success(), "guest {label} failed in the boot {suite}");
        Ok(())
    }
}
