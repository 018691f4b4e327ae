//! `sxnctl top`.

use nix::sys::signal::Signal;

use crate::harness::prelude::*;
use crate::harness::screen::Screen;

pub fn trials() -> Vec<Trial> {
    trials![it_counts_hits_and_cost, it_outlasts_the_daemon_and_gives_the_terminal_back]
}

fn it_counts_hits_and_cost() {
    let since = must("date +%FT%T.%N%:z; cp /usr/bin/tee 'tee\x1b[2J'");
    plant("etc/config", "home/bait");
    assert!(!simple_attack() && !sh(ROOT, "./tee* home/bait home/bait"));
    let top = format!("top --interval 1s --since {}", since.trim());
    let frame = sxnctl(&format!("{top} --json")).exits(0).json().remove(0);
    let first = |ranking: &str| {
        (frame["hits"][ranking][0]["name"].clone(), frame["hits"][ranking][0]["hits"].clone())
    };
    let program = full("tee\\x1b[2J");
    let expected = [("races symlink", 3), (&program, 2), ("mallory", 3)]
        .map(|(name, hits)| (name.into(), hits.into()));
    assert_eq!(["rules", "programs", "culprits"].map(first), expected, "{frame:#}");
    let daemon = &frame["cost"][0];
    let races = &frame["cost"][1];
    assert!(daemon["part"] == "sxnd" && races["part"] == "races", "{frame:#}");
    let figures = [
        &daemon["cpu_percent"],
        &daemon["memory_bytes"],
        &races["runs_per_second"],
        &races["memory_bytes"],
    ];
    assert!(figures.iter().all(|figure| figure.as_f64().unwrap() > 0.0), "{frame:#}");
    assert!(!sxnctl(&top).exits(0).says(&program).out.contains('\x1b'));
    sxnd::sxnctl_as(PEER, &top).exits(1).says("permission denied");
}

fn it_outlasts_the_daemon_and_gives_the_terminal_back() {
    let (mut screen, mut shell) = Screen::with_bash(command("setsid"));
    screen.types(
        "stty -g > before; sxnctl top --interval 1s --since $(date +%FT%T.%N%:z)\n",
        "CULPRIT",
    );
    sxnd::stop(Signal::SIGKILL);
    screen.types("", "Trying again");
    sxnd::start();
    assert!(!sh(
        ROOT,
        "cp /usr/bin/tee newcomer; ln -s ../etc/config home/link; chown -h mallory home/link; ./newcomer home/link"
    ));
    screen.types("", "/newcomer");
    screen.types("q", "out> ");
    screen.types("stty -g | cmp before; echo code-$?\n", "code-0");
    screen.types("exit\n", "exit");
    shell.wait().unwrap();
}
