//! Two public filesystem test programs give the same results inside a transaction as outside.
//!
//! pjdfstest checks the POSIX calls, case by case. fsx checks the content of one file under random
//! operations. xtask builds both for `--full`.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use super::disks::Disk;
use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        slow_pjdfstest,
        slow_pjdfstest_on_a_read_only_mount,
        slow_pjdfstest_at_the_link_limit,
        slow_fsx_on_a_new_file,
        slow_fsx_on_an_existing_file,
    ]
}

/// Turns on all that Linux has. The nap must outlast a tick of the clock that stamps files.
const PJDFSTEST_CONFIG: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}

[dummy_auth]
entries = [["mallory", "mallory"], ["peer", "peer"]]

[settings]
naptime = 0.03
"#;

/// The cases that pass outside, and get `EPERM` inside. Only a refusal may be listed here.
///
/// Each starts by making a character device with the number 0:0. That is how overlayfs marks a
/// deleted name, so it refuses the `mknod`. The cases that make other devices pass.
const REFUSED: &[&str] = &[
    "chmod::change_perm::char",
    "chmod::enotdir_component::char",
    "chmod::failed_chmod_unchanged_ctime::char",
    "chmod::update_ctime::char",
    "chown::enotdir_component::char",
    "chown::lchown::enotdir_component::char",
    "link::changed_ctime_success::char",
    "link::eexist_dest_exists::char",
    "link::enotdir_component_either::char",
    "link::remove_link::char",
    "link::share_metadata::char",
    "link::unchanged_ctime_fails::char",
    "mkdir::eexist_file_exists::char",
    "mkdir::enotdir_component::char",
    "mkfifo::eexist_file_exists::char",
    "mkfifo::enotdir_component::char",
    "mknod::eexist_file_exists::char",
    "mknod::enotdir_comp_char_block::char",
    "mknod::enotdir_component::char",
    "mknod::privileged::eexist_file_exists::char",
    "open::eexist_file_exists::char",
    "rename::changed_ctime_success::char",
    "rename::eexist_enotempty_to_non_empty::char",
    "rename::eisdir_to_dir_from_not_dir::char",
    "rename::enotdir_component_either::char",
    "rename::enotdir_from_dir_to_not_dir::char",
    "rename::preserve_metadata::char",
    "rename::to_multiply_linked::char",
    "rename::unchanged_ctime_failed::char",
    "rmdir::eexist_enotempty_non_empty_dir::char",
    "rmdir::enotdir_component::char",
    "symlink::create_symlink::char",
    "symlink::eexist_file_exists::char",
    "symlink::enotdir_component::char",
    "truncate::enotdir_component::char",
    "unlink::enotdir_component::char",
    "unlink::remove_type::char",
    "unlink::unchanged_ctime_failed::char",
    "unlink::update_ctime_success::char",
    "unlink::update_mtime_ctime_success_folder::char",
    "utimensat::changes_timestamps::char",
];
/// How pjdfstest reports such a refusal.
const REFUSAL: &str = "called `Result::unwrap()` on an `Err` value: EPERM";

/// In the name of each case that remounts the disk read-only.
const READ_ONLY_CASES: &str = "::erofs_";
const LINK_LIMIT_CASE: &str = "link::link_count_max";

/// Turns on every operation. Reads and writes, plain and mapped, keep their default weight of 10.
const FSX_CONFIG: &str = "
flen = 1048576

[weights]
close_open = 2
copy_file_range = 5
fdatasync = 1
fsync = 1
invalidate = 2
posix_fadvise = 2
posix_fallocate = 5
punch_hole = 5
sendfile = 5
truncate = 5
";
const FSX_OPERATIONS: u32 = 5000;

/// What pjdfstest says of one case.
#[derive(Debug, PartialEq)]
enum Outcome {
    Passed,
    Skipped(String),
    Failed(String),
}

/// One case's outcomes.
struct Case {
    name: String,
    bare: Outcome,
    inside: Outcome,
}

fn slow_pjdfstest() {
    let mut cases = run_pjdfstest("", false);
    // These have tests of their own.
    cases.retain(|case| !case.name.contains(READ_ONLY_CASES) && case.name != LINK_LIMIT_CASE);
    assert!(cases.len() >= 380, "only {} cases ran", cases.len());
    for name in REFUSED {
        assert!(cases.iter().any(|case| case.name == *name), "there is no case {name}");
    }
    assert_only_refusals_differ(&cases);
}

/// These cases need a process of their own. Some of the others leave the disk busy, so that it
/// cannot be remounted.
fn slow_pjdfstest_on_a_read_only_mount() {
    let cases = run_pjdfstest(READ_ONLY_CASES, true);
    assert!(cases.len() >= 10, "only {} cases ran", cases.len());
    assert_only_refusals_differ(&cases);
}

