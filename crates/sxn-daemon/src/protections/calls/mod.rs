//! The call rules in the kernel. Only the programs that the policies need are attached.
//!
//! Before the policy table switches, the new rows and programs are put beside the old. After it,
//! every process is judged again, and what is left over goes.

mod code_files;
mod levers;
pub mod recorder;
mod rows;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use sxn_common::calls::rows::needs;
use sxn_common::component::Component;
use sxn_common::control::{Counter, Word};
use sxn_common::hooks::{EACH_AREA, EACH_TASK};
use sxn_host::calls::{LSM_AND_SIGNAL, OVERRIDE, prove};
use sxn_policy::calls::compile::CallTable;
use sxn_policy::compile::Table;
use sxn_policy::model::Policy;

use self::code_files::CodeFiles;
use self::levers::{Plan, override_name, with_levers};
use super::{Chore, Protection};
use crate::bpf::links::Links;
use crate::bpf::programs::{self, Verifier};
use crate::bpf::{Kernel, ProgramSet};
use crate::policies::Desired;
use crate::stall::{in_background, lock};

pub struct Calls {
    programs: ProgramSet,
    progress: Progress,
}

/// How far this daemon has come with the programs that are attached.
#[derive(Default)]
struct Progress {
    /// The names of the links that the policies need, and of those that this kernel has no use for.
    wanted: BTreeSet<String>,
    lacking: BTreeSet<String>,
    /// What the maps hold.
    written: Arc<CallTable>,
    /// Whether all processes are bound by that, and whether they have been by any table.
    is_settled: bool,
    has_taken_charge: bool,
    /// How the latest test call was stopped.
    lever: Option<&'static str>,
    files: Arc<Mutex<CodeFiles>>,
    /// The count of files without a digest, when the running processes were last looked at.
    unhashed: u64,
}

/// Attaches the plan's `missing` links, and adds those to `lacking` whose hooks the kernel does not
/// have.
fn attach(
    plan: &Plan,
    missing: &BTreeSet<String>,
    lacking: &mut BTreeSet<String>,
    (ebpf, verifier, links): (&mut Ebpf, &Verifier, &mut Links),
) -> Result<()> {
    let is_missing = |hook: &&_| missing.contains(&programs::name(hook));
    let hooks: Vec<_> = plan.hooks.iter().filter(is_missing).copied().collect();
    verifier.verify(&hooks, ebpf)?;
    // What stops a doomed call comes before what dooms one.
    for guard in plan.guards.iter().filter(is_missing) {
        if verifier.verify_guard(guard, ebpf)? {
            links.add(programs::name(guard), programs::attach(guard, ebpf)?)?;
        } else {
            lacking.insert(programs::name(guard));
        }
    }
    for function in &plan.overrides {
        let name = override_name(function);
        if !missing.contains(&name) {
            continue;
        }
        match programs::attach_override(function, ebpf)? {
            Some(link) => links.add(name, link)?,
            None => _ = lacking.insert(name),
        }
    }
    for hook in &hooks {
        links.add(programs::name(hook), programs::attach(hook, ebpf)?)?;
    }
    Ok(())
}

/// Has every process judged again at its next call. `iterators` are the pins of those for mappings
/// and for tasks.
fn review_processes(files: &mut CodeFiles, [each_area, each_task]: &[PathBuf; 2]) -> Result<()> {
    files.show_installed();
    // One that is forked meanwhile may get a number that the first pass has left behind.
    for _ in 0..2 {
        if files.table().needs & needs::SITES != 0 {
            files.show_running();
            fs::read(each_area).context("cannot look at the running processes' code")?;
        }
        fs::read(each_task).context("cannot look at the running processes")?;
    }
    Ok(())
}

impl Calls {
    pub fn open(kernel: &Rc<Kernel>) -> Result<Self> {
        let programs = ProgramSet::open(kernel, Component::Calls, Word::Judge)?;
        Ok(Self { programs, progress: Progress::default() })
    }

    fn attach_missing(&mut self, plan: &Plan) -> Result<()> {
        let progress = &mut self.progress;
        let links = &self.programs.newest()?.links;
        let mut missing = plan.names();
        missing.retain(|name| !links.has(name) && !progress.lacking.contains(name));
        if missing.is_empty() {
            return Ok(());
        }
        progress.is_settled = false;
        self.programs.extend(missing.clone(), |ebpf, verifier, links| {
            attach(plan, &missing, &mut progress.lacking, (ebpf, verifier, links))
        })?;
        self.programs.newest()?.links.pin()?;
        Ok(())
    }

