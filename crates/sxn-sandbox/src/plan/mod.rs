//! A policy as it applies on this machine, now: with `~`, `.` and links resolved.

pub mod case;
pub mod git;
pub mod git_config;
pub mod layout;
mod links;
pub mod lookalikes;
mod mounts;
pub mod names;
pub mod network;
mod private_tmp;
pub mod programs;
pub mod protections;
pub mod rules;

use std::collections::BTreeSet;
use std::env;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, bail};
use rustix::fs::FileType;
use sxn_policy::sandbox::{Anchor, Endpoint, Inet, Pattern, Protocol, Rights, Sandbox};

use self::case::Case;
use self::links::{Purpose, Resolved};
use self::mounts::Mount;
use self::names::{Name, within};
use self::network::Network;
use self::rules::Rules;
use crate::Unenforceable;

pub const PROC: &[u8] = b"/proc";
pub const DEV: &[u8] = b"/dev";
pub const SHM: &[u8] = b"/dev/shm";
pub const PTS: &[u8] = b"/dev/pts";
pub const PTMX: &[u8] = b"/dev/ptmx";
pub const TMP: &[u8] = b"/tmp";
pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
pub const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
/// On most machines these are links into /usr.
pub const TOP_LINKS: [&str; 4] = ["/bin", "/sbin", "/lib", "/lib64"];
/// The kernel runs these for dynamic programs.
const LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"];

#[derive(Debug)]
pub struct Plan {
    /// The policy's own rules, with their real names.
    pub given: Sandbox,
    /// Those, and what every sandbox gets.
    pub rules: Rules,
    pub network: Network,
    /// The starting directory.
    pub dir: Name,
}

struct Planner {
    rules: Rules,
    paths: Vec<Resolved>,
}

fn here() -> Result<Vec<u8>> {
    Ok(env::current_dir().context("cannot find the current directory")?.into_os_string().into_vec())
}

impl Planner {
    fn resolve(&mut self, pattern: &Pattern, purpose: Purpose) -> Result<Pattern> {
        let start = match pattern.anchor {
            Anchor::Root => Vec::new(),
            Anchor::Here => here()?,
            Anchor::Home => env::home_dir()
                .filter(|home| home.is_absolute())
                .with_context(|| format!("{pattern} needs HOME to be an absolute path"))?
                .into_os_string()
                .into_vec(),
        };
        let mut links = Vec::new();
        let name = names::walk(&[start, pattern.root.clone()].concat(), |name, _, _| {
            // These lead to whoever asks.
            let is_own = within(name, PROC).is_some()
                || DEVICE_LINKS.iter().any(|(link, _)| link.as_bytes() == name);
            let text = if !is_own {
                names::read_link(&self.rules.host(name)).ok().flatten()
            } else {
                None
            };
            links.extend(text.clone().map(|text| (name.to_vec(), text)));
            Ok::<_, rustix::io::Errno>(text)
        });
        let mut pattern = pattern.at(name.with_context(|| format!("cannot resolve {pattern}"))?);
        if matches!(purpose, Purpose::Grant(_)) {
            // Nothing lies beneath a file, so both languages mean the same by its path.
            let kind = names::kind(&self.rules.host(&pattern.root));
            pattern.beneath |= kind.is_some_and(|kind| kind != FileType::Directory);
        }
        let names = links.iter().map(|(link, _)| link.clone()).collect();
        self.paths.push(Resolved { pattern: pattern.clone(), purpose, links: names });
        self.rules.links.extend(links);
        Ok(pattern)
    }

    fn endpoints(&mut self, rules: &BTreeSet<Endpoint>) -> Result<BTreeSet<Endpoint>> {
        let resolve = |rule: &Endpoint| match rule {
            Endpoint::Unix(pattern) => self.resolve(pattern, Purpose::Passage).map(Endpoint::Unix),
            _ => Ok(rule.clone()),
        };
        rules.iter().map(resolve).collect()
    }

