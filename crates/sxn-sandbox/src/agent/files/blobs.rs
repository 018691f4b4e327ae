//! Keeps a shadow out of a repository, whichever library writes that. An object's file is named by
//! the hash of its content.

use std::collections::VecDeque;
use std::sync::Mutex;

use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;

use crate::agent::call::{Failure, Notification, Result};
use crate::journal::Need;
use crate::locked;
use crate::plan::names::Name;

/// So many of the latest shadows are remembered.
const SHADOWS: usize = 1024;

/// What git would make of a shadow that a process has had.
#[derive(PartialEq)]
struct Blob {
    process: i32,
    secret: Name,
    /// The end of its path, for each hash that a repository can use.
    paths: [String; 2],
}

#[derive(Default)]
pub struct Blobs(Mutex<VecDeque<Blob>>);

fn paths(content: &[u8]) -> [String; 2] {
    let object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256].map(|algorithm| {
        let id = hex::encode(digest::digest(algorithm, &object));
        format!("/objects/{}/{}", &id[..2], &id[2..])
    })
}

impl Blobs {
    /// The caller gets `shadow` in the place of `secret`.
    pub fn note(&self, call: &Notification, secret: &[u8], shadow: &[u8]) -> Result<()> {
        if !call.protections().git.is_in_working_tree(secret) {
            return Ok(());
        }
        let blob = Blob { process: call.process()?, secret: secret.to_vec(), paths: paths(shadow) };
        let mut blobs = locked(&self.0);
        blobs.retain(|other| *other != blob);
        blobs.truncate(SHADOWS - 1);
        blobs.push_front(blob);
        Ok(())
    }

    /// Fails if the caller is about to store a shadow that it has had as the object `name`. Another
    /// process may, since that has it from a copy such as `.env.example`.
    pub fn judge(&self, call: &Notification, name: &[u8]) -> Result<()> {
        for blob in locked(&self.0).iter() {
            let is_named = blob.paths.iter().any(|path| name.ends_with(path.as_bytes()));
            if is_named && blob.process == call.process()? {
                let need = Need::Path(blob.secret.clone(), Rights::READ);
                return Err(Failure::Refused(need, Errno::ACCESS));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_file_has_the_ids_that_git_gives_it() {
        let [old, new] = paths(b"");
        assert_eq!(old, "/objects/e6/9de29bb2d1d6434b8b29ae775ad8c2e48c5391");
        assert!(new.starts_with("/objects/47/3a0f4c3be8a93681a267e3b1e9a7dcda118543"));
    }
}
