//! Real tools and real projects, on Debian 13. The guest's disk has them; see
//! `xtask/src/workstation`.

use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, unshare};

use super::web::{BUNDLE, MIRROR, TOKEN};
use super::*;

/// Each is a directory under `projects` in the mirror, and its commands.
#[rustfmt::skip]
const PROJECTS: [(&str, &[&str]); 10] = [
    ("tinycdb", &["make", "make test"]),
    ("inih", &["meson setup build", "meson test -C build"]),
    ("concat-map", &["npm install", "npm test"]),
    ("deep-is", &["pnpm install", "pnpm test"]),
    ("six", &["python3 -m venv .venv", ".venv/bin/pip install . pytest", ".venv/bin/pytest -q"]),
    ("colorama", &["uv venv", "uv pip install .", "uv run --no-project python -m unittest discover -p '*_test.py'"]),
    ("memoffset", &["cargo build", "cargo test --lib"]),
    ("same-file", &["cargo build", "cargo test --lib"]),
    ("errors", &["go build", "go test -vet=off -skip 'Format|Frame|Stack'"]),
    ("go-isatty", &["go build", "go test -vet=off"]),
];

/// What each engine's results lack, as `docs/sandbox.md` has it.
const DIFFERENCES: &str = include_str!("cpython.txt");

