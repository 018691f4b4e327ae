//! What `sxnctl run` costs, beside the sandboxes that people use for the same job. It runs on the
//! workstation's disk, and `/opt/peers` has the others.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::machine::sh;

const WWW_DATA: u32 = 33;
const HOME: &str = "/srv/home";
const PROJECT: &str = "/srv/home/project";
const LOG: &str = "/srv/output";
const TOKEN: &str = "npm_0123456789abcdefghijklmnopqrstuvwxyz";
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// nginx serves the mirror from a network namespace, since sandbox-runtime reaches no address of its
/// own machine. That also wants /tmp/claude.
const SETUP: &str = r#"
    mkdir -p /srv/web /srv/home/project /srv/home/.npm; cd /srv/web
    mkdir -m 1777 /tmp/claude; ip netns add far; ip link add near type veth peer far netns far
    ip address add 198.51.100.2/24 dev near; ip link set near up
    ip -n far address add 198.51.100.1/24 dev far; ip -n far link set far up
    echo '198.51.100.1 registry.test' >> /etc/hosts
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    openssl req -x509 $key -subj /CN=bench -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt 2> /dev/null
    openssl req -x509 $key -subj /CN=site -addext subjectAltName=DNS:registry.test -addext basicConstraints=CA:FALSE \
        -CA ca.crt -CAkey ca.key -keyout site.key -out site.crt 2> /dev/null
    cat ca.crt >> /etc/ssl/certs/ca-certificates.crt
    cp -r /opt/mirror/npm .; head -c 100000000 /dev/zero > large
    echo 'user www-data; pid /srv/web/pid; events {} http { access_log off; server { listen 443 ssl; root /srv/web;
        ssl_certificate /srv/web/site.crt; ssl_certificate_key /srv/web/site.key; } }' > nginx.conf
    ip netns exec far nginx -c /srv/web/nginx.conf
    cd /srv/home; cp -r /opt/mirror/projects/tinycdb/. project
    echo '{"network": {"allowedDomains": ["registry.test"], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [".", "/srv/home/.npm", "/tmp"], "denyWrite": []}}' > .srt-settings.json
    chown -R www-data: .
"#;

/// Each may change the project and npm's cache, and reach the registry. bubblewrap can only share
/// the network whole.
const RUNNERS: [(&str, &str); 6] = [
    ("Bare", ""),
    (
        "bubblewrap",
        "bwrap --unshare-all --share-net --die-with-parent --ro-bind / / --proc /proc --dev /dev \
         --tmpfs /tmp --bind /srv/home /srv/home",
    ),
    (
        "nono",
        "/opt/peers/nono/bin/nono run --silent --allow /srv/home/project --allow /srv/home/.npm \
         --allow /tmp --read /usr --read /opt/peers --allow-command npm --allow-domain registry.test --",
    ),
    ("sandbox-runtime", "/opt/peers/runtime/bin/srt --"),
    ("`run`", "sxnctl run --preset npm --"),
    ("delegated", "sxnctl run --preset npm --engine delegate --"),
];

struct Job {
    name: &'static str,
    /// A script that is not measured.
    before: &'static str,
    command: &'static str,
    /// Only `run` keeps it from the command; the others hand it over, or hide its file.
    has_token: bool,
    rounds: usize,
}

const CLEAN: &str = "rm -rf node_modules package-lock.json ../.npm/* ../.cache/sxn/run/*/npm/*; echo {} > package.json";
const INSTALL: &str = "/opt/peers/runtime/bin/npm install --loglevel=error --no-audit --no-update-notifier --registry=https://registry.test/npm/ express";
const DOWNLOAD: &str = "curl -fsS -o /dev/null https://registry.test/large";

#[rustfmt::skip]
const JOBS: [Job; 6] = [
    Job { name: "start", before: "", command: "true", has_token: false, rounds: 3 },
    Job { name: "C build", before: "make -s clean", command: "make -s", has_token: false, rounds: 1 },
    Job { name: "`npm install express`", before: CLEAN, command: INSTALL, has_token: false, rounds: 1 },
    Job { name: "the same with a token", before: CLEAN, command: INSTALL, has_token: true, rounds: 1 },
    Job { name: "100 MB over TLS", before: "", command: DOWNLOAD, has_token: false, rounds: 1 },
    Job { name: "the same with a token", before: "", command: DOWNLOAD, has_token: true, rounds: 1 },
];

fn cost(line: &str) -> Result<f64> {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).uid(WWW_DATA).gid(WWW_DATA).current_dir(PROJECT).stdin(Stdio::null());
    command
        .env_clear()
        .env("PATH", "/usr/bin")
        .env("HOME", HOME)
        .env("NODE_EXTRA_CA_CERTS", BUNDLE);
    // nono does not start if its output is a pipe.
    let log = fs::File::create(LOG)?;
    command.stdout(log.try_clone()?).stderr(log);
    let (busy, _) = crate::busy::cost(|| {
        ensure!(command.status()?.success(), "this failed: {line}\n{}", fs::read_to_string(LOG)?);
        Ok(())
    })?;
    Ok(busy as f64)
}

fn measure(job: &Job, runner: &str) -> Result<f64> {
    let token = if job.has_token {
        format!("//registry.test/:_authToken={TOKEN}\n")
    } else {
        String::new()
    };
    let settings = "registry=https://registry.test/npm/\n";
    fs::write(format!("{HOME}/.npmrc"), format!("{settings}{token}"))?;
    let mut costs = Vec::new();
    for _ in 0..job.rounds {
        sh(&format!("cd {PROJECT}; {}\nchown -R www-data: .", job.before))?;
        costs.push(cost(&format!("{runner} {}", job.command))?);
    }
    costs.sort_by(f64::total_cmp);
    Ok(costs[job.rounds / 2])
}

pub fn run() -> Result<()> {
    sh(SETUP)?;
    // All is read from the disk once before.
    for (_, runner) in RUNNERS {
        measure(&Job { rounds: 1, ..JOBS[0] }, runner)?;
    }
    JOBS[1..3].iter().try_for_each(|job| measure(job, "").map(drop))?;
    println!("\n| | {} |", RUNNERS.map(|(name, _)| name).join(" | "));
    for job in &JOBS {
        let bare = measure(job, "")?;
        let mut cells = vec![format!("{:.1}", bare / 1e6)];
        for (_, runner) in &RUNNERS[1..] {
            let cost = match measure(job, runner) {
                Err(error) if !runner.starts_with("sxnctl") => {
                    eprintln!("{error:#}");
                    cells.push("fails".into());
                    continue;
                }
                cost => cost?,
            };
            cells.push(format!("{:.1} ({:+.1}%)", cost / 1e6, 100.0 * (cost - bare) / bare));
        }
        println!("| {}, in millions | {} |", job.name, cells.join(" | "));
    }
    Ok(())
}
