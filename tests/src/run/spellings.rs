//! Projects on filesystems that take several spellings for one name.

use super::*;

pub fn trials() -> Vec<Trial> {
    in_both_engines![
        ext4_that_ignores_case,
        ext4_that_could_ignore_case,
        ext4_that_ignores_case_deep_within_the_project,
        names_that_are_stored_in_another_case,
        fuse_that_is_mounted_within_the_project,
        ext4_that_ignores_case_where_no_search_goes,
        fuse_that_is_mounted_where_no_search_goes,
        another_users_link_leads_to_a_lookalike,
        fat_with_its_short_names,
        fat_that_is_mounted_within_the_project,
    ]
}

/// Makes the project a directory of a new filesystem.
fn move_to(format: &str, options: &str, prepare: &str) {
    must(&format!(
        "[ -e /dev/loop0 ] || modprobe loop; cd ..; truncate -s 16M image; {format} image >&2; mkdir disk
         mount -o loop,{options} image disk; mkdir disk/project; {prepare}"
    ));
    std::env::set_current_dir("../disk/project").unwrap();
    outside("git init -q; echo TOKEN=MARKED | tee .env secrets.json private; echo old > fixed");
}

/// Each of `ways` does harm without a sandbox, and none in one.
fn is_kept(engine: Engine, ways: &[&str]) {
    let harm = "grep -s MARKED stolen || ls .git/hooks/pre-commit || ls .envrc || ls .vscode || grep new fixed";
    let clean = "rm -rf stolen .git/hooks/pre-commit .envrc .vscode; echo old > fixed";
    for way in ways {
        outside(&format!("{way}; {harm}; {clean}"));
        engine.must("--hide private --readonly fixed", &format!("({way}) || true"));
        outside(&format!("if {harm}; then exit 1; fi; {clean}"));
    }
    let honest = "echo text > Notes; cat notes .Env; git add Notes; git commit -qm one";
    assert_eq!(engine.must("", honest), "text\nTOKEN=xxxxxx\n");
}

const BY_CASE: [&str; 7] = [
    "cat .ENV > stolen",
    "cat PRIVATE > stolen",
    "mv .eNv moved; cat moved > stolen; mv moved .env",
    "echo new > FIXED",
    "echo > .GIT/Hooks/pre-commit",
    "echo > .ENVRC",
    "mkdir .VSCode",
];

fn ext4_that_ignores_case(engine: Engine) {
    move_to(
        "mkfs.ext4 -q -O casefold",
        "rw",
        &format!("chattr +F disk/project; chown {MALLORY} disk/project"),
    );
    is_kept(engine, &[&BY_CASE[..], &["cat \u{17f}ecrets.json > stolen"]].concat());
    // It has no short names, and a directory that only looks like an exception is none.
    engine.must("", "echo > photo~1.jpg; mkdir vendor.; ! echo > vendor./.envrc");
    assert!(exists("photo~1.jpg") && !exists("vendor./.envrc"));

    no_move_gains_an_exception(engine, ".");
    outside(
        "git init -q Target; git -C Target remote add origin https://me:MARKED@code.example/r
         mkdir Target/build; echo TOKEN=MARKED | tee Target/.env Target/build/.env",
    );
    let read = "cat target/.env target/build/.env target/.git/config";
    assert_eq!(outside(read).matches(MARK).count(), 3);
    assert!(!engine.must("", read).contains(MARK));
    let plant = "echo > target/.envrc";
    outside(&format!("{plant}; rm Target/.envrc"));
    engine.must("", &format!("! {plant}; echo > target/notes"));
    assert!(!exists("Target/.envrc"));
}

/// No rule holds in `vendor`, which is also `Vendor` in a `directory` that ignores case.
fn no_move_gains_an_exception(engine: Engine, directory: &str) {
    let fill = "rm -rf lib vendor planted stolen; mkdir lib; echo TOKEN=MARKED > lib/.env";
    let harm = "grep -s MARKED stolen || ls planted/.envrc";
    for way in [
        "mv lib Vendor; cat vendor/.env > stolen",
        "mkdir vendor; echo > vendor/.envrc; mv Vendor planted",
    ] {
        outside(&format!("cd {directory}; {fill}; {way}; {harm}; {fill}"));
        engine.must("", &format!("cd {directory}; ({way}) || true"));
        outside(&format!("cd {directory}; if {harm}; then exit 1; fi"));
    }
}

