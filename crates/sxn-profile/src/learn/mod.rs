//! Makes a profile from what programs did.

mod ambient;
mod arguments;
mod order;
pub(crate) mod rare;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};
use sxn_api::text::{ELLIPSIS, escape, printable, shown, unescape};
use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::*;
use sxn_policy::calls::write;
use sxn_policy::model::Path;
use sxn_syscalls::by_name;

use self::arguments::Observed;
use self::order::Sequence;
use crate::Draft;
use crate::elf::root::{Root, from_bytes};
use crate::recording::{ANONYMOUS, Line, RecordedCall, VDSO};

/// Takes the lines of any number of recordings, one after another.
#[derive(Default)]
pub struct Learner {
    /// The programs that the caller has chosen. Without any: each recording's first, or a unit's
    /// all.
    chosen: BTreeSet<Path>,
    programs: BTreeSet<Path>,
    /// Seen, but left out.
    others: BTreeSet<Path>,
    /// Of each recording, `None` for one that is not of a unit.
    units: BTreeSet<Option<String>>,
    objects: BTreeMap<(Path, [u8; 32]), Object>,
    /// The calls that came from code that is in no file.
    generated: CallSet,
    observed: Observed,
    sequence: Sequence,
    foreign_calls: BTreeSet<String>,
    saw_a_start: bool,
    run: Run,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub has_order: bool,
    /// Allow no call that the runs could only have made on another path through the code.
    pub is_exact: bool,
}

/// It only starts a unit's programs.
const EXECUTOR: &[u8] = b"/systemd-executor";

/// What holds within one recording.
#[derive(Default)]
struct Run {
    unit: bool,
    first: Option<Path>,
    /// The processes that run one of the programs.
    learning: BTreeSet<u32>,
    /// By build.
    sites: HashMap<usize, Sites>,
    calls: u64,
    unplaced: u64,
}

impl Learner {
    pub fn new(programs: impl IntoIterator<Item = Path>) -> Self {
        Self { chosen: programs.into_iter().collect(), ..Self::default() }
    }

    pub fn take(&mut self, line: Line) -> Result<()> {
        let run = &mut self.run;
        match line {
            Line::Recording { unit, .. } => {
                *run = Run { unit: unit.is_some(), ..Run::default() };
                self.sequence.forget_threads();
                self.units.insert(unit);
            }
            Line::Program { pid, tid, path, running } => {
                ensure!(!path.starts_with(ELLIPSIS), "a program's path is too long for a policy");
                let path = unescape(&path);
                let is_first = *run.first.get_or_insert(path.clone()) == path;
                let is_usual = if run.unit { !path.ends_with(EXECUTOR) } else { is_first };
                if if self.chosen.is_empty() { is_usual } else { self.chosen.contains(&path) } {
                    run.learning.insert(pid);
                    self.saw_a_start |= !running;
                    self.sequence.start(tid, running);
                    self.programs.insert(path);
                } else {
                    run.learning.remove(&pid);
                    self.others.insert(path);
                }
            }
            Line::Fork { pid, child_pid, child_tid } if run.learning.contains(&pid) => {
                run.learning.insert(child_pid);
                self.sequence.start(child_tid, false);
            }
            Line::Fork { child_pid, .. } => _ = run.learning.remove(&child_pid),
            Line::Load { pid, build } if run.learning.contains(&pid) => {
                _ = run.sites.entry(build).or_default()
            }
            Line::Signal { tid, .. } => self.sequence.signal(tid),
            Line::Exit { tid, .. } => self.sequence.end(tid),
            Line::Call(call) => self.call(&call),
            Line::Object { build, path, size, sha256 } => {
                self.object(build, &path, size, sha256)?
            }
            Line::End { calls, lost, complete } => {
                ensure!(
                    lost == 0,
                    "it has a gap: {lost} calls or mappings were lost; record again, with a larger --buffer or under less load"
                );
                ensure!(complete, "it has a gap: sxnd stopped while it was being made");
                ensure!(
                    calls == run.calls,
                    "it has a gap: it holds {} of its {calls} calls",
                    run.calls
                );
                ensure!(
                    run.unplaced == 0,
                    "it has a gap: the sites of {} calls are unknown",
                    run.unplaced
                );
                ensure!(run.sites.is_empty(), "it has a gap: an object is not described");
            }
            Line::Load { .. } => {}
        }
        Ok(())
    }

    fn call(&mut self, made: &RecordedCall) {
        self.run.calls += 1;
        let Some(site) = made.site.as_ref() else {
            return;
        };
        if !self.run.learning.contains(&made.pid) {
            return;
        }
        let Some(call) = by_name(&made.name) else {
            self.foreign_calls.insert(printable(format!("{} ({})", made.name, made.abi)));
            return;
        };
        if made.abi != "x86_64" {
            self.foreign_calls.insert(printable(format!("{} ({})", made.name, made.abi)));
            return;
        }
        self.sequence.call(made.tid, call);
        self.observed.add(call, made);
        match (site.build, site.object.as_str()) {
            // It goes on at the site of the call that was stopped, which allows it.
            _ if call.name == "restart_syscall" => {}
            (Some(build), _) => {
                let symbol = site
                    .symbol
                    .as_ref()
                    .map(|name| printable(name.trim()))
                    .filter(|name| !name.is_empty());
                let found = Site { symbol, arguments: arguments::at_site(call, &made.values) };
                let sites = self.run.sites.entry(build).or_default();
                sites
                    .entry((call, site.offset))
                    .and_modify(|known| known.widen(&found))
                    .or_insert(found);
            }
            (None, ANONYMOUS) => _ = self.generated.insert(call),
            (None, VDSO) => {}
            (None, _) => self.run.unplaced += 1,
        }
    }

