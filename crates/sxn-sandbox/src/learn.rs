//! From what a run used to a policy that a person can read.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use sxn_policy::sandbox::{Anchor, Endpoint, Host, Inet, Pattern, Protocol, Rights, Sandbox};
use sxn_policy::suggest::quote;

use crate::journal::Need;
use crate::plan::names::{self, Name, is_beneath, split, within};
use crate::plan::{DEVICE_LINKS, DEVICES, PROC, PTMX, PTS, SHM, TOP_LINKS};

/// With more rules than this in one directory, the directory gets one.
const CROWD: usize = 8;
/// Packages own what is in these, so they are read whole.
const PACKAGED: [&str; 6] = [
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/include",
    "/usr/local/lib",
    "/usr/local/include",
];
/// The same goes for each directory in these.
const SHARES: [&str; 2] = ["/usr/share", "/usr/local/share"];
/// These hold unrelated things, and are never given whole. Neither is the home, nor what is above
/// it.
const COMMON: [&str; 10] = [
    "/etc", "/tmp", "/var", "/var/tmp", "/var/lib", "/var/log", "/run", "/dev", "/srv", "/usr/bin",
];

/// A policy that refuses no path and no address.
pub fn everything() -> Sandbox {
    let mut sandbox = Sandbox { tmpdir: true, ..Sandbox::default() };
    sandbox.grant(Pattern::tree(""), Rights::ALL);
    sandbox.grant(Pattern::tree("/dev"), Rights::READ | Rights::CHANGE);
    let inet = [Protocol::Tcp, Protocol::Udp]
        .map(|protocol| Endpoint::Inet(Inet::new(protocol, Host::Any, (0, u16::MAX))));
    sandbox.connect = inet
        .into_iter()
        .chain([Endpoint::Unix(Pattern::tree("")), Endpoint::Abstract(b"*".into())])
        .collect();
    sandbox.listen = sandbox.connect.clone();
    sandbox
}

/// Where the run took place.
pub struct Setting {
    home: Option<Name>,
    here: Option<Name>,
    tmpdir: Option<Name>,
}

type Names = BTreeSet<Name>;

fn is_covered(trees: &Names, name: &[u8]) -> bool {
    names::directories(name).chain([name]).any(|directory| trees.contains(directory))
}

impl Setting {
    pub fn new(tmpdir: Option<Name>) -> Self {
        let name = |path: std::path::PathBuf| {
            names::plain(path.canonicalize().ok()?.as_os_str().as_bytes())
        };
        Self { home: std::env::home_dir().and_then(name), here: name(".".into()), tmpdir }
    }

    fn is_common(&self, directory: &[u8]) -> bool {
        let in_home = self.home.as_ref().and_then(|home| within(directory, home));
        directory.is_empty()
            || COMMON.iter().any(|common| common.as_bytes() == directory)
            || self.home.as_ref().is_some_and(|home| within(home, directory).is_some())
            || matches!(
                in_home,
                Some(b"/.config" | b"/.cache" | b"/.local" | b"/.local/share" | b"/.ssh")
            )
    }

    fn is_temporary(&self, name: &[u8]) -> bool {
        self.tmpdir.as_ref().is_some_and(|tmpdir| within(name, tmpdir).is_some())
    }

    /// Replaces crowds by their directories, and drops what lies in another tree.
    fn gather(&self, mut trees: Names) -> Names {
        loop {
            trees = trees
                .iter()
                .filter(|name| name.is_empty() || !is_covered(&trees, split(name).0))
                .cloned()
                .collect();
            let mut counts = BTreeMap::<_, usize>::new();
            trees.iter().for_each(|name| *counts.entry(split(name).0.to_vec()).or_default() += 1);
            let crowded: Vec<_> = counts
                .into_iter()
                .filter(|(directory, count)| *count > CROWD && !self.is_common(directory))
                .collect();
            if crowded.is_empty() {
                return trees;
            }
            trees.extend(crowded.into_iter().map(|(directory, _)| directory));
        }
    }

