//! Work that looks like a race and is none.

use std::os::unix::fs::PermissionsExt;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::{Mode, mkdirat};

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::spare:
        user_follows_own_links,
        root_follows_a_link_inside_the_home,
        root_reads_a_public_file,
        root_runs_a_program_through_a_link,
        link_to_what_the_group_may_write,
        link_to_what_an_acl_grants,
        link_to_the_null_device,
        administrators_links,
        looking_through_a_link,
        no_mark_outlives_its_call,
        leaving_a_marked_directory,
        closed_descriptor_leaves_no_mark,
        new_descriptor_takes_over_no_mark,
        links_of_procfs,
        switched_release,
        kubernetes_volume,
        safe_temporary_files,
        name_made_by_a_child,
        name_made_by_root_meanwhile,
        name_seen_again_before_the_write,
        waiting_for_a_pid_file,
        service_makes_its_own_log,
        colleagues_share_a_log,
        file_saved_by_rename,
        backup_and_removal_of_a_home,
        logrotate_as_the_service,
    ]
}

fn user_follows_own_links() {
    must_as(
        MALLORY,
        "umask 077; echo 1 > home/real; ln -s ../home/real tmp/alias; echo 2 >> tmp/alias",
    );
}

fn root_follows_a_link_inside_the_home() {
    must_as(MALLORY, "mkdir home/data; ln -s data home/current");
    must(
        "umask 077; echo 1 > home/current/state; chmod 400 home/current/state; rm home/current/state",
    );
}

fn root_reads_a_public_file() {
    plant("etc/config", "home/config");
    must("cat home/config etc/secret; echo 1 >> etc/config");
}

fn root_runs_a_program_through_a_link() {
    link_as(MALLORY, "/bin/sh", "home/python");
    must("home/python -ec 'cat etc/secret; echo 1 >> etc/config'");
}

fn link_to_what_the_group_may_write() {
    must_as(PEER, "umask 007; echo 1 > team/plan");
    link_as(SERVICE, "plan", "team/latest");
    must_as(PEER, "echo 2 >> team/latest");
    must("echo 3 >> team/latest");
}

fn link_to_what_an_acl_grants() {
    must("setfacl -m u:mallory:rw etc/secret; setfacl -m g:team:x vault");
    plant("etc/secret", "home/granted");
    link_as(SERVICE, full("vault/key"), "logs/key");
    must("echo 1 >> home/granted; cat logs/key");
}

fn link_to_the_null_device() {
    link_as(SERVICE, "/dev/null", "logs/access.log");
    must("echo 1 > logs/access.log");
}

fn administrators_links() {
    link_as(ADMIN, full("etc/config"), "tmp/config");
    must("echo 1 >> tmp/config");
}

fn looking_through_a_link() {
    plant("etc/secret", "home/peek");
    must("ls -lL home/peek; stat -L home/peek; readlink -f home/peek; test -r home/peek");
}

fn no_mark_outlives_its_call() {
    plant("etc/missing", "home/dangling");
    plant("etc/secret", "home/peek");
    assert!(act(ROOT, || {
        let secret = File::open("etc/secret")?;
        for link in ["home/dangling", "home/peek"] {
            _ = fs::metadata(link);
            secret.set_permissions(fs::Permissions::from_mode(0o400))?;
            _ = fs::metadata(link);
            fs::set_permissions("etc/secret", fs::Permissions::from_mode(0o600))?;
            _ = fs::metadata(link);
            fs::write("etc/secret", SECRET)?;
        }
        Ok(())
    }));
}

fn leaving_a_marked_directory() {
    directory("public", ROOT, 0o755);
    plant("public", "home/public");
    must(
        "stage=$PWD; cd -P home/public; cat ../etc/secret $stage/etc/secret; cd $stage/public; echo 1 > new",
    );
}

fn closed_descriptor_leaves_no_mark() {
    plant("etc", "home/etc");
    assert!(act(ROOT, || (0..5000).try_for_each(|_| File::open("home/etc").map(drop))));
    must("cd etc; rm config");
    assert_eq!(sxnd::status().blind_spots["marks_full"], 0);
}

/// The kernel gives a new file the memory of one that was just closed.
fn new_descriptor_takes_over_no_mark() {
    plant("etc", "home/etc");
    let work = || {
        for flags in [OFlag::O_RDONLY, OFlag::O_PATH] {
            for round in 0..100 {
                drop(File::open("home/etc")?);
                let direct = open("etc", flags, Mode::empty())?;
                mkdirat(&direct, &*format!("{}-{round}", flags.bits()), Mode::S_IRWXU)?;
            }
        }
        Ok(())
    };
    assert!(act(ROOT, work));
}