    fn object(
        &mut self,
        build: usize,
        path: &str,
        size: u64,
        digest: Option<String>,
    ) -> Result<()> {
        let Some(sites) = self.run.sites.remove(&build) else { return Ok(()) };
        let mut sha256 = [0; 32];
        if digest.is_none_or(|digest| hex::decode_to_slice(digest, &mut sha256).is_err()) {
            ensure!(
                sites.is_empty(),
                "it has a gap: {} could not be read while it was being made",
                printable(path)
            );
            return Ok(());
        }
        let path = unescape(path);
        let object =
            Object { path: path.clone(), sha256, size, sites: Sites::new(), frames: Frames::new() };
        self.objects.entry((path, sha256)).or_insert(object).add_sites(&sites);
        Ok(())
    }

    fn ensure_programs(&self) -> Result<()> {
        if let Some(missing) = self.chosen.difference(&self.programs).next() {
            let seen: Vec<_> =
                self.others.iter().chain(&self.programs).map(|path| escape(path)).collect();
            bail!("{} did not run; these did: {}", escape(missing), seen.join(", "));
        }
        ensure!(
            self.objects.values().any(|object| !object.sites.is_empty()),
            "no calls were recorded"
        );
        Ok(())
    }

    /// The files that the programs had mapped.
    pub fn files(&self) -> Result<impl Iterator<Item = &Path>> {
        self.ensure_programs().map(|()| self.objects.keys().map(|(path, _)| path))
    }

    pub fn finish(mut self, meta: &Meta, options: Options) -> Result<Draft> {
        self.ensure_programs()?;
        let root = Root::open("/".as_ref())?;
        let mut draft = Draft::default();
        let mut has_go = false;
        for object in self.objects.values_mut().filter(|object| !object.sites.is_empty()) {
            match root.elf(from_bytes(&object.path)).ok().filter(|found| found.elf.sha256() == object.sha256) {
                Some(found) => {
                    has_go |= found.elf.is_go();
                    ambient::add(&found.elf, &mut object.sites);
                    object.frames = crate::analysis::frames::of(&found.elf);
                }
                None => draft.notes.push(format!(
                    "the recorded build of {} is not installed here, so calls that depend on timing may be missing",
                    shown(from_bytes(&object.path))
                )),
            }
        }
        let calls = &mut draft.calls;
        calls.source = Some(Source::Recording);
        calls.objects = self.objects.values().cloned().collect();
        calls.objects.sort_by_key(|object| !self.programs.contains(&object.path));
        calls.share_sites();
        calls.jit = !self.generated.is_empty();
        calls.allow = self.generated.clone();
        calls.io_uring = by_name("io_uring_setup").is_some_and(|setup| self.observed.has(setup));
        calls.arguments = self.observed.constraints(meta, &calls.listed());
        // Go moves its goroutines from thread to thread.
        if options.has_order && !has_go {
            calls.order = self.sequence.order();
        }
        draft.notes.extend(self.notes(&draft.calls));
        if options.is_exact {
            draft.calls.on_stale = OnStale::Numbers;
        } else {
            draft.notes.extend(rare::add(&root, &self.programs, &mut draft.calls));
        }
        draft.free_sites(meta);
        draft.units = self.units.iter().cloned().collect::<Option<_>>().unwrap_or_default();
        draft.programs = self.programs.into_iter().collect();
        Ok(draft)
    }

    fn notes(&self, calls: &Calls) -> Vec<String> {
        let others: Vec<_> =
            self.others.difference(&self.programs).map(|path| escape(path)).collect();
        let foreign: Vec<_> = self.foreign_calls.iter().cloned().collect();
        let notes = [
            (!others.is_empty(), format!("these ran too, and are left out unless --program names them: {}", others.join(", "))),
            (!foreign.is_empty(), format!("no profile allows these calls, which were made: {}", foreign.join(", "))),
            (!self.saw_a_start, "no recording shows the program start, so it could not start under this profile".into()),
            (calls.jit, "it made calls from generated code, so `jit` is on and injected code can make the same calls".into()),
            (calls.io_uring, "it uses io_uring, whose operations no call rule sees".into()),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note).collect()
    }

    /// `template` with each hole filled whose call was recorded.
    pub fn fill(&self, template: &str, calls: &Calls) -> Result<String> {
        self.ensure_programs()?;
        let mut holes = calls.holes().collect::<Vec<_>>();
        let mut text = template.to_owned();
        holes.first().context("the template has no holes")?;
        holes.sort_by_key(|hole| std::cmp::Reverse(hole.span.start));
        for Hole { call, position, span } in holes {
            if let Some(constraint) = self.observed.constraint(call, position) {
                text.replace_range(
                    span,
                    &write::constraint(call.arguments[position].kind, &constraint),
                );
            }
        }
        Ok(text)
    }
}
