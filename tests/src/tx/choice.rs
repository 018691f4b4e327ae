//! Work is not thrown away: not for a name that came and went, a conflict elsewhere, or Ctrl-C.

use nix::sys::signal::{Signal, kill};

use super::obstacles::refused;
use super::*;

pub fn trials() -> Vec<Trial> {
    trials![
        a_name_that_came_and_went_is_no_conflict,
        a_part_is_committed,
        a_part_never_overwrites_a_change,
        a_review_keeps_what_has_lost,
        an_interrupt_is_the_commands_to_handle,
        slow_a_user_replaces_a_hundred_thousand_files,
    ]
}

const GIT: &str = "git -c user.name=a -c user.email=a@example.org -C etc";

fn a_name_that_came_and_went_is_no_conflict() {
    must(&format!("{GIT} init -q; {GIT} add .; {GIT} commit -qm first; sleep 1; {GIT} status"));
    begin_with(&format!("sed -i s/the/a/ etc/c*; {GIT} add config"));
    must(&format!(
        "touch etc/.a etc/.b; mv etc/.a etc/.b; rm etc/.b; mkdir etc/d; rmdir etc/d; {GIT} status"
    ));
    sxnctl("tx commit t").exits(0);
    assert_eq!(must(&format!("{GIT} status -s")), "M  config\n");

    must("rm -r etc/.git");
    refused("ls etc", "touch etc/.swp", 75, "etc/.swp");
    refused("ls etc", "rm etc/.swp; touch etc/.swp", 75, "etc/.swp");
    begin_with("ls etc");
    must("touch etc/.met; sxnctl tx exec t -- sh -c 'echo etc/.* > listing'; rm etc/.met");
    sxnctl("tx commit t").exits(75).says("etc/.met");
}

fn a_part_is_committed() {
    let change = "echo new | tee etc/config etc/secret; mkdir -p new/a new/b; touch new/a/f new/b/f
                  mv logs old; rm -r vault; chmod 700 etc";
    begin_with(change);
    sxnctl("tx diff t --stat").exits(0).says("etc/config  (content)  +1 -1");
    sxnctl("tx commit t --only etc/confg").exits(1).says("no change");
    sxnctl("tx commit t --except logs").exits(1).says("both or neither");
    sxnctl("tx commit t --except vault/key").exits(1).says("cannot be chosen apart");
    sxnctl("tx commit t --only etc/config --only new --except new/b")
        .exits(0)
        .says("3 added, 1 changed");
    assert!(holds("etc/config", "new\n") && holds("etc/secret", SECRET) && exists("vault/key"));
    assert_eq!(must("find new logs; stat -c %a etc"), "new\nnew/a\nnew/a/f\nlogs\n755\n");
    sxnctl("tx undo").exits(0);
    assert!(!config_changed() && !exists("new"));
}

fn a_part_never_overwrites_a_change() {
    let change = "sed -i s/^/+/ etc/config; echo inside >> etc/secret; touch tmp/made";
    begin_with(change);
    must("echo outside > etc/config; ln etc/secret other; echo outside > other");
    sxnctl("tx commit t --except etc/config").exits(75).says("Its changes are kept");
    sxnctl("tx commit t --except etc/config --except other").exits(75);
    sxnctl("tx commit t --only tmp").exits(0);
    assert!(
        holds("etc/config", "outside\n") && holds("etc/secret", "outside\n") && exists("tmp/made")
    );

    // It has lost already when the second change comes, from a transaction.
    begin_with(change);
    must("echo later > etc/config; sxnctl tx run -- sed -i s/outside/later/ etc/secret");
    sxnctl("tx commit t --except etc/config").exits(75).says("etc/secret");
    must("chmod 700 tmp");
    sxnctl("tx commit t --only tmp/made").exits(75);
    sxnctl("tx begin t").exits(0).says("begun anew");
}

fn a_review_keeps_what_has_lost() {
    let mut running = start(
        "run --review --after ./made",
        "sed -i s/^/+/ etc/*; echo touch seen > made; chmod +x made",
    );
    must("echo outside > etc/config");
    running.stdin.take().unwrap().write_all(b"\ny\n").unwrap();
    let run = sxnd::Run::from(running.wait_with_output().unwrap()).exits(75);
    assert!(run.out.starts_with("1 added, 2 changed"), "{}", run.out);
    let name = open().remove(0).name.unwrap();
    sxnctl(&format!("tx commit {name}")).exits(75);
    sxnctl(&format!("tx commit {name} --except etc/config")).exits(0);
    assert!(
        holds("etc/config", "outside\n") && holds("etc/secret", "+the secret\n") && exists("seen")
    );
}

fn an_interrupt_is_the_commands_to_handle() {
    let wait = "echo; while [ ! -e handled ]; do sleep 0.1 || true; done";
    for (trap, code) in [("", 130), ("trap 'touch handled' INT", 0)] {
        fs::write("job", format!("touch etc/made; {trap}\n{wait}; sleep 6")).unwrap();
        let mut terminal = command("script");
        terminal.args(["-qec", "exec env --default-signal sxnctl tx run -- sh job", "/dev/null"]);
        let mut running = terminal.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        io::Read::read_exact(running.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let mut keyboard = running.stdin.take().unwrap();
        keyboard.write_all(b"\x03").unwrap();
        assert_eq!((running.wait().unwrap().code(), exists("etc/made")), (Some(code), code == 0));
    }
    let mut running = start("run", "trap 'exit 0' HUP; touch etc/never");
    let _input = running.stdin.take();
    kill(Pid::from_raw(running.id() as i32), Signal::SIGHUP).unwrap();
    assert!(running.wait().unwrap().code() == Some(129) && !exists("etc/never"));
}

fn slow_a_user_replaces_a_hundred_thousand_files() {
    sxnd::configure("[tx]\nusers = ['mallory']");
    must("mkdir disk; mount -t tmpfs -o nr_inodes=0,mode=777 none disk");
    let _unmount = crate::harness::faults::afterwards(format!("umount -l {}", full("disk")));
    let install = "mkdir disk/node_modules; cd disk/node_modules; seq 1000 | xargs mkdir
                   perl -e 'for $d (1..1000) { open F, \">$d/$_\" or die for 1..100 }'";
    let run =
        |script: &str| sxnd::Run::from(tx_command_as(MALLORY, "run", script).output().unwrap());
    run(install).exits(0);
    run(&format!("rm -r disk/node_modules; {install}; touch second")).exits(0);
    assert_eq!(must("find disk/node_modules -type f | wc -l"), "100001\n");
}
