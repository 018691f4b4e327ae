//! The guest: its disk, the AppArmor profile, and the daemon.

use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, unshare};
use sxn_proc::Fields;

/// Owns the link through which denials are provoked.
pub const CULPRIT: u32 = 1000;

const MOUNTS: &str = "
    mkdir /run/disk; mount /dev/vda /run/disk; cd /run/disk
    mountpoint -q /sys/kernel/security || mount -t securityfs none /sys/kernel/security
    mkdir -p proc sys dev run tmp srv var/tmp var/lib/nginx var/log/nginx
    for directory in proc sys dev; do mount --rbind /$directory $directory; done
    mount -t tmpfs -o mode=755 none run; mount -t tmpfs -o mode=755 none srv; mount -t tmpfs none tmp
    mount -t tmpfs none var/tmp
    # While a guest waits for its disk, a clock that counts instructions jumps to the next timeout.
    for directory in etc/sxn var/lib/sxn; do mkdir -p $directory; mount -t tmpfs -o mode=755 none $directory; done
    mkdir -p var/lib/journals var/lib/sxn/tx; mount --bind var/lib/journals var/lib/sxn/tx
    ip link set lo up
    echo 0 > /proc/sys/fs/protected_symlinks
    printf 'root:x:0:0::/:/bin/sh\nwww-data:x:33:33::/:/bin/sh\n' > etc/passwd
    printf 'root:x:0:\nwww-data:x:33:\n' > etc/group";

/// The most lenient profile there is, so the cheapest.
const PROFILE: &str =
    "profile bench flags=(attach_disconnected) { file, capability, network, signal, unix, }";

pub fn sh(script: &str) -> Result<()> {
    ensure!(
        Command::new("/bin/sh").args(["-ec", script]).status()?.success(),
        "this failed: {script}"
    );
    Ok(())
}

/// Moves into the ext4 disk. `peers` are the directories of nono and sandbox-runtime, if wanted.
pub fn prepare(peers: &[String]) -> Result<()> {
    ensure!(
        fs::read_to_string("/proc/cmdline")?.contains("virtme"),
        "this runs in a guest: use `cargo xtask bench`"
    );
    sh(MOUNTS)?;
    for program in ["sxnd", "sxnctl", "guest-bench"] {
        fs::copy(
            env::current_exe()?.with_file_name(program),
            format!("/run/disk/usr/bin/{program}"),
        )?;
    }
    for (directory, name) in peers.iter().zip(["nono", "runtime"]) {
        sh(&format!(
            "mkdir -p /run/disk/opt/peers; cp -a '{directory}' /run/disk/opt/peers/{name}"
        ))?;
    }
    if !peers.is_empty() {
        // The disk has no modules.
        sh("modprobe veth")?;
    }
    // Transactions refuse a chroot.
    unshare(CloneFlags::CLONE_NEWNS)?;
    sh("mount --make-rprivate /")?;
    env::set_current_dir("/run/disk")?;
    nix::unistd::pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    env::set_current_dir("/")?;
    sh(&format!(
        "/sbin/ldconfig; echo '{PROFILE}' | /sbin/apparmor_parser --quiet --skip-cache; sync"
    ))
}

#[derive(PartialEq)]
pub enum Confinement {
    None,
    AppArmor,
    /// Run by this command.
    Under(&'static str),
}

/// Runs workloads in a new process, and gives the cost of each.
pub fn measure(parts: &[&str], confinement: Confinement) -> Result<Vec<(String, f64)>> {
    let enter = "printf 'exec bench' > /proc/self/attr/apparmor/exec;";
    let enter = if confinement == Confinement::AppArmor { enter } else { "" };
    let runner = if let Confinement::Under(runner) = confinement { runner } else { "" };
    let script = format!("{enter} exec {runner} guest-bench measure {}", parts.join(" "));
    let mut command = Command::new("/bin/sh");
    command
        .args(["-ec", &script])
        .env_clear()
        .env("PATH", "/usr/bin:/usr/sbin:/bin")
        .stderr(Stdio::inherit());
    let output = command.output()?;
    ensure!(output.status.success(), "a workload failed");
    let text = String::from_utf8(output.stdout)?;
    let (label, results) = text.split_once('\n').context("no output")?;
    ensure!(
        label.starts_with("bench (enforce)") == (confinement == Confinement::AppArmor),
        "confined as {label}"
    );
    let parse = |line: &str| {
        line.split_once('\t').and_then(|(name, cost)| Some((name.into(), cost.parse().ok()?)))
    };
    results.lines().map(|line| parse(line).context("a workload's output is garbled")).collect()
}

pub fn added(before: f64, after: f64) -> String {
    format!("{:+.0} ({:+.2}%)", after - before, 100.0 * (after - before) / before)
}

pub fn start_sxnd() -> Result<Child> {
    let mut daemon = Command::new("/usr/bin/sxnd").env("RUST_LOG", "warn").spawn()?;
    while !fs::exists("/run/sxn/control.sock")? {
        ensure!(daemon.try_wait()?.is_none(), "sxnd has exited");
        sleep(Duration::from_millis(200));
    }
    sh("sxnctl status > /dev/null; sync")?;
    Ok(daemon)
}

/// Removes a policy and its files. The kernel detaches programs later, and they must not count for
/// the next part.
pub fn unload(policy: &str, files: &str) -> Result<()> {
    sh(&format!("rm {policy}; sxnctl policy reload > /dev/null; rm -r {files}; sleep 120"))
}

/// In KiB. The event ring is in both `resident` and `maps`.
pub struct Memory {
    resident: u64,
    maps: u64,
    programs: u64,
}

pub fn memory(daemon: &Child) -> Result<Memory> {
    let mut maps = 0;
    let mut programs = 0;
    for map in aya::maps::loaded_maps() {
        maps += Fields::of_descriptor(map?.fd()?)?.number::<u64>("memlock")?;
    }
    for program in aya::programs::loaded_programs() {
        let program = program?;
        programs += u64::from(program.memory_locked()? + program.size_jitted());
    }
    let resident = Fields::status(daemon.id())?.number("VmRSS")?;
    Ok(Memory { resident, maps: maps >> 10, programs: programs >> 10 })
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [resident, maps, programs] =
            [self.resident, self.maps, self.programs].map(|size| size as f64 / 1024.0);
        write!(
            f,
            "{resident:.1} resident + {maps:.1} maps = {:.1} MiB; programs {programs:.1} MiB",
            resident + maps
        )
    }
}
