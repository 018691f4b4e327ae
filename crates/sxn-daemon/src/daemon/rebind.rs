//! Has stale profiles rebound by a helper without privileges, and puts the results in force.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use sxn_api::methods::{PolicyText, Source};
use sxn_api::rebind::{Answer, COMMAND, Request};
use sxn_api::text::{escape, printable};
use sxn_policy::calls::model::Calls;
use sxn_policy::model::Policy;
use sxn_proc::Area;

use super::Daemon;
use crate::events::Sighting;
use crate::launcher;
use crate::policies::Desired;
use crate::policies::builds::{objects_on_host, some_of};
use crate::policies::disk::{Disk, Gate};
use crate::policies::edits::{self, Proposal};
use crate::policies::rebinder::rebinds;
use crate::policies::set::Entry;
use crate::stall::{RemoteMounts, in_background};

const LAUNCHER: &str = "rebind.sock";
const HELPER_TIMEOUT: Duration = Duration::from_secs(1800);
/// Between two looks at the directories of the profiles' files.
const LOOK_PAUSE: Duration = Duration::from_secs(5);

/// Changes when a file in any of them is replaced.
fn fingerprint(directories: BTreeSet<PathBuf>) -> u64 {
    let mounts = RemoteMounts::read();
    let mut hasher = DefaultHasher::new();
    for directory in directories {
        let owned = directory.clone();
        let time = mounts.limit_if_remote(&directory, move || fs::metadata(owned)?.modified());
        (directory, time.ok().and_then(Result::ok)).hash(&mut hasher);
    }
    hasher.finish()
}

fn files_of(sighting: &Sighting) -> BTreeSet<String> {
    let mut files = sighting.files.clone();
    for pid in &sighting.pids {
        // It may have ended.
        let areas = Area::all(pid).unwrap_or_default().into_iter();
        files.extend(areas.filter(Area::is_code_of_file).map(|area| escape(&area.name)));
    }
    files
}

fn ask_helper(run_dir: &Path, request: &Request) -> Result<String> {
    let mut command = Command::new(env::current_exe()?.with_file_name("sxnctl"));
    command.args(COMMAND);
    let helper = launcher::start_command(&run_dir.join(LAUNCHER), command);
    let mut helper = helper.context("its helper does not start")?;
    helper.stream().set_read_timeout(Some(HELPER_TIMEOUT))?;
    helper.stream().set_write_timeout(Some(HELPER_TIMEOUT))?;
    helper.send(request).context("its helper has gone")?;
    let answer: Answer = helper.receive().context("its helper has gone")?;
    answer.map_err(|cause| anyhow!(printable(cause.chars().take(1000).collect::<String>())))
}

/// The helper is not trusted with anything but the objects, and with dropping an order. Says what
/// it has changed.
fn review(old: &Policy, new: &Policy) -> Result<String> {
    let (before, after) = old.calls.as_ref().zip(new.calls.as_ref()).context("it has no calls")?;
    let order = if after.order.is_empty() { Default::default() } else { before.order.clone() };
    let expected = Calls { objects: after.objects.clone(), order, ..before.clone() };
    let is_faithful = Policy { calls: Some(expected), ..old.clone() } == *new;
    ensure!(is_faithful && !after.objects.is_empty(), "its helper has changed other rules");

    let builds: BTreeSet<_> = before.objects.iter().map(|object| object.sha256).collect();
    let added = after.objects.iter().filter(|object| !builds.contains(&object.sha256));
    let added: Vec<_> = added.map(|object| escape(&object.path)).collect();
    let mut story =
        if added.is_empty() { "the files that are left".into() } else { some_of(added.iter()) };
    let gained: Vec<_> =
        after.listed().difference(&before.listed()).map(|call| call.name).collect();
    if !gained.is_empty() {
        story += &format!("; it now allows {}", gained.join(", "));
    }
    if after.order != before.order {
        story += "; its order was learned from another build, and is dropped";
    }
    Ok(story)
}

