//! The global mode, and the daemon's end.

use anyhow::Result;
use sxn_api::methods::{Changes, Mode};
use sxn_common::control::Word;
use sxn_host::{clock, pins};
use sxn_policy::compile::kernel_mode;
use tracing::{info, warn};

use super::Daemon;
use crate::events::Topic;
use crate::policies::Desired;
use crate::policies::edits::duration;

const NANOSECONDS: u64 = 1_000_000_000;

impl Daemon {
    /// The mode changes at once, even while another change is under way.
    pub async fn set_mode(&self, mode: Mode, seconds: Option<u64>) -> Result<Changes> {
        self.kernel.control.override_mode(kernel_mode(mode), seconds)?;
        let change = self.announce_mode()?;
        let change = change.unwrap_or_else(|| format!("sxn is in {} mode already", mode.word()));
        let mut warnings = Vec::new();
        // With `sxn.mode=off`, nothing has been attached so far.
        if self.desired().is_off {
            self.keep_in_force().await;
            warnings = self.reconciler.failures.problems();
        }
        Ok(Changes { changes: vec![change], warnings })
    }

    /// Raises an event if an override has begun or ended, even one made without the daemon.
    pub(super) fn announce_mode(&self) -> Result<Option<String>> {
        let control = &self.kernel.control;
        let state = control.mode()?;
        let word = if state.overridden.is_some() { control.get(Word::Override)? } else { 0 };
        if word == control.get(Word::Announced)? {
            return Ok(None);
        }
        let span = match state.overridden {
            None => "again, as configured".to_owned(),
            Some((_, None)) => "until reboot".to_owned(),
            Some((_, Some(until))) => {
                let seconds = until.saturating_sub(clock::now()).div_ceil(NANOSECONDS);
                format!("for {}", duration(seconds))
            }
        };
        let message = format!("sxn is in {} mode {span}", state.in_force().word());
        self.announce(Topic::MODE, &message);
        control.set(Word::Announced, word)?;
        Ok(Some(message))
    }

    /// Whether `sxnctl unload` has done without this daemon, which did not answer.
    pub fn was_unloaded_by_another(&self) -> bool {
        !self.is_unloaded.get() && self.kernel.was_unloaded()
    }

    pub fn is_unloaded(&self) -> bool {
        self.is_unloaded.get() || self.kernel.was_unloaded()
    }

    /// Leaves the kernel, with every event and label stored. The caller then stops the daemon.
    pub async fn unload(&self) -> Result<Changes> {
        let _changing = self.begin_change().await?;
        pins::forget_overrides(&self.options.run_dir)?;
        self.is_unloaded.set(true);
        let off = Desired { is_off: true, ..Desired::clone(&self.desired()) };
        // An event about a secret needs the labels, which go with the programs.
        self.collect().await?;
        for protection in self.protections().iter() {
            protection.borrow_mut().retire(&off)?;
        }
        self.collect().await?;
        pins::unload(&self.options.run_dir)?;
        let change = "sxn is unloaded: nothing is enforced until sxnd starts again".to_owned();
        self.announce(Topic::MODE, &change);
        Ok(Changes { changes: vec![change], warnings: Vec::new() })
    }

    pub fn ask_to_stop(&self) {
        self.stop.notify_one();
    }

    pub async fn is_asked_to_stop(&self) {
        self.stop.notified().await;
    }

    /// The process has to end right after this.
    pub fn make_way(&self) -> Result<()> {
        self.kernel.unlock()
    }

    /// Lets a change that is under way end, and stores all that waits.
    pub async fn finish(&self) {
        let _changing = self.changing.lock().await;
        if let Err(error) = self.collect().await {
            warn!("some events wait in the kernel for the next daemon: {error:#}");
        }
        if let Err(error) = self.labels.borrow_mut().store_all() {
            warn!("some labels are not stored: {error:#}");
        }
        self.log.borrow_mut().return_to_disk();
        if self.history().problem().is_some() {
            warn!("the events that waited for the disk are lost, but for what the sinks have");
        }
        self.sinks.finish().await;
        let is_attached = self.protections().map_programs(|programs| programs.links().is_some());
        if !self.is_unloaded() && is_attached.contains(&true) {
            info!("stopped; the kernel goes on enforcing until `sxnctl unload`");
        }
    }
}
