//! The mounts and the Landlock rules of a view, or the reason why a view cannot express a policy.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use rustix::fs::FileType;
use sxn_policy::sandbox::Rights;

use super::names::{self, Name, shown, within};
use super::{DEV, DEVICES, PROC, PTS, Plan, SHM};

/// In a view root's files seem to be nobody's, and ssh refuses those that it includes from here.
const SSH_INCLUDES: &[u8] = b"/etc/ssh/ssh_config.d";

#[derive(Clone, Debug, PartialEq)]
pub enum Mount {
    /// A directory that holds only the way to other mounts.
    Empty,
    /// A file that cannot be opened.
    Blank,
    Bind {
        source: Name,
        kind: FileType,
        is_writable: bool,
    },
    Proc,
    Shm,
    Pts,
}

#[derive(Debug, Default)]
pub struct Layout {
    pub mounts: BTreeMap<Name, Mount>,
    pub access: BTreeMap<Name, Rights>,
    /// Files that the policy lets be replaced, which their mounts prevent.
    pub stuck: Vec<Name>,
    /// Files that are shown as the user's own, with their contents.
    pub copies: Vec<(Name, Vec<u8>)>,
}

/// What holds for the rules as they are written.
fn check_rules(plan: &Plan) -> Result<(), String> {
    let given = &plan.given;
    let rules = &plan.rules;
    let mut patterns = given.grants.keys().chain(&given.hide).chain(&given.readonly);
    if let Some(pattern) = patterns.find(|pattern| pattern.has_wildcards()) {
        return Err(format!("{pattern} has a wildcard"));
    }
    for (grant, rights) in &given.grants {
        let kind = names::kind(&rules.host(&grant.root));
        if rules.inherited(names::split(&grant.root).0).has(*rights) {
            continue;
        } else if kind.is_none() && !(*rights & Rights::CHANGE).is_empty() {
            return Err(format!("{grant} does not exist yet"));
        } else if kind.is_some() && !rules.inherited(&grant.root).has(rules.rights(&grant.root)) {
            return Err(format!("{grant} is a directory without what is in it"));
        }
    }
    for (limit, taken) in given
        .hide
        .iter()
        .map(|one| (one, Rights::ALL))
        .chain(given.readonly.iter().map(|one| (one, Rights::CHANGE)))
    {
        let is_exposed = !(rules.inherited(names::split(&limit.root).0) & taken).is_empty();
        if is_exposed && names::kind(&rules.host(&limit.root)).is_none() {
            return Err(format!("{limit} does not exist, so nothing can be mounted on it"));
        } else if !limit.beneath || names::is_beneath(&limit.root, PROC) {
            return Err(format!("no mount can cover just {limit}"));
        }
    }
    Ok(())
}

impl Layout {
    /// The mount that holds `name`'s directory.
    pub fn holder(&self, name: &[u8]) -> Option<(&Name, &Mount)> {
        names::directories(name).rev().find_map(|directory| self.mounts.get_key_value(directory))
    }

    /// Whether `name` has to be made, since no real directory holds it.
    pub fn is_bare(&self, name: &[u8]) -> bool {
        matches!(self.holder(name), Some((_, Mount::Empty)))
    }

    fn add(&mut self, plan: &Plan, name: Name, is_pinned: bool) -> Result<(), String> {
        let rules = &plan.rules;
        let source = rules.host(&name);
        let rights = rules.inherited(&name);
        let Some(kind) = names::kind(&source) else { return Ok(()) };
        let is_directory = kind == FileType::Directory;
        let (under, in_writable) = match self.holder(&name) {
            Some((at, Mount::Bind { source, is_writable, .. })) => {
                (Some([source, &name[at.len()..]].concat()), Some(*is_writable))
            }
            _ => (None, None),
        };
        if rights.is_empty() {
            if under.is_some() {
                self.mounts.insert(name, if is_directory { Mount::Empty } else { Mount::Blank });
            }
            return Ok(());
        }
        let is_remapped = rules.remaps.contains_key(&name);
        if is_remapped
            && under.is_some_and(|under| {
                names::kind(&under).is_none_or(|kind| (kind == FileType::Directory) != is_directory)
            })
        {
            return Err(format!(
                "there is no {} of the same kind to mount the remap on",
                shown(&name)
            ));
        }
        // A device can be written on a read-only mount, where its mode is safe.
        let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
        let is_writable = rights.has(Rights::WRITE) && !is_device;
        let above = names::directories(&name).filter_map(|directory| self.access.get(directory));
        let extra = above.fold(rights, |all, rights| all | *rights) - rights;
        let extra = if is_writable { extra } else { extra - Rights::CHANGE };
        if !extra.is_empty() && !is_device {
            return Err(format!("{} has fewer rights than a directory above it", shown(&name)));
        } else if rights & Rights::CHANGE == Rights::UNLINK {
            return Err(format!("{} can be deleted but not changed", shown(&name)));
        }
        if in_writable != Some(is_writable) || is_remapped || is_pinned || is_device {
            if kind == FileType::RegularFile && rights.has(Rights::UNLINK) && !is_remapped {
                self.stuck.push(name.clone());
            }
            self.mounts.insert(name.clone(), Mount::Bind { source, kind, is_writable });
        }
        self.access.insert(name, rights);
        Ok(())
    }

