//! Has the kernel identify files of code, by mapping each for a moment.
//!
//! The kernel hashes a file when it is mapped. One whose IMA gives no SHA-256 digests takes the
//! daemon's word instead: a *voucher*, which holds until the file changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use aya::maps::{Array, HashMap, MapData};
use nix::libc::{O_NONBLOCK, PROT_EXEC};
use nix::unistd::gettid;
use sxn_common::calls::{self, NameHasher, Voucher, rows};
use sxn_policy::calls::compile::CallTable;
use sxn_proc::Area;
use tracing::debug;

use super::object::Object;
use super::tables;
use crate::{files, sys};

/// A file's device, inode and change time.
type Version = (u64, u64, i128);

#[derive(Default)]
pub struct CodeFiles {
    /// `None` until the kernel has answered a first voucher.
    needs_vouchers: Option<bool>,
    /// What each installed object was when the kernel last saw it.
    shown: BTreeMap<Vec<u8>, Version>,
}

fn change_time(file: &Metadata) -> i128 {
    i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec())
}

impl CodeFiles {
    pub fn needs_vouchers(&self) -> bool {
        self.needs_vouchers != Some(false)
    }

    fn show(&mut self, path: &Path, table: &CallTable, object: &Object) -> Result<()> {
        let file = File::options().read(true).custom_flags(O_NONBLOCK).open(path)?;
        let status = file.metadata()?;
        ensure!(status.is_file(), "it is no regular file");
        let may_be_an_object = table.rows.contains_key(&rows::size(object.seed, status.len()));
        if !self.needs_vouchers() || !may_be_an_object {
            return Ok(sys::map_as_code(&file)?);
        }
        let digest = files::sha256((&file).take(status.len()))?;
        let voucher = Voucher {
            thread: gettid().as_raw() as u64,
            changed: change_time(&status) as u64,
            object: calls::object(object.seed, bytemuck::cast(digest)),
        };
        let mut slot: Array<MapData, [u8; size_of::<Voucher>()]> =
            tables::open(object.pin("VOUCHER_V1")?)?;
        slot.set(0, bytemuck::cast::<_, [u8; _]>(voucher), 0)?;
        let mapped = sys::map_as_code(&file);
        slot.set(0, [0; _], 0)?;
        mapped?;
        // The kernel ignores a voucher for a file that has changed, whether it needs one or not.
        ensure!(change_time(&file.metadata()?) == change_time(&status), "it has just changed");
        let vouched: HashMap<MapData, u64, u64> = tables::open(object.pin("VOUCHED_V1")?)?;
        self.needs_vouchers = Some(vouched.keys().next().is_some());
        Ok(())
    }

    /// The objects of profiles, where they are new to the kernel and it needs vouchers.
    pub fn show_installed(&mut self, table: &CallTable, object: &Object) {
        for name in &table.files {
            if !self.needs_vouchers() {
                return;
            }
            let path = Path::new(OsStr::from_bytes(name));
            // That of a profile for containers need not be on the host.
            let Ok(status) = fs::metadata(path) else { continue };
            let version = (status.dev(), status.ino(), change_time(&status));
            if self.shown.insert(name.clone(), version) != Some(version)
                && let Err(error) = self.show(path, table, object)
            {
                debug!("cannot identify {path:?}: {error:#}");
            }
        }
    }

    /// The files that running processes have mapped under the name of an object. A process whose
    /// files cannot be reached counts as stale.
    pub fn show_running(&mut self, table: &CallTable, object: &Object) {
        let mut seen = BTreeSet::new();
        for pid in sxn_proc::pids() {
            // A process may end at any time.
            for area in Area::all(pid).unwrap_or_default() {
                let is_named = table.builds.contains_key(&NameHasher::of(object.seed, &area.name));
                if area.protection & PROT_EXEC == 0 || !is_named || seen.contains(&area.file) {
                    continue;
                }
                if self.show(area.link(pid).as_ref(), table, object).is_ok() {
                    seen.insert(area.file);
                }
            }
        }
    }

    /// Other profiles may want the digests of files that these did not.
    pub fn forget_installed(&mut self) {
        self.shown.clear();
    }
}
