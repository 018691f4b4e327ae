//! Others see all of a commit or none.

use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;

use io_uring::{opcode, types};
use nix::libc::AT_FDCWD;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use rustix::fs::RawDir;

use super::*;
use crate::harness::sys;

pub fn trials() -> Vec<Trial> {
    trials![
        a_reader_waits_until_the_deadline_and_no_longer,
        slow_nobody_waits_for_good_for_a_dead_daemon_and_keeper,
        slow_readers_see_no_torn_state,
        slow_nothing_stays_attached,
    ]
}

const FILES: usize = 12;

/// Every kind of step. Each file's size and content tell the generation.
fn write_generation(number: usize) -> io::Result<()> {
    let text = vec![number as u8; number];
    for index in 0..FILES {
        match index % 2 {
            0 => fs::write(format!("etc/{index}"), &text)?,
            _ => fs::write("draft", &text)
                .and_then(|()| fs::rename("draft", format!("etc/{index}")))?,
        }
    }
    _ = fs::remove_dir_all("etc/directory");
    fs::create_dir("etc/directory").and_then(|()| fs::write("etc/directory/file", &text))?;
    _ = fs::remove_file(format!("etc/is-{}", number - 1));
    fs::write(format!("etc/is-{number}"), "")
}

/// The generations that it sees, one for each call.
fn look() -> io::Result<Vec<usize>> {
    let mut seen = Vec::new();
    for index in 0..FILES {
        let path = format!("etc/{index}");
        let mut text = [0; 256];
        let file = File::open(&path)?;
        let length = file.read_at(&mut text, 0)?;
        check(text[..length].iter().all(|byte| usize::from(*byte) == length))?;
        seen.extend([
            length,
            fs::metadata(&path)?.len() as usize,
            fs::metadata("etc/directory/file")?.len() as usize,
        ]);
    }
    let mut room = [MaybeUninit::uninit(); 4096];
    let mut listing = RawDir::new(File::open("etc")?, &mut room);
    let before = seen.len();
    while let Some(entry) = listing.next() {
        seen.extend(
            entry?
                .file_name()
                .to_str()
                .ok()
                .and_then(|name| name.strip_prefix("is-")?.parse::<usize>().ok()),
        );
        if listing.is_buffer_empty() {
            break;
        }
    }
    check(seen.len() == before + 1).map(|()| seen)
}

/// Whether two readers get through `count` changes with no error, no stop, and no step back in
/// time.
fn is_never_torn(count: usize, change: impl Fn(usize)) -> bool {
    must("rm -rf etc/*; touch reading");
    write_generation(1).unwrap();
    let read = || {
        let mut latest = 1;
        while exists("reading") {
            look()?
                .into_iter()
                .try_for_each(|seen| check(seen >= std::mem::replace(&mut latest, seen)))?;
        }
        check(latest > 1)
    };
    let readers = [spawn(ROOT, read), spawn(PEER, read)];
    (2..count + 2).for_each(change);
    fs::remove_file("reading").unwrap();
    let ends = readers.map(|reader| waitpid(reader.0, Some(WaitPidFlag::WUNTRACED)).unwrap());
    assert!(ends.iter().all(|end| matches!(end, WaitStatus::Exited(_, 0 | 1))), "{ends:?}");
    ends.iter().all(|end| matches!(end, WaitStatus::Exited(_, 0)))
}

fn slow_readers_see_no_torn_state() {
    assert!(
        (0..20).any(|_| !is_never_torn(60, |number| write_generation(number).unwrap())),
        "no harm without sxn"
    );
    let events = Events::from_now();
    assert!(is_never_torn(200, |number| assert!(act(ROOT, || sxn::xrun(
        Default::default(),
        0,
        || write_generation(number)
    )))));
    assert!(events.of_rule("fence").is_empty());
}

/// Stops a commit that has put `a` in place in `directory`, and not yet `b`.
pub fn stop_halfway(user: u32, directory: &str) -> (Tracer, Child) {
    sxnd::sxnctl_as(user, "tx begin t").exits(0);
    sxnd::Run::from(
        tx_command_as(user, "exec t", &format!("touch {directory}/a {directory}/b"))
            .output()
            .unwrap(),
    )
    .exits(0);
    let path = full(directory).replace(crate::harness::guest::EXT4, "");
    commit_until(user, |id| !exists(&format!("../.sxn-tx/{id}/upper{path}/a")))
}

fn a_reader_waits_until_the_deadline_and_no_longer() {
    let events = Events::from_now();
    let (keeper, client) = stop_halfway(ROOT, "etc");
    // The fence does not hold io_uring, which so shows what anyone would see without one.
    let opens = |path: &'static std::ffi::CStr| {
        sys::uring(opcode::OpenAt::new(types::Fd(AT_FDCWD), path.as_ptr()).build(), true).is_ok()
    };
    assert!(act(ROOT, || check(opens(c"etc/a") && !opens(c"etc/b"))));
    assert!(exists("etc/a") && !exists("etc/b"));
    // That has waited, so the deadline has passed, as the daemon sees once it is asked.
    assert_eq!(open().len(), 1);
    let expired = events.of_rule("fence");
    assert!(expired.len() == 1 && expired[0].action == "expired", "{expired:?}");
    keeper.allow(usize::MAX);
    assert!(
        client.wait_with_output().unwrap().status.success() && exists("etc/b") && open().is_empty()
    );
    assert!(
        events.of_rule("fence").len() == 1
            && events.of_rule("transaction")[0].transaction.as_ref().unwrap().fence_expired
    );
}

fn slow_nobody_waits_for_good_for_a_dead_daemon_and_keeper() {
    let events = Events::from_now();
    let (keeper, mut client) = stop_halfway(ROOT, "etc");
    sxnd::stop(Signal::SIGKILL);
    keeper.kill();
    assert_eq!(must("ls etc | xargs; echo more >> etc/config; chmod 700 etc"), "a config secret\n");
    sxnd::start();
    assert!(exists("etc/b") && !client.wait().unwrap().success());
    assert!(events.of_rule("fence").len() == 1 && events.of_rule("recovery").len() == 1);
}

fn slow_nothing_stays_attached() {
    let own = sxnd::status().protections.iter().map(|protection| protection.hooks as usize).sum();
    assert!(act(ROOT, || sxn::xrun(Default::default(), 0, || check(attached_links() > own))));
    eventually("the programs are detached", || attached_links() == own);
    super::obstacles::refused(
        "cat etc/config",
        "echo more >> etc/config",
        75,
        "was changed outside",
    );
}
