//! Analysis and rebinding, on programs that the C compiler makes.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use proptest::prelude::*;
use sxn_policy::calls::meta::{self, Meta};
use sxn_policy::calls::model::Calls;
use sxn_policy::calls::write;
use sxn_profile::analysis::{self, analyze};
use sxn_profile::elf::Elf;
use sxn_profile::elf::root::Root;
use sxn_profile::rebind::rebind;
use sxn_syscalls::by_name;

const PROGRAM: &str = r#"
    #define _GNU_SOURCE
    #include <sched.h>
    #include <sys/socket.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static int by_pointer(void) { return chroot("/"); }
    int (*volatile table[])(void) = { by_pointer };
    int main(int count, char **words) {
        switch (count) {
        case 1: return socket(AF_INET, SOCK_STREAM, 0);
        case 2: return syscall(SYS_getsid, 0);
        case 3: return table[0]();
        case 4: return rmdir("/srv/fixed") + mkdir(words[1], 0700);
        case 5: return symlink("a", words[1]);
        default: return unshare(CLONE_NEWNS);
        }
    }"#;

fn compile(directory: &Path, source: &str, options: &str) {
    fs::write(directory.join("source.c"), source).unwrap();
    let mut gcc = Command::new("gcc");
    assert!(
        gcc.current_dir(directory)
            .arg("source.c")
            .args(options.split(' '))
            .status()
            .unwrap()
            .success()
    );
}

fn root() -> Root {
    Root::open("/".as_ref()).unwrap()
}

fn profile(program: &Path, meta: &Meta) -> (String, Calls) {
    let text = analyze(&root(), &sxn_profile::analysis::Files::of(program), meta).unwrap().text();
    let calls = sxn_policy::parse_template(&text).unwrap().calls.unwrap();
    (text, calls)
}

fn lists(calls: &Calls, name: &str) -> bool {
    calls.listed().contains(by_name(name).unwrap())
}

#[test]
fn every_kind_of_build_has_its_calls_and_few_others() {
    let directory = tempfile::tempdir().unwrap();
    for options in
        ["-O0", "-O2 -s", "-O2 -s -no-pie -fno-plt", "-O2 -s -static", "-O2 -s -static-pie"]
    {
        compile(directory.path(), PROGRAM, options);
        let (_, calls) = profile(&directory.path().join("a.out"), &Meta::default());
        for name in ["socket", "getsid", "chroot", "mkdir", "exit_group"] {
            assert!(lists(&calls, name), "{options}: no {name}");
        }
        for name in ["execve", "mount", "ptrace", "rename"] {
            assert!(!lists(&calls, name), "{options}: {name}");
        }
        for object in &calls.objects {
            let bytes = fs::read(String::from_utf8_lossy(&object.path).as_ref()).unwrap();
            assert!(
                object.sites.keys().all(|(_, at)| bytes[*at as usize..].starts_with(&[0x0f, 0x05]))
            );
        }
    }
}

#[test]
fn constants_meet_a_meta_policy_and_the_rest_are_holes() {
    let directory = tempfile::tempdir().unwrap();
    compile(directory.path(), PROGRAM, "-O2 -s");
    let meta = "[require]\nrmdir.arguments = ['path']\nmkdir.arguments = ['mode']\nsymlink.arguments = 'path'\nchroot.site = false";
    let (text, _) = profile(&directory.path().join("a.out"), &meta::parse(meta).unwrap());
    for line in [
        "rmdir.path = [\"/srv/fixed\"]",
        "mkdir.mode = \"0700\"",
        "symlink.path = \"?\"",
        "allow = [\"chroot\"]",
    ] {
        assert!(text.contains(line), "no {line}");
    }
    assert!(text.contains("in = \"unshare\", flags = \"CLONE_NEWNS\""));
    assert!(sxn_policy::parse(&text).is_err());
}

#[test]
fn rebind_follows_an_update_and_keeps_the_rest_of_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let library = |more: &str| {
        let call = |name, number| {
            format!(
                "long {name}(void) {{ long r = {number}; asm volatile(\"syscall\" : \"+a\"(r) :: \"rcx\", \"r11\"); return r; }}"
            )
        };
        let source = format!(
            "{} {} long work(void) {{ return {more} own(); }}",
            call("new", 112),
            call("own", 111)
        );
        compile(
            directory.path(),
            &source,
            &format!("-O{} -shared -fPIC -o libwork.so", more.len().min(1)),
        );
    };
    library("");
    compile(
        directory.path(),
        "long work(void); int main() { return work(); }",
        "-L. -lwork -Wl,-rpath,$ORIGIN",
    );
    let (text, _) = profile(&directory.path().join("a.out"), &Meta::default());
    let text = text.replace("[calls]\n", "[calls]\n# Mine.\ndeny = ['kill']\n");
    let read = |text: &str| sxn_policy::parse(text).unwrap().calls.unwrap();
    assert_eq!(rebind(&root(), &text, &read(&text), &Default::default()).unwrap().text, text);

    library("new() +");
    let rebound = rebind(&root(), &text, &read(&text), &Default::default()).unwrap();
    let [change] = &rebound.changes[..] else { panic!("one object has changed") };
    assert!(change.path.ends_with("libwork.so"));
    assert_eq!((change.moved, &change.removed[..]), (1, &[][..]));
    assert_eq!((&rebound.gained[..], change.added.len()), (&["setsid"][..], 1));
    assert!(rebound.text.contains("# Mine.\ndeny = ['kill']"));
    assert!(read(&text).objects.iter().all(|old| read(&rebound.text).objects.contains(old)));

    // A learned profile gains the new calls too, but an exact one only moves what it has.
    let learned = text.replace("\"analysis\"", "\"recording\"");
    let rebound = rebind(&root(), &learned, &read(&learned), &Default::default()).unwrap();
    assert_eq!(rebound.gained, ["setsid"]);
    let learned = learned.replace("\"rebind\"", "\"numbers\"");
    let rebound = rebind(&root(), &learned, &read(&learned), &Default::default()).unwrap();
    assert!(
        rebound.gained.is_empty() && rebound.changes[0].moved == 1,
        "{}",
        write::objects(&read(&rebound.text).objects)
    );
}

static SAMPLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    compile(
        directory.path(),
        r#"void _start(void) { asm("mov $60, %eax; syscall"); }"#,
        "-nostdlib -Wl,-z,noseparate-code",
    );
    fs::read(directory.path().join("a.out")).unwrap()
});

#[test]
fn what_is_no_program_of_this_machine_is_named() {
    let with = |at: usize, byte| [&SAMPLE[..at], &[byte], &SAMPLE[at + 1..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "empty"),
        (b"#!/bin/sh\n".to_vec(), "script"),
        (vec![0; 4096], "not an ELF file"),
        (SAMPLE[..40].to_vec(), "truncated"),
        (SAMPLE[..SAMPLE.len() / 2].to_vec(), "truncated"),
        (with(18, 183), "arm64"),
        (with(16, 1), "neither a program nor"),
    ] {
        let error = format!("{:#}", Elf::parse(bytes).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn a_damaged_file_causes_no_panic(changes: [(prop::sample::Index, u8); 6]) {
        let mut bytes = SAMPLE.clone();
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Ok(elf) = Elf::parse(bytes) {
            let found = analysis::instructions(&elf);
            prop_assert!(found.iter().all(|one| (one.offset as usize) < elf.bytes.len()));
        }
    }
}
