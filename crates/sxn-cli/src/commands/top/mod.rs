//! `sxnctl top`: a live view.

mod hits;
mod meter;
mod screen;
mod text;

use std::io::{IsTerminal, stdout};
use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use sxn_api::methods::{GetStatus, ListTransactions};
use sxn_api::tx::Transaction;

use self::hits::{Follower, Hits};
use self::meter::{Cost, Meter};
use self::screen::Screen;
use crate::context::{Context, Exit};
use crate::{output, time};

#[derive(clap::Args)]
pub struct Arguments {
    /// Count hits from this time: 2h, today, "2026-01-05 10:00" [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = time::moment, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// The time between two frames
    #[arg(long, value_name = "SPAN", value_parser = time::seconds, default_value = "2s")]
    interval: u64,
    /// Print this many frames and exit [default: 1 without a terminal, or with --json]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    frames: Option<u64>,
}

#[derive(Serialize)]
struct Frame {
    time: Timestamp,
    mode: String,
    problems: Vec<String>,
    since: Timestamp,
    hits: Hits,
    transactions: Vec<Transaction>,
    twins: Vec<Twin>,
    cost: Vec<Cost>,
}

#[derive(Serialize)]
struct Twin {
    pid: u32,
    state: String,
    program: Option<String>,
}

struct Sources<'a> {
    context: &'a Context,
    follower: Follower,
    meter: Meter,
}

impl Sources<'_> {
    fn frame(&mut self) -> Result<Frame> {
        let status = self.context.call(&GetStatus {})?;
        let twin = |sxn_api::secrets::Twin { pid, state }| {
            let program = std::fs::read_link(format!("/proc/{pid}/exe")).ok();
            Twin { pid, state, program: program.map(sxn_api::text::shown) }
        };
        Ok(Frame {
            time: Timestamp::now(),
            mode: status.mode,
            problems: status.problems,
            since: self.follower.since,
            hits: self.follower.hits(self.context)?,
            transactions: self.context.call(&ListTransactions {})?.transactions,
            twins: status.twins.into_iter().map(twin).collect(),
            cost: self.meter.read(self.context)?,
        })
    }
}

pub fn run(Arguments { since, interval, frames }: Arguments, context: &Context) -> Result<Exit> {
    let follower = Follower::new(since.unwrap_or(Timestamp::now() - SignedDuration::from_hours(1)));
    let mut sources = Sources { context, follower, meter: Meter::new() };
    let interval = Duration::from_secs(interval);
    // It has no rates yet.
    let first = sources.frame()?;
    if frames.is_some() || context.json || !stdout().is_terminal() {
        for _ in 0..frames.unwrap_or(1) {
            std::thread::sleep(interval);
            match sources.frame()? {
                frame if context.json => output::json(&frame)?,
                frame => say!("{}\n", text::lines(&frame, usize::MAX).join("\n")),
            }
        }
        return Ok(Exit::Success);
    }
    let screen = Screen::open()?;
    let mut frame = Ok(first);
    // A daemon that has gone may come back.
    while screen.show(interval, |height| match &frame {
        Ok(frame) => text::lines(frame, height),
        Err(error) => text::trouble(error),
    })? {
        frame = sources.frame();
    }
    Ok(Exit::Success)
}
