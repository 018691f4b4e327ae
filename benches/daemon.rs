//! The daemon's event path and the policy compiler. Neither touches the kernel.

use std::hint::black_box;

use bytemuck::Zeroable;
use criterion::{Criterion, criterion_group, criterion_main};
use sxn_common::record::{Header, VERSION};
use sxn_daemon::events::{EventLog, Finding};
use sxn_daemon::machine::Facts;
use sxn_daemon::store::History;
use sxn_policy::compile::{Scheduled, compile};
use sxn_policy::config::Config;

/// From a kernel record to a committed row, with the history at its limit for most of the run.
fn event(criterion: &mut Criterion) {
    let directory = tempfile::tempdir().unwrap();
    let config = Config { keep: 4 << 20, ..Config::default() };
    let history = History::open(&directory.path().join("events.db"), config.keep).unwrap();
    let mut log = EventLog::new(history, 1, directory.path());
    let facts = Facts::default();
    let texts = [
        "/var/log/app/error.log",
        "/etc/shadow",
        "/usr/bin/chown",
        "/system.slice/logrotate.service",
        "chown\0app\0error.log\0",
    ];
    let lengths = texts.map(|text| text.len() as u32);
    let mut header = Header {
        version: VERSION,
        rule: 1,
        operation: 12,
        action: 2,
        culprit: 1,
        victim_uid: u32::MAX,
        lengths,
        ..Header::zeroed()
    };
    criterion.bench_function("store an event", |bencher| {
        bencher.iter(|| {
            header.sequence += 1;
            let record = [bytemuck::bytes_of(&header), texts.concat().as_bytes()].concat();
            log.finding(&mut Finding::parse(&record).unwrap(), &config, &facts).unwrap();
        });
    });
}

fn policies(criterion: &mut Criterion) {
    let facts = Facts::default();
    for count in [25, 250] {
        let text = |number| {
            let exception = format!(
                "[[except]]\nprograms = ['/opt/{number}/run']\nunder = ['/srv/{number}']\n"
            );
            format!("[scope]\nunits = ['app{number}.service']\n[races]\n{}", exception.repeat(4))
        };
        let texts: Vec<_> = (0..count).map(text).collect();
        criterion.bench_function(&format!("parse and compile {count} policies"), |bencher| {
            bencher.iter(|| {
                let parsed: Vec<_> =
                    texts.iter().map(|text| sxn_policy::parse(text).unwrap()).collect();
                let all: Vec<_> =
                    parsed.iter().map(|policy| Scheduled::always("name", policy)).collect();
                black_box(compile(&all, &facts, 1, jiff::Timestamp::UNIX_EPOCH).unwrap())
            });
        });
    }
}

criterion_group!(benches, event, policies);
criterion_main!(benches);