    /// With `./` or `~/` where they apply.
    fn spell(&self, mut pattern: Pattern) -> String {
        let here = self.here.as_ref().filter(|here| !self.is_common(here));
        for (anchor, directory) in [
            (Anchor::Here, here),
            (Anchor::Home, self.home.as_ref().filter(|home| !home.is_empty())),
        ] {
            if let Some(rest) = directory.and_then(|directory| within(&pattern.root, directory)) {
                pattern.root = rest.to_vec();
                pattern.anchor = anchor;
                break;
            }
        }
        pattern.to_string()
    }
}

fn is_built_in(name: &[u8]) -> bool {
    let links = DEVICE_LINKS.iter().map(|(link, _)| link);
    [PROC, SHM, PTS, PTMX].iter().any(|directory| within(name, directory).is_some())
        || DEVICES.iter().chain(links).chain(&TOP_LINKS).any(|known| known.as_bytes() == name)
}

fn package(name: &[u8]) -> Option<&[u8]> {
    let is_one = |directory: &&[u8]| {
        PACKAGED.iter().any(|tree| tree.as_bytes() == *directory)
            || SHARES.iter().any(|share| share.as_bytes() == split(directory).0)
    };
    names::directories(name).chain([name]).find(is_one)
}

/// A pattern for a made-up name, which matches nothing that is there now.
fn likes_of(name: &[u8]) -> Pattern {
    let (directory, last) = split(name);
    // Hidden names hold settings and keys, also those that are yet to come.
    let word = last
        .strip_prefix(b".")
        .map(|rest| rest.iter().take_while(|byte| byte.is_ascii_alphabetic()));
    let shortest = directory.len() + 1 + word.map_or(2, |word| 2 + word.count());
    let others = names::entries(directory).unwrap_or_default();
    let mut starts = (shortest..name.len()).map(|length| &name[..length]);
    let start = starts.find(|start| !others.iter().any(|(other, _)| other.starts_with(start)));
    let pattern =
        start.and_then(|start| Pattern::parse(&format!("{}*", Pattern::tree(start))).ok());
    pattern.unwrap_or_else(|| Pattern::tree(name))
}

/// Whether the run used anything where a link leads. libc tries many paths that are not there.
fn has_led_somewhere(link: &[u8], uses: &BTreeMap<Need, bool>) -> bool {
    let Ok(target) = std::fs::canonicalize(OsStr::from_bytes(link)) else { return true };
    let target = names::plain(target.as_os_str().as_bytes()).unwrap_or_default();
    let mut used = uses.keys().filter_map(|need| match need {
        Need::Path(name, _) => Some(name),
        Need::Connect(endpoint) | Need::Listen(endpoint) => Some(&endpoint.path()?.root),
        _ => None,
    });
    used.any(|name| within(name, &target).is_some())
}

#[derive(Default)]
struct Draft {
    read: Names,
    write: Names,
    exec: Names,
    /// Directories that were listed, or only looked at.
    listed: Names,
    seen: Names,
    /// For names that were made up in a common directory.
    passing: BTreeSet<Pattern>,
    /// Programs that the run made in a common directory.
    unrunnable: Names,
}

impl Draft {
    /// `made` is the topmost name on the way that the run itself has made.
    fn add(&mut self, setting: &Setting, name: &Name, rights: Rights, made: Option<&[u8]>) {
        if !(rights & Rights::CHANGE).is_empty() {
            let changed = made.unwrap_or(name);
            let directory = split(changed).0;
            // What has come and gone will have another name next time.
            match (made.is_some() && names::kind(changed).is_none(), setting.is_common(directory)) {
                (true, false) => _ = self.write.insert(directory.to_vec()),
                (true, true) => _ = self.passing.insert(likes_of(changed)),
                (false, _) => _ = self.write.insert(changed.to_vec()),
            }
        } else if rights.has(Rights::EXEC) {
            // Landlock takes only what exists at the start.
            match made.map(|made| split(made).0) {
                Some(directory) if setting.is_common(directory) => {
                    self.unrunnable.insert(name.clone())
                }
                directory => self.exec.insert(directory.unwrap_or(name).to_vec()),
            };
        } else if let Some(package) = package(name) {
            self.read.insert(package.to_vec());
        } else if made.is_none() && names::leads_to_directory(name) {
            let is_link = !names::is_directory(name);
            (if rights.is_empty() && !is_link { &mut self.seen } else { &mut self.listed })
                .insert(name.clone());
        } else if made.is_none() {
            self.read.insert(name.clone());
        }
    }
}

