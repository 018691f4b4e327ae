//! What twins cost: each step of a pair's life, and nginx under both kinds of swap.

use std::fs::{self, File};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::machine::{Confinement, measure, sh, unload};
use crate::nginx::{PAGE_BYTES, Server};
use crate::workloads::{getppid, time, transfers};

const POLICY: &str = "/etc/sxn/policy.d/twins.toml";
const SECRET: &str = "/srv/private/secret";
const PROCESSES: usize = 11;

pub fn run() -> Result<()> {
    fs::create_dir("/srv/private")?;
    fs::write(SECRET, [b's'; PAGE_BYTES])?;
    let load = |terms: &str| {
        fs::write(POLICY, format!("[secrets]\npaths = ['{SECRET}']\non_leak = 'swap'\n{terms}"))?;
        sh("sxnctl policy reload > /dev/null")
    };
    let servers = ["nginx-after-secret", "nginx-with-secrets"];
    let without = measure(&servers, Confinement::None)?;
    println!("\n| nginx request | No policy | `swap_at` | With it |\n| --- | --: | --- | --: |");
    for moment in ["leak", "read"] {
        load(&format!("swap_at = '{moment}'"))?;
        for ((name, cost), (_, base)) in measure(&servers, Confinement::None)?.iter().zip(&without)
        {
            println!("| {name} | {base:.0} | {moment} | {:+.2}% |", 100.0 * (cost - base) / base);
        }
    }
    println!("\n| Step | Cost |\n| --- | --: |");
    for (terms, workload) in [("", "pair"), ("swap_at = 'read'", "shadow")] {
        load(terms)?;
        let runs: Vec<_> = (0..PROCESSES)
            .map(|_| measure(&[workload], Confinement::None))
            .collect::<Result<_>>()?;
        for (index, (name, _)) in runs[0].iter().enumerate() {
            let mut costs: Vec<_> = runs.iter().map(|run| run[index].1).collect();
            costs.sort_by(f64::total_cmp);
            println!("| {name} | {:.0} |", costs[PROCESSES / 2]);
        }
    }
    unload(POLICY, "/srv/private")
}

/// For what happens once in a process.
fn once(name: &str, step: impl FnOnce() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    step()?;
    println!("{name}\t{}", start.elapsed().as_nanos());
    Ok(())
}

pub fn pair() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut stream = TcpStream::connect(listener.local_addr()?)?;
    let mut secret = [0; PAGE_BYTES];
    let file = File::open(SECRET)?;
    once("a capture and the first read", || Ok(file.read_exact_at(&mut secret, 0)?))?;
    getppid()?;
    transfers()?;
    once("a swap at a send", || Ok(stream.write_all(&secret)?))?;
    ensure!(std::hint::black_box(secret)[0] == b'x', "it has not been swapped");
    Ok(())
}

pub fn shadow() -> Result<()> {
    let file = File::open(SECRET)?;
    let mut secret = [0; PAGE_BYTES];
    once("a swap at the read", || Ok(file.read_exact_at(&mut secret, 0)?))?;
    ensure!(secret[0] == b'x', "it has not been swapped");
    Ok(())
}

fn get_secret(server: &mut Server) -> Result<()> {
    let wanted = if fs::exists(POLICY)? { b'x' } else { b's' };
    server.get(b"GET /private/secret HTTP/1.1\r\nHost: localhost\r\n\r\n", wanted)
}

pub fn nginx_after_secret() -> Result<()> {
    let mut server = Server::start()?;
    get_secret(&mut server)?;
    time("public, after one for a secret", 41, 100, || server.get_page())?;
    server.stop()
}

pub fn nginx_with_secrets() -> Result<()> {
    let mut server = Server::start()?;
    let mut count = 0;
    time("one in 100 for a secret", 41, 100, || {
        count += 1;
        if count % 100 == 50 { get_secret(&mut server) } else { server.get_page() }
    })?;
    server.stop()
}
