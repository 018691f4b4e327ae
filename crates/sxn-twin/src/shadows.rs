//! The shadows of files, made when a twin first needs them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use sxn_common::secrets::pair::Obstacle;
use sxn_policy::secrets::matches;
use sxn_shadow::FILLER;

use crate::end::{Outcome, end};
use crate::scrubber::{self, MOST_BYTES};
use crate::seat::Touch;

/// Past either, all are forgotten.
const KEPT_BYTES: usize = 128 << 20;
const KEPT_FILES: usize = 4096;

/// A policy's command for some of its secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scrubber {
    /// The policy's bit, and the forms of its pattern.
    pub bit: u64,
    pub forms: Vec<Vec<u8>>,
    pub command: Vec<String>,
}

impl Scrubber {
    pub fn choose<'a>(all: &'a [Self], policies: u64, path: &[u8]) -> Option<&'a Vec<String>> {
        let fits = |one: &&Self| {
            one.bit & policies != 0 && one.forms.iter().any(|form| matches(form, path))
        };
        all.iter().find(fits).map(|one| &one.command)
    }
}

/// A file's device, inode, size and time of change.
type Version = (u64, u64, u64, i64, i64);

pub struct Shadows {
    built_in: Vec<String>,
    scrubbers: RefCell<Vec<Scrubber>>,
    kept: RefCell<HashMap<Version, Rc<[u8]>>>,
}

/// What the kernel calls an open file.
pub fn name_of(file: &File) -> std::io::Result<std::path::PathBuf> {
    fs::read_link(sxn_proc::link_to(file))
}

impl Shadows {
    pub fn new(built_in: Vec<String>) -> Self {
        Self { built_in, scrubbers: RefCell::default(), kept: RefCell::default() }
    }

    pub fn configure(&self, scrubbers: Vec<Scrubber>) {
        self.scrubbers.replace(scrubbers);
        self.kept.take();
    }

    /// `file` is one that a process has open for reading.
    pub async fn whole(&self, file: &File, touch: Touch) -> Outcome<Rc<[u8]>> {
        let about = file.metadata()?;
        let size = about.len() as usize;
        if about.len() > MOST_BYTES {
            return end(Obstacle::Limit, "the secret is too large");
        } else if touch.is_derived {
            return Ok(vec![FILLER; size].into());
        }
        let version = (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec());
        if let Some(shadow) = self.kept.borrow().get(&version) {
            return Ok(shadow.clone());
        }
        let path = name_of(file)?.into_os_string();
        let file = file.try_clone()?;
        let command =
            Scrubber::choose(&self.scrubbers.borrow(), touch.policies, path.as_bytes()).cloned();
        let command = command.unwrap_or_else(|| self.built_in.clone());
        let make = move || {
            let mut content = vec![0; size];
            file.read_exact_at(&mut content, 0)?;
            scrubber::run(&command, &path, &content).inspect_err(|error| {
                eprintln!("sxnd: the shadow of {path:?} is all filler: {error:#}")
            })
        };
        let shadow: Rc<[u8]> =
            tokio::task::spawn_blocking(make).await?.unwrap_or_else(|_| vec![FILLER; size]).into();
        let mut kept = self.kept.borrow_mut();
        if kept.len() >= KEPT_FILES
            || kept.values().map(|one| one.len()).sum::<usize>() + size > KEPT_BYTES
        {
            kept.clear();
        }
        kept.insert(version, shadow.clone());
        Ok(shadow)
    }

    /// Filler stands for what lies past its end, and for all of a file that is too large.
    pub async fn part(
        &self,
        file: &File,
        touch: Touch,
        offset: u64,
        length: u64,
    ) -> Outcome<Vec<u8>> {
        if length > MOST_BYTES {
            return end(Obstacle::Limit, "a call carries too much");
        }
        let mut part = vec![FILLER; length as usize];
        if !touch.is_derived && file.metadata()?.len() <= MOST_BYTES {
            let whole = self.whole(file, touch).await?;
            let rest = whole.get(offset as usize..).unwrap_or_default();
            let known = rest.len().min(part.len());
            part[..known].copy_from_slice(&rest[..known]);
        }
        Ok(part)
    }
}
