//! The past commits: a directory for each under `commits/` in the state directory.
//!
//! Its files are written before the commit point, and so reach the disk with the journal. What
//! happens later is noted in symbolic links, which a power cut leaves whole or takes away. The old
//! data is on the filesystems that it came from, and is removed once there is no manifest.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sxn_api::text::printable;
use sxn_api::tx::{Change, Commit, Transaction};
use sxn_host::journal::{Priority, log};
use sxn_host::pins::gone;

use super::manifest::Manifest;
use crate::journal::{self, Name, VERSION};
use crate::packages::Effects;

const ENTRY: &str = "entry";
/// One line for each.
const CHANGES: &str = "changes";
const MANIFEST: &str = "manifest";
/// What its service actions have done besides. The manifest has what was known beforehand.
const EFFECTS: &str = "effects";
/// One line for each directory in which the commit has saved others' files. Most have none.
const SAVED: &str = "saved";
/// Links, to the time of the commit, the id of its undo, and why its old data has been removed.
const APPLIED: &str = "applied";
const UNDONE: &str = "undone";
const DROPPED: &str = "dropped";
/// A link to its sequence number. That gives the order of commits, since the clock can go back.
const NUMBER: &str = "number";
/// Links, with a number after this, to each root that alone has lost its old data.
const LOST: &str = "lost-";
/// So many changes are read at once.
const PAGE: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
    pub commit: Commit,
    /// It takes back an undo, and so counts as a commit of its owner's.
    pub is_redo: bool,
    /// It is there only so that an undo of the latest commit does not take the one before.
    pub is_forgotten: bool,
    /// The bytes of old data on each filesystem, by its root.
    pub kept: Vec<(Name, u64)>,
    /// The bytes of its manifest and its list of changes.
    pub listed: u64,
}

impl Entry {
    pub fn can_be_undone(&self) -> bool {
        self.commit.no_undo.is_none()
    }

    pub fn is_undo(&self) -> bool {
        self.commit.undoes.is_some() && !self.is_redo
    }

    pub fn kept_on(&self, root: &Path) -> u64 {
        self.kept.iter().filter(|(own, _)| **own == *root).map(|(_, bytes)| bytes).sum()
    }
}

#[derive(Serialize, Deserialize)]
struct StoredEffects {
    version: u32,
    effects: Effects,
}

#[derive(Clone)]
pub struct History(PathBuf);

