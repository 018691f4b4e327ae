//! Answers a transaction's clients.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sxn_api::keeper::{Launch, Reply, Request, Wishes};
use sxn_api::text::printable;
use sxn_api::tx::{LONGEST_WAIT_SECONDS, State};

use super::ending::{Ending, Purpose};
use super::{Client, Keeper, Role};
use crate::plan::Obstacle;
use crate::protocol::Progress;
use crate::users::{self, Caller};
use crate::view::View;

const AFTER_COMMANDS: usize = 1024;
const SHOWN_OBSTACLES: usize = 20;

impl Keeper {
    /// `has_exited` says that it is not the client that is ready, but its command if it has one.
    pub(super) fn hear(&mut self, index: usize, has_exited: bool) {
        let mut client = self.clients.remove(index);
        let reply = match client.command.take_if(|_| has_exited) {
            Some((mut command, _)) => {
                let code = command.wait().ok().and_then(|status| {
                    status.code().or(status.signal().map(|signal| 128 + signal))
                });
                Ok(Reply::Exited(code.unwrap_or(1) as u8))
            }
            None => match client.channel.receive() {
                Ok(request) => self.answer(request, &mut client),
                Err(_) => return self.lose(client),
            },
        };
        let reply = reply.unwrap_or_else(|error| Reply::Refused(printable(format!("{error:#}"))));
        if self.farewell.is_some() {
            // Whoever commits runs these, and root must not run a user's.
            let is_owner = client.uid == self.record.transaction.uid;
            let after = if is_owner { self.after.clone() } else { Vec::new() };
            let transaction = self.record.transaction.clone().into();
            let failures = std::mem::take(&mut self.failures);
            let reply = Reply::Ended { transaction, after, failures };
            self.farewell = Some(Some((client.channel, reply)));
            return;
        }
        let root = match &self.view {
            Some(view) if client.role == Role::Holding => Some(view.root.as_fd()),
            _ => None,
        };
        _ = client.channel.send_with(&reply, root.as_slice());
        self.clients.insert(index, client);
    }

    fn lose(&mut self, client: Client) {
        self.orphans.retain_mut(|command| matches!(command.try_wait(), Ok(None)));
        self.orphans.extend(client.command.map(|(command, _)| command));
        match client.role {
            Role::Joined => self.fail_nested(),
            Role::Holding => self.abort("its client has gone"),
            _ => {}
        }
    }

    pub(super) fn fail_nested(&mut self) {
        self.failure.get_or_insert(Obstacle::lasting("a nested transaction failed".into()));
    }

    /// Only its owner works in it: root may look, commit and abort.
    fn view_for(&self, client: &Client) -> Result<&View> {
        ensure!(client.uid == self.record.transaction.uid, "it is another user's");
        match &self.view {
            Some(view) if self.record.transaction.state == State::Active => Ok(view),
            _ => bail!("it is about to be committed"),
        }
    }

    fn answer(&mut self, request: Request, client: &mut Client) -> Result<Reply> {
        if !matches!(request, Request::Undo { .. }) {
            self.is_unused = false;
        }
        match request {
            Request::Enter => {
                let entrance = self.view_for(client)?.entrance();
                client.role = Role::Entered;
                return Ok(Reply::Entrance(entrance));
            }
            Request::Spawn(launch) => return self.spawn(launch, client),
            Request::Open => {
                self.view_for(client)?;
                ensure!(
                    self.terms.is_library && client.pid == self.record.transaction.client_pid,
                    "it is not this program's"
                );
                client.role = Role::Holding;
            }
            Request::Join => client.role = Role::Joined,
            Request::Leave { after } => {
                ensure!(
                    after.is_empty() || !self.terms.is_library,
                    "a program's transaction runs no command afterwards"
                );
                ensure!(
                    self.after.len() + after.len() <= AFTER_COMMANDS,
                    "it has {AFTER_COMMANDS} commands to run already"
                );
                client.role = Role::Watching;
                self.after.extend(after);
            }
            Request::Seal => self.seal(client)?,
            Request::Diff => self.diff(client)?,
            Request::Prepare { seconds } => {
                ensure!(
                    self.user.is_none(),
                    "only root's transactions can be prepared, since others then wait"
                );
                ensure!(
                    (1..=LONGEST_WAIT_SECONDS).contains(&seconds),
                    "it can be prepared for 1 to {LONGEST_WAIT_SECONDS} seconds"
                );
                self.seal(client)?;
                self.prepare(Duration::from_secs(seconds), &client.channel);
                return Ok(Reply::Prepared(self.record.transaction.clone().into()));
            }
            Request::Commit => return self.answer(Request::CommitWith(Wishes::default()), client),
            Request::CommitPatiently => {
                let wishes = Wishes { is_patient: true, ..Wishes::default() };
                return self.answer(Request::CommitWith(wishes), client);
            }
            Request::CommitWith(wishes) => {
                self.seal(client)?;
                return self.commit_with(wishes, &client.channel);
            }
            Request::Undo { id, except } => {
                self.view_for(client)?;
                ensure!(!self.terms.is_library, "a program's transaction cannot be an undo");
                self.undo(id.as_deref(), except, &client.channel)?;
            }
            Request::Abort { cause } => self.end(Ending::Abort(cause), Some(&client.channel)),
            Request::Fail { cause } => self.end(Ending::Fail(cause), Some(&client.channel)),
        }
        Ok(Reply::Done)
    }

