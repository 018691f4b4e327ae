//! One component's programs in the kernel: pins, adoption from an earlier daemon, and the
//! hand-over.
//!
//! Each load of the programs is an *instance*, with an id that they know. A new instance is a
//! *candidate* beside the old until it has been proved. A word in the control map, the *role*, names the
//! instance in charge. So a change has no unprotected moment, and a failed one changes nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use sxn_common::component::Component;
use sxn_common::control::Word;
use sxn_common::hooks::Hook;
use sxn_host::control::random;
use sxn_host::pins::{self, gone};
use sxn_host::support::Unsupported;
use tracing::warn;

use super::held::HeldMaps;
use super::links::Links;
use super::object::Object;
use super::programs::{self, Verifier};
use super::{Kernel, release_memory};

pub struct Instance {
    pub id: u64,
    pub links: Links,
}

pub struct ProgramSet {
    pub kernel: Rc<Kernel>,
    pub object: Object,
    component: Component,
    role: Word,
    /// Those that no other component has.
    own_maps: HeldMaps,
    /// The instance in charge, and how many links it should have.
    current: Option<(Instance, u64)>,
    candidate: Option<Instance>,
    /// Programs that this kernel will not have, which it is no use offering again.
    rejection: Option<(BTreeSet<String>, Unsupported)>,
    /// Whether pins were removed while no daemon ran.
    pub was_tampered_with: bool,
}

fn directory(component: Component, identity: u64, id: u64) -> PathBuf {
    pins::root().join(format!("{}-{identity:016x}-{id:016x}", pins::prefix(component)))
}

impl ProgramSet {
    /// Adopts the instance in charge, if it is whole and this build's. Attaches nothing. It has to
    /// come before the shared maps are made.
    pub fn open(kernel: &Rc<Kernel>, component: Component, role: Word) -> Result<Self> {
        let object = Object::new(component, &kernel.fit, kernel.seed);
        let id = kernel.control.get(role)?;
        let last = directory(component, object.identity, id);
        let expected = match fs::read_to_string(pins::marker(&kernel.run_dir, component)) {
            // It is empty after version 1, and on a full disk.
            Ok(count) => count.parse().unwrap_or(1),
            Err(_) => 0,
        };
        let has_maps = object.pins.values().all(|pin| pin.exists());
        let lacks_links = pins::count_links(component)? < expected;
        let lacks_maps = last.exists() && !has_maps;
        if lacks_maps {
            // Its maps are about to be made anew, so not even the next daemon may adopt it.
            fs::rename(&last, directory(component, 0, id))?;
        }
        let mut set = Self {
            kernel: kernel.clone(),
            object,
            component,
            role,
            own_maps: HeldMaps::default(),
            current: None,
            candidate: None,
            rejection: None,
            was_tampered_with: lacks_links || lacks_maps && expected != 0,
        };
        if last.exists() && !lacks_links {
            let links = Links::open(last)?;
            let count = links.count();
            set.current = Some((Instance { id, links }, count));
            set.own_maps.hold(set.object.own_pins())?;
        }
        Ok(set)
    }

    pub fn pin_of(&self, map: &str) -> Result<&Path> {
        self.object.pin(map)
    }

    /// Whether any instance is pinned, of whatever build.
    pub fn has_any_instance(&self) -> Result<bool> {
        Ok(!pins::sets(self.component)?.is_empty())
    }

    /// The instance in charge, unless it has lost a program.
    pub fn current(&self) -> Result<&Instance> {
        let (instance, expected) =
            self.current.as_ref().context("the programs are not attached")?;
        ensure!(instance.links.count() >= *expected, "a program has been detached");
        Ok(instance)
    }

    pub fn has_candidate(&self) -> bool {
        self.candidate.is_some()
    }

    /// The candidate, or else the instance in charge.
    pub fn newest(&mut self) -> Result<&mut Instance> {
        let current = self.current.as_mut().map(|(instance, _)| instance);
        self.candidate.as_mut().or(current).context("the programs are not attached")
    }

    /// Starts a candidate that has no programs yet.
    pub fn start_candidate(&mut self) -> Result<()> {
        self.discard_candidate()?;
        let id = random()?;
        let links = Links::open(directory(self.component, self.object.identity, id))?;
        self.candidate = Some(Instance { id, links });
        Ok(())
    }

