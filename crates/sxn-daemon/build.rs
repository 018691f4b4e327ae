//! Builds the BPF object that the daemon embeds.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use object::build::elf::{Builder, SectionData};

const TARGET: &str = "bpfel-unknown-none";
const FLAGS: [&str; 4] = [
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Cdebuginfo=2",
    "-Clink-arg=--btf",
    // Without this, every small copy becomes a call to a loop over bytes.
    "-Clink-arg=--disable-expand-memcpy-in-order",
];

fn main() {
    println!("cargo:rerun-if-changed=../sxn-ebpf");
    println!("cargo:rerun-if-changed=../sxn-common/src");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Beside the profiles' folders, so that clippy, tests and releases share one build of `core`.
    let work = out.ancestors().nth(4).expect("OUT_DIR is in the target folder").join("ebpf");
    let other_layout = env::var_os("CARGO_FEATURE_OTHER_LAYOUT").is_some();
    let work = work.join(if other_layout { "other-layout" } else { "released" });
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package=sxn-ebpf", "--release", "-Zbuild-std=core", "--target", TARGET])
        .args(other_layout.then_some("--features=other-layout"))
        .arg("--target-dir")
        .arg(&work)
        // Rust ships no `core` for BPF, and building one is unstable.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(
        status.success(),
        "the BPF object did not build. It needs rust-src and bpf-linker: run `cargo xtask setup`"
    );
    let object =
        fs::read(work.join(TARGET).join("release/sxn-ebpf")).expect("the object was built");
    fs::write(out.join("sxn.bpf.o"), without_dwarf(&object)).expect("OUT_DIR is writable");
}

/// The linker makes BTF from DWARF, which is then most of the object and of no further use.
fn without_dwarf(object: &[u8]) -> Vec<u8> {
    let mut elf = Builder::read(object).expect("the linker writes ELF");
    for section in &mut elf.sections {
        section.delete =
            section.name.starts_with(b".debug_") || section.name.starts_with(b".rel.debug_");
    }
    // LLVM keeps the names of sections with those of symbols, and this writer wants them apart.
    let names = elf.sections.add();
    (names.name, names.sh_type) = (b".shstrtab"[..].into(), object::elf::SHT_STRTAB);
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    elf.write(&mut stripped).expect("nothing refers to DWARF");
    stripped
}