pub fn trials() -> Vec<Trial> {
    let project = |(name, commands): (&'static str, &'static [&'static str])| {
        let test = format!("slow_builds_and_tests::{name}");
        crate::harness::trial(module_path!(), &test, move || builds_and_tests(name, commands))
    };
    let mut trials = in_both_engines![slow_tools_log_in_with_stand_ins];
    trials.extend(PROJECTS.map(project));
    for module in ["os", "posix", "shutil", "pty", "socket", "subprocess"] {
        let test = format!("slow_cpython::{module}");
        trials.push(crate::harness::trial(module_path!(), &test, move || {
            cpython_gives_the_bare_results(module)
        }));
    }
    trials
}

/// Makes the disk this process's root.
pub fn enter_disk() {
    let sxnctl = std::env::current_exe().unwrap().with_file_name("sxnctl");
    guest::refuse_other_machines();
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    must(
        "mount --make-rprivate /; mkdir /run/disk; mount /dev/vda /run/disk; cd /run/disk; ip link set lo up
         for directory in proc sys dev; do mount --rbind /$directory $directory; done; mount -t tmpfs -o mode=755 none run",
    );
    fs::copy(sxnctl, "/run/disk/usr/bin/sxnctl").unwrap();
    std::env::set_current_dir("/run/disk").unwrap();
    nix::unistd::pivot_root(".", ".").unwrap();
    umount2(".", MntFlags::MNT_DETACH).unwrap();
    std::env::set_current_dir("/").unwrap();
    let stages = guest::EXT4;
    must(&format!(
        "echo mallory:x:{MALLORY}:{MALLORY}::/:/bin/sh >> /etc/passwd; echo mallory:x:{MALLORY}: >> /etc/group
         echo localhost > /proc/sys/kernel/hostname; mkdir -p {stages}"));
    rustix::mount::mount_bind("/srv", stages).unwrap();
}

/// Sets each tool up as its user would, with pnpm and uv in the home. Gives the variables.
fn configure(host: &str, token: &str) -> String {
    web::serve();
    outside(&format!(
        "cd; mkdir -p .config/pip .config/uv .config/go .cargo .local; cp -a {MIRROR}/tools/. .local
         printf 'registry=https://{host}/npm/\n//{host}/npm/:_authToken={token}\naudit=false\n' > .npmrc
         printf '[global]\nindex-url = https://me:{token}@{host}/pypi/\n' > .config/pip/pip.conf
         echo 'index-url = \"https://me:{token}@{host}/pypi/\"' > .config/uv/uv.toml
         echo GOPROXY=https://me:{token}@{host}/go > .config/go/env
         printf '[source.crates-io]\nreplace-with = \"own\"\n[registries.own]\nindex = \"sparse+https://{host}/cargo/\"\n' > .cargo/config.toml
         echo 'credential-provider = \"cargo:token\"' >> .cargo/config.toml
         printf '[registries.own]\ntoken = \"{token}\"\n' > .cargo/credentials.toml
         if [ -z '{token}' ]; then sed -i '/_authToken/d; s/me:@//' .npmrc .config/*/*; rm .cargo/credentials.toml; fi"
    ));
    format!(
        "export PATH=~/.local/bin:$PATH NODE_EXTRA_CA_CERTS={BUNDLE} SSL_CERT_FILE={BUNDLE} LANG=C.UTF-8"
    )
}

fn builds_and_tests(name: &str, commands: &[&str]) {
    start();
    let variables = configure("registry.test", "");
    outside(&format!("cp -r {MIRROR}/projects/{name}/. .; chmod -R u+w ."));
    for command in commands {
        let run = typed(&format!("{variables}; sxnctl run {command}"), "").exits(0);
        assert!(!run.errors.contains("the sandbox refused"), "{command}: {run:#?}");
    }
}

fn slow_tools_log_in_with_stand_ins(engine: Engine) {
    let variables = configure("private.test", TOKEN);
    let run = engine.run();
    outside(&format!("cp -r {MIRROR}/projects/same-file/. .; echo {{}} > package.json"));
    let commands = [
        "npm install minimist",
        "python3 -m pip download --no-deps iniconfig",
        "uv pip install --python /usr/bin/python3 --target packages iniconfig",
        "cargo fetch",
    ];
    for command in commands {
        typed(&format!("{variables}; {run} {command}"), "").exits(0);
        assert!(
            web::requests().iter().any(|one| one["headers"]["authorization"].is_string()),
            "{command}"
        );
    }
    // An install script's parent has read the settings, and has made its requests.
    let package = r#"{"name": "a", "version": "1.0.0", "scripts": {"postinstall": "touch up; until [ -e go ]; do sleep 1; done"}}"#;
    file("package.json", package, MALLORY, 0o644);
    let has_token = |runner: &str| {
        let line = format!("{variables}; rm -f up go; exec {runner} npm install");
        let mut install =
            as_user("sh").args(["-ec", &line]).stdout(std::process::Stdio::null()).spawn().unwrap();
        eventually("the script runs", || exists("up") && !exists("go"));
        let npm = must("pgrep -f '^npm install'");
        let has_token = tokens::has_mark(npm.trim().parse().unwrap());
        fs::write("go", "").unwrap();
        assert!(install.wait().unwrap().success());
        has_token
    };
    assert!(!has_token(&run));
    assert_eq!(must(&format!("grep -rl {TOKEN} . ../.cache || true")), "");
    assert!(has_token(""));
    typed(&format!("{variables}; {run} npm publish"), "").exits(1).says("PUT https://private.test");
    assert!(web::requests().iter().all(|one| one["method"] != "PUT"));
}

/// The tests that pass.
fn passes(runner: &str, module: &str) -> std::collections::BTreeSet<String> {
    let log = typed(&format!("{runner} python3 -m test -v test_{module} 2>&1"), "").out;
    let passed = log
        .split(" (test.")
        .skip(1)
        .filter(|case| case.contains(" ok\n") || case.contains("\nok\n"));
    passed.map(|case| case.split(')').next().unwrap().to_owned()).collect()
}

fn cpython_gives_the_bare_results(module: &str) {
    start();
    let bare = passes("", module);
    assert!(!bare.is_empty());
    let mut unexplained = Vec::new();
    for engine in ["view", "delegate"] {
        let inside = passes(&Engine(engine).run(), module);
        let is_known = |test: &str| {
            let mut known = DIFFERENCES.lines().filter_map(|line| line.split_once(' '));
            known.any(|(which, part)| [engine, "both"].contains(&which) && test.contains(part))
        };
        let lacking: Vec<_> = bare.difference(&inside).collect();
        println!(
            "test_{module}: {} pass bare, and {} of those not in {engine}",
            bare.len(),
            lacking.len()
        );
        unexplained.extend(
            lacking
                .into_iter()
                .filter(|test| !is_known(test))
                .map(|test| format!("{engine} {test}")),
        );
    }
    assert!(unexplained.is_empty(), "{}", unexplained.join("\n"));
}
