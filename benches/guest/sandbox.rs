//! What each engine of the sandbox costs, beside bubblewrap.

use std::fs;
use std::io::{Read, Write, stdin, stdout};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::machine::{Confinement, measure, sh};
use crate::nginx::{PAGE_BYTES, Server};
use crate::workloads::{median, opens};

const WWW_DATA: u32 = 33;
/// Shared out among the processes of a crowd.
const CALLS: u32 = 50_000;

macro_rules! sandbox {
    ($engine:literal) => {
        concat!(
            "sxnctl sandbox run --engine ",
            $engine,
            " --exec /usr --exec /bin --read /lib --read /lib64 --read /etc --write /srv --write /tmp",
            " --listen tcp://127.0.0.1:8080 --"
        )
    };
}

/// The same paths in each.
const RUNNERS: [&str; 4] = [
    "",
    "bwrap --unshare-all --die-with-parent --new-session --ro-bind /usr /usr --ro-bind /bin /bin --ro-bind /lib /lib \
     --ro-bind /lib64 /lib64 --ro-bind /etc /etc --bind /srv /srv --bind /tmp /tmp --proc /proc --dev /dev",
    sandbox!("view"),
    sandbox!("delegate"),
];

const NGINX: &str = "
    daemon off; worker_processes 1; pid /srv/web/pid;
    events {}
    http { access_log /srv/web/access.log; sendfile on; keepalive_requests 1000000;
           client_body_temp_path /srv/web; proxy_temp_path /srv/web; fastcgi_temp_path /srv/web;
           uwsgi_temp_path /srv/web; scgi_temp_path /srv/web;
           server { listen 127.0.0.1:8080; root /srv/web; } }";

fn as_user(line: &str) -> Result<Command> {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().context("no program")?);
    command
        .args(words)
        .uid(WWW_DATA)
        .gid(WWW_DATA)
        .env_clear()
        .env("PATH", "/usr/bin:/usr/sbin:/bin");
    command.stdin(Stdio::null());
    Ok(command)
}

fn start_up(runner: &str) -> Result<f64> {
    let mut command = as_user(&format!("{runner} /bin/true"))?;
    median(21, 1, || {
        ensure!(command.status()?.success(), "this failed: {runner}");
        Ok(())
    })
}

/// The client is outside. bubblewrap can only share the network whole.
fn nginx(runner: &str) -> Result<[f64; 2]> {
    sh(&format!("rm -rf /srv/web; mkdir /srv/web; chown {WWW_DATA} /srv/web"))?;
    fs::write("/srv/web/page", [b'x'; PAGE_BYTES])?;
    fs::write("/srv/web/nginx.conf", NGINX)?;
    let runner = runner.replace("--unshare-all", "--unshare-all --share-net");
    let mut server =
        as_user(&format!("{runner} nginx -c /srv/web/nginx.conf -e stderr"))?.spawn()?;
    let connect = Server::connect;
    while connect().is_err() {
        ensure!(server.try_wait()?.is_none(), "nginx has exited");
        std::thread::sleep(Duration::from_millis(10));
    }
    let mut stream = connect()?;
    let costs = [median(41, 100, || stream.get_page())?, median(21, 50, || connect()?.get_page())?];
    kill(Pid::from_raw(server.id() as i32), Signal::SIGTERM)?;
    server.wait()?;
    while connect().is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(costs)
}

/// One process of a crowd. It says when it is ready and when it is done, and waits for a word each
/// time.
pub fn opener(calls: u32) -> Result<()> {
    let pause = || stdout().write_all(b"\n").and_then(|()| stdin().read(&mut [0]));
    pause()?;
    ensure!((0..calls).all(|_| opens("/srv/bench/file")), "an open failed");
    Ok(pause().map(drop)?)
}

/// A workload: the cost of open+close while several processes do nothing else.
pub fn crowds() -> Result<()> {
    let hear = |child: &mut Child| {
        anyhow::Ok(child.stdout.as_mut().context("no pipe")?.read_exact(&mut [0])?)
    };
    for count in [1, 10, 100] {
        let mut command = Command::new("guest-bench");
        command
            .args(["opener", &(CALLS / count).to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut crowd = (0..count).map(|_| command.spawn()).collect::<Result<Vec<_>, _>>()?;
        crowd.iter_mut().try_for_each(hear)?;
        let start = Instant::now();
        crowd
            .iter()
            .filter_map(|child| child.stdin.as_ref())
            .try_for_each(|mut pipe| pipe.write_all(b"\n"))?;
        crowd.iter_mut().try_for_each(hear)?;
        println!("open+close, {count} at once\t{}", start.elapsed().as_nanos() / u128::from(CALLS));
        crowd.iter_mut().try_for_each(|child| child.wait().map(drop))?;
    }
    Ok(())
}

pub fn run() -> Result<()> {
    let mut columns = Vec::new();
    for runner in RUNNERS {
        let mut costs = measure(&["checks", "build", "crowds"], Confinement::Under(runner))?;
        let [kept, new] = nginx(runner)?;
        let more = [
            ("nginx request", kept),
            ("nginx, new connection", new),
            ("start-up", start_up(runner)?),
        ];
        costs.extend(more.map(|(name, cost)| (name.into(), cost)));
        columns.push(costs);
    }
    println!("\n| | Bare | bubblewrap | View | Delegate |\n| --- | --: | --: | --: | --: |");
    for (row, (name, bare)) in columns[0].iter().enumerate() {
        let cells = columns[1..]
            .iter()
            .map(|column| format!("{:.0} ({:.3}×)", column[row].1, column[row].1 / bare));
        println!("| {name} | {bare:.0} | {} |", cells.collect::<Vec<_>>().join(" | "));
    }
    Ok(())
}
