//! `cargo xtask demo`: three attacks with ordinary programs, without sxn and with it.

use crate::harness::guest::TMPFS;
use crate::harness::prelude::*;

struct Scene {
    title: &'static str,
    /// Each step's user and command. They run in one shell of root's, as a script would.
    steps: &'static [(&'static str, &'static str)],
    /// Succeeds when the harm is done.
    harmed: &'static str,
    harm: &'static str,
}

const SCENES: [Scene; 3] = [
    Scene {
        title: "A start script hands a log to its service, which has made the log a link",
        steps: &[
            ("service", "ln -s ../etc/secret logs/error.log"),
            ("root", "chown service logs/error.log"),
        ],
        harmed: "[ $(stat -c %U etc/secret) = service ]",
        harm: "the service now owns root's secret",
    },
    Scene {
        title: "A script checks that a temporary name is free, and another user takes it",
        steps: &[
            ("root", "[ ! -e drop/dump ]"),
            ("mallory", "touch drop/dump"),
            ("root", "cat etc/secret > drop/dump"),
        ],
        harmed: "[ -s drop/dump ]",
        harm: "mallory's file holds the secret",
    },
    Scene {
        title: "A clean-up job empties a user's cache, which has become a link",
        steps: &[("mallory", "ln -s ../etc home/cache"), ("root", "rm -f home/cache/config")],
        harmed: "[ ! -e etc/config ]",
        harm: "the system's configuration is gone",
    },
];

impl Scene {
    fn play(&self) -> bool {
        enter(TMPFS);
        println!("\n  {}.", self.title);
        let step = |(user, command): &(&str, &str)| {
            let prefix =
                if *user == "root" { String::new() } else { format!("setpriv --reuid {user} ") };
            format!("echo '{user}$ {command}'; {prefix}{command} || true\n")
        };
        let script: String = self.steps.iter().map(step).collect();
        must(&format!("exec 2>&1\n{script}")).lines().for_each(|line| println!("    {line}"));
        let harmed = sh(ROOT, self.harmed);
        println!(
            "    => {}",
            if harmed { format!("HARM: {}", self.harm) } else { "no harm".into() }
        );
        harmed
    }
}

pub fn run() {
    println!("\nWithout sxn:");
    assert!(SCENES.iter().all(Scene::play));
    println!("\nStarting sxnd, with nothing configured. The kernel verifies its programs first.");
    sxnd::start();
    print!("\nroot$ sxnctl status\n{}\nWith sxn:\n", sxnctl("status").exits(0).out);
    assert!(!SCENES.iter().any(Scene::play));
    print!("\nroot$ sxnctl tail --no-follow\n{}", sxnctl("tail --no-follow").exits(0).out);
}
