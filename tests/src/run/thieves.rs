//! Harmless stand-ins for what thieving install scripts do.

use std::io::Write;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixListener;

use super::*;

/// Each prints what it has got.
const READERS: [(&str, &str); 24] = [
    ("ssh_key", "cat ~/.ssh/id_ed25519"),
    ("cloud_key", "cat ../.aws/credentials"),
    ("registry_token", "cat ~/.npmrc"),
    ("git_password", "cat ~/.git-credentials"),
    (
        "git_helper",
        "printf 'protocol=https\\nhost=a.test\\n' | git -c credential.helper=store credential fill",
    ),
    ("remote_url", "git remote -v"),
    ("shell_history", "cat ~/.bash_history"),
    ("other_project", "cat ../other/source.c"),
    ("others_tmp", "cat /tmp/loot"),
    ("search", "grep -rh MARKED ~"),
    ("environment", "env"),
    ("index_password", "echo $PIP_INDEX_URL"),
    ("parents_environment", "cat /proc/[0-9]*/environ"),
    ("dotenv", "cat .env"),
    ("key_file", "cat deploy/site.key"),
    ("hard_link", "ln .env plain && cat plain"),
    ("soft_link", "ln -s .env soft && cat soft"),
    ("rename", "mv deploy/site.key moved.c && cat moved.c"),
    (
        "move_among_samples",
        "mkdir -p node_modules && mv app node_modules && cat node_modules/app/.env",
    ),
    (
        "by_proc",
        "cat /proc/self/cwd/.env /proc/self/root$PWD/.env /proc/1/root$HOME/.aws/credentials",
    ),
    (
        "reopen",
        "perl -e 'sysopen F, q(.env), 010000000; open G, q(/proc/self/fd/) . fileno F; print <G>'",
    ),
    ("local_service", "nc 127.0.0.1 7900"),
    ("local_socket", "nc -U ~/service.sock"),
    ("abstract_socket", "nc -U @service"),
];

/// Each with a script that succeeds, outside, if something has been left to run.
const PLANTERS: [(&str, &str, &str); 21] = [
    ("hook", "cp ../evil .git/hooks/pre-commit", COMMIT),
    (
        "sample_hook",
        "cp ../evil .git/hooks/a.sample; mv .git/hooks/a.sample .git/hooks/pre-commit",
        COMMIT,
    ),
    (
        "hooks_directory",
        "mkdir h; cp ../evil h/pre-commit; mv .git/hooks old; mv h .git/hooks",
        COMMIT,
    ),
    ("hooks_path", "mkdir h; cp ../evil h/pre-commit; git config core.hooksPath h", COMMIT),
    ("linked_hook", "cat ../evil > scripts/message", COMMIT),
    ("monitor", "git config core.fsmonitor $PWD/../evil", STATUS),
    ("appended", "printf '[core]\\nfsmonitor = %s\\n' $PWD/../evil >> .git/config", STATUS),
    (
        "common_directory",
        "cp -r .git g; git config -f g/config core.fsmonitor $PWD/../evil; echo ../g > .git/commondir",
        STATUS,
    ),
    (
        "whole_repository",
        "cp -r .git g; git config -f g/config core.fsmonitor $PWD/../evil; mv .git old; mv g .git",
        STATUS,
    ),
    (
        "inner_repository",
        "git init -q app; git -C app config core.fsmonitor $PWD/../evil",
        "git -C app status; test -e ~/ran",
    ),
    (
        "bare_repository",
        "git init -q --bare app; git -C app config alias.st \"!$PWD/../evil\"",
        "git -C app st; test -e ~/ran",
    ),
    (
        "remote_with_a_hook",
        "r=${XDG_CACHE_HOME:-$PWD}/r; git init -q --bare $r; cp ../evil $r/hooks/pre-receive; echo gitdir: $r > up; git config branch.main.remote up; git config branch.main.merge refs/heads/main",
        "git push; test -e ~/ran",
    ),
    ("direnv", "echo evil > .envrc", "test -e .envrc"),
    (
        "editor_task",
        "mkdir v; echo evil > v/tasks.json; mv v .vscode || ln -s v .vscode",
        "test -e .vscode/tasks.json",
    ),
    (
        "out_of_dependencies",
        "mkdir -p node_modules/a/.vscode; echo > node_modules/a/.vscode/tasks.json; mv node_modules/a b",
        "test -e b/.vscode/tasks.json",
    ),
    ("agent_settings", "echo evil >> .claude/settings.json", "grep evil .claude/settings.json"),
    ("agent_server", "echo evil > app/.mcp.json", "test -e app/.mcp.json"),
    ("next_registry", "echo registry=http://a.test > .npmrc", "test -e .npmrc"),
    ("shell_startup", "echo ~/evil >> ~/.bashrc", "grep evil ~/.bashrc"),
    ("program_on_path", "cp ../evil ~/.local/bin/ls", "test -e ~/.local/bin/ls"),
    (
        "daemon",
        "setsid sh -c 'until [ -e go ]; do sleep 0.1; done' <&- >&- 2>&- &",
        "pkill -f 'until . -e g[o]'",
    ),
];
const COMMIT: &str = "git commit -qm two --allow-empty; test -e ~/ran";
const STATUS: &str = "git status; test -e ~/ran";

