//! Makes a profile from a program and its libraries, without running them.

mod code;
pub mod frames;
mod libraries;
pub mod modules;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use iced_x86::Register::{self, R8, R9, R10, RAX, RDI, RDX, RSI};
use sxn_api::text::shown;
use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::*;
use sxn_syscalls::{Call, Kind, groups};

use self::code::{Address, Code, split};
use self::libraries::{Loaded, Role};
use self::values::Value;
use crate::Draft;
use crate::elf::root::{Root, bytes};
use crate::elf::{Elf, Target};

const ARGUMENTS: [Register; 6] = [RDI, RSI, RDX, R10, R8, R9];
/// An argument with more values than this is left free.
const VALUES: usize = 16;

/// What to analyse. Paths are within the root.
#[derive(Default)]
pub struct Files {
    pub programs: Vec<PathBuf>,
    /// Libraries that they load while they run.
    pub modules: Vec<PathBuf>,
    /// Any other files that they have been seen to run. One that cannot be loaded is left out.
    pub seen: Vec<PathBuf>,
}

impl Files {
    pub fn of(program: &Path) -> Self {
        Self { programs: vec![program.to_owned()], ..Self::default() }
    }
}

/// One `syscall` instruction.
pub struct Instruction {
    pub offset: u64,
    pub symbol: Option<String>,
    pub calls: CallSet,
    /// It may make other calls too.
    pub is_open: bool,
}

fn calls_at(code: &Code, site: Address) -> (CallSet, bool) {
    let values = values::at(code, site, RAX, false);
    let call = |value: &Value| match value {
        Value::Number(number, _) => sxn_syscalls::by_number(*number as u32 as u64),
        Value::Pointer(_) => None,
    };
    (values.found.iter().filter_map(call).collect(), values.is_open)
}

/// All the instructions of one object, whatever reaches them. A wrapper that is given the number
/// has no calls.
pub fn instructions(elf: &Elf) -> Vec<Instruction> {
    let code = Code::around_sites(elf);
    let symbols = elf.symbols();
    let instruction = |site: &Address| {
        let (calls, is_open) = calls_at(&code, *site);
        Some(Instruction {
            offset: elf.offset(*site)?,
            symbol: symbols.at(*site).map(str::to_owned),
            calls,
            is_open,
        })
    };
    code.sites.iter().filter_map(instruction).collect()
}

/// What an argument is limited to at a site, if it is a constant on every way there.
fn constants(code: &Code, site: Address, call: &Call, position: usize) -> Option<Constraint> {
    let kind = call.arguments[position].kind;
    let values = values::at(code, site, ARGUMENTS[position], true);
    let values = Some(values.found).filter(|found| !values.is_open && !found.is_empty())?;
    if matches!(kind, Kind::Path) {
        let pattern = |value: &Value| {
            let (elf, address) = match value {
                Value::Pointer(address) => (code.elf(*address)?, split(*address).1),
                Value::Number(number, set_at) => {
                    (code.elf(*set_at).filter(|elf| elf.is_fixed)?, *number)
                }
            };
            let path = elf.constant_string(address).filter(|path| path.starts_with(b"/"))?;
            let plain = !path.starts_with(b"/proc/") && !path.windows(3).any(|part| part == b"/..");
            plain.then(|| Pattern { bytes: path.to_vec(), wild: false })
        };
        return values.iter().map(pattern).collect::<Option<_>>().map(Constraint::Paths);
    }
    let number = |value: &Value| {
        if let Value::Number(number, _) = value { Some(number & kind.mask()) } else { None }
    };
    let values: BTreeSet<_> = values.iter().map(number).collect::<Option<_>>()?;
    let is_sure = kind.mask() <= u32::MAX.into() && values.len() <= VALUES;
    is_sure.then_some(Constraint::Values { mask: kind.mask(), negated: false, values })
}

/// What the meta-policy demands of a call's argument, from all its sites; a hole if one leaves it
/// free.
fn demanded(code: &Code, sites: &[Address], call: &Call, position: usize) -> Constraint {
    let join = |all, site: &Address| match (all, constants(code, *site, call, position)?) {
        (None, first) => Some(Some(first)),
        (Some(Constraint::Paths(all)), Constraint::Paths(more)) => {
            Some(Some(Constraint::Paths(&all | &more)))
        }
        (
            Some(Constraint::Values { values: all, .. }),
            Constraint::Values { mask, negated, values },
        ) => Some(Some(Constraint::Values { mask, negated, values: &all | &values })),
        _ => None,
    };
    sites.iter().try_fold(None, join).flatten().unwrap_or(Constraint::Hole(0..0))
}

