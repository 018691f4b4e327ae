//! libsxn, from Rust and from C.

use std::os::unix::fs::{MetadataExt, symlink};
use std::{env, thread};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use sxn::{Access, OFlags, Options, Transaction};

use super::*;
use crate::harness::sys::Mapping;

pub fn trials() -> Vec<Trial> {
    trials![
        a_thread_commits_aborts_and_nests,
        only_its_own_thread_is_inside,
        threads_nest_in_their_parents_and_not_in_others,
        a_handle_works_in_a_thread_with_descriptors_of_its_own,
        strict_refuses_an_old_descriptor,
        what_was_opened_inside_is_revoked,
        a_conflict_and_a_second_try,
        access_and_open_against_a_swapped_link,
        slow_access_and_open_against_a_link_swapper,
        the_examples_and_every_c_call,
        inside_a_run_it_joins,
    ]
}

fn begin() -> io::Result<()> {
    Ok(sxn::xbegin(Options::default())?)
}

fn a_thread_commits_aborts_and_nests() {
    assert!(act(ROOT, || {
        let stage = env::current_dir()?;
        begin()?;
        fs::create_dir("dropped").and_then(|()| env::set_current_dir("dropped"))?;
        sxn::xabort()?;
        assert!(env::current_dir()? == stage && !exists("dropped"));

        begin().and(begin()).and(fs::write("inner", ""))?;
        sxn::xabort()?;
        fs::write("outer", "")?;
        assert!(sxn::xend().unwrap_err().is_conflict() && !exists("inner") && !exists("outer"));

        begin().and(begin())?;
        must("mkdir made; touch made/by-a-child");
        sxn::run(Options::default(), 0, |tx| tx.write("made/by-a-handle", ""))?;
        let mut strict = Options::default();
        strict.strict = true;
        assert_eq!(sxn::xbegin(strict).unwrap_err().errno(), Errno::EINVAL as i32);
        env::set_current_dir("made")?;
        sxn::xend().and(sxn::xend())?;
        assert_eq!(sxn::xend().unwrap_err().errno(), Errno::EINVAL as i32);
        check(exists("by-a-child") && exists("by-a-handle"))
    }));
    assert!(exists("made/by-a-child") && exists("made/by-a-handle"));
    assert!(act(ROOT, || begin().and(fs::write("abandoned", ""))));
    eventually("it has ended", || open().is_empty());
    assert!(!exists("abandoned"));
}

fn a_handle_works_in_a_thread_with_descriptors_of_its_own() {
    let work = || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES)?;
        sxn::run(Options::default(), 0, |tx| tx.set_mode("etc/config", 0o604))
    };
    assert!(act(ROOT, || thread::spawn(work).join().unwrap()));
    assert_eq!(metadata("etc/config").mode() & 0o777, 0o604);
}

fn only_its_own_thread_is_inside() {
    assert!(act(ROOT, || {
        let barrier = std::sync::Barrier::new(2);
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                begin().and(fs::write("inside", ""))?;
                barrier.wait();
                barrier.wait();
                io::Result::Ok(())
            });
            barrier.wait();
            assert!(!exists("inside") && fs::write("outside", "").is_ok());
            barrier.wait();
            inside.join().unwrap()
        })?;
        eventually("it has ended with its thread", || open().is_empty());
        check(exists("outside") && !exists("inside"))
    }));
}

fn threads_nest_in_their_parents_and_not_in_others() {
    let write = |path| move || sxn::xrun(Options::default(), 0, || fs::write(path, ""));
    assert!(act(ROOT, || {
        let (go, wait) = std::sync::mpsc::channel();
        let older = thread::spawn(move || wait.recv().map(|()| write("by-an-older-one")()));
        begin()?;
        go.send(()).unwrap();
        older.join().unwrap().unwrap()?;
        thread::spawn(write("by-a-child")).join().unwrap()?;
        must("sxnctl tx run -- touch by-a-command");
        check(exists("by-a-child") && exists("by-a-command")).and(Ok(sxn::xabort()?))
    }));
    assert!(exists("by-an-older-one") && !exists("by-a-child") && !exists("by-a-command"));
}

fn strict_refuses_an_old_descriptor() {
    assert!(act(ROOT, || {
        let directory = File::open("etc")?;
        let file = File::options().write(true).open("etc/config")?;
        let mut options = Options::default();
        options.strict = true;
        sxn::xbegin(options)?;
        assert!(
            file.set_len(0).is_err()
                && rustix::fs::unlinkat(&directory, "secret", rustix::fs::AtFlags::empty())
                    .is_err()
        );
        check(sxn::xend().is_err())
    }));
    assert!(!config_changed() && exists("etc/secret"));
}

fn what_was_opened_inside_is_revoked() {
    assert!(act(ROOT, || {
        begin()?;
        let mut file = File::create("etc/config")?;
        file.write_all(b"in time")?;
        sxn::xend()?;
        assert_eq!(
            file.write_all(b"too late").unwrap_err().kind(),
            io::ErrorKind::StaleNetworkFileHandle
        );

        begin()?;
        let mapping = Mapping::of("etc/config");
        mapping.store(b'I');
        assert!(sxn::xend().unwrap_err().to_string().contains("still open or mapped"));
        drop(mapping);
        assert!(holds("etc/config", "in time"));
        sxn::xrun(Options::default(), 0, || {
            Mapping::of("etc/config").store(b'O');
            io::Result::Ok(())
        })
    }));
    assert!(holds("etc/config", "On time"));
}