    fn copy_ssh_includes(&mut self, plan: &Plan) {
        let rules = &plan.rules;
        let is_only_read = |name: &[u8]| rules.rights(name) - Rights::EXEC == Rights::READ;
        let has_rule_inside = self.mounts.keys().any(|name| names::is_beneath(name, SSH_INCLUDES));
        if !is_only_read(SSH_INCLUDES)
            || has_rule_inside
            || rules.host(SSH_INCLUDES) != SSH_INCLUDES
        {
            return;
        }
        for (name, _) in names::entries(SSH_INCLUDES).unwrap_or_default() {
            if let Ok(target) = std::fs::canonicalize(OsStr::from_bytes(&name))
                && is_only_read(target.as_os_str().as_bytes())
                && target.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o004 != 0)
                && let Ok(content) = std::fs::read(target)
            {
                self.copies.push((name, content));
            }
        }
        if !self.copies.is_empty() {
            self.mounts.insert(SSH_INCLUDES.to_vec(), Mount::Empty);
        }
    }

    pub fn new(plan: &Plan) -> Result<Self, String> {
        check_rules(plan)?;
        let rules = &plan.rules;
        let fixed = || rules.limits.iter().map(|(limit, _)| &limit.root).chain(rules.remaps.keys());
        // A directory that is a mount cannot be renamed, to take a limited path away with it.
        let pinned: BTreeSet<_> = fixed()
            .flat_map(|name| names::directories(name))
            .filter(|directory| rules.rights(directory).has(Rights::WRITE))
            .collect();
        let roots = rules.grants.iter().map(|(grant, _)| &grant.root).chain(fixed());
        let points: BTreeSet<_> = roots.map(Vec::as_slice).chain(pinned.iter().copied()).collect();
        let mut layout = Self::default();
        layout.mounts.insert(Name::new(), Mount::Empty);
        for name in points.into_iter().filter(|name| within(name, PROC).is_none()) {
            layout.add(plan, name.to_vec(), pinned.contains(name))?;
        }
        layout.copy_ssh_includes(plan);
        let mut own = |name: &[u8], mount, rights| {
            layout.mounts.insert(name.to_vec(), mount);
            layout.access.insert(name.to_vec(), rights);
        };
        if rules.rights(PROC).is_empty() {
            own(PROC, Mount::Empty, Rights::NONE)
        } else {
            own(PROC, Mount::Proc, Rights::READ)
        }
        if plan.has_own_shm() {
            own(SHM, Mount::Shm, Rights::READ | Rights::CHANGE);
        }
        if !rules.is_visible(PTS) {
            own(PTS, Mount::Pts, Rights::READ | Rights::WRITE);
        }
        // The devices of every sandbox are one rule, unless there are others beside them.
        let is_usual = |name: &Name| {
            [SHM, PTS].contains(&&name[..])
                || DEVICES.iter().any(|device| device.as_bytes() == name)
        };
        if layout.access.keys().filter(|name| within(name, DEV).is_some()).all(is_usual) {
            layout.access.retain(|name, _| within(name, DEV).is_none() || name == SHM);
            layout.access.insert(DEV.to_vec(), Rights::READ | Rights::WRITE);
        }
        Ok(layout)
    }
}
