//! `--ask`, on a terminal and without one.

use super::*;
use crate::harness::screen::Screen;

pub fn trials() -> Vec<Trial> {
    trials![once: answers_hold_once_or_always, without_a_terminal_nothing_is_asked]
}

fn answers_hold_once_or_always() {
    web::serve();
    outside(
        "mkdir ~/.ssh; echo first-$((1+1)) > ~/one; echo second-$((1+1)) > ~/two; echo MARKED > ~/.ssh/id",
    );
    let (mut screen, mut shell) = Screen::with_bash(as_user("setsid"));
    screen.types("", "out> ");
    screen.types(
        "sxnctl run --ask sh -c 'cat ~/.ssh/id ~/one ~/one ~/two; echo > .envrc; echo A=1 > .env'\n",
        "let cat read",
    );
    screen.types("", "/one? [o]nce");
    screen.types("o\n", "first-2");
    screen.types("", "first-2");
    screen.types("", "/two? [o]nce");
    screen.types("what\n", "/two? [o]nce");
    screen.types("a\n", "second-2");
    screen.types("", "/.envrc? [o]nce");
    screen.types("\n", "/.env? [o]nce");
    screen.types("o\n", "looks like theft");
    screen.types("", "out> ");
    assert!(!exists(".envrc") && holds(".env", "A=1\n"));

    screen.types("all_proxy=http://127.0.0.1:80 sxnctl run --ask sh -c 'mkdir .vscode && echo > .vscode/tasks.json; curl -s http://remote.test/a'\n", "/.vscode? [o]nce");
    screen.types("o\n", "connect to tcp://remote.test:80? [o]nce");
    screen.types("a\n", "remote.test\r");
    screen.types("", "out> ");
    screen.types("exit\n", "exit");
    shell.wait().unwrap();
    assert!(exists(".vscode/tasks.json"));

    let script = "! cat ~/one; cat ~/two; curl -s http://remote.test; ! (echo > .vscode/tasks.json)
        for answers in ~/.local/state/sxn/run/*; do ! (echo >> $answers); done";
    assert_eq!(
        Engine::VIEW.must("all_proxy=http://127.0.0.1:80 -- --write ~/.local", script),
        "second-2\nremote.test\n"
    );
    outside("mkdir ../other; cd ../other; ! sxnctl run cat ~/two");
}

fn without_a_terminal_nothing_is_asked() {
    outside("echo data > ~/file");
    typed("echo a | sxnctl run --ask cat ~/file", "").exits(1).says("the sandbox refused");
}