/// The text of a policy that allows `uses`. `env` is carried over.
pub fn policy(uses: &BTreeMap<Need, bool>, setting: &Setting, env: &[String]) -> String {
    let paths = || {
        uses.iter().filter_map(|(need, is_new)| {
            if let Need::Path(name, rights) = need { Some((name, *rights, *is_new)) } else { None }
        })
    };
    let new: Names =
        paths().filter(|(.., is_new)| *is_new).map(|(name, ..)| name.clone()).collect();
    let mut draft = Draft::default();
    for (name, rights, _) in
        paths().filter(|(name, ..)| !is_built_in(name) && !setting.is_temporary(name))
    {
        draft.add(
            setting,
            name,
            rights,
            names::directories(name).chain([&name[..]]).find(|directory| new.contains(*directory)),
        );
    }
    draft.listed.retain(|name| names::is_directory(name) || has_led_somewhere(name, uses));
    let write = setting.gather(draft.write);
    let exec = setting.gather(draft.exec);
    let mut read = setting.gather(draft.read);
    read.retain(|name| !is_covered(&write, name) && !is_covered(&exec, name));
    let trees: Names = [&read, &write, &exec].into_iter().flatten().cloned().collect();
    let is_way =
        |directory: &Name| {
            directory.is_empty()
                || trees.iter().chain(&draft.listed).chain(&setting.here).any(|name| {
                    is_beneath(name, directory) || Some(directory) == setting.here.as_ref()
                })
        };
    let alone = draft
        .seen
        .iter()
        .filter(|directory| !is_way(directory))
        .chain(&draft.listed)
        .filter(|directory| !is_covered(&trees, directory));
    let alone = alone.map(|directory| {
        let mut pattern = Pattern::tree(directory.clone());
        pattern.beneath = false;
        pattern
    });
    let spell = |trees: &Names, more: Vec<Pattern>| -> BTreeSet<_> {
        trees
            .iter()
            .cloned()
            .map(Pattern::tree)
            .chain(more)
            .map(|pattern| setting.spell(pattern))
            .collect()
    };
    let endpoints = |key: &str| -> BTreeSet<_> {
        let spell = |need: &Need| match need {
            Need::Connect(endpoint) | Need::Listen(endpoint) if need.key() == key => {
                match endpoint.path() {
                    Some(pattern) => (!setting.is_temporary(&pattern.root))
                        .then(|| format!("unix://{}", setting.spell(pattern.clone()))),
                    None => Some(endpoint.to_string()),
                }
            }
            _ => None,
        };
        uses.keys().filter_map(spell).collect()
    };
    let mut text = String::from(
        "# Learned from one run. Read it before you rely on it.\nversion = 1\n\n[sandbox]\n",
    );
    for (key, entries) in [
        ("read", spell(&read, alone.collect())),
        ("write", spell(&write, draft.passing.into_iter().collect())),
        ("exec", spell(&exec, Vec::new())),
        ("connect", endpoints("connect")),
        ("listen", endpoints("listen")),
        ("env", env.iter().cloned().collect()),
    ] {
        let entries: Vec<_> =
            entries.iter().map(|entry| quote(&sxn_api::text::printable(entry))).collect();
        _ = match entries.join(", ") {
            line if line.is_empty() => Ok(()),
            line if line.len() <= 80 => writeln!(text, "{key} = [{line}]"),
            _ => writeln!(text, "{key} = [\n    {},\n]", entries.join(",\n    ")),
        };
    }
    if paths().any(|(name, ..)| setting.is_temporary(name)) {
        text.push_str("tmpdir = true\n");
    }
    for program in spell(&draft.unrunnable, Vec::new()) {
        _ = writeln!(
            text,
            "# The run made {program} and ran it. That needs `exec` for a directory that exists at the start."
        );
    }
    text
}