    fn spawn(&mut self, launch: Launch, client: &mut Client) -> Result<Reply> {
        let view = self.view_for(client)?;
        ensure!(
            self.user.is_some() && !self.terms.is_library && client.command.is_none(),
            "it takes no command here"
        );
        let caller = Caller::new(client.pid, client.uid)?;
        let streams = std::mem::take(&mut client.channel.descriptors);
        // While the keeper waits for the program to start, it could not answer for a file that this
        // needs.
        self.observer.claim.expect_no_answers(true);
        let started = users::spawn(&caller, launch, streams, &view.namespace);
        self.observer.claim.expect_no_answers(false);
        let command = match started? {
            Ok(command) => command,
            Err(error) => {
                return Ok(Reply::NotStarted(error.raw_os_error().unwrap_or(nix::libc::EINVAL)));
            }
        };
        let pid = command.id();
        let pidfd = pidfd_open(Pid::from_child(&command), PidfdFlags::empty())?;
        client.role = Role::Entered;
        client.command = Some((command, pidfd));
        Ok(Reply::Started(pid))
    }

    fn seal(&mut self, client: &Client) -> Result<()> {
        ensure!(
            self.clients.iter().all(|other| other.role != Role::Entered),
            "a command is still running in it"
        );
        if self.record.transaction.state != State::Active {
            return Ok(());
        }
        let left = self.end_members(true);
        if !left.is_empty() {
            let warning = format!(
                "these were still running in the transaction, and were stopped: {}",
                left.join(", ")
            );
            _ = client.channel.send(&Reply::Warning(warning));
        }
        self.record.advance(State::Sealed)?;
        if !self.terms.is_library {
            self.home.records.write_or_log(&self.record);
        }
        Ok(())
    }

    fn diff(&mut self, client: &Client) -> Result<()> {
        let client = &client.channel;
        let (changes, mut obstacles) = match &self.staged {
            Some(staged) => (staged.changes.clone(), Vec::new()),
            None => {
                let plans =
                    self.plans(Purpose::Diff, &self.selection, &mut Progress::to(Some(client)))?;
                let obstacles = plans.iter().flat_map(|plan| plan.obstacles.clone()).collect();
                (plans.into_iter().flat_map(|plan| plan.changes).collect(), obstacles)
            }
        };
        self.was_reviewed = true;
        self.record.transaction.changes = changes.iter().collect();
        obstacles.extend(self.failure.clone());
        obstacles.extend(self.observer.verdicts(&self.layers, &self.home.records));
        // One change from outside can be a conflict in several ways.
        let mut paths = HashSet::new();
        obstacles
            .retain(|one| one.rival.as_ref().is_none_or(|rival| paths.insert(rival.path.clone())));
        obstacles.truncate(SHOWN_OBSTACLES);
        changes.into_iter().try_for_each(|change| client.send(&Reply::Change(change.into())))?;
        let warn = |obstacle| {
            client.send(&Reply::Warning(format!("it cannot be committed, since {obstacle}")))
        };
        Ok(obstacles.into_iter().try_for_each(warn)?)
    }
}
