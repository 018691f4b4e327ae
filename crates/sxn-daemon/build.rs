//! Builds the BPF objects that the daemon embeds.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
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

/// The features of `sxn-ebpf` that are each one object.
const OBJECTS: [&str; 5] = ["races", "calls", "recorder", "secrets", "tx"];

fn main() {
    println!("cargo:rerun-if-changed=../sxn-ebpf");
    println!("cargo:rerun-if-changed=../sxn-common/src");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Beside the profiles' directories, so that clippy, tests and releases share one build of
    // `core`.
    let work = out.ancestors().nth(4).expect("OUT_DIR is in the target directory").join("ebpf");
    fs::create_dir_all(&work).expect("the target directory is writable");
    // Every object is left at the same path, so two builds must not take turns there.
    let lock = File::create(work.join("objects.lock")).expect("the target directory is writable");
    lock.lock().expect("the lock can be taken");
    for name in OBJECTS {
        let object = without_dwarf(&build(&work, name));
        let mut hasher = DefaultHasher::new();
        hasher.write(&object);
        println!("cargo:rustc-env=SXN_HASH_{name}={:016x}", hasher.finish());
        println!("cargo:rustc-env=SXN_MAPS_{name}={}", list_maps(&object));
        fs::write(out.join(format!("{name}.bpf.o")), object).expect("OUT_DIR is writable");
    }
}

fn build(work: &Path, features: &str) -> Vec<u8> {
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--package=sxn-ebpf", "--release", "-Zbuild-std=core", "--target", TARGET])
        .args(["--no-default-features", "--features", features, "--target-dir"])
        .arg(work)
        // Rust ships no `core` for BPF, and building one is unstable.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", FLAGS.join("\x1f"))
        // An incremental build inlines less, and then the verifier gives up.
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(
        status.success(),
        "a BPF object did not build. That needs rust-src and bpf-linker: run `cargo xtask setup`"
    );
    fs::read(work.join(TARGET).join("release/sxn-ebpf")).expect("the object was built")
}

/// Each map's name with the sizes of its key and value, and its number of entries. Parsing the
/// objects for this would slow the daemon's start.
fn list_maps(object: &[u8]) -> String {
    let maps = aya_obj::Object::parse(object).expect("aya reads the object").maps;
    let mut list = Vec::new();
    for (name, map) in maps {
        list.push(format!("{name}-{}-{}-{}", map.key_size(), map.value_size(), map.max_entries()));
    }
    list.sort();
    list.join(" ")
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
    names.name = b".shstrtab"[..].into();
    names.sh_type = object::elf::SHT_STRTAB;
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    elf.write(&mut stripped).expect("nothing refers to DWARF");
    stripped
}
