//! Has the kernel identify files of code, by mapping each for a moment. Not for the main thread.
//!
//! The kernel hashes a file when it is mapped. One whose IMA gives no SHA-256 digests takes the
//! daemon's word instead: a *voucher*, which holds until the file changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, MapData};
use nix::libc::PROT_EXEC;
use nix::unistd::gettid;
use sxn_common::calls::{self, NameHasher, Voucher, rows};
use sxn_policy::calls::compile::CallTable;
use sxn_proc::Area;
use tracing::debug;

use crate::bpf::object::Object;
use crate::bpf::tables;
use crate::stall::{self, RemoteMounts};
use crate::{files, sys};

/// A file that is read more slowly than this does not answer.
const BYTES_PER_SECOND: u64 = 200_000;

/// A file's device, inode and change time.
type Version = (u64, u64, i128);

#[derive(Default)]
pub struct CodeFiles {
    table: Arc<CallTable>,
    object: Option<Arc<Object>>,
    /// `None` until the kernel has answered a first voucher.
    needs_vouchers: Option<bool>,
    /// What each installed object was when the kernel last saw it.
    shown: BTreeMap<Vec<u8>, Version>,
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn change_time(file: &Metadata) -> i128 {
    i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec())
}

/// Maps a file with a voucher for it. Gives whether the kernel takes vouchers.
fn vouch_for(file: &File, status: &Metadata, object: &Object) -> Result<bool> {
    let digest = files::sha256(file.take(status.len()))?;
    let voucher = Voucher {
        thread: gettid().as_raw() as u64,
        changed: change_time(status) as u64,
        object: calls::object(object.seed, bytemuck::cast(digest)),
    };
    let mut slot: Array<MapData, [u8; size_of::<Voucher>()]> =
        tables::open(object.pin("VOUCHER_V1")?)?;
    slot.set(0, bytemuck::cast::<_, [u8; _]>(voucher), 0)?;
    let mapped = sys::map_as_code(file);
    slot.set(0, [0; _], 0)?;
    mapped?;
    // The kernel ignores a voucher for a file that has changed, whether it needs one or not.
    ensure!(change_time(&file.metadata()?) == change_time(status), "it has just changed");
    let vouched: HashMap<MapData, u64, u64> = tables::open(object.pin("VOUCHED_V1")?)?;
    Ok(vouched.keys().next().is_some())
}

impl CodeFiles {
    /// Other profiles may want the digests of files that the last ones did not.
    pub fn follow(&mut self, table: Arc<CallTable>, object: Object) {
        self.table = table;
        self.object = Some(Arc::new(object));
        self.shown.clear();
    }

    pub fn table(&self) -> &CallTable {
        &self.table
    }

    pub fn needs_vouchers(&self) -> bool {
        self.needs_vouchers != Some(false) && !self.table.files.is_empty()
    }

    /// Shows the file at `path`, whose usual name is `name`.
    fn show(&mut self, path: PathBuf, name: &Path, mounts: &RemoteMounts) -> Result<()> {
        let object = self.object.clone().context("there are no call rules")?;
        let (file, status) = mounts.limit(name, stall::TIMEOUT, move || {
            let file = files::open(&path)?;
            file.metadata().map(|status| (file, status))
        })??;
        ensure!(status.is_file(), "it is no regular file");
        let may_be_an_object = self.table.rows.contains_key(&rows::size(object.seed, status.len()));
        let timeout = stall::TIMEOUT + Duration::from_secs(status.len() / BYTES_PER_SECOND);
        if self.needs_vouchers != Some(false) && may_be_an_object {
            let vouch = move || vouch_for(&file, &status, &object);
            self.needs_vouchers = Some(mounts.limit(name, timeout, vouch)??);
            return Ok(());
        }
        Ok(mounts.limit(name, timeout, move || sys::map_as_code(&file))??)
    }

    /// The objects of profiles, where they are new to the kernel and it needs vouchers.
    pub fn show_installed(&mut self) {
        let mounts = RemoteMounts::read();
        for name in &self.table.clone().files {
            if !self.needs_vouchers() {
                return;
            }
            let path = as_path(name);
            let owned = path.to_owned();
            // That of a profile for containers need not be on the host.
            let Ok(Ok(status)) = mounts.limit(path, stall::TIMEOUT, move || fs::metadata(owned))
            else {
                continue;
            };
            let version = (status.dev(), status.ino(), change_time(&status));
            if self.shown.insert(name.clone(), version) != Some(version)
                && let Err(error) = self.show(path.to_owned(), path, &mounts)
            {
                debug!("cannot identify {path:?}: {error:#}");
            }
        }
    }

    /// The files that running processes have mapped under the name of an object. A process whose
    /// files cannot be reached counts as stale.
    pub fn show_running(&mut self) {
        let Some(seed) = self.object.as_ref().map(|object| object.seed) else { return };
        let mounts = RemoteMounts::read();
        let mut seen = BTreeSet::new();
        for pid in sxn_proc::pids() {
            // A process may end at any time.
            for area in Area::all(pid).unwrap_or_default() {
                let is_named = self.table.builds.contains_key(&NameHasher::of(seed, &area.name));
                if area.protection & PROT_EXEC == 0 || !is_named || seen.contains(&area.file) {
                    continue;
                }
                if self.show(area.link(pid).into(), as_path(&area.name), &mounts).is_ok() {
                    seen.insert(area.file);
                }
            }
        }
    }
}