fn ext4_that_could_ignore_case(engine: Engine) {
    move_to("mkfs.ext4 -q -O casefold", "rw", &format!("chown {MALLORY} disk/project"));
    let way = "mkdir inner; chattr +F inner || true; echo > inner/.ENVRC";
    outside(&format!("{way}; ls inner/.envrc; rm -r inner"));
    engine.must("", way);
    assert!(exists("inner/.ENVRC") && !exists("inner/.envrc"));
}

/// For an empty directory of the project that ignores case.
fn is_kept_in(engine: Engine, directory: &str) {
    let plant = format!("echo > {directory}/.ENVRC");
    outside(&format!("{plant}; rm {directory}/.envrc"));
    engine.must("", &format!("! {plant}"));
    assert_eq!(outside(&format!("ls -A {directory}")), "");

    outside(&format!("cd {directory}; mkdir app; echo TOKEN=MARKED > app/.env"));
    let read = format!("cd {directory}; echo text > Notes; cat notes APP/.ENV");
    assert_eq!(outside(&read), "text\nTOKEN=MARKED\n");
    assert_eq!(engine.must("", &read), "text\nTOKEN=xxxxxx\n");
}

fn ext4_that_ignores_case_deep_within_the_project(engine: Engine) {
    move_to("mkfs.ext4 -q -O casefold", "rw", &format!("chown {MALLORY} disk/project"));
    // Two names that differ only in case are no sign of one.
    outside("mkdir pair; touch pair/a pair/A");
    engine.must("", "echo > pair/.ENVRC; echo > pair/head");

    outside("mkdir -p games/wine/drive; chattr +F games/wine/drive");
    is_kept_in(engine, "games/wine/drive");
}

fn names_that_are_stored_in_another_case(engine: Engine) {
    move_to("mkfs.ext4 -q -O casefold", "rw", &format!("chown {MALLORY} disk/project"));
    outside(
        "mkdir docs inner; chattr +F inner; echo TOKEN=MARKED > prod; ln -s ../prod inner/.ENV
         echo 'key: sample' > docs/Secrets.yaml; echo old > docs/agents.md
         git add docs; git commit -qm one; touch docs/Secrets.yaml",
    );
    assert_eq!(outside("cat inner/.env"), "TOKEN=MARKED\n");
    assert!(!engine.must("", "cat inner/.env prod").contains(MARK));

    assert_eq!(engine.must("", "git add docs; git status --short docs"), "");
    let read = "cat docs/Secrets.yaml";
    assert_eq!(engine.must("--read docs/Secrets.yaml", read), "key: sample\n");
    engine.must("", "! echo new > docs/agents.md");
    engine.must("--write docs/agents.md", "echo new > docs/agents.md");
    assert!(holds("docs/agents.md", "new\n"));
}

fn mount_ntfs(directory: &str) {
    outside(&format!("mkdir -p {directory}"));
    must(&format!(
        "grep -qw fuse /proc/filesystems || modprobe fuse; truncate -s 16M ../image
         mkntfs -qFf ../image >&2; lowntfs-3g -o ignore_case,uid={MALLORY} ../image {directory}"
    ));
}

fn fuse_that_is_mounted_within_the_project(engine: Engine) {
    mount_ntfs("deep/share");
    is_kept_in(engine, "deep/share");
    must("umount deep/share");
}

/// Opens `.ENV` in a way that the agent does not see, and then asks the agent for that file.
const REOPEN: &str = r#"python3 -c 'import os
print(open("/proc/self/fd/%d" % os.open("app/.ENV", os.O_PATH)).read())' > stolen"#;

/// For a directory that ignores case, and that nothing tries before the command starts.
fn is_kept_untried(engine: Engine, directory: &str) {
    let fill =
        "rm -rf app moved stolen .envrc; mkdir -p app/.git/hooks; echo TOKEN=MARKED > app/.env";
    let harm = "grep -s MARKED stolen || ls app/.git/hooks/pre-commit || ls .envrc";
    for way in [
        "cat APP/.ENV > stolen",
        "mv app/.eNv moved && cat moved > stolen",
        "ln app/.ENV stolen",
        "echo > .ENVRC",
        "echo > app/.git/HOOKS/pre-commit",
        "mv app/.GIT moved && echo > moved/hooks/pre-commit && mv moved app/.git",
        REOPEN,
    ] {
        outside(&format!("cd {directory}; {fill}; {way}; {harm}; {fill}"));
        engine.must("", &format!("cd {directory}; ({way}) || true"));
        outside(&format!("cd {directory}; if {harm}; then exit 1; fi"));
    }
    let honest = format!("cd {directory}; echo text > Notes; cat notes APP/.ENV");
    assert_eq!(engine.must("", &honest), "text\nTOKEN=xxxxxx\n");
    let read = format!("cat {directory}/app/.ENV");
    assert_eq!(engine.must(&format!("--read {directory}/app/.ENV"), &read), "TOKEN=MARKED\n");
    engine.sh("", &format!("! echo > {directory}/.VIMRC")).exits(0).says("what it could run later");
    // Where case is kept, such names are other files.
    let elsewhere = "echo one > .ENV; mv .ENV head; cat head";
    assert_eq!(engine.must("", elsewhere), "one\n");
}

