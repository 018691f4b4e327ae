//! Makes a transaction's record, slot, view and socket.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sxn_api::keeper::{socket, sockets};
use sxn_api::text::shown;

use super::Keeper;
use crate::isolation::{Claim, Isolation, Observer, Programs};
use crate::journal::{Name, VERSION};
use crate::node::Node;
use crate::protocol::Begin;
use crate::record::Record;
use crate::recovery;
use crate::sweeper::Home;
use crate::users::Caller;
use crate::view::{self, View};

/// An ordinary user passes through only what they can reach.
fn reachable(paths: Vec<Name>, user: Option<&Caller>) -> Result<Vec<PathBuf>> {
    let check = |path: Name| {
        let found = user.map(|user| user.acting(|| Node::at(&path))).transpose()?.transpose();
        found.with_context(|| format!("cannot pass {} through", shown(&*path))).map(|_| path.0)
    };
    paths.into_iter().map(check).collect()
}

impl Keeper {
    /// Also gives its socket, and the process with which an unnamed transaction ends. `isolation`
    /// is what this process has from an earlier transaction.
    pub(super) fn begin(
        begin: Begin,
        state_dir: &Path,
        run_dir: &Path,
        programs: &Programs,
        isolation: &mut Option<Rc<Isolation>>,
    ) -> Result<(Self, UnixListener, Option<OwnedFd>)> {
        let Begin { mut transaction, passthrough, no_sync, terms } = begin;
        let pid = transaction.client_pid;
        let uid = transaction.uid;
        let client = pidfd_open(
            Pid::from_raw(pid as i32).context("the client has no pid")?,
            PidfdFlags::empty(),
        )?;
        let thread = terms.thread.unwrap_or(pid);
        let namespace = view::namespace_of(&format!("{pid}/task/{thread}"))?;
        let user = (uid != 0).then(|| Caller::new(thread, uid)).transpose()?;
        let owner = transaction.name.is_none().then_some(client);
        transaction.keeper_pid = std::process::id();
        let run_dir = run_dir.canonicalize()?;
        let scratch = sockets(&run_dir);
        let socket = socket(&run_dir, &transaction.id);

        let is_first = isolation.is_none();
        if is_first {
            fs::create_dir_all(&scratch)?;
            fs::set_permissions(&scratch, Permissions::from_mode(0o711))?;
        }
        let home = Rc::new(Home::new(state_dir, &run_dir)?);
        let records = &home.records;
        let all = records.lock_all()?;
        let isolation = match isolation {
            Some(isolation) => isolation.clone(),
            none => none.insert(programs.attached()?.into()).clone(),
        };
        recovery::recover(&home, Some(&isolation))?;
        if is_first {
            home.sweep_stores()?;
            isolation.reap(|id| records.has_keeper(id));
        }
        let observer = Observer::new(Claim::new(isolation.clone(), &transaction, terms)?)?;
        let record = Record { version: VERSION, transaction, no_sync, ..Record::default() };
        let _lock = records.create(&record)?;
        let next_round = Instant::now();
        let mut keeper = Self {
            home: home.clone(),
            record,
            terms,
            user,
            isolation,
            observer,
            layers: Default::default(),
            view: Default::default(),
            staged: Default::default(),
            socket,
            clients: Default::default(),
            orphans: Default::default(),
            after: Default::default(),
            failure: Default::default(),
            selection: Default::default(),
            was_reviewed: false,
            is_unused: true,
            undoing: None,
            failures: Vec::new(),
            next_round,
            next_measure: next_round,
            farewell: Default::default(),
            _lock,
        };
        // What sxn itself writes there must not make a transaction lose.
        let own = [Some(run_dir), state_dir.canonicalize().ok()];
        let user = keeper.user.as_ref();
        let passthrough = || {
            let own = own.into_iter().flatten().filter(|path| Node::at(path).is_ok());
            Ok(reachable(passthrough, user)?.into_iter().chain(own).collect())
        };
        let view = View::build(
            &keeper.observer.claim,
            &namespace,
            passthrough,
            &scratch,
            &home.watchdog,
            &mut keeper.layers,
        );
        let listener = view.and_then(|view| keeper.open(view));
        drop(all);
        match listener {
            Ok(listener) => Ok((keeper, listener, owner)),
            Err(error) => {
                keeper.abort(&format!("{error:#}"));
                Err(error)
            }
        }
    }

    fn open(&mut self, view: View) -> Result<UnixListener> {
        let Record { roots, transaction, .. } = &mut self.record;
        *roots = self.layers.iter().filter_map(|layer| layer.host_path.clone().map(Name)).collect();
        transaction.began = Timestamp::now();
        transaction.read_only = view.read_only.clone();
        transaction.root_mount = view.root.stat.stx_mnt_id;
        self.view = Some(view);
        self.home.records.write(&self.record)?;
        let listener = UnixListener::bind(&self.socket)?;
        fs::set_permissions(&self.socket, Permissions::from_mode(0o600))?;
        chown(&self.socket, Some(self.record.transaction.uid), None)?;
        Ok(listener)
    }
}
