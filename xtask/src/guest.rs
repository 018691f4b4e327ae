//! Runs one command in a throw-away guest under virtme-ng.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::kernel::Kernel;
use crate::setup::{CACHED, ROOT_OPTIONS};
use crate::{build, setup};

const CONSOLE_LINES: usize = 60;
/// With a thread for each CPU, QEMU 7.2 can go on running kernel code that has been patched.
/// Attaching a program then ends in an `int3` oops.
pub const EMULATOR: &str = "tcg,thread=single";
/// Kernel arguments for an emulated guest. The emulator translates a program anew at each address,
/// which more than doubles the time of an exec; the tests whose subject is addresses switch their
/// randomisation on again. Retpolines and the zeroing of each allocation cost it dearly too, as
/// does the clock that a kernel falls back to when a busy host makes it doubt the TSC.
pub const WHEN_EMULATED: &str = "norandmaps mitigations=off init_on_alloc=0 tsc=reliable";
/// Leaves out what is slow to emulate: copies by the byte, a fifth level of page tables, and
/// devices that no test uses. Each unused serial port would add descriptors to every poll of
/// QEMU's.
const LEAN_MACHINE: &str = "-cpu max,-erms,-la57,-smap,-svm -machine sata=off,smbus=off,i8042=off \
    -global virtio-serial-device.max_ports=2 -global virtio-serial-pci.ioeventfd=off";
/// Loading these takes much of a boot.
const UNUSED_MODULES: &str = "modprobe.blacklist=acpi_cpufreq,aesni_intel,button,crc32_pclmul,\
    crct10dif_pclmul,edac_mce_amd,evdev,ghash_clmulni_intel,i6300esb,lpc_ich,pcspkr,powernow_k8,\
    qemu_fw_cfg,sha1_ssse3,sha256_ssse3,sha512_ssse3";

pub struct Guest {
    /// Starts each line of its output, and names its files.
    pub label: String,
    command: Command,
    directory: PathBuf,
    counts_instructions: bool,
    is_parallel: bool,
}

/// `/dev/kvm` can exist on a CPU that cannot run guests, and such a guest hangs.
pub fn kvm_works() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