/// Gives the file's size.
fn write(path: PathBuf, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<u64> {
    let written = File::create(&path).and_then(|file| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        writer.stream_position()
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

impl History {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("commits"))
    }

    fn file(&self, id: &str, name: &str) -> PathBuf {
        self.0.join(id).join(name)
    }

    /// Those too that are not committed yet.
    pub fn ids(&self) -> io::Result<Vec<String>> {
        crate::record::ids_in(&self.0)
    }

    fn link(&self, id: &str, name: &str) -> Option<String> {
        fs::read_link(self.file(id, name)).ok()?.into_os_string().into_string().ok()
    }

    /// The first that is set stays, and an entry that has gone takes none.
    fn set_link(&self, id: &str, name: &str, text: &str) -> io::Result<()> {
        match symlink(text, self.file(id, name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => gone(made),
        }
    }

    pub(crate) fn add<'a>(
        &self,
        mut entry: Entry,
        undo: Option<(&Manifest, impl Iterator<Item = &'a Change>)>,
    ) -> Result<()> {
        let id = entry.commit.id.clone();
        let directory = self.0.join(&id);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        made.with_context(|| format!("cannot make {}", directory.display()))?;
        if let Some((manifest, mut changes)) = undo {
            entry.listed +=
                write(self.file(&id, MANIFEST), |file| Ok(serde_json::to_writer(file, manifest)?))?;
            entry.listed += write(self.file(&id, CHANGES), |file| {
                changes.try_for_each(|change| {
                    serde_json::to_writer(&mut *file, change)?;
                    file.write_all(b"\n")
                })
            })?;
        }
        write(self.file(&id, ENTRY), |file| Ok(serde_json::to_writer(file, &entry)?)).map(drop)
    }

    fn number(&self, id: &str) -> Option<u64> {
        self.link(id, NUMBER)?.parse().ok()
    }

    /// The transaction has been applied. This can be done again.
    pub(crate) fn confirm(&self, transaction: &Transaction) -> Result<()> {
        let id = &transaction.id;
        // The event names them too, so a full disk need not hold up the commit for this.
        if let Err(error) = self.note_saved(transaction) {
            log(Priority::Warning, &format!("sxnd: cannot note what {id} has saved: {error}"));
        }
        let latest = self.ids()?.iter().filter_map(|other| self.number(other)).max();
        let number = latest.unwrap_or(0).saturating_add(1);
        self.set_link(id, NUMBER, &number.to_string())?;
        self.set_link(id, APPLIED, &Timestamp::now().to_string())?;
        let Some(entry) = self.read(id)? else { return Ok(()) };
        if let Some(undone) = &entry.commit.undoes {
            self.set_link(undone, UNDONE, id)?;
            self.drop_undo(undone, &format!("it has been undone, by {id}"))?;
        }
        Ok(())
    }

    fn note_saved(&self, transaction: &Transaction) -> io::Result<()> {
        if transaction.saved.is_empty() {
            return Ok(());
        }
        let lines: Vec<_> = transaction.saved.iter().map(String::as_str).collect();
        gone(fs::write(self.file(&transaction.id, SAVED), lines.join("\n")))
    }

    pub(crate) fn note_effects(&self, id: &str, effects: Effects) -> Result<()> {
        let stored = StoredEffects { version: VERSION, effects };
        write(self.file(id, EFFECTS), |file| Ok(serde_json::to_writer(file, &stored)?)).map(drop)
    }

    /// `None` if its keeper or the power has failed before they were stored.
    fn effects(&self, id: &str) -> Option<Effects> {
        let bytes = fs::read(self.file(id, EFFECTS)).ok()?;
        journal::parse(&bytes).ok().map(|stored: StoredEffects| stored.effects)
    }

    pub fn is_confirmed(&self, id: &str) -> bool {
        self.link(id, APPLIED).is_some()
    }

    pub fn has_manifest(&self, id: &str) -> bool {
        fs::exists(self.file(id, MANIFEST)).unwrap_or(true)
    }

    /// `None` if there is no such commit, or a power cut has taken an entry that was never synced.
    pub fn read(&self, id: &str) -> Result<Option<Entry>> {
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let Some(Ok(time)) = self.link(id, APPLIED).map(|time| time.parse()) else {
            return Ok(None);
        };
        let context = || format!("cannot read the entry of commit {id}");
        let bytes = match fs::read(self.file(id, ENTRY)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(context)?,
        };
        let mut entry: Entry = match journal::parse(&bytes) {
            Err(error) if !error.is::<journal::TooNew>() => return Ok(None),
            parsed => parsed.with_context(context)?,
        };
        let commit = &mut entry.commit;
        commit.time = time;
        commit.undone_by = self.link(id, UNDONE);
        if let Ok(saved) = fs::read_to_string(self.file(id, SAVED)) {
            commit.saved = saved.lines().map(String::from).collect();
        }
        if let Some(cause) = self.link(id, DROPPED) {
            commit.no_undo = Some(cause);
            entry.kept.clear();
        }
        let lost = self.lost_roots(id);
        entry.kept.retain(|(root, _)| !lost.contains(&root.0));
        commit.kept_bytes = entry.kept.iter().map(|(_, bytes)| bytes).sum();
        Ok(Some(entry))
    }

    /// The oldest first.
    pub fn all(&self) -> Result<Vec<Entry>> {
        let mut all = Vec::new();
        for id in self.ids()? {
            all.extend(self.read(&id)?);
        }
        // The time decides among those without a number, which come first, and between two that
        // ended at once and took the same.
        all.sort_by_cached_key(|entry| (self.number(&entry.commit.id), entry.commit.time));
        Ok(all)
    }

    /// A commit that `uid` may look at.
    pub fn find(&self, id: &str, uid: u32) -> Result<Entry> {
        let may_see = |entry: &Entry| !entry.is_forgotten && (uid == 0 || entry.commit.uid == uid);
        let found = self.read(id)?.filter(may_see);
        let whose = if uid == 0 { "there is" } else { "you have" };
        found.with_context(|| format!("{whose} no commit {}; see `sxnctl tx log`", printable(id)))
    }

    /// The commit that an undo by `uid` is to take back.
    pub(crate) fn to_undo(&self, id: Option<&str>, uid: u32) -> Result<(Entry, Manifest)> {
        let is_in_force = |entry: &Entry| {
            entry.commit.uid == uid && !entry.is_undo() && entry.commit.undone_by.is_none()
        };
        let entry = match id {
            Some(id) => self.find(id, uid)?,
            None => {
                self.all()?.into_iter().rfind(is_in_force).context("you have no commit to undo")?
            }
        };
        let id = &entry.commit.id;
        ensure!(!entry.is_forgotten, "your latest commit has been forgotten, and cannot be undone");
        if let Some(cause) = &entry.commit.no_undo {
            bail!("commit {id} cannot be undone: {cause}");
        }
        let manifest = fs::read(self.file(id, MANIFEST)).map_err(Into::into);
        let manifest = manifest.and_then(|bytes| journal::parse(&bytes));
        let mut manifest: Manifest =
            manifest.with_context(|| format!("cannot read the manifest of commit {id}"))?;
        if let Some(effects) = self.effects(id) {
            manifest.services.effects = effects;
        }
        Ok((entry, manifest))
    }

    /// Some changes from the offset `from` on, and the offset of the rest.
    pub fn changes(&self, id: &str, from: u64) -> Result<(Vec<Change>, Option<u64>)> {
        let mut reader = match File::open(self.file(id, CHANGES)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((Vec::new(), None)),
            file => BufReader::new(file?),
        };
        reader.seek(SeekFrom::Start(from))?;
        let mut changes = Vec::new();
        for line in (&mut reader).lines().take(PAGE) {
            changes.push(serde_json::from_str(&line?).context("its list of changes is damaged")?);
        }
        let has_more = !reader.fill_buf()?.is_empty();
        Ok((changes, has_more.then_some(reader.stream_position()?)))
    }

    /// The commit stays in the log.
    pub fn drop_undo(&self, id: &str, cause: &str) -> io::Result<()> {
        // On a full disk this makes the room for the link.
        gone(fs::remove_file(self.file(id, MANIFEST)))?;
        self.set_link(id, DROPPED, cause)
    }

    /// The rest of the commit can still be undone.
    pub fn drop_part(&self, id: &str, root: &Path) -> io::Result<()> {
        let name = format!("{LOST}{}", self.lost_roots(id).len());
        gone(symlink(root, self.file(id, &name)))
    }

    pub fn lost_roots(&self, id: &str) -> Vec<PathBuf> {
        (0..)
            .map_while(|number| fs::read_link(self.file(id, &format!("{LOST}{number}"))).ok())
            .collect()
    }

    pub fn forget(&self, entry: &Entry) -> Result<()> {
        let Commit { id, uid, undoes, .. } = entry.commit.clone();
        self.drop_undo(&id, "it has been forgotten")?;
        gone(fs::remove_file(self.file(&id, CHANGES)))?;
        let commit = Commit { id: id.clone(), uid, undoes, ..Commit::default() };
        let is_redo = entry.is_redo;
        let rest =
            Entry { version: VERSION, commit, is_redo, is_forgotten: true, ..Entry::default() };
        let draft = self.file(&id, "entry.new");
        write(draft.clone(), |file| Ok(serde_json::to_writer(file, &rest)?))?;
        Ok(fs::rename(draft, self.file(&id, ENTRY))?)
    }

    pub fn remove(&self, id: &str) -> io::Result<()> {
        gone(fs::remove_dir_all(self.0.join(id)))
    }
}