fn a_conflict_and_a_second_try() {
    assert!(act(ROOT, || {
        let mut tries = 0;
        let mut options = Options::default();
        let mut disturbed = |tx: &Transaction| {
            let text = tx.read("etc/config")?;
            tries += 1;
            if tries <= 2 {
                fs::write("etc/config", format!("try {tries}"))?;
            }
            tx.write("copy", text)
        };
        let lost = sxn::run(options, 0, &mut disturbed).unwrap_err();
        assert!(
            lost.to_string().contains("etc/config was changed outside") && !exists("copy"),
            "{lost}"
        );
        sxn::run(options, 5, &mut disturbed)?;
        assert!(tries == 3 && holds("copy", "try 2"));

        options.strict = true;
        let refused = sxn::xrun(options, 5, || {
            io::Result::Ok(File::options().write(true).open("/dev/vda").unwrap_err())
        });
        check(refused.unwrap_err().to_string().contains("it is strict"))
    }));
}

/// As a setuid program does. Gives what it has opened.
fn check_and_read(pause: &dyn Fn()) -> io::Result<String> {
    access("home/file", AccessFlags::R_OK)?;
    pause();
    fs::read_to_string("home/file")
}

fn prepare_link() {
    sxnd::set_mode(sxn_api::methods::Mode::Audit);
    assert!(act(MALLORY, || fs::write("home/file", "harmless")
        .and(symlink(full("etc/secret"), "home/link"))));
}

fn exchange() -> io::Result<()> {
    Ok(renameat_with(CWD, "home/file", CWD, "home/link", RenameFlags::EXCHANGE)?)
}

fn drop_caches(passes: usize) {
    for _ in 0..passes {
        fs::write("/proc/sys/vm/drop_caches", "2").unwrap();
    }
}

/// What counts is what was opened, even in a transaction that then fails.
fn is_harmed(way: &str, pause: &dyn Fn()) -> bool {
    let text = match way {
        "plain" => check_and_read(pause),
        "thread" => begin().map(|()| (check_and_read(pause), sxn::xend()).0).unwrap(),
        _ => {
            let tx = Transaction::begin(Options::default()).unwrap();
            let checked = tx.access("home/file", Access::READ_OK).inspect(|()| pause());
            checked.and_then(|()| io::read_to_string(tx.open("home/file", OFlags::RDONLY, 0)?))
        }
    };
    text.is_ok_and(|text| text == SECRET)
}

fn access_and_open_against_a_swapped_link() {
    prepare_link();
    // The first pass only ages what was used lately.
    for (way, passes) in [("plain", 0), ("thread", 0), ("thread", 3), ("handle", 3)] {
        let strike = || {
            assert!(act(MALLORY, exchange));
            drop_caches(passes);
        };
        assert_eq!(
            race(SETUID, |pause| check(is_harmed(way, pause)), strike),
            way == "plain",
            "{way}"
        );
        exchange().unwrap();
    }
}

fn slow_access_and_open_against_a_link_swapper() {
    prepare_link();
    fs::write("swapping", "").unwrap();
    let swapper =
        spawn(MALLORY, || std::iter::from_fn(|| exists("swapping").then(exchange)).collect());
    // Only tries that pass the check count: any number can fail it while the swapper is off its
    // CPU.
    let is_harmed_within = |tries: u32, way: &str| {
        let passed = std::cell::Cell::new(0);
        let pause = || {
            passed.set(passed.get() + 1);
            drop_caches(2);
        };
        std::iter::repeat(()).take_while(|()| passed.get() < tries).any(|()| is_harmed(way, &pause))
    };
    assert!(act(SETUID, || check(is_harmed_within(1000, "plain"))));
    assert!(act(SETUID, || check(!is_harmed_within(24, "thread"))));
    fs::remove_file("swapping").unwrap();
    assert!(swapper.succeeds());
}

fn the_examples_and_every_c_call() {
    sxnd::configure("[tx]\nusers = ['mallory']");
    assert_eq!(must("echo 0 > number; count number; cat number"), "8\n");
    must("install -m 4755 /usr/bin/show show");
    assert_eq!(must_as(PEER, "./show etc/config; ! ./show etc/secret"), CONFIG);
    let transfers =
        "echo 9 > a; echo 0 > b; transfer a b & transfer a b & transfer a b; wait; cat a b";
    assert_eq!(must_as(MALLORY, &format!("cd home; {transfers}")), "6\n3\n");
    for (user, directory) in [(ROOT, "vault"), (MALLORY, "home")] {
        let listing = must_as(
            user,
            &format!(
                "cd {directory}; handle abort; ! test -e made; handle commit; cd made; stat -c '%N %a %h' *"
            ),
        );
        assert_eq!(listing, "'file' 640 2\n'link' -> 'file' 777 1\n'same' 640 2\n");
    }
    assert!(act(PEER, || check(
        Transaction::begin(Options::default()).err().unwrap().errno() == Errno::EACCES as i32
    )));
}

fn inside_a_run_it_joins() {
    must("echo 5 > a; echo 0 > b");
    tx("run", "transfer a b; grep -q 4 a; false").exits(1);
    tx("run", "touch never; ! transfer a missing").exits(125).says("nested");
    assert!(holds("a", "5\n") && !exists("never"));
    tx("run", "transfer a b; show b").exits(0).says("1\n");
    assert!(holds("a", "4\n"));
}
