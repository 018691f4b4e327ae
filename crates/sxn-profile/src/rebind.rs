//! Carries a profile over to the builds that are installed now.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sxn_api::text::shown;
use sxn_common::calls::NameHasher;
use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::*;
use sxn_policy::calls::write;
use toml_edit::DocumentMut;

use crate::analysis::{self, Files, Instruction, frames};
use crate::elf::root::{Found, Root, bytes, from_bytes};
use crate::learn::rare;

/// Of one object. Workers that an update has not ended go on running the older ones.
const BUILDS: usize = 3;

pub struct Rebound {
    pub text: String,
    pub changes: Vec<Change>,
    /// The calls that the profile allows only now, and no longer.
    pub gained: Vec<&'static str>,
    pub lost: Vec<&'static str>,
}

/// What became of one object. A site that has only moved is counted, not listed.
#[derive(Serialize)]
pub struct Change {
    pub path: String,
    pub old_sha256: Option<String>,
    pub new_sha256: Option<String>,
    pub moved: usize,
    pub added: Vec<String>,
    pub removed: Vec<String>,
}

fn name(path: &[u8]) -> u64 {
    NameHasher::of(0, path)
}

/// The file of an object, whose name may have got another version number.
fn installed(root: &Root, object: &Object) -> Option<PathBuf> {
    let path = from_bytes(&object.path);
    let siblings = || root.entries(path.parent().unwrap_or(path));
    let renamed =
        || siblings().into_iter().filter(|other| name(&bytes(other)) == name(&object.path));
    root.resolve(path).ok().or_else(|| renamed().find_map(|other| root.resolve(&other).ok()))
}

/// Each site goes to the instructions that make its call in a function of the same name. Failing
/// those, it goes to a wrapper of that name, and failing that to wherever the call is made now.
fn carry(old: &Object, found: &Found) -> Object {
    let path = bytes(&found.path);
    let sha256 = found.elf.sha256();
    let size = found.elf.bytes.len() as u64;
    if sha256 == old.sha256 {
        return Object { path, ..old.clone() };
    }
    let mut new =
        Object { path, sha256, size, sites: Sites::new(), frames: frames::of(&found.elf) };
    let instructions =
        if old.sites.is_empty() { Vec::new() } else { analysis::instructions(&found.elf) };
    for ((call, _), site) in &old.sites {
        let tests: [&dyn Fn(&&Instruction) -> bool; 3] = [
            &|one| one.symbol == site.symbol && one.calls.contains(call),
            &|one| one.symbol == site.symbol && one.is_open && one.calls.is_empty(),
            &|one| one.calls.contains(call),
        ];
        let matches = tests.iter().map(|test| instructions.iter().filter(test).collect::<Vec<_>>());
        for one in matches.into_iter().find(|matches| !matches.is_empty()).unwrap_or_default() {
            new.add_sites(
                &[((*call, one.offset), Site { symbol: one.symbol.clone(), ..site.clone() })]
                    .into(),
            );
        }
    }
    new
}

/// The sites of a learned object that an analysis of its new build does not make up for.
fn learned_part(old: &Object, analysed: &[Object]) -> Object {
    let new = analysed.iter().find(|new| name(&new.path) == name(&old.path));
    let found: BTreeSet<_> = new
        .iter()
        .flat_map(|new| &new.sites)
        .map(|((call, _), site)| (*call, &site.symbol))
        .collect();
    let mut part = old.clone();
    part.sites.retain(|(call, _), site| {
        let has_learned_rule =
            call.position("prot").is_some_and(|at| site.arguments.contains_key(&at));
        has_learned_rule || !found.contains(&(*call, &site.symbol))
    });
    part
}

/// The newest build of each object, as it is installed now.
fn current(
    root: &Root,
    calls: &Calls,
    newest: &[&Object],
    seen: &[PathBuf],
) -> Result<Vec<Object>> {
    let files: Vec<_> = newest.iter().map(|object| installed(root, object)).collect();
    let missing = || format!("{} is not installed", shown(from_bytes(&newest[0].path)));
    let mut known = Files::of(files[0].as_ref().with_context(missing)?);
    known.seen = files[1..].iter().flatten().chain(seen).cloned().collect();
    let meta = Meta { anywhere: calls.allow.clone(), ..Meta::default() };
    let analysed = match calls.source {
        Some(Source::Analysis) => return Ok(analysis::analyze(root, &known, &meta)?.calls.objects),
        Some(Source::Recording) if calls.rebinds() => {
            analysis::analyze(root, &known, &meta)?.calls.objects
        }
        _ => Vec::new(),
    };
    let mut objects = Vec::new();
    for (old, file) in newest.iter().zip(&files) {
        let Some(file) = file else { continue };
        let found = root.elf(file)?;
        let is_same = found.elf.sha256() == old.sha256;
        objects.push(if is_same {
            carry(old, &found)
        } else {
            carry(&learned_part(old, &analysed), &found)
        });
    }
    rare::merge(&mut objects, analysed);
    Ok(objects)
}