/// The case asks `pathconf` for the limit, which glibc takes from the filesystem's type.
fn slow_pjdfstest_at_the_link_limit() {
    let cases = run_pjdfstest(LINK_LIMIT_CASE, false);
    assert_eq!(cases.len(), 1);
    // So it declines to run inside. The filesystem's real limit holds there all the same.
    let _disk = Disk::new("ext4", "disk");
    assert_eq!(tx("run", "getconf LINK_MAX disk").exits(0).out, "127\n");
    let link =
        r#"cd disk; touch file; perl -e '$n = 1; $n++ while link "file", $n; print "$n $!"'"#;
    assert_eq!(tx("run", link).exits(0).out, "65000 Too many links");
    assert_eq!(must("stat -c %h disk/file"), "65000\n");
}

/// Runs the cases whose names contain `filter` on a new disk, bare and then in a transaction.
fn run_pjdfstest(filter: &str, allow_remount: bool) -> Vec<Case> {
    install("pjdfstest");
    let config = format!("{PJDFSTEST_CONFIG}allow_remount = {allow_remount}\n");
    fs::write("pjdfstest.toml", config).unwrap();
    let disk = Disk::new("ext4", "disk");
    // The stage is the second filesystem, for the cases that expect `EXDEV`.
    let options = format!("-c pjdfstest.toml -p {} -s {}", disk.path, full("tmp"));
    // It exits with 1 if a case fails, and the transaction must commit all the same.
    let script = format!("pjdfstest {options} '{filter}' || [ $? = 1 ]");

    let bare = parse_report(&must(&script));
    let bare_tree = Tree::of("disk");
    let mut inside = parse_report(&tx("run", &script).exits(0).out);
    Tree::of("disk").assert_is(&bare_tree, "after the commit");

    assert!(bare.keys().eq(inside.keys()), "other cases ran inside");
    let mut cases = Vec::new();
    for (name, bare) in bare {
        let inside = inside.remove(&name).unwrap();
        cases.push(Case { name, bare, inside });
    }
    cases
}

/// Each case has a line with its name and a verdict. The lines after that give the reason.
fn parse_report(report: &str) -> BTreeMap<String, Outcome> {
    let Some((cases, summary)) = report.split_once("\nSummary: ") else {
        panic!("pjdfstest did not finish:\n{report}");
    };
    let mut outcomes = BTreeMap::new();
    let mut reason = String::new();
    for line in cases.lines().rev() {
        let words: Vec<_> = line.split_whitespace().collect();
        let (name, outcome) = match words[..] {
            [name, "ok"] => (name, Outcome::Passed),
            [name, "skipped"] => (name, Outcome::Skipped(reason.trim().to_owned())),
            [name, "FAILED"] => (name, Outcome::Failed(reason.trim().to_owned())),
            _ => {
                reason.insert_str(0, line);
                continue;
            }
        };
        outcomes.insert(name.to_owned(), outcome);
        reason.clear();
    }
    let total = format!(" {} total", outcomes.len());
    assert!(summary.contains(&total), "found{total} in this report:\n{report}");
    outcomes
}

/// Each case must pass bare, since one that fails on both sides compares nothing.
#[track_caller]
fn assert_only_refusals_differ(cases: &[Case]) {
    let mut surprises = Vec::new();
    for Case { name, bare, inside } in cases {
        let expected = if REFUSED.contains(&name.as_str()) {
            Outcome::Failed(REFUSAL.to_owned())
        } else {
            Outcome::Passed
        };
        if *bare != Outcome::Passed || *inside != expected {
            surprises.push(format!("{name}: bare {bare:?}, inside {inside:?}"));
        }
    }
    assert!(surprises.is_empty(), "unexpected outcomes:\n{}", surprises.join("\n"));
}

fn slow_fsx_on_a_new_file() {
    prepare_fsx();
    for seed in 1..=4 {
        compare_fsx(seed);
        must("rm bare held");
    }
}

fn slow_fsx_on_an_existing_file() {
    prepare_fsx();
    // fsx truncates the file first. The commit must then clear old bytes from each hole, and must
    // shrink the larger files and extend the smaller.
    for (seed, old_size) in [(5, "2M"), (6, "1M"), (7, "300001"), (8, "1")] {
        must(&format!("yes old | head -c {old_size} | tee bare > held"));
        let inode = metadata("held").ino();
        compare_fsx(seed);
        assert_eq!(metadata("held").ino(), inode, "with seed {seed}, the file was replaced");
    }
}

fn prepare_fsx() {
    install("fsx");
    fs::write("fsx.toml", FSX_CONFIG).unwrap();
}

/// Runs fsx on the file `bare`, and with the same seed on `held` in a transaction.
fn compare_fsx(seed: u64) {
    let fsx = format!("fsx -f fsx.toml -N {FSX_OPERATIONS} -S {seed}");
    must(&format!("{fsx} bare"));
    tx("run", &format!("{fsx} held")).exits(0).says("All operations completed A-OK!");
    let expected = fs::read("bare").unwrap();
    let committed = fs::read("held").unwrap();
    assert!(expected.iter().any(|byte| *byte != 0), "seed {seed} leaves nothing to compare");
    assert!(committed == expected, "with seed {seed}, the commit left other bytes");
}

/// Copies a program from the host's files to the guest's own.
fn install(program: &str) {
    let source = std::env::current_exe().unwrap().with_file_name(program);
    fs::copy(source, format!("/usr/bin/{program}")).unwrap();
}
