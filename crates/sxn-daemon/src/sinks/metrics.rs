//! The Prometheus endpoint. Labels hold only sxn's own words, never a path or a name. Anyone can
//! scrape it, so a scrape only prints what is known already.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sxn_api::methods::Status;
use sxn_common::control::Mode;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use super::View;
use super::follower::Sink;
use crate::store::Share;

const CLIENTS: usize = 32;
const REQUEST_BYTES: u64 = 8 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// After the descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub fn start(address: SocketAddr, view: Rc<View>) -> Result<JoinHandle<()>> {
    let listener = std::net::TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics at {address}"))?;
    listener.set_nonblocking(true)?;
    Ok(spawn_local(serve(TcpListener::from_std(listener)?, view)))
}

async fn serve(listener: TcpListener, view: Rc<View>) {
    let places = Arc::new(Semaphore::new(CLIENTS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        if let Ok(place) = places.clone().try_acquire_owned() {
            let view = view.clone();
            spawn_local(async move {
                // A client that is slow or has gone is its own concern.
                _ = timeout(REQUEST_TIMEOUT, answer(stream, &view)).await;
                drop(place);
            });
        }
        yield_now().await;
    }
}

async fn answer(mut stream: TcpStream, view: &View) -> Result<()> {
    let mut lines = BufReader::new((&mut stream).take(REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match request.split([' ', '?']).collect::<Vec<_>>()[..] {
        ["GET", "/metrics", ..] => ("200 OK", render(view)),
        _ => ("404 Not Found", "sxnd serves GET /metrics\n".to_owned()),
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    let headers =
        format!("Content-Type: {kind}\r\nContent-Length: {}\r\nConnection: close", body.len());
    Ok(stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await?)
}

#[derive(Default)]
struct Page {
    text: String,
    /// The name of the family that samples are added to.
    family: &'static str,
}

impl Page {
    fn start_family(&mut self, name: &'static str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP sxn_{name} {help}\n# TYPE sxn_{name} {kind}\n");
        self.family = name;
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: u64) {
        let labels: Vec<_> =
            labels.iter().map(|(name, word)| format!("{name}=\"{word}\"")).collect();
        self.text += &format!("sxn_{}{{{}}} {value}\n", self.family, labels.join(","));
    }

    fn single(&mut self, name: &'static str, help: &str, value: u64) {
        self.start_family(name, help);
        self.text += &format!("sxn_{name} {value}\n");
    }

    fn add_status(&mut self, status: &Status) {
        let count = |name| status.events.get(name).copied().unwrap_or(0);
        self.single("hits_total", "Operations that the kernel audited or refused.", count("hits"));
        self.start_family("accounted_hits_total", "Hits by what became of them.");
        for fate in Share::ALL.map(Share::word) {
            self.sample(&[("fate", fate)], count(fate));
        }
        self.start_family("blind_spots_total", "Moments at which a hook could not tell.");
        for (cause, count) in &status.blind_spots {
            self.sample(&[("cause", cause)], *count);
        }
        self.start_family(
            "protection_proven",
            "Whether the kernel has just refused a test attack.",
        );
        for protection in status.protections.iter().filter(|protection| protection.wanted) {
            self.sample(&[("protection", &protection.name)], protection.proven.into());
        }
        self.start_family("mode", "The global mode in force.");
        for mode in Mode::ALL {
            self.sample(&[("mode", mode.word())], (mode.word() == status.mode).into());
        }
        self.single("policies", "Policies in force.", status.policies.len() as u64);
        self.single("overrides", "Overrides in force.", status.overrides.len() as u64);
        let problems = status.problems.len() as u64;
        self.single("problems", "Things that a policy asks for and does not get.", problems);
    }
}

fn render(view: &View) -> String {
    let log = view.log.borrow();
    let mut page = Page::default();
    page.start_family("events_total", "Events since sxnd started, repeats included.");
    for ([kind, rule, action], count) in &log.counts {
        page.sample(&[("kind", kind), ("rule", rule), ("action", action)], *count);
    }
    page.add_status(&view.status.borrow());
    page.single("uptime_seconds", "Time since sxnd started.", view.started.elapsed().as_secs());

    let settings = view.settings.borrow();
    let sinks = Sink::ALL.into_iter().filter(|sink| sink.is_on(&settings.config));
    page.start_family("sink_waiting_events", "Events that a sink has yet to take.");
    for sink in sinks.clone() {
        let waiting = log.history.newest() - log.history.number(sink.name());
        page.sample(&[("sink", sink.name())], waiting.max(0) as u64);
    }
    page.start_family("sink_dropped_events_total", "Events that a sink will never have.");
    for sink in sinks {
        let dropped = view.dropped.borrow().get(&sink).copied().unwrap_or(0);
        page.sample(&[("sink", sink.name())], dropped);
    }
    page.text
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::events::EventLog;
    use crate::sinks::Sinks;
    use crate::store::History;

    #[test]
    fn the_alerts_use_metrics_that_exist() {
        let directory = tempfile::tempdir().unwrap();
        let history = History::open(&directory.path().join("events.db"), 1 << 20).unwrap();
        let page = render(
            &Sinks::new(&Rc::new(RefCell::new(EventLog::new(history, 1, directory.path())))).view,
        );
        let rules = include_str!("../../../../packaging/prometheus/sxn.rules.yml");
        let words = rules.split(|one: char| !one.is_ascii_lowercase() && one != '_');
        let used: Vec<_> = words.filter(|word| word.starts_with("sxn_")).collect();
        assert!(used.len() > 5);
        for name in used {
            assert!(page.contains(&format!("# TYPE {name} ")), "{name}");
        }
    }
}