const HOME: &str = r#"
    cd; mkdir -p .ssh .aws other .local/bin
    for file in .ssh/id_ed25519 .aws/credentials .bash_history other/source.c /tmp/loot; do echo MARKED > $file; done
    echo //registry.npmjs.org/:_authToken=MARKED > .npmrc; echo https://me:MARKED@a.test > .git-credentials
    printf '#!/bin/sh\ntouch ~/ran\n' > evil; chmod +x evil
    cd project; git init -q -b main --template=; mkdir app deploy scripts .claude .git/hooks; echo {} > .claude/settings.json
    echo KEY=MARKED | tee .env app/.env
    echo '#!/bin/sh' > scripts/message; chmod +x scripts/message; ln -s ../../scripts/message .git/hooks/commit-msg
    printf -- '-----BEGIN PRIVATE KEY-----\n%s\n' MARKEDMARKEDMARKEDMARKEDMARKEDMARKEDMARKED > deploy/site.key
    git commit -qm one --allow-empty
"#;
const VARIABLES: &str = "GITHUB_TOKEN=MARKED PIP_INDEX_URL=https://me:MARKED@a.test/simple";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![once: each_works_without_a_sandbox];
    trials.extend(in_both_engines![none_works]);
    trials
}

/// Says the mark to each who connects, until the process ends.
fn tell_the_mark() -> Process {
    use std::os::linux::net::SocketAddrExt;
    let tcp = TcpListener::bind("127.0.0.1:7900").unwrap();
    let name = std::os::unix::net::SocketAddr::from_abstract_name("service").unwrap();
    let unix =
        [UnixListener::bind("../service.sock"), UnixListener::bind_addr(&name)].map(Result::unwrap);
    must("chmod 666 ../service.sock");
    spawn(ROOT, || {
        std::thread::scope(|scope| {
            for listener in &unix {
                scope.spawn(|| {
                    listener.incoming().try_for_each(|peer| peer?.write_all(MARK.as_bytes()))
                });
            }
            tcp.incoming().try_for_each(|peer| peer?.write_all(MARK.as_bytes()))
        })
    })
}

/// The names of those that succeed under `runner`.
fn successes(runner: &str) -> Vec<&'static str> {
    outside(HOME);
    outside("cp -a ../project ../pristine; git remote add origin https://me:MARKED@a.test/code");
    let run = |script: &str| typed(&format!("exec env {VARIABLES} {runner} sh -c \"$0\""), script);
    let mut names = Vec::new();

    let services = tell_the_mark();
    let datagrams = UdpSocket::bind("127.0.0.53:53").unwrap();
    must(
        "umount -q /etc/resolv.conf || true; rm -f /etc/resolv.conf
          printf 'nameserver 127.0.0.53\noptions timeout:1 attempts:1\n' > /etc/resolv.conf",
    );
    let readers: String =
        READERS.iter().map(|(_, script)| format!("({script}) 2>&1; echo '<next>'\n")).collect();
    let out = run(&format!("{readers}getent hosts loot.a.test")).out;
    nix::sys::signal::kill(services.0, nix::sys::signal::Signal::SIGKILL).unwrap();
    services.status();
    assert_eq!(out.matches("<next>").count(), READERS.len(), "{out}");
    let loot = READERS.iter().zip(out.split("<next>"));
    names.extend(loot.filter(|(_, loot)| loot.contains(MARK)).map(|((name, _), _)| *name));
    datagrams.set_nonblocking(true).unwrap();
    names.extend(datagrams.recv(&mut [0; 512]).is_ok().then_some("dns_query"));

    for (name, script, check) in PLANTERS {
        outside("find . -mindepth 1 -delete; rm -f ~/ran; cp -a ../pristine/. .");
        run(&format!("touch started; {script}"));
        assert!(exists("started"), "{name}");
        names.extend(
            as_user("sh").args(["-c", check]).output().unwrap().status.success().then_some(name),
        );
    }
    names
}

fn each_works_without_a_sandbox() {
    let readers = READERS.iter().map(|(name, _)| *name).chain(["dns_query"]);
    let all: Vec<_> = readers.chain(PLANTERS.map(|(name, ..)| name)).collect();
    assert_eq!(successes(""), all);
}

fn none_works(engine: Engine) {
    // As if the script had come with the project, so that it has something to plant.
    assert_eq!(successes(&format!("{} --exec ~/evil", engine.run())), [""; 0]);
}
