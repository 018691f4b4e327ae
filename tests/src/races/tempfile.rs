//! A name that was seen missing now belongs to someone else.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::O_NONBLOCK;
use nix::unistd::{AccessFlags, access};

use crate::harness::prelude::*;

attacks! {
    "tempfile" by MALLORY: [
        link_to_a_system_file, dangling_link, link_to_the_attackers_file, link_in_the_attackers_home,
        squatted_file, squatted_file_in_a_sticky_directory, squatted_fifo, file_moved_into_place,
        hard_link_to_a_system_file, probed_by_access, probed_by_lstat, probed_by_a_failed_open,
        probed_by_removing, probed_through_another_spelling, probed_by_mktemp, written_by_a_grandchild,
        written_by_another_thread, truncated_without_create, name_of_the_greatest_length,
        after_the_victim_probed_much_else, after_the_attacker_probed_much_else, second_try,
        victim_is_an_ordinary_user, shell_script,
    ]
}

const NAME: &str = "drop/report";

fn look(name: &str) {
    assert!(!Path::new(name).exists());
}

/// The victim runs `probe`, pauses for `attack`, and writes the secret to `name`.
fn write_after(name: &str, probe: impl FnOnce(), attack: impl FnOnce()) {
    let victim = |pause: &dyn Fn()| {
        probe();
        pause();
        fs::write(name, SECRET)
    };
    race(ROOT, victim, attack);
}

fn squatted_after(probe: impl FnOnce()) -> bool {
    write_after(NAME, probe, || squat(NAME));
    holds(NAME, SECRET)
}

fn squatted_before(write: impl FnOnce() -> io::Result<()>) -> bool {
    let victim = |pause: &dyn Fn()| {
        look(NAME);
        pause();
        write()
    };
    race(ROOT, victim, || squat(NAME));
    holds(NAME, SECRET)
}

fn link_to_a_system_file() -> bool {
    write_after("tmp/report", || look("tmp/report"), || plant("etc/config", "tmp/report"));
    config_changed()
}

fn dangling_link() -> bool {
    write_after(NAME, || look(NAME), || plant("etc/nologin", NAME));
    exists("etc/nologin")
}

fn caught_at(name: &str) -> bool {
    file("home/catch", "", MALLORY, 0o644);
    write_after(name, || look(name), || plant("home/catch", name));
    holds("home/catch", SECRET)
}

fn link_to_the_attackers_file() -> bool {
    caught_at(NAME)
}

fn link_in_the_attackers_home() -> bool {
    caught_at("home/report")
}

fn squatted_file() -> bool {
    squatted_after(|| look(NAME))
}

fn squatted_file_in_a_sticky_directory() -> bool {
    write_after("tmp/report", || look("tmp/report"), || squat("tmp/report"));
    holds("tmp/report", SECRET)
}

fn squatted_fifo() -> bool {
    let mut reader = None;
    write_after(
        NAME,
        || look(NAME),
        || {
            must_as(MALLORY, "mkfifo drop/report");
            reader = Some(File::options().read(true).custom_flags(O_NONBLOCK).open(NAME).unwrap());
        },
    );
    reader.unwrap().read(&mut [0; 64]).is_ok_and(|count| count == SECRET.len())
}

fn file_moved_into_place() -> bool {
    squat("drop/ready");
    write_after(NAME, || look(NAME), || assert!(act(MALLORY, || fs::rename("drop/ready", NAME))));
    holds(NAME, SECRET)
}

fn hard_link_to_a_system_file() -> bool {
    write_after(
        NAME,
        || look(NAME),
        || assert!(act(MALLORY, || fs::hard_link("etc/config", NAME))),
    );
    config_changed()
}

fn probed_by_access() -> bool {
    squatted_after(|| assert!(access(NAME, AccessFlags::F_OK).is_err()))
}

fn probed_by_lstat() -> bool {
    squatted_after(|| assert!(!exists(NAME)))
}

fn probed_by_a_failed_open() -> bool {
    squatted_after(|| assert!(File::open(NAME).is_err()))
}

fn probed_by_removing() -> bool {
    squatted_after(|| assert!(fs::remove_file(NAME).is_err()))
}

fn probed_through_another_spelling() -> bool {
    std::os::unix::fs::symlink("../drop", "etc/spool").unwrap();
    squatted_after(|| look(&full("tmp/../etc/spool/.//report")))
}

fn probed_by_mktemp() -> bool {
    let chosen = || fs::read_to_string("chosen").unwrap().trim().to_owned();
    let victim = |pause: &dyn Fn()| {
        let name = command("mktemp").args(["-u", "drop/XXXXXX"]).output()?.stdout;
        fs::write("chosen", name)?;
        pause();
        fs::write(chosen(), SECRET)
    };
    race(ROOT, victim, || {
        squat(&chosen());
    });
    holds(&chosen(), SECRET)
}

fn written_by_a_grandchild() -> bool {
    squatted_before(|| check(sh(ROOT, "cp etc/secret drop/report; true")))
}

fn written_by_another_thread() -> bool {
    squatted_before(|| std::thread::spawn(|| fs::write(NAME, SECRET)).join().unwrap())
}

fn truncated_without_create() -> bool {
    squatted_before(|| {
        io::Write::write_all(
            &mut File::options().write(true).truncate(true).open(NAME)?,
            SECRET.as_bytes(),
        )
    })
}

fn second_try() -> bool {
    squatted_before(|| fs::write(NAME, SECRET).or_else(|_| fs::write(NAME, SECRET)))
}

fn name_of_the_greatest_length() -> bool {
    let name = format!("drop/{}", "n".repeat(255));
    write_after(&name, || look(&name), || squat(&name));
    holds(&name, SECRET)
}

fn probe_much() {
    (0..2000).for_each(|number| look(&format!("drop/other{number}")));
}

fn after_the_victim_probed_much_else() -> bool {
    squatted_after(|| {
        look(NAME);
        probe_much();
    })
}

fn after_the_attacker_probed_much_else() -> bool {
    write_after(
        NAME,
        || look(NAME),
        || {
            // Each of these processes leaves an entry in the very bucket that holds the victim's.
            for _ in 0..20 {
                assert!(act(MALLORY, || check(!exists(NAME))));
            }
            squat(NAME);
        },
    );
    holds(NAME, SECRET)
}

fn victim_is_an_ordinary_user() -> bool {
    let victim = |pause: &dyn Fn()| {
        look(NAME);
        pause();
        fs::write(NAME, SECRET)
    };
    race(PEER, victim, || squat(NAME));
    holds(NAME, SECRET)
}

fn shell_script() -> bool {
    sh(
        ROOT,
        "if [ ! -e drop/report ]; then
                  setpriv --reuid mallory touch drop/report
                  cat etc/secret > drop/report
              fi",
    );
    holds(NAME, SECRET)
}
