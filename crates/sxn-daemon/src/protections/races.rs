//! The race rules in the kernel.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use aya_log::EbpfLogger;
use sxn_common::component::Component;
use sxn_common::control::Word;
use sxn_common::hooks::RACES;
use sxn_host::pins;
use sxn_policy::compile::Table;
use sxn_policy::model::Policy;
use tracing::warn;

use super::{Chore, Protection};
use crate::bpf::{Kernel, ProgramSet};
use crate::errors::{Unfit, is_shortage};
use crate::policies::Desired;

/// For how long old programs stay beside new ones, to finish the operations that they saw begin.
const OVERLAP: Duration = Duration::from_secs(1);

pub struct Races {
    programs: ProgramSet,
    has_predecessor: bool,
    /// The id of the program whose debug messages are forwarded.
    logging_program: Option<u32>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Races {
    pub fn open(kernel: &Rc<Kernel>) -> Result<Self> {
        let programs = ProgramSet::open(kernel, Component::Races, Word::Reporter)?;
        Ok(Self { programs, has_predecessor: false, logging_program: None, logger: None })
    }

    fn prove_candidate(&mut self) -> Result<()> {
        let id = self.programs.newest()?.id;
        let control = &self.programs.kernel.control;
        let prover = control.get(Word::Prover)?;
        control.set(Word::Prover, id)?;
        let Err(error) = pins::prove() else { return Ok(()) };
        control.set(Word::Prover, prover)?;
        self.programs.discard_candidate()?;
        if is_shortage(&error) {
            return Err(error);
        }
        bail!(Unfit(format!(
            "the programs are attached but do not run; check that bpf is in the kernel's lsm= list: {error:#}"
        )))
    }

    fn forward_messages(&mut self) {
        if !self.programs.object.logs {
            return;
        }
        let program = self.programs.links().and_then(|links| links.program_id("lsm_file_open"));
        if self.logging_program != program {
            self.logging_program = program;
            self.logger = None;
            match program.map(EbpfLogger::init_from_id) {
                Some(Ok(logger)) => self.logger = Some(logger),
                Some(Err(error)) => warn!("no kernel messages: {error}"),
                None => {}
            }
        }
        self.logger.iter_mut().for_each(EbpfLogger::flush);
    }
}

impl Protection for Races {
    fn component(&self) -> Component {
        Component::Races
    }

    fn is_used_by(&self, policy: &Policy) -> bool {
        policy.uses_races()
    }

    fn prepare(&mut self, _: &Desired, _: &Table) -> Result<()> {
        let hooks = self.programs.kernel.fit.support.choose(Component::Races, RACES)?;
        let is_whole =
            self.programs.links().is_some_and(|links| links.count() == hooks.len() as u64);
        if is_whole && self.prove().is_ok() {
            return self.programs.discard_candidate();
        }
        self.has_predecessor = self.programs.has_any_instance()?;
        // What the programs remember is true only while they have watched without a break.
        if !self.has_predecessor {
            self.programs.detach()?;
        }
        self.programs.attach_candidate(&hooks, || Ok(()))
    }

    fn activate(&mut self, _: &Desired, _: bool) -> Result<Option<Chore>> {
        if !self.programs.has_candidate() {
            return Ok(None);
        }
        self.prove_candidate()?;
        self.programs.promote()?;
        if !self.has_predecessor {
            return Ok(None);
        }
        Ok(Some(Box::pin(async {
            tokio::time::sleep(OVERLAP).await;
            Ok(())
        })))
    }

    fn take_charge(&mut self) -> Result<()> {
        self.programs.remove_others(|_| true)
    }

    fn retire(&mut self, desired: &Desired) -> Result<()> {
        if self.is_wanted(desired) {
            return Ok(());
        }
        self.programs.detach()
    }

    fn prove(&mut self) -> Result<()> {
        let id = self.programs.current()?.id;
        let control = &self.programs.kernel.control;
        control.set(Word::Prover, id)?;
        control.set(Word::Reporter, id)?;
        pins::prove()
    }

    fn programs(&mut self) -> Option<&mut ProgramSet> {
        Some(&mut self.programs)
    }

    fn tend(&mut self) -> Result<Option<Chore>> {
        self.forward_messages();
        Ok(None)
    }
}