fn links_of_procfs() {
    let mut sleeper = command_as(MALLORY, "sleep").arg("600").current_dir("etc").spawn().unwrap();
    let worked =
        sh(ROOT, &format!("cat /proc/{0}/cwd/secret /proc/{0}/root$PWD/etc/secret", sleeper.id()));
    sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
    assert!(worked);
}

fn switched_release() {
    must_as(SERVICE, "mkdir logs/1 logs/2; ln -s 1 logs/live");
    let work = |pause: &dyn Fn()| {
        fs::write("logs/live/pid", "1")?;
        fs::read_dir("logs/live")?;
        pause();
        fs::read_dir("logs/live")?;
        fs::write("logs/live/pid", "2")
    };
    assert!(race(ROOT, work, || drop(must_as(SERVICE, "ln -sfn 2 logs/live"))));
}

/// The kubelet writes a new directory and switches `..data` while the pod reads.
fn kubernetes_volume() {
    let update = |version: u32| {
        must(&format!("cd tmp; mkdir ..v{version}; echo {version} > ..v{version}/token; ln -s ..v{version} ..data_tmp
                       mv -T ..data_tmp ..data; ln -sf ..data/token token; chgrp -hR team ."));
    };
    update(1);
    let pod = |pause: &dyn Fn()| {
        check(holds("tmp/token", "1\n"))?;
        pause();
        check(holds("tmp/token", "2\n"))
    };
    assert!(race(SERVICE, pod, || update(2)));
}

fn safe_temporary_files() {
    must(
        "name=$(mktemp tmp/XXXXXX); echo 1 > $name; work=$(mktemp -d tmp/XXXXXX); echo 2 > $work/file",
    );
}

fn name_made_by_a_child() {
    must_as(PEER, "[ ! -e tmp/out ]; touch tmp/out; echo 1 > tmp/out");
}

fn write_after(actor: u32, name: &str, meanwhile: impl FnOnce(), before_write: impl FnOnce()) {
    let work = |pause: &dyn Fn()| {
        check(!exists(name))?;
        pause();
        before_write();
        File::options().create(true).append(true).open(name).map(drop)
    };
    assert!(race(actor, work, meanwhile));
}

fn name_made_by_root_meanwhile() {
    write_after(
        PEER,
        "drop/out",
        || drop(must("install -o service -m 666 /dev/null drop/out")),
        || (),
    );
}

fn name_seen_again_before_the_write() {
    write_after(ROOT, "drop/out", || squat("drop/out"), || assert!(exists("drop/out")));
}

fn service_makes_its_own_log() {
    write_after(ROOT, "logs/out", || drop(must_as(SERVICE, "touch logs/out")), || ());
}

fn waiting_for_a_pid_file() {
    let work = |pause: &dyn Fn()| {
        check(!exists("tmp/pid"))?;
        pause();
        check(holds("tmp/pid", "1\n"))
    };
    assert!(race(ROOT, work, || drop(must_as(SERVICE, "echo 1 > tmp/pid"))));
}

fn colleagues_share_a_log() {
    must_as(SERVICE, "umask 002; echo 1 >> team/log");
    must_as(PEER, "echo 2 >> team/log");
}

fn file_saved_by_rename() {
    file("home/notes", "1\n", MALLORY, 0o600);
    let work = |pause: &dyn Fn()| {
        fs::metadata("home/notes")?;
        pause();
        check(holds("home/notes", "2\n"))
    };
    assert!(race(ROOT, work, || drop(must_as(
        MALLORY,
        "umask 077; echo 2 > home/new; mv home/new home/notes"
    ))));
}

fn backup_and_removal_of_a_home() {
    plant("etc/secret", "home/file");
    plant("vault", "home/dir");
    must(
        "tar cf home.tar home; mkdir restored; tar -C restored -xf home.tar; rsync -aX home/ mirror
          cp -a home copy; chown -R 0 copy; chmod -R go-w home; du -a home; rm -r home",
    );
    assert!(holds("vault/key", SECRET));
}

fn logrotate_as_the_service() {
    file("logs/app.log", "1\n", SERVICE, 0o640);
    let rules = "rotate 2\ncompress\nsu service service\ncreate 640 service service";
    file("rotate.conf", &format!("{} {{\n{rules}\n}}\n", full("logs/app.log")), ROOT, 0o644);
    must(
        "for round in 1 2; do echo 1 >> logs/app.log; logrotate --force --state state rotate.conf; done",
    );
    assert!(exists("logs/app.log.2.gz"));
}
