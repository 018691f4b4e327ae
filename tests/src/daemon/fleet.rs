//! What a fleet has around sxn: a collector, alerts, and a tool that puts files in place.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use nix::sys::signal::Signal;
use sxn_api::methods::ListPolicies;

use super::sinks::get;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        otlp_tries_again_only_where_the_specification_allows,
        signed_policies_are_dropped_in,
        slow_a_real_collector_gets_what_waited_for_it,
    ]
}

const EXPORTING: &str =
    "metrics.listen = '127.0.0.1:9477'\notlp.endpoint = 'http://127.0.0.1:4318'\n";

/// Gives the value for the collector.
fn metric(name: &str) -> Option<u64> {
    let start = format!("sxn_sink_{name}{{sink=\"otlp\"}} ");
    get("/metrics").ok()?.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}

/// Has root write through mallory's link to each name, and gives the events' ids.
fn attack(names: impl Iterator<Item = String>) -> Vec<String> {
    plant_once(MALLORY, "etc", "home/dir");
    let events = Events::from_now();
    let mut names = names;
    assert!(act(ROOT, || check(
        names.all(|name| fs::write(format!("home/dir/{name}"), "").is_err())
    )));
    events.races().into_iter().map(|event| event.id).collect()
}

/// Takes requests until one has the event `id`, and answers that with `status` and `body`.
fn answer(listener: &TcpListener, id: &str, status: u16, body: &str) {
    loop {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let mut length = 0;
        let header: Vec<_> =
            (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert_eq!(header[0], "POST /v1/logs HTTP/1.1");
        header
            .iter()
            .flat_map(|line| line.strip_prefix("content-length: "))
            .for_each(|bytes| length = bytes.parse().unwrap());
        let is_it =
            io::read_to_string((&mut stream).take(length)).unwrap().contains(&format!("\"{id}\""));
        let (status, body) = if is_it { (status, body) } else { (200, "") };
        write!(
            stream.get_mut(),
            "HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        if is_it {
            return;
        }
    }
}

fn otlp_tries_again_only_where_the_specification_allows() {
    let listener = TcpListener::bind("127.0.0.1:4318").unwrap();
    sxnd::configure(EXPORTING);
    let one = |name: &str| attack([name.to_owned()].into_iter()).remove(0);
    let id = one("first");
    answer(&listener, &id, 503, "");
    answer(&listener, &id, 429, "");
    assert!(sxnd::log().contains("answers 503"));
    sxnctl("status").exits(0).says("events wait for the collector");
    answer(&listener, &id, 200, "{}");
    eventually("nothing waits", || metric("waiting_events") == Some(0));
    let dropped = metric("dropped_events_total").unwrap();
    answer(&listener, &one("second"), 400, "");
    answer(&listener, &one("third"), 200, r#"{"partialSuccess": {"rejectedLogRecords": "1"}}"#);
    eventually("both are counted", || metric("dropped_events_total") == Some(dropped + 2));
    sxnctl("status").exits(0).says("the collector has rejected events");
    answer(&listener, &one("fourth"), 200, "{}");
    eventually("all is well again", || !sxnctl("status").out.contains("collector"));
    assert_eq!(metric("waiting_events"), Some(0));
}

/// Tools write a temporary file and rename it, in any order, and may leave a backup or use links.
fn signed_policies_are_dropped_in() {
    let directory = sxnd::POLICIES;
    let is_loaded = || sxnd::call(ListPolicies {}).policies.iter().any(|one| one.name == "site");
    must(
        "ssh-keygen -q -t ed25519 -N '' -f key; echo \"admin $(cat key.pub)\" > /etc/sxn/allowed_signers
         echo '[[except]]\nusers = [\"root\"]' > site.toml; ssh-keygen -q -Y sign -n sxn -f key site.toml",
    );
    must(&format!("rsync site.toml {directory}/"));
    let events = Events::from_now();
    sxnctl("policy reload").exits(2).says("no signature");
    sxnctl("status").says("nothing was reloaded");
    assert!(events.all().iter().any(|event| event.action == "rejected"));
    assert!(!is_loaded() && !simple_attack());
    must(&format!(
        "ln -s $PWD/site.toml.sig {directory}/; cd {directory}; echo old | tee .site.toml.Xq3 site.toml.81.2026-01-05@10:00:00~"
    ));
    sxnd::signal(Signal::SIGHUP);
    eventually("it is in force", is_loaded);
    assert!(sxnd::status().warnings.iter().all(|warning| !warning.contains("reloaded")));
    assert!(simple_attack() && sxnctl("policy reload --dry-run").exits(0).errors.is_empty());
    must(&format!("rm {directory}/site.toml*; sxnctl policy reload"));
    assert!(!simple_attack());
}

const COLLECTOR: &str = "
receivers: {otlp: {protocols: {http: {endpoint: '127.0.0.1:4318'}}}}
exporters: {debug: {verbosity: detailed, use_internal_logger: false}}
service:
  telemetry: {metrics: {level: none}}
  pipelines: {logs: {receivers: [otlp], exporters: [debug]}}
";

fn slow_a_real_collector_gets_what_waited_for_it() {
    fs::write("collector.yaml", COLLECTOR).unwrap();
    fs::copy(std::env::current_exe().unwrap().with_file_name("otelcol"), "otelcol").unwrap();
    // Runs the collector until nothing waits, and gives what it has printed.
    let collect = || {
        let mut collector = command("./otelcol")
            .arg("--config=collector.yaml")
            .stdout(File::create("got").unwrap())
            .stderr(File::create("log").unwrap())
            .spawn()
            .unwrap();
        eventually("nothing waits", || {
            assert!(collector.try_wait().unwrap().is_none(), "{}", must("cat log"));
            metric("waiting_events") == Some(0)
        });
        collector.kill().and_then(|()| collector.wait()).unwrap();
        fs::read_to_string("got").unwrap()
    };
    let times = |got: &str, id: &String| got.matches(&format!("sxn.id: Str({id})")).count();
    sxnd::configure(EXPORTING);
    let ids = attack((0..300).map(|number| format!("a\x1b{number}")));
    eventually("status says so", || sxnctl("status").out.contains("events wait for the collector"));
    sxnd::stop(Signal::SIGKILL);
    sxnd::start();
    let got = collect();
    assert!(ids.len() == 300 && ids.iter().all(|id| times(&got, id) != 0), "{got}");
    let facts = [
        "service.name: Str(sxnd)",
        "SeverityText: WARN",
        "EventName: sxn.races.symlink",
        "sxn.culprit.uid: Int(60001)",
        "/etc/a\\x1b299)",
    ];
    assert!(facts.iter().all(|fact| got.contains(fact)) && !got.contains("argv"), "{got}");

    // The history bounds what waits.
    sxnd::configure(&format!("{EXPORTING}events.keep = '256 KiB'"));
    let before = metric("dropped_events_total").unwrap();
    let kept = attack((0..1000).map(|number| format!("b{number}")));
    let got = collect();
    let dropped = metric("dropped_events_total").unwrap() - before;
    assert!(dropped != 0 && kept.iter().all(|id| times(&got, id) != 0));
    let targets: BTreeSet<_> = got
        .lines()
        .filter(|line| line.contains("sxn.target: ") && line.contains("/etc/b"))
        .collect();
    // The change of settings has an event too.
    assert!(
        (1000..=1001).contains(&(targets.len() as u64 + dropped)),
        "{} and {dropped}",
        targets.len()
    );
}
