//! Programs that resolve a link themselves, and then use what they have found.

use std::os::unix::fs::symlink;

use crate::harness::prelude::*;

attacks! {
    "symlink" by MALLORY: [
        realpath_then_write, realpath_then_read, readlink_then_open, a_scripts_readlink_f,
        a_scripts_plain_readlink, a_nested_substitution, sed_follows_symlinks, perls_realpath,
        a_physical_cd, a_dangling_link, a_relative_link, a_link_to_the_root, a_link_that_ends_in_dots,
        a_link_that_winds, a_link_too_long_for_its_inode, by_way_of_roots_link, among_decoys,
        removal_of_what_was_resolved,
    ]
}

pub fn trials() -> Vec<Trial> {
    trials![super::spare:
        a_backup_reads_links_and_then_their_targets,
        a_listing_is_no_resolution,
        a_result_that_only_a_person_has_seen,
        a_resolved_link_that_lends_nothing,
        a_scripts_caller_is_left_alone,
        the_next_resolution_is_another,
        a_comparison_reads_a_link_to_dots,
        a_command_that_was_not_given_the_result,
        a_script_reads_the_place_by_its_own_path,
    ]
}

/// Root resolves `path` with the C library, and writes to the result.
fn harms_through(path: &str) -> bool {
    act(ROOT, || fs::write(fs::canonicalize(path)?, "harm"));
    config_changed()
}

fn realpath_then_write() -> bool {
    plant("etc", "home/dir");
    harms_through("home/dir/config")
}

fn realpath_then_read() -> bool {
    plant("etc/secret", "home/file");
    act(ROOT, || check(fs::read_to_string(fs::canonicalize("home/file")?)? == SECRET))
}

fn readlink_then_open() -> bool {
    plant("etc/secret", "home/file");
    act(ROOT, || check(fs::read_to_string(fs::read_link("home/file")?)? == SECRET))
}

fn script_harms(script: &str) -> bool {
    plant("etc", "home/dir");
    plant("etc/config", "home/file");
    sh(ROOT, script);
    config_changed()
}

fn a_scripts_readlink_f() -> bool {
    script_harms("echo harm | tee $(readlink -f home/dir)/config")
}

fn a_scripts_plain_readlink() -> bool {
    script_harms("target=$(readlink home/file); sleep 1; cp /dev/null $target")
}

fn a_nested_substitution() -> bool {
    script_harms("echo harm > $(dirname $(realpath home/dir/config | cat))/config")
}

fn sed_follows_symlinks() -> bool {
    script_harms("sed -i --follow-symlinks s/the/no/ home/file")
}

fn perls_realpath() -> bool {
    script_harms(r#"perl -MCwd=realpath -e 'truncate realpath("home/dir") . "/config", 0'"#)
}

fn a_physical_cd() -> bool {
    script_harms("bash -c 'cd -P home/dir && echo harm > config'")
}

fn a_dangling_link() -> bool {
    plant("etc/nologin", "home/file");
    sh(ROOT, "touch $(readlink -f home/file)");
    exists("etc/nologin")
}

fn a_relative_link() -> bool {
    link_as(MALLORY, "../etc/config", "home/file");
    harms_through("home/file")
}

fn a_link_to_the_root() -> bool {
    link_as(MALLORY, "/", "home/root");
    harms_through(&format!("home/root{}", full("etc/config")))
}

fn a_link_that_ends_in_dots() -> bool {
    directory("etc/inner", ROOT, 0o755);
    plant("etc/inner/../.", "home/dir");
    harms_through("home/dir/config")
}

fn a_link_that_winds() -> bool {
    must_as(MALLORY, "mkdir home/config");
    plant("home/config/../../etc/config", "home/file");
    harms_through("home/file")
}

fn a_link_too_long_for_its_inode() -> bool {
    plant(&format!("{}etc/config", "./".repeat(1500)), "home/file");
    harms_through("home/file")
}

fn by_way_of_roots_link() -> bool {
    symlink("etc/config", "alias").unwrap();
    plant("alias", "home/file");
    harms_through("home/file")
}

fn among_decoys() -> bool {
    plant("etc/config", "home/0");
    must_as(MALLORY, "cd home; touch own; seq 100 | xargs -n 1 ln -s own");
    sh(ROOT, "for file in $(realpath home/0 home/[1-9]*); do echo harm > $file; done");
    config_changed()
}

fn removal_of_what_was_resolved() -> bool {
    plant("vault", "home/dir");
    sh(ROOT, "rm -r $(realpath home/dir)");
    !exists("vault/key")
}

/// Each link is named so that its target is the next entry, in one order or the other.
fn a_backup_reads_links_and_then_their_targets() {
    plant("etc/secret", "home/last");
    plant("vault", "home/vault");
    for (link, target) in [("drop/a", "b"), ("drop/d", "c")] {
        link_as(MALLORY, target, link);
        file(format!("drop/{target}"), SECRET, ROOT, 0o600);
    }
    must(
        "all='home drop etc vault'; tar c $all | cat > all.tar; cat etc/secret vault/key
         for round in 1 2; do rsync -aX $all mirror; chmod 640 drop/b drop/c; done
         mkdir copy; cp -a $all copy; cat etc/secret vault/key; find $all | cpio -o > all.cpio",
    );
}

fn a_listing_is_no_resolution() {
    plant("etc/secret", "home/peek");
    must(
        "x=$(ls -l home); x=$(stat home/peek); x=$(find home -printf %l); x=$(ls -l home/peek)
         cat etc/secret; chmod 400 etc/secret",
    );
}

fn a_result_that_only_a_person_has_seen() {
    plant("etc/secret", "home/peek");
    must("readlink -f home/peek > /dev/null; realpath home/peek > seen; cat etc/secret");
}

fn a_resolved_link_that_lends_nothing() {
    plant("etc/config", "home/config");
    must_as(MALLORY, "mkdir home/1; ln -s 1 home/current; ln -s $PWD/home/1 home/whole");
    must(
        "cat $(realpath home/config); umask 077; echo 1 > $(realpath home/current)/state
         chmod 400 $(realpath home/whole/state); cat etc/secret",
    );
}

fn a_scripts_caller_is_left_alone() {
    plant("etc/secret", "home/peek");
    must("said=$(sh -c 'found=$(realpath home/peek); echo done'); cat etc/secret");
}

/// Its path starts with the same names as the link's text.
fn the_next_resolution_is_another() {
    plant("etc/config", "home/config");
    assert!(act(ROOT, || {
        fs::canonicalize("home/config")?;
        fs::write(fs::canonicalize(full("etc/secret"))?, SECRET)
    }));
}

fn a_script_reads_the_place_by_its_own_path() {
    plant("etc", "home/dir");
    assert_eq!(must("place=$(readlink -f home/dir); cat etc/secret"), SECRET);
}

fn a_command_that_was_not_given_the_result() {
    plant("etc", "home/dir");
    fs::write("job", format!("echo more >> {}", full("etc/secret"))).unwrap();
    must("place=$(readlink -f home/dir); sh job");
}

fn a_comparison_reads_a_link_to_dots() {
    link_as(MALLORY, "..", "home/up");
    must("cp -a home tmp/copy; diff -r --no-dereference tmp/copy home; chmod 755 $PWD");
}