    pub fn discard_candidate(&mut self) -> Result<()> {
        let Some(Instance { links, .. }) = self.candidate.take() else { return Ok(()) };
        let directory = links.directory.clone();
        Links::detach([links], &[directory])
    }

    /// Loads the object for the newest instance, and has `attach` add the links with these `names`.
    pub fn extend(
        &mut self,
        names: BTreeSet<String>,
        attach: impl FnOnce(&mut Ebpf, &Verifier, &mut Links) -> Result<()> + Send,
    ) -> Result<()> {
        if let Some((rejected, rejection)) = &self.rejection
            && *rejected == names
        {
            return Err(rejection.clone().into());
        }
        let object = self.object.clone();
        let instance = self.newest()?;
        let work = || {
            let mut ebpf = object.load(instance.id)?;
            attach(&mut ebpf, &object.fit.verifier()?, &mut instance.links)
        };
        // malloc keeps the pieces that a thread has freed, and with them their pages, until it
        // ends.
        let outcome = thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, work)?;
            worker.join().ok().context("the attaching thread failed")?
        });
        release_memory();
        if let Some(rejection) = outcome.as_ref().err().and_then(|error| error.downcast_ref()) {
            self.rejection = Some((names, Unsupported::clone(rejection)));
        }
        outcome?;
        self.own_maps.hold(self.object.own_pins())
    }

    /// Makes a candidate with a program at each of `hooks`. `fill` gets at its maps before any
    /// runs.
    pub fn attach_candidate(
        &mut self,
        hooks: &[Hook],
        fill: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        self.start_candidate()?;
        let names = hooks.iter().map(programs::name).collect();
        let attached = self.extend(names, |ebpf, verifier, links| {
            fill()?;
            verifier.verify(hooks, ebpf)?;
            for hook in hooks {
                links.add(programs::name(hook), programs::attach(hook, ebpf)?)?;
            }
            Ok(())
        });
        if attached.is_err() {
            self.discard_candidate()?;
        }
        attached
    }

    /// Gives the role to the newest instance, which has been proved, and pins that.
    pub fn promote(&mut self) -> Result<()> {
        let newest = self.newest()?;
        newest.links.pin()?;
        let id = newest.id;
        self.kernel.control.set(self.role, id)?;
        if let Some(Instance { id, links }) = self.candidate.take() {
            // Opened anew, the links no longer lie scattered over the heap that the load used.
            let count = links.count();
            let directory = links.directory.clone();
            drop(links);
            self.current = Some((Instance { id, links: Links::open(directory)? }, count));
            release_memory();
        }
        Ok(())
    }

    /// Detaches every instance but the one in charge, and those of its links that are not wanted.
    pub fn remove_others(&mut self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let (instance, expected) =
            self.current.as_mut().context("the programs are not attached")?;
        instance.links.replace(pins::sets(self.component)?)?;
        instance.links.retain(is_wanted)?;
        *expected = instance.links.count();
        let marker = pins::marker(&self.kernel.run_dir, self.component);
        if let Err(error) = fs::write(&marker, expected.to_string()) {
            warn!(
                "cannot write {}, which shows whether pins are removed: {error}",
                marker.display()
            );
        }
        Ok(())
    }

    /// Detaches every instance, and removes the maps that only this component has.
    pub fn detach(&mut self) -> Result<()> {
        gone(fs::remove_file(pins::marker(&self.kernel.run_dir, self.component)))?;
        let current = self.current.take().map(|(instance, _)| instance);
        let held = current.into_iter().chain(self.candidate.take());
        Links::detach(held.map(|instance| instance.links), &pins::sets(self.component)?)?;
        self.kernel.control.set(self.role, 0)?;
        self.own_maps = HeldMaps::default();
        for pin in self.object.own_pins() {
            gone(fs::remove_file(pin))?;
        }
        Ok(())
    }

    /// Puts back the pins that have been removed, and gives how many.
    pub fn repin(&mut self) -> Result<usize> {
        let Some((instance, _)) = &mut self.current else { return Ok(0) };
        Ok(self.own_maps.repin()? + instance.links.pin()?)
    }

    /// The links of the instance in charge.
    pub fn links(&self) -> Option<&Links> {
        self.current.as_ref().map(|(instance, _)| &instance.links)
    }
}
