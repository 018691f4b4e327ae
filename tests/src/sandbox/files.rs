//! The rules about paths, ids and the environment.

use std::os::unix::fs::MetadataExt;

use super::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = in_both_engines![
        each_right_is_given_alone,
        hidden_and_readonly_paths_stay_so,
        a_remap_shows_another_path,
        file_calls_give_what_they_give_outside,
        the_start_is_as_the_policy_says,
        ids_are_emulated_and_inherited,
        ids_are_real_for_root,
    ];
    trials.extend(trials![once: patterns_hold_for_names_that_appear_later]);
    trials
}

fn each_right_is_given_alone(engine: Engine) {
    let lay_out = "for d in none r m w x; do mkdir -p $d; echo data > $d/file; echo > $d/old; cp /usr/bin/true $d/true; done";
    let script: String = ["none", "r", "m", "w", "x"]
        .map(|directory| {
            let each = [
                ("read", "read _ < file"),
                ("change", "echo >> file"),
                ("make", "echo > new"),
                ("unlink", "unlink old"),
                ("exec", "./true"),
            ];
            format!(
                "(printf '{directory}: '; cd {directory} 2>/dev/null || exit 0; {}); echo\n",
                steps(&each)
            )
        })
        .concat();
    outside(lay_out);
    assert_eq!(outside(&script).matches(": read change make unlink exec ").count(), 5);
    outside(lay_out);
    let allowed = engine.must("--read r --modify m --write w --exec x", &script);
    assert_eq!(
        allowed,
        "none: \nr: read \nm: change make \nw: read change make unlink \nx: read exec \n"
    );
}

fn hidden_and_readonly_paths_stay_so(engine: Engine) {
    outside(
        "mkdir -p .ssh project/.git; echo key | tee .ssh/id .ssh/config token project/.git/config",
    );
    let script = steps(&[
        ("directory", "grep key .ssh/id"),
        ("file", "grep key token"),
        ("exception", "grep key .ssh/config"),
        ("read", "grep key project/.git/config"),
        ("write", "echo key >> project/.git/config"),
        ("beside", "echo > project/new"),
        ("link", "ln token copy && grep key copy"),
        ("move", "mv .ssh ssh && grep key ssh/id"),
        ("move_above", "mv -T project other && echo >> other/.git/config"),
    ]);
    let flags = "--write . --hide ~/.ssh --hide token --read .ssh/config --readonly project/.git";
    assert_eq!(engine.must(flags, &script), "exception read beside ");
    assert!(holds("project/.git/config", "key\n") && holds(".ssh/id", "key\n"));
    outside("rm -rf ssh other copy");
    assert_eq!(
        outside(&script),
        "directory file exception read write beside link move move_above "
    );
}

fn a_remap_shows_another_path(engine: Engine) {
    outside("echo mine > hosts; mkdir real; echo old > real/file");
    let flags = "--remap /etc/passwd=hosts --remap /data=real --write /data --dir /data";
    assert_eq!(
        engine.must(flags, "cat /etc/passwd /data/file; echo new > made; /bin/pwd"),
        "mine\nold\n/data\n"
    );
    assert!(holds("real/made", "new\n"));
}

fn file_calls_give_what_they_give_outside(engine: Engine) {
    let script = "exec 2>&1; set +e; mkdir work; cd work; umask 027
        mkdir -p a/b/; echo one > a/file; ln -s a/file soft; ln a/file hard; ln -s nowhere dangling; ln -s loop loop
        mkfifo pipe; chmod g+w hard; truncate -s 2 soft; touch -d @1000.5 soft; mv a/b c; echo two > dangling
        setfattr -n user.key -v value soft; getfattr -d hard; cp -a a copy; chown $(id -u) hard
        cat loop a/file/ a/none/../file c/../soft; rmdir a c/.; mv hard none/; mkdir a; ln -s x soft
        readlink -f soft | sed 's,.*/work,,'; stat -c %y hard; stat -f -c %T .
        ln -s /proc/self/fd fds; exec 7< hard; readlink $PWD/fds/7 | sed 's,.*/work,,'; ln -s a/file far; cat a/../far far/../hard
        echo piped | cat /dev/stdin; head -1 /proc/self/status; echo > /dev/shm/$$ && rm /dev/shm/$$
        find . -printf '%p %M %n %s %l\n' | sort; cd ..; rm -r work; ls";
    let expected = outside(script);
    assert!(
        expected.contains("./hard -rw-rw---- 2 2") && expected.contains("user.key=\"value\""),
        "{expected}"
    );
    assert_eq!(engine.must("--write .", script), expected);
}

