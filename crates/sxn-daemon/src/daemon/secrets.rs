//! The commands about secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use sxn_api::methods::Changes;
use sxn_api::secrets::{Scrubbing, Secret, Why};
use sxn_api::text::printable;

use super::Daemon;
use crate::events::Topic;
use crate::policies::Desired;
use crate::policies::edits::Proposal;
use crate::policies::secret_inputs::Added;
use crate::protections::secrets::clearing::Cleared;
use crate::protections::secrets::commands::{Commands, Subject};

fn sentence(added: &Added) -> String {
    let beneath = if added.is_directory { ", with all beneath it," } else { "" };
    format!("{}{beneath} is a secret of policy {}", added.path, added.policy)
}

impl Daemon {
    fn commands<'a>(&'a self, desired: &'a Desired) -> Commands<'a> {
        self.commands_for(desired, 0)
    }

    fn commands_for<'a>(&'a self, desired: &'a Desired, user: u32) -> Commands<'a> {
        Commands { state: &self.labels, desired, user }
    }

    async fn change_added(&self, change: impl FnOnce(&mut BTreeMap<String, Added>)) -> Result<()> {
        let changing = self.begin_change().await?;
        let mut proposal = Proposal::new(&self.desired().policies);
        let stored = self.labels.borrow_mut().inputs()?;
        change(&mut Arc::make_mut(proposal.policies.secrets.get_or_insert(stored)).added);
        self.carry_out(changing, proposal).await?;
        Ok(())
    }

    fn announce_secrets(&self, verb: &str, changes: &[String]) {
        match changes {
            [one] => self.announce(Topic::LABEL, one),
            _ => self.announce(Topic::LABEL, &format!("{} secrets {verb}", changes.len())),
        }
    }

    pub async fn add_secrets(&self, paths: &[String], policy: Option<&str>) -> Result<Changes> {
        let all = self.commands(&self.desired()).plan_additions(paths, policy).await?;
        let by_path = all.iter().map(|added| (added.path.clone(), added.clone()));
        self.change_added(|added| added.extend(by_path)).await?;

        let desired = self.desired();
        let labelled = self.commands(&desired).label_additions(&all).await;
        let changes: Vec<_> = all.iter().map(sentence).collect();
        self.announce_secrets("added", &changes);
        labelled.context("all paths are added, but not all have a label")?;
        Ok(Changes { changes, warnings: self.commands(&desired).warnings() })
    }

    pub async fn remove_secrets(&self, paths: &[String]) -> Result<Changes> {
        let mut known = Vec::new();
        for path in paths {
            known.push(self.commands(&self.desired()).find_added(path).await?);
        }
        self.change_added(|added| added.retain(|path, _| !known.contains(path))).await?;

        let sentence = |path| format!("{path} is off the list of added secrets");
        let changes: Vec<_> = known.iter().map(sentence).collect();
        self.announce_secrets("removed", &changes);
        Ok(Changes { changes, warnings: self.commands(&self.desired()).still_named(&known) })
    }

    pub async fn list_secrets(&self, user: u32) -> Result<Vec<Secret>> {
        self.commands_for(&self.desired(), user).list().await
    }

    pub async fn explain_secret(&self, subject: Subject, user: u32) -> Result<Why> {
        self.commands_for(&self.desired(), user).explain(subject).await
    }

    pub async fn find_scrubber(&self, path: &str) -> Result<Scrubbing> {
        self.commands(&self.desired()).scrubbing(path).await
    }

    pub async fn clear_secret(&self, subject: Subject, user: u32) -> Result<Changes> {
        let desired = self.desired();
        let commands = self.commands_for(&desired, user);
        let unchanged = |state| Ok(Changes { changes: vec![state], warnings: Vec::new() });
        let change = match subject {
            Subject::Process(pid) => {
                if !commands.clear_process(pid)? {
                    return unchanged(format!("process {pid} is not tainted"));
                }
                format!("process {pid} is no longer tainted")
            }
            Subject::File(path) => {
                if !commands.clear_file(&path).await? {
                    let whose = if user == 0 { "" } else { ", or one that only root can clear" };
                    return unchanged(format!("{path} has no label{whose}"));
                }
                format!("{path} is no longer labelled")
            }
        };
        self.announce_clearing(&change, user);
        Ok(Changes { changes: vec![change], warnings: Vec::new() })
    }

    fn announce_clearing(&self, change: &str, user: u32) {
        let by = if user == 0 { String::new() } else { format!(", at the word of uid {user}") };
        self.announce(Topic::LABEL, &format!("{change}{by}"));
    }

    pub async fn clear_trees(&self, paths: &[String], user: u32) -> Result<Changes> {
        let Cleared { lifted, kept } =
            self.commands_for(&self.desired(), user).clear_trees(paths).await?;
        let place = match paths {
            [path] => printable(path),
            _ => format!("{} paths", paths.len()),
        };
        let mut changes = vec![format!("labels lifted at or beneath {place}: {lifted}")];
        if lifted != 0 {
            self.announce_clearing(&changes[0], user);
        }
        if kept != 0 {
            changes.push(format!("files there that are secrets themselves, and stay so: {kept}"));
        }
        Ok(Changes { changes, warnings: Vec::new() })
    }
}