fn check_file(name: &str, old: &Entry, disk: &Disk) -> Result<()> {
    ensure!(matches!(disk.gate(), Gate::Open), "it waits for a signature");
    let file = disk.file_of(name)?.context("its file has gone")?;
    let text = crate::files::read_trusted(&file).ok().flatten();
    ensure!(text.as_ref() == Some(&old.text), "its file has changed since it was loaded");
    Ok(())
}

fn propose(
    name: String,
    old: &Entry,
    text: String,
    desired: &Desired,
    disk: &Disk,
) -> Result<Proposal> {
    let is_in_force = desired.policies.get(&name).is_some_and(|entry| entry.text == old.text);
    ensure!(is_in_force, "it was replaced meanwhile");
    check_file(&name, old, disk)?;
    let new = Entry::new(&name, &name, text.clone(), Source::File).map_err(anyhow::Error::msg)?;
    let story = review(&old.policy, &new.policy)?;
    let change = format!("policy {name} is rebound to {story}");
    let mut proposal =
        edits::load(&desired.policies, disk, vec![PolicyText { name, text, signature: None }])?;
    proposal.changes = vec![change];
    Ok(proposal)
}

impl Daemon {
    async fn rebind(&self, name: &str, seen: Vec<String>) -> Result<()> {
        let old: Arc<Entry> = self.desired().policies.get(name).context("it has gone")?.clone();
        let ask = {
            let name = name.to_owned();
            let old = old.clone();
            let disk = self.disk.clone();
            let run_dir = self.options.run_dir.clone();
            move || {
                check_file(&name, &old, &disk)?;
                ask_helper(&run_dir, &Request { text: old.text.clone(), seen })
            }
        };
        let text = in_background(ask).await?;
        if text == old.text {
            let builds = self.builds.clone();
            let changed = in_background(move || builds.changed(&old.policy)).await;
            ensure!(changed.is_empty(), "its helper finds nothing new");
            return Ok(());
        }
        let name = name.to_owned();
        self.edit(move |desired, disk| propose(name, &old, text, desired, disk)).await.map(drop)
    }

    /// Gives whether a directory of the profiles' files has changed.
    async fn look_at_directories(&self, desired: &Desired) -> bool {
        let known = self.rebinder.borrow().directories;
        if known.is_some_and(|(_, looked)| looked.elapsed() < LOOK_PAUSE) {
            return false;
        }
        let entries = desired.policies.files().filter(|(_, entry)| rebinds(entry));
        let objects = entries.flat_map(|(_, entry)| objects_on_host(&entry.policy));
        let paths =
            objects.filter_map(|object| Path::new(OsStr::from_bytes(&object.path)).parent());
        let directories: BTreeSet<_> = paths.collect();
        let directories = directories.into_iter().map(Path::to_owned).collect();
        let found = in_background(move || fingerprint(directories)).await;
        self.rebinder.borrow_mut().directories = Some((found, Instant::now()));
        known.is_none_or(|(before, _)| before != found)
    }

    pub async fn rebind_profiles(&self) {
        let desired = self.desired();
        let sightings = self.log.borrow_mut().calls.take_sightings();
        self.rebinder.borrow_mut().follow(&desired.policies);
        if self.is_unloaded() || !desired.policies.files().any(|(_, entry)| rebinds(entry)) {
            return;
        }
        let has_news = self.look_at_directories(&desired).await || !sightings.is_empty();
        for (name, sighting) in sightings {
            let Some(entry) = desired.policies.get(&name) else { continue };
            if rebinds(entry)
                && entry.policy.calls.as_ref().is_some_and(|calls| calls.source.is_some())
            {
                self.rebinder.borrow_mut().add_hints(&name, sighting.hints.clone());
                let files = in_background(move || files_of(&sighting)).await;
                self.rebinder.borrow_mut().add_seen(&name, entry, files);
            }
        }
        if has_news {
            self.inspect().await;
        }
        let next = self.rebinder.borrow_mut().start(&self.desired().policies);
        let Some((name, seen)) = next else { return };
        let failure = self.rebind(&name, seen.clone()).await.err();
        self.rebinder.borrow_mut().finish(&name, seen, failure.map(|error| format!("{error:#}")));
        self.inspect().await;
    }
}
