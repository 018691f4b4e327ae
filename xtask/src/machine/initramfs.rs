//! What a `machine` guest starts from. It brings the kernel's modules and the programs under test,
//! so that one cached root image serves every kernel and every build.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// The root image has no modules, so these are all that the guest gets.
const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_blk",
    "virtio_rng",
    "ext4",
    "overlay",
    "autofs4",
    "binfmt_misc",
    "veth",
];

const INIT: &str = r#"#!/busybox sh
set -e
/busybox mkdir -p /dev /disk
/busybox mount -t devtmpfs dev /dev
for module in /modules/*.ko; do [ ! -e "$module" ] || /busybox insmod "$module"; done
until [ -e /dev/vda ]; do /busybox sleep 0.1; done
/busybox mount -t ext4 /dev/vda /disk
/busybox mkdir -p /disk/opt/suite
/busybox cp /suite/* /disk/opt/suite
/busybox chmod 755 /disk/opt/suite/*
/busybox cp /suite.service /disk/etc/systemd/system
/busybox ln -sf ../suite.service /disk/etc/systemd/system/multi-user.target.wants
/busybox umount /dev
exec /busybox switch_root /disk /sbin/init
"#;

const UNIT: &str = "[Unit]
After=multi-user.target
SuccessAction=reboot
FailureAction=reboot

[Service]
ExecStart=/bin/sh /opt/suite/run
";

/// The guest runs `script` once it has booted, with `files` in `/opt/suite`, and then reboots.
pub fn build(
    sh: &Shell,
    directory: &Path,
    kernel: &Path,
    files: &[(PathBuf, &str)],
    script: &str,
) -> Result<PathBuf> {
    let tree = sh.create_temp_dir()?;
    let archive = directory.join("initramfs.cpio");
    let _inside = sh.push_dir(tree.path());
    sh.copy_file("/bin/busybox", "busybox")?;
    sh.write_file("init", INIT)?;
    sh.write_file("suite.service", UNIT)?;
    sh.write_file("suite/run", script)?;
    for (file, name) in files {
        sh.copy_file(file, format!("suite/{name}"))?;
    }
    sh.create_dir("modules")?;
    for (number, module) in modules(sh, kernel)?.iter().enumerate() {
        let reader = match module.rsplit('.').next() {
            Some("xz") => "xzcat",
            Some("zst") => "zstdcat",
            _ => "cat",
        };
        let plain = cmd!(sh, "{reader} {module}").output()?.stdout;
        sh.write_file(format!("modules/{number:03}.ko"), plain)?;
    }
    cmd!(sh, "chmod 755 . init").quiet().run()?;
    let names = cmd!(sh, "find .").read()?;
    cmd!(sh, "cpio --quiet -o -H newc -R 0:0 -O {archive}").stdin(names).quiet().run()?;
    Ok(archive)
}

/// In the order of loading. An image with no `lib/modules` beside its `boot` has to have them built
/// in.
fn modules(sh: &Shell, kernel: &Path) -> Result<Vec<String>> {
    let name = kernel.file_name().context("the kernel has no name")?.to_string_lossy();
    let release = name.trim_start_matches("vmlinuz-");
    let base = kernel.ancestors().nth(2).unwrap_or(kernel);
    if !base.join("lib/modules").join(release).exists() {
        return Ok(Vec::new());
    }
    let plan = cmd!(sh, "/sbin/modprobe -d {base} -S {release} --show-depends --all {MODULES...}");
    let mut files = Vec::new();
    for step in plan.read()?.lines().filter_map(|step| step.strip_prefix("insmod ")) {
        let file = step.trim_end().to_owned();
        // This one fails to load on a CPU without SSE 4.2, as the emulator's is.
        if !files.contains(&file) && !file.contains("crc32c-intel") {
            files.push(file);
        }
    }
    Ok(files)
}