    fn detach(&mut self) -> Result<()> {
        self.progress = Progress::default();
        self.programs.detach()
    }
}

impl Protection for Calls {
    fn component(&self) -> Component {
        Component::Calls
    }

    fn is_used_by(&self, policy: &Policy) -> bool {
        policy.calls.is_some()
    }

    fn prepare(&mut self, _: &Desired, table: &Table) -> Result<()> {
        let plan = Plan::new(&table.calls, &self.programs.kernel.fit.support)?;
        if self.programs.newest().is_err() {
            self.programs.start_candidate()?;
        }
        if self.prove().is_err() {
            self.progress.is_settled = false;
        }
        self.attach_missing(&plan)?;
        self.progress.wanted = plan.names();

        let seed = self.programs.kernel.seed;
        let links = &self.programs.newest()?.links;
        let new = with_levers(&table.calls, seed, |name| links.has(name));
        if new != *self.progress.written {
            self.progress.is_settled = false;
            let old = std::mem::take(&mut self.progress.written);
            rows::add(&self.programs.object, &old, &new)?;
            self.progress.written = Arc::new(new);
        }
        Ok(())
    }

    /// Programs that lack the rows of a profile would refuse every call of its processes.
    fn give_up(&mut self) -> Result<()> {
        if self.progress.has_taken_charge {
            return Ok(());
        }
        self.detach()
    }

    fn activate(&mut self, _: &Desired, is_new_table: bool) -> Result<Option<Chore>> {
        self.progress.is_settled &= !is_new_table;
        if self.progress.is_settled {
            return Ok(None);
        }
        // Only a prover has its files identified. This try makes the daemon one, however it ends.
        _ = prove();
        let links = &self.programs.newest()?.links;
        let iterators = [EACH_AREA, EACH_TASK].map(|hook| links.pin_path(&programs::name(&hook)));
        let files = self.progress.files.clone();
        let table = self.progress.written.clone();
        let object = self.programs.object.clone();
        Ok(Some(Box::pin(in_background(move || {
            let files = &mut *lock(&files);
            files.follow(table, object);
            review_processes(files, &iterators)
        }))))
    }

    /// The last daemon's programs have gone on judging until now, when these know the processes.
    fn take_charge(&mut self) -> Result<()> {
        if self.progress.is_settled {
            return Ok(());
        }
        let id = self.programs.newest()?.id;
        let control = &self.programs.kernel.control;
        let judge = control.get(Word::Judge)?;
        control.set(Word::Judge, id)?;
        if let Err(error) = prove() {
            control.set(Word::Judge, judge)?;
            return Err(error.context("the call rules are attached but do not run"));
        }
        self.programs.promote()?;
        self.programs.remove_others(|name| self.progress.wanted.contains(name))?;
        rows::keep_only(&self.programs.object, &self.progress.written)?;
        self.progress.is_settled = true;
        self.progress.has_taken_charge = true;
        Ok(())
    }

    fn retire(&mut self, desired: &Desired) -> Result<()> {
        if self.is_wanted(desired) {
            return Ok(());
        }
        self.detach()
    }

    fn prove(&mut self) -> Result<()> {
        self.progress.lever = None;
        let id = self.programs.current()?.id;
        ensure!(self.progress.has_taken_charge, "the running processes have not been looked at");
        self.programs.kernel.control.set(Word::Judge, id)?;
        self.progress.lever = Some(prove()?);
        Ok(())
    }

    fn lever(&self) -> &'static str {
        let can_override = self.programs.kernel.fit.support.can_override;
        self.progress.lever.unwrap_or(if can_override { OVERRIDE } else { LSM_AND_SIGNAL })
    }

    fn programs(&mut self) -> Option<&mut ProgramSet> {
        Some(&mut self.programs)
    }

    /// On a kernel that gives no digests: vouches for the files that have come or changed.
    fn tend(&mut self) -> Result<Option<Chore>> {
        let progress = &mut self.progress;
        let is_due = progress.files.try_lock().is_ok_and(|files| files.needs_vouchers());
        if !is_due || !progress.is_settled {
            return Ok(None);
        }
        let unhashed = self.programs.kernel.control.counter(Counter::NoDigest)?;
        let has_new_gaps = std::mem::replace(&mut progress.unhashed, unhashed) != unhashed;
        let files = progress.files.clone();
        Ok(Some(Box::pin(in_background(move || {
            let mut files = lock(&files);
            files.show_installed();
            if has_new_gaps && files.needs_vouchers() {
                files.show_running();
            }
            Ok(())
        }))))
    }
}