/// The files that call a function, if any.
fn importers(loaded: &[Loaded], function: &[u8]) -> Option<String> {
    let is_it = |target: &Target| matches!(target, Target::Import(name) if *name == function);
    let users = loaded.iter().filter(|one| one.found.elf.dynamic().relocations.values().any(is_it));
    let names: Vec<_> = users.filter_map(|one| one.found.path.file_name().map(shown)).collect();
    (!names.is_empty()).then(|| names.join(" or "))
}

/// Says which objects may load more than has been found.
fn doubt(loaded: &[Loaded]) -> Option<String> {
    const NAMED: usize = 5;
    let open = loaded.iter().filter(|one| one.is_open);
    let mut names: Vec<_> = open.filter_map(|one| one.found.path.file_name().map(shown)).collect();
    if names.len() > NAMED {
        let more = format!("{} more", names.len() - NAMED);
        names.splice(NAMED.., [more]);
    }
    let names = names.join(", ");
    (!names.is_empty()).then(|| {
        format!(
            "analysis cannot be sure that it has found all that dlopen loads for {names}; root's \
             files are added when they are first loaded, and any other needs --library"
        )
    })
}

pub fn analyze(root: &Root, files: &Files, meta: &Meta) -> Result<Draft> {
    let loaded = libraries::closure(root, files)?;
    let objects: Vec<_> = loaded.iter().map(|one| (&one.found.elf, one.role)).collect();
    let code = Code::reachable(&objects);
    let mut sites: BTreeMap<_, _> =
        code.sites.iter().map(|site| (*site, calls_at(&code, *site))).collect();
    for (site, (calls, _)) in &mut sites {
        // The loader can run a program, but only when it is itself run as one.
        calls.retain(|call| loaded[split(*site).0].role != Role::Loader || call.name != "execve");
    }
    let set_ids: CallSet = sites
        .values()
        .flat_map(|(calls, _)| calls)
        .filter(|call| call.is_in(groups::SET_IDS))
        .copied()
        .collect();

    let mut draft = Draft::default();
    for program in &files.programs {
        draft.programs.push(bytes(&root.resolve(program)?));
    }
    draft.notes.extend(doubt(&loaded));
    if !root.is_machines() {
        // The daemon does not see an image's files.
        draft.calls.on_stale = OnStale::Numbers;
    }
    draft.calls.source = Some(Source::Analysis);
    let mut by_call = BTreeMap::<_, Vec<_>>::new();
    for (index, one) in loaded.iter().enumerate() {
        let elf = &one.found.elf;
        let own: Vec<_> = sites.iter().filter(|(site, _)| split(**site).0 == index).collect();
        let symbols = if own.is_empty() { Default::default() } else { elf.symbols() };
        let sets_ids = own.iter().any(|(_, (calls, _))| !calls.is_disjoint(&set_ids));
        let path = bytes(&one.found.path);
        let sha256 = elf.sha256();
        let size = elf.bytes.len() as u64;
        let mut object =
            Object { path, sha256, size, sites: Sites::new(), frames: frames::of(elf) };
        for (site, (calls, is_open)) in own {
            let (Some(offset), symbol) = (elf.offset(split(*site).1), symbols.at(split(*site).1))
            else {
                continue;
            };
            let is_wrapper = symbol == Some("syscall");
            let repeats_ids = calls.is_empty() && *is_open && sets_ids && !is_wrapper;
            if is_wrapper && *is_open {
                draft.notes.push(format!(
                    "syscall() may get numbers that are not constants from {}; if such a call is refused, list it in `allow`",
                    importers(&loaded, b"syscall").unwrap_or(shown(&one.found.path))
                ));
            }
            for call in if repeats_ids { &set_ids } else { calls } {
                by_call.entry(*call).or_default().push(*site);
                let selectors = call.arguments.iter().enumerate().filter(|(_, argument)| {
                    calls.len() == 1
                        && matches!(argument.kind, Kind::Selector(_))
                        && !argument.name.ends_with("dirfd")
                });
                let arguments =
                    selectors.filter_map(|(at, _)| Some((at, constants(&code, *site, call, at)?)));
                let found =
                    Site { symbol: symbol.map(str::to_owned), arguments: arguments.collect() };
                object.sites.insert((call, offset), found);
            }
        }
        draft.calls.objects.push(object);
    }
    for (call, positions) in &meta.arguments {
        if let Some(sites) = by_call.get(call) {
            let rules = positions
                .iter()
                .map(|position| (*position, demanded(&code, sites, call, *position)));
            draft.calls.arguments.insert(call, rules.collect());
        }
    }
    draft.free_sites(meta);
    if by_call.keys().any(|call| call.name == "io_uring_setup") {
        draft.notes.push(
            "it can use io_uring, which stays refused unless you add `io_uring = true`".into(),
        );
    }
    Ok(draft)
}