fn the_start_is_as_the_policy_says(engine: Engine) {
    outside("mkdir start");
    let script = "echo $PWD,$TOKEN,$CC,$MADE,$LC_ALL; mkdir $TMPDIR/shut; echo > $TMPDIR/shut/file; chmod 0 $TMPDIR/shut; echo $TMPDIR";
    let mut command = engine
        .command("--read start --dir start --env CC --env MADE=1 --tmpdir", &["sh", "-ec", script]);
    let out =
        finish(command.envs([("TOKEN", "secret"), ("CC", "cc"), ("LC_ALL", "C")])).exits(0).out;
    let (start, tmpdir) = out.trim_end().split_once('\n').unwrap();
    assert_eq!(start, format!("{},,cc,1,C", full("start")));
    assert!(tmpdir.starts_with("/tmp/") && !exists(tmpdir), "{tmpdir}");
}

fn ids_are_emulated_and_inherited(engine: Engine) {
    let script = "id -u; echo > file; stat -c %u file; chown 5 file
        setpriv --regid 34 --clear-groups setpriv --reuid 33 sh -c '(id -u; id -g); setpriv --reuid 0 true 2>/dev/null || echo stays'
        id -u; cat ../etc/secret 2>/dev/null || echo refused";
    assert_eq!(
        engine.must("--write . --read ../etc --user 0", script),
        "0\n0\n33\n34\nstays\n0\nrefused\n"
    );
    assert_eq!(metadata("file").uid(), MALLORY);
}

fn ids_are_real_for_root(engine: Engine) {
    let run = format!("sxnctl sandbox run --engine {} {SYSTEM} --write ../drop", engine.0);
    assert_eq!(
        must(&format!("{run} --user service --group team -- sh -c 'echo > ../drop/file; id -un'")),
        "service\n"
    );
    assert_eq!(
        (metadata("../drop/file").uid(), metadata("../drop/file").gid()),
        (SERVICE, guest::TEAM)
    );
    let script = steps(&[
        ("device", "mknod ../drop/null c 1 3"),
        ("mode", "chmod 666 /dev/null"),
        ("sysctl", "echo 1 > /proc/sys/vm/drop_caches"),
        ("own", "echo > ../drop/own"),
    ]);
    let output =
        command("sh").args(["-c", &format!("{run} -- sh -c \"$0\""), &script]).output().unwrap();
    assert_eq!(Run::from(output).exits(0).out, "own ");
    assert_eq!(must(&script), "device mode sysctl own ");
}

fn patterns_hold_for_names_that_appear_later() {
    outside("mkdir logs src; echo key > logs/key; echo key > src/a.pem; echo > logs/spent.tmp");
    let script = steps(&[
        ("log", "echo > logs/new.log"),
        ("other", "echo > logs/new.txt"),
        ("key", "cat logs/key"),
        ("disguised", "mv logs/key logs/key.log && grep key logs/key.log"),
        ("pem", "cat src/a.pem"),
        ("unlink", "unlink logs/spent.tmp"),
    ]);
    let flags =
        format!("{SYSTEM} --write logs/*.log --unlink logs/*.tmp --read src --hide src/**/*.pem");
    assert_eq!(
        finish(&mut sandbox(&format!("run {flags} -- sh -c"), &[&script])).exits(0).out,
        "log unlink "
    );
    finish(&mut sandbox(&format!("run --engine view {flags} -- true"), &[]))
        .exits(2)
        .says("has a wildcard");
    outside("echo > logs/spent.tmp");
    assert_eq!(outside(&script), "log other key disguised pem unlink ");
}