pub fn quote(text: impl AsRef<Path>) -> String {
    format!("'{}'", text.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

impl Guest {
    /// The guest sees the host's files read-only, has an empty ext4 disk, and has no network.
    pub fn new(sh: &Shell, kernel: &Kernel, label: String, minutes: u32) -> Result<Self> {
        let directory = build::target(sh).join("guest").join(label.replace(' ', "-"));
        sh.remove_path(&directory)?;
        sh.create_dir(&directory)?;
        let disk = directory.join("disk.img");
        cmd!(sh, "/sbin/mkfs.ext4 -q {disk} 1G").quiet().ignore_stdout().run()?;
        let path = env::var_os("PATH").unwrap_or_default();
        let path = [setup::virtme(sh)?].into_iter().chain(env::split_paths(&path));
        let mut command = Command::new("timeout");
        command.env("PATH", env::join_paths(path.chain(["/usr/sbin".into()]))?).current_dir("/");
        // With no limit it may use the terminal. With one, the emulator must end together with
        // virtme-ng.
        command.args((minutes == 0).then_some("--foreground"));
        command.args([&format!("{minutes}m"), "vng", "--memory", "2G", "--run"]);
        command.arg(kernel.image(sh)?).arg("--disk").arg(disk);
        // For a kernel that boots without an initramfs.
        command.arg("--append").arg(format!("rootflags={ROOT_OPTIONS},{CACHED}"));
        Ok(Self { label, command, directory, counts_instructions: false, is_parallel: false })
    }

    pub fn with_kernel_argument(mut self, argument: &str) -> Self {
        self.command.args(["--append", argument]);
        self
    }

    /// Fills the disk from a directory.
    pub fn with_files(self, sh: &Shell, files: &Path) -> Result<Self> {
        let disk = self.directory.join("disk.img");
        cmd!(sh, "/sbin/mkfs.ext4 -q -F -d {files} -E lazy_itable_init=0 {disk}").quiet().run()?;
        Ok(self)
    }

    /// Gives it a copy of an image as its disk.
    pub fn with_disk(self, sh: &Shell, image: &Path) -> Result<Self> {
        let disk = self.directory.join("disk.img");
        cmd!(sh, "cp --reflink=auto {image} {disk}").quiet().run()?;
        Ok(self)
    }

    /// One nanosecond of the guest's clock becomes one instruction.
    pub fn counting_instructions(self) -> Self {
        Self { counts_instructions: true, ..self }
    }

    /// Its two CPUs really run at once, also where they are emulated.
    pub fn in_parallel(mut self, sh: &Shell) -> Result<Self> {
        self.command.arg("--qemu").arg(setup::recent_qemu(sh)?);
        Ok(Self { is_parallel: true, ..self })
    }

    fn choose_cpus(&mut self) {
        let accelerator = if self.is_parallel { "tcg,thread=multi" } else { EMULATOR };
        let emulator = format!("--qemu-opts=-accel {accelerator} {LEAN_MACHINE}");
        let arguments = format!("{WHEN_EMULATED} {UNUSED_MODULES}");
        self.command.args(match (self.counts_instructions, kvm_works()) {
            (true, _) => {
                vec!["--disable-kvm", "--cpus", "1", "--qemu-opts=-icount shift=0,sleep=off"]
            }
            (false, true) => vec!["--cpus", "2"],
            (false, false) => {
                vec!["--disable-kvm", "--cpus", "2", "--append", &arguments, &emulator]
            }
        });
    }

    /// Runs a shell script as root, on this terminal.
    pub fn interact(mut self, script: &str) -> Result<()> {
        ensure!(io::stdin().is_terminal(), "a shell in a guest needs a terminal");
        let shell = self.directory.join("shell");
        fs::write(&shell, format!("#!/bin/sh\n{script}\n"))?;
        fs::set_permissions(&shell, Permissions::from_mode(0o755))?;
        self.choose_cpus();
        let status =
            self.command.arg("--shell").arg(shell).status().context("cannot run virtme-ng")?;
        fs::remove_file(self.directory.join("disk.img"))?;
        ensure!(status.success(), "guest {} failed ({status})", self.label);
        Ok(())
    }

    /// Runs a shell script as root, and gives each line that it prints to `line`.
    pub fn run(mut self, script: &str, mut line: impl FnMut(&str)) -> Result<()> {
        self.choose_cpus();
        self.command.args(["--verbose", "--exec"]).arg(format!("exec 2>&1; {script}"));
        // QEMU reopens its outputs by name, which would truncate a file, so both are pipes.
        let command =
            self.command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run virtme-ng")?;
        let (output, mut errors) =
            child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
        let console = self.directory.join("console.log");
        let mut log = File::create(&console)?;
        let copier = thread::spawn(move || io::copy(&mut errors, &mut log));
        for text in BufReader::new(output).split(b'\n') {
            line(String::from_utf8_lossy(&text?).trim_end());
        }
        let status = child.wait()?;
        _ = copier.join();
        fs::remove_file(self.directory.join("disk.img"))?;
        if !status.success() {
            show_console(&self.label, &console)?;
        }
        ensure!(status.code() != Some(124), "guest {} ran out of time", self.label);
        ensure!(status.success(), "guest {} failed ({status})", self.label);
        Ok(())
    }
}

pub fn show_console(label: &str, console: &Path) -> Result<()> {
    let text = String::from_utf8_lossy(&fs::read(console)?).into_owned();
    let lines: Vec<_> = text.lines().collect();
    let end = lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n");
    eprintln!("[{label}] the end of the console, from {}:\n{end}", console.display());
    Ok(())
}
