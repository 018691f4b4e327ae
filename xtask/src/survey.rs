//! `cargo xtask kernels`: takes the BTF out of Debian's kernels, and gives it to `sxn-survey`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::archive::Archive;
use crate::kernel::{self, Kernel};
use crate::{cache, setup};

fn decompress(sh: &Shell, bytes: &[u8]) -> Result<Vec<u8>> {
    let program = match bytes {
        [0xfd, b'7', b'z', ..] => "xz",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
        [0x7f, b'E', b'L', b'F', ..] => return Ok(bytes.to_vec()),
        _ => bail!("it is compressed in an unknown way"),
    };
    Ok(cmd!(sh, "{program} --decompress --stdout").stdin(bytes).output()?.stdout)
}

/// The compressed kernel in a bzImage, as the x86 boot protocol places it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_bytes = 512 * (usize::from(*image.get(0x1f1)?) + 1);
    // Its last word is the size that it unpacks to.
    image.get(setup_bytes + word(0x248)?..)?.get(..word(0x24c)?.checked_sub(4)?)
}

fn save_btf(sh: &Shell, compressed: &[u8], file: &Path) -> Result<()> {
    let elf = file.with_extension("elf");
    sh.write_file(&elf, decompress(sh, compressed)?)?;
    cmd!(sh, "objcopy --dump-section .BTF={file} {elf} {elf}").quiet().run()?;
    Ok(sh.remove_path(elf)?)
}

/// A directory, named after the series, that is laid out as `/sys/kernel/btf` is.
fn btf_of(sh: &Shell, series: &str) -> Result<PathBuf> {
    let image = Kernel::Debian(series.into()).image(sh)?;
    let entry = cache::entry(sh, &cache::keyed("btf", &image), |entry| {
        let directory = sh.create_dir(entry.join(series))?;
        let bytes = sh.read_binary_file(&image)?;
        save_btf(sh, payload(&bytes).context("this is no bzImage")?, &directory.join("vmlinux"))?;
        let modules = image.with_file_name("../lib/modules/");
        if !modules.exists() {
            return Ok(());
        }
        let module = cmd!(sh, "find {modules} -name overlay.ko*").read()?;
        save_btf(sh, &sh.read_binary_file(module)?, &directory.join("overlay"))
    })?;
    Ok(entry.join(series))
}

pub fn run(sh: &Shell, mut series: Vec<String>) -> Result<()> {
    setup::packages(sh, &["binutils", "debian-archive-keyring", "kmod", "xz-utils", "zstd"])?;
    if series.is_empty() {
        let releases = kernel::releases(sh, &Archive::open(sh)?)?;
        series.extend(releases.iter().filter_map(|release| kernel::series_of(release)));
        // Of the real-time flavour, the tested one stands for all.
        series.retain(|name| !name.ends_with("-rt") || kernel::OTHERS.contains(&name.as_str()));
        series.sort_by_key(|name| (kernel::numbers(name), name.clone()));
        series.dedup();
    }
    let mut directories = Vec::new();
    for name in &series {
        directories
            .push(btf_of(sh, name).with_context(|| format!("cannot get the BTF of Linux {name}"))?);
    }
    let survey = cmd!(sh, "cargo run --quiet --locked --package sxn-survey -- {directories...}");
    survey.quiet().run().ok().context("sxn lacks something on these kernels, or does not know it")
}