    fn limits<'a>(
        &mut self,
        all: impl IntoIterator<Item = &'a Pattern>,
    ) -> Result<BTreeSet<Pattern>> {
        all.into_iter().map(|one| self.resolve(one, Purpose::Limit)).collect()
    }

    fn remaps(&mut self, sandbox: &Sandbox, given: &mut Sandbox) -> Result<()> {
        for (inside, real) in &sandbox.remap {
            let links = self.rules.links.clone();
            let real = self.resolve(real, Purpose::Passage)?;
            self.rules.links = links;
            let inside = self.resolve(inside, Purpose::Passage)?;
            let problem = if names::kind(&real.root).is_none() {
                format!("there is no {real}")
            } else if [&inside, &real]
                .iter()
                .any(|end| end.root.is_empty() || within(&end.root, PROC).is_some())
            {
                "neither / nor /proc can be remapped".into()
            } else {
                given.remap.insert(inside, real);
                continue;
            };
            bail!(Unenforceable(format!("remap {inside}: {problem}")));
        }
        let pairs =
            given.remap.iter().map(|(inside, real)| (inside.root.clone(), real.root.clone()));
        self.rules.remaps = pairs.collect();
        Ok(())
    }

    fn policy(&mut self, sandbox: &Sandbox) -> Result<Sandbox> {
        let mut given = Sandbox { grants: [].into(), remap: [].into(), ..sandbox.clone() };
        self.remaps(sandbox, &mut given)?;
        for (pattern, rights) in &sandbox.grants {
            given.grant(self.resolve(pattern, Purpose::Grant(*rights))?, *rights);
        }
        given.readonly = self.limits(&sandbox.readonly)?;
        given.shadow = self.limits(&sandbox.shadow)?;
        given.dir =
            sandbox.dir.as_ref().map(|dir| self.resolve(dir, Purpose::Place)).transpose()?;
        given.connect = self.endpoints(&sandbox.connect)?;
        given.listen = self.endpoints(&sandbox.listen)?;
        // These give nothing, not even the links to them.
        let links = self.rules.links.clone();
        given.hide = self.limits(&sandbox.hide)?;
        given.file = self.limits(&sandbox.file)?.pop_first();
        self.rules.links = links;
        Ok(given)
    }

    fn add_built_in(&mut self, mounts: &[Mount]) -> Result<()> {
        if !self.rules.grants.iter().any(|(grant, _)| grant.root == DEV) {
            self.rules.limits.push((Pattern::tree(DEV), Rights::ALL));
        }
        self.rules.limits.push((Pattern::tree(PROC), Rights::ALL - Rights::READ));
        // Another mount of procfs would show the processes outside.
        for Mount { name, kind } in mounts {
            if kind != b"proc" || within(name, PROC).is_some() || names::kind(name).is_none() {
                continue;
            }
            let remaps = self.rules.remaps.iter();
            let aliases =
                remaps.filter_map(|(inside, real)| Some([inside, within(name, real)?].concat()));
            for hidden in aliases.chain([name.clone()]) {
                self.rules.limits.push((Pattern::tree(hidden), Rights::ALL));
            }
        }
        let devices = DEVICES.map(|device| (Pattern::tree(device), Rights::READ | Rights::WRITE));
        self.rules.grants.extend(devices.into_iter().chain([(Pattern::tree(PROC), Rights::READ)]));
        self.rules.links.extend(DEVICE_LINKS.map(|(name, text)| (name.into(), text.into())));
        for top in TOP_LINKS.into_iter().chain(LOADERS) {
            let links = self.rules.links.clone();
            let target = self.resolve(&Pattern::tree(top), Purpose::Place)?;
            let rights = self.rules.rights(&target.root);
            if rights.is_empty() && !self.rules.is_way(&target.root) {
                self.rules.links = links;
            } else if LOADERS.contains(&top)
                && rights.has(Rights::READ)
                && !rights.has(Rights::EXEC)
            {
                self.rules.grants.push((target, Rights::READ | Rights::EXEC));
            }
        }
        Ok(())
    }
}