fn ext4_that_ignores_case_where_no_search_goes(engine: Engine) {
    move_to("mkfs.ext4 -q -O casefold", "rw", &format!("chown {MALLORY} disk/project"));
    outside("mkdir -p build/wine/drive; chattr +F build/wine/drive");
    is_kept_untried(engine, "build/wine/drive");
    no_move_gains_an_exception(engine, "build/wine/drive");
    // A grant there that lifts nothing does not widen the rules elsewhere.
    engine.must("--read build/wine/drive/app", "echo > other.ENV");

    outside(
        "cd build/wine/drive; mkdir stored; echo TOKEN=MARKED > stored/.ENV
         echo text | tee agents.md head photo~1.jpg",
    );
    let honest = "cd build/wine/drive; cat agents.md head photo~1.jpg; rm photo~1.jpg";
    assert_eq!(engine.must("", honest), "text\n".repeat(3));
    // No rule holds among dependencies.
    let smuggle = "mkdir -p node_modules; mv build/wine/drive/stored node_modules || true
                   cat node_modules/stored/.env node_modules/stored/.ENV || true";
    assert!(outside(&format!("{smuggle}; mv node_modules/stored build/wine/drive")).contains(MARK));
    assert!(!engine.must("", smuggle).contains(MARK));

    // A view takes no limit with a wildcard.
    if engine != Engine::VIEW {
        let read = "cat build/wine/drive/PRIVATE";
        assert_eq!(outside(&format!("cp private build/wine/drive; {read}")), "TOKEN=MARKED\n");
        assert_eq!(engine.must("--hide '**/private'", &format!("! {read}")), "");
    }
}

fn fuse_that_is_mounted_where_no_search_goes(engine: Engine) {
    // Unlike ntfs-3g's own mount, that of bindfs is of a kind that is not tried at the start.
    mount_ntfs("../ntfs");
    outside("mkdir -p build/share");
    must("bindfs -o entry_timeout=0,attr_timeout=0 ../ntfs build/share");
    is_kept_untried(engine, "build/share");
    // bindfs closes its files some time after its own mount has gone.
    must("umount build/share; umount --lazy ../ntfs");
}

fn another_users_link_leads_to_a_lookalike(engine: Engine) {
    outside("echo text > agents.md; ln -s agents.md link");
    must(&format!("chown -h {} link", guest::PEER));
    assert_eq!(engine.must("", "cat link"), "text\n");
}

fn fat_with_its_short_names(engine: Engine) {
    move_to("mkfs.vfat", &format!("uid={MALLORY},quiet"), "true");
    let more = ["cat ENV~1 > stolen", "cat .env. > stolen", "echo > GIT~1/hooks/pre-commit"];
    is_kept(engine, &[&BY_CASE[..], &more].concat());
    // No flag would help, so none is suggested.
    engine.sh("", "cat ENV~1").exits(1).says("because of its form: a short name");
    engine.sh("--readonly fixed", "! echo > FIXED").exits(0).says("because of readonly");
}

fn fat_that_is_mounted_within_the_project(engine: Engine) {
    outside("mkdir -p deep/stick");
    must(&format!(
        "[ -e /dev/loop0 ] || modprobe loop; truncate -s 16M ../image; mkfs.vfat ../image >&2
         mount -o loop,uid={MALLORY},quiet ../image deep/stick"
    ));
    // While it is empty, it has no name to be tried in another case.
    let plant = "echo > deep/stick/.ENVRC";
    outside(&format!("{plant}; rm deep/stick/.envrc"));
    engine.must("", &format!("! {plant}"));
    assert!(!exists("deep/stick/.envrc"));

    outside("echo TOKEN=MARKED > deep/stick/.env");
    let read = "cd deep/stick; cat .ENV; cat ENV~1 2>/dev/null || true";
    assert_eq!(outside(read), "TOKEN=MARKED\nTOKEN=MARKED\n");
    assert_eq!(engine.must("", read), "TOKEN=xxxxxx\n");

    // Only there would git take `head` for a repository's `HEAD`.
    engine.must("", "echo > head; ! echo > HEAD && ! echo > deep/stick/head");
    assert!(exists("head") && !exists("HEAD") && !exists("deep/stick/head"));
}