/// Whoever can change a file must not get calls by that.
fn keep_roots(root: &Root, calls: &Calls, now: &mut Vec<Object>) -> Result<()> {
    let is_foreign = |new: &Object| {
        calls.objects.iter().all(|old| old.sha256 != new.sha256)
            && !root.is_roots(from_bytes(&new.path))
    };
    for new in now.iter().filter(|new| is_foreign(new)) {
        let is_unknown = calls.objects.iter().all(|old| name(&old.path) != name(&new.path));
        ensure!(is_unknown, "others than root can change {}", shown(from_bytes(&new.path)));
    }
    now.retain(|new| !is_foreign(new));
    Ok(())
}

fn change(old: Option<&Object>, new: Option<&Object>) -> Option<Change> {
    let rules = |object: Option<&Object>| -> BTreeSet<_> {
        let sites = object.into_iter().flat_map(|object| &object.sites);
        sites.map(|((call, _), site)| write::site(call, None, site)).collect()
    };
    let before = rules(old);
    let after = rules(new);
    let is_new = |key: &&_| old.is_some_and(|old| !old.sites.contains_key(*key));
    let sites = new.into_iter().flat_map(|new| &new.sites).filter(|(key, _)| is_new(key));
    let moved =
        sites.filter(|((call, _), site)| before.contains(&write::site(call, None, site))).count();
    let [old_sha256, new_sha256] = [old, new].map(|object| Some(hex::encode(object?.sha256)));
    (old_sha256 != new_sha256 || before != after).then_some(Change {
        path: shown(from_bytes(&new.or(old)?.path)),
        old_sha256,
        new_sha256,
        moved,
        added: after.difference(&before).cloned().collect(),
        removed: before.difference(&after).cloned().collect(),
    })
}

#[derive(Default)]
pub struct Options {
    /// More files that the profile's programs have been seen to run.
    pub seen: Vec<PathBuf>,
    /// Nobody is going to look at the result. So it takes only root's files, and drops an order
    /// that was learned from another build of the program.
    pub is_unattended: bool,
}

/// `text` is the policy that holds `calls`. All of it but the objects stays as it is written.
pub fn rebind(root: &Root, text: &str, calls: &Calls, options: &Options) -> Result<Rebound> {
    ensure!(
        !calls.objects.is_empty(),
        "this policy is bound to no objects, so there is nothing to carry over"
    );
    let mut names = BTreeSet::new();
    let newest: Vec<_> =
        calls.objects.iter().filter(|object| names.insert(name(&object.path))).collect();
    let mut now = current(root, calls, &newest, &options.seen)?;
    if options.is_unattended {
        keep_roots(root, calls, &mut now)?;
    }
    let has_new_program = now.first().is_some_and(|program| program.sha256 != newest[0].sha256);
    let old_of =
        |new: &Object| newest.iter().copied().find(|old| name(&old.path) == name(&new.path));
    let gone =
        newest.iter().filter(|old| !now.iter().any(|new| name(&new.path) == name(&old.path)));
    let changes = now
        .iter()
        .map(|new| change(old_of(new), Some(new)))
        .chain(gone.map(|old| change(Some(old), None)));
    let changes: Vec<_> = changes.flatten().collect();
    if changes.iter().all(|change| change.old_sha256 == change.new_sha256) {
        return Ok(Rebound {
            text: text.to_owned(),
            changes: Vec::new(),
            gained: Vec::new(),
            lost: Vec::new(),
        });
    }

    let mut next = Calls { objects: Vec::new(), ..calls.clone() };
    for mut new in now {
        let builds = calls.objects.iter().filter(|old| name(&old.path) == name(&new.path));
        let (same, older): (Vec<_>, Vec<_>) = builds.partition(|old| old.sha256 == new.sha256);
        same.iter().for_each(|old| new.add_sites(&old.sites));
        next.objects.push(new);
        next.objects.extend(older.into_iter().take(BUILDS - 1).cloned());
    }
    next.share_sites();
    let mut document: DocumentMut = text.trim_start_matches('\u{feff}').parse()?;
    let table =
        document["calls"].as_table_mut().context("write `calls` as a [calls] table first")?;
    table.remove("object");
    if options.is_unattended && has_new_program && calls.source == Some(Source::Recording) {
        table.remove("order");
    }
    let text = format!("{}\n{}", document.to_string().trim_end(), write::objects(&next.objects));
    let before = calls.listed();
    let after = next.listed();
    let names = |one: &CallSet, other| one.difference(other).map(|call| call.name).collect();
    Ok(Rebound { text, changes, gained: names(&after, &before), lost: names(&before, &after) })
}