fn check(given: &Sandbox) -> Result<(), Unenforceable> {
    let refuse = |message: String| Err(Unenforceable(message));
    for (grant, rights) in &given.grants {
        if within(&grant.root, PROC).is_some() && *rights != Rights::READ {
            return refuse(format!("{grant}: a sandbox can only read /proc"));
        }
    }
    for (limit, real) in given
        .hide
        .iter()
        .chain(&given.readonly)
        .chain(&given.shadow)
        .flat_map(|limit| given.remap.values().map(move |real| (limit, real)))
    {
        if names::is_beneath(&limit.root, &real.root) {
            return refuse(format!(
                "{limit} lies in {real}, which is remapped: name it by its path inside"
            ));
        }
    }
    let is_udp =
        |rule: &&Endpoint| matches!(rule, Endpoint::Inet(Inet { protocol: Protocol::Udp, .. }));
    match given.listen.iter().find(is_udp) {
        Some(rule) if !given.accept.is_empty() => {
            refuse(format!("`accept` cannot limit who sends to {rule}"))
        }
        _ => Ok(()),
    }
}

/// Case is ignored everywhere if it is where the sandbox may write, at any limit or shadow, or on a
/// mount within those.
fn find_case(given: &Sandbox, mounts: &[Mount], rules: &mut Rules) {
    let writable = given.grants.iter().filter(|(_, rights)| rights.has(Rights::WRITE));
    let mut trees: BTreeSet<_> = writable.map(|(grant, _)| grant.root.clone()).collect();
    let mut directories = BTreeSet::new();
    for limit in given.hide.iter().chain(&given.readonly).chain(&given.shadow) {
        if limit.has_wildcards() {
            trees.insert(limit.root.clone());
        } else {
            directories.insert(names::split(&limit.root).0.to_vec());
        }
    }
    for tree in trees {
        let real = rules.host(&tree);
        let suspects = mounts.iter().filter(|mount| case::is_worth_probing(&mount.kind));
        for rest in suspects.filter_map(|mount| within(&mount.name, &real)) {
            directories.insert([&tree, rest].concat());
        }
        directories.insert(tree);
    }
    for directory in directories {
        if Case::at(&rules.host(&directory)) == Case::Ignored {
            case::ignore(rules, &directory);
        }
    }
}

impl Plan {
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let mut resolver = Planner { rules: Rules::default(), paths: Vec::new() };
        let mut given = resolver.policy(sandbox)?;
        check(&given)?;
        let rules = &mut resolver.rules;
        rules.grants.extend(given.grants.clone());
        let shadows = given.shadow.iter().filter(|shadow| !shadow.has_wildcards());
        let readable = given.readonly.iter().chain(shadows).chain(given.remap.keys());
        rules.grants.extend(readable.map(|pattern| (pattern.clone(), Rights::READ)));
        rules.limits.extend(given.readonly.iter().map(|one| (one.clone(), Rights::CHANGE)));
        rules.limits.extend(given.hide.iter().map(|one| (one.clone(), Rights::ALL)));
        let file = given.file.take().map(|file| file.root);
        let file = file.filter(|file| names::kind(file) == Some(FileType::RegularFile));
        let mut aliases =
            Vec::from_iter(file.clone().into_iter().chain(file.map(|file| rules.inside(file))));
        aliases.retain(|name| !(rules.rights(name) & Rights::CHANGE).is_empty());
        for file in aliases.into_iter().map(Pattern::tree) {
            rules.limits.push((file.clone(), Rights::CHANGE));
            given.readonly.insert(file);
        }
        let mounts = mounts::all()?;
        find_case(&given, &mounts, rules);
        links::check(rules, &resolver.paths)?;
        resolver.add_built_in(&mounts)?;
        let dir = match &given.dir {
            Some(dir) if !names::is_directory(&resolver.rules.host(&dir.root)) => {
                bail!(Unenforceable(format!("dir {dir}: there is no such directory")))
            }
            Some(dir) => dir.root.clone(),
            None => names::plain(&here()?).unwrap_or_default(),
        };
        resolver.rules.ways.insert(dir.clone());
        let [connect, listen] =
            [&given.connect, &given.listen].map(|all| all.iter().cloned().collect());
        let network = Network::new(connect, listen, given.accept.iter().copied().collect())
            .context("cannot list this machine's addresses")?;
        Ok(Self { given, rules: resolver.rules, network, dir })
    }

    /// Whether the sandbox gets a /dev/shm of its own, since no rule is about the machine's.
    pub fn has_own_shm(&self) -> bool {
        !self.rules.is_visible(SHM)
    }
}
