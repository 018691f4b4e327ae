//! An OpenTelemetry Collector, by OTLP's JSON over HTTP.

mod records;
mod tls;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use serde_json::Value;
use sxn_api::event::Event;
use sxn_policy::config::Otlp;
use ureq::Agent;
use ureq::http::header::RETRY_AFTER;

use super::follower::Written;
use crate::stall::lock;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_BYTES: u64 = 64 << 10;
/// OTLP allows another try after these, and after no other answer.
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MESSAGE_CHARACTERS: usize = 200;

/// Keeps the client from one page to the next, with the settings that it was made for.
#[derive(Clone, Default)]
pub struct Exporter(Arc<Mutex<Option<(Otlp, Agent)>>>);

fn new_agent(otlp: &Otlp) -> Result<Agent> {
    let mut config = Agent::config_builder()
        .timeout_global(Some(REQUEST_TIMEOUT))
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .max_idle_connections(0)
        .user_agent(concat!("sxnd/", env!("CARGO_PKG_VERSION")));
    if otlp.url.starts_with("https:") {
        config = config.tls_config(tls::config(otlp)?);
    }
    Ok(config.build().into())
}

/// The header has a number of seconds, or a date.
fn retry_after(header: &str, now: Timestamp) -> Option<Duration> {
    let pause = match header.trim().parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            let date = DateTimeParser::new().parse_timestamp(header.trim()).ok()?;
            now.duration_until(date).try_into().ok()?
        }
    };
    Some(pause.min(LONGEST_RETRY_AFTER))
}

/// Of a partial success. A 64-bit number may be written as a string.
fn rejected(reply: &Value) -> usize {
    let count = reply["partialSuccess"]["rejectedLogRecords"].to_string();
    count.trim_matches('"').parse().unwrap_or(0)
}

fn post(agent: &Agent, otlp: &Otlp, events: &[Event]) -> Result<Written> {
    let url = &otlp.url;
    let mut request = agent.post(url).content_type("application/json");
    for (name, value) in &otlp.headers {
        request = request.header(name, value);
    }
    let sent = request.send(records::request(events).to_string());
    let mut reply = sent.with_context(|| format!("cannot reach {url}"))?;
    let status = reply.status();
    if RETRYABLE.contains(&status.as_u16()) {
        let header = reply.headers().get(RETRY_AFTER).and_then(|header| header.to_str().ok());
        let retry_after = header.and_then(|header| retry_after(header, Timestamp::now()));
        return Ok(Written { retry_after, ..Written::none(anyhow!("{url} answers {status}")) });
    }
    // The status has settled the events' fate. The body can only add to that.
    let body = reply.body_mut().with_config().limit(REPLY_BYTES).read_to_vec().unwrap_or_default();
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let mut written = Written::all(events);
    written.dropped =
        if status.is_success() { rejected(&body).min(events.len()) } else { events.len() };
    if written.dropped != 0 {
        let message = body["partialSuccess"]["errorMessage"].as_str().or(body["message"].as_str());
        let message: String =
            message.unwrap_or_default().chars().take(MESSAGE_CHARACTERS).collect();
        written.rejection = Some(format!("{url} answers {status} {message}").trim_end().to_owned());
    }
    Ok(written)
}

impl Exporter {
    /// The collector gets all of the events or none. What it will never take is dropped.
    pub fn send(&self, otlp: &Otlp, events: &[Event]) -> Written {
        self.try_send(otlp, events).unwrap_or_else(Written::none)
    }

    fn try_send(&self, otlp: &Otlp, events: &[Event]) -> Result<Written> {
        let kept = lock(&self.0).take().filter(|(settings, _)| settings == otlp);
        let agent = match kept {
            Some((_, agent)) => agent,
            None => new_agent(otlp)?,
        };
        // After a failure it is made anew, which picks up renewed certificates.
        let written = post(&agent, otlp, events)?;
        *lock(&self.0) = Some((otlp.clone(), agent));
        Ok(written)
    }
}

#[cfg(test)]
mod tests;
