//! Finds the libraries that a program loads, as the loader would.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sxn_api::text::{escape, shown};

use super::modules::Guesser;
use crate::elf::root::{Found, Root, from_bytes};

const OBJECTS: usize = 2048;
const CONFIGURATION_FILES: u32 = 256;
const USUAL_DIRECTORIES: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];
/// The loader takes a library from the first of these that suits the CPU, so each may be the one.
const VARIANTS: [&str; 4] =
    ["glibc-hwcaps/x86-64-v4", "glibc-hwcaps/x86-64-v3", "glibc-hwcaps/x86-64-v2", ""];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Program,
    Loader,
    Needed,
    /// Loaded at run time, so any of its functions may be called.
    Module,
}

pub struct Loaded {
    pub found: Found,
    pub role: Role,
    /// It may load code that has not been found.
    pub is_open: bool,
    name: Option<Vec<u8>>,
    /// Where it and what it loads look first.
    inherited: Vec<PathBuf>,
}

struct Search<'a> {
    root: &'a Root,
    directories: Vec<PathBuf>,
    loaded: Vec<Loaded>,
    /// How many of them have had their own needs met.
    done: usize,
    /// How many have had their modules guessed, and the names and paths that have been tried.
    guessed: usize,
    tried: HashSet<PathBuf>,
}

fn configured_directories(root: &Root, file: &Path, allowance: &mut u32) -> Vec<PathBuf> {
    // Files may include each other.
    let Some(rest) = allowance.checked_sub(1) else { return Vec::new() };
    *allowance = rest;
    let directories = |line: String| {
        let Some(pattern) = line.strip_prefix("include") else {
            return vec![line.into()];
        };
        let pattern = file.with_file_name(pattern.trim());
        let glob =
            globset::Glob::new(&pattern.to_string_lossy()).map(|glob| glob.compile_matcher());
        let mut files = root.entries(pattern.parent().unwrap_or(file));
        files.retain(|file| glob.as_ref().is_ok_and(|glob| glob.is_match(file)));
        files.iter().flat_map(|file| configured_directories(root, file, allowance)).collect()
    };
    root.lines(file).into_iter().flat_map(directories).collect()
}

fn search_path(list: Option<&[u8]>, object: &Path) -> Vec<PathBuf> {
    let origin = object.parent().unwrap_or(object);
    let directory = |entry: &[u8]| match [&b"$ORIGIN"[..], b"${ORIGIN}"]
        .iter()
        .find_map(|name| entry.strip_prefix(*name))
    {
        Some(rest) => origin.join(from_bytes(rest.strip_prefix(b"/").unwrap_or(rest))),
        None => from_bytes(entry).to_owned(),
    };
    list.into_iter().flat_map(|list| list.split(|byte| *byte == b':')).map(directory).collect()
}

impl Search<'_> {
    fn add(&mut self, found: Found, role: Role, mut inherited: Vec<PathBuf>) {
        if let Some(known) = self.loaded.iter_mut().find(|known| known.found.path == found.path) {
            known.role = if known.role == Role::Needed { role } else { known.role };
            return;
        }
        let dynamic = found.elf.dynamic();
        inherited.splice(..0, search_path(dynamic.inherited_path, &found.path));
        let name = dynamic.name.map(Vec::from);
        self.loaded.push(Loaded { found, role, is_open: false, name, inherited });
    }

    /// Gives whether there is such a library. One for another architecture is passed over.
    fn load(&mut self, name: &[u8], role: Role, first: &[PathBuf], inherited: &[PathBuf]) -> bool {
        if role == Role::Needed
            && self.loaded.iter().any(|known| known.name.as_deref() == Some(name))
        {
            return true;
        }
        let variants = |directory: &PathBuf| {
            let paths = VARIANTS.map(|variant| directory.join(variant).join(from_bytes(name)));
            Some(paths.iter().filter_map(|path| self.root.elf(path).ok()).collect::<Vec<_>>())
        };
        let found = first
            .iter()
            .chain(&self.directories)
            .filter_map(variants)
            .find(|found| !found.is_empty());
        found
            .map(|all| all.into_iter().for_each(|one| self.add(one, role, inherited.to_vec())))
            .is_some()
    }

    fn meet_needs(&mut self) -> Result<()> {
        while let Some(next) = self.loaded.get(self.done) {
            ensure!(
                self.loaded.len() <= OBJECTS,
                "it loads more than the limit of {OBJECTS} libraries"
            );
            let dynamic = next.found.elf.dynamic();
            let path = next.found.path.clone();
            let inherited = next.inherited.clone();
            let first = if dynamic.own_path.is_some() {
                search_path(dynamic.own_path, &path)
            } else {
                inherited.clone()
            };
            for name in dynamic.needed.into_iter().map(Vec::from).collect::<Vec<_>>() {
                self.load(&name, Role::Needed, &first, &inherited).then_some(()).with_context(|| {
                    let path = shown(&path);
                    let name = escape(&name);
                    format!("{path} needs {name}, which is missing or damaged; if it is elsewhere, give it with --library")
                })?;
            }
            self.done += 1;
        }
        Ok(())
    }

    /// Adds a module with all that it needs. One that could not be loaded is left out.
    fn attempt(&mut self, add: impl FnOnce(&mut Self)) {
        let before = self.loaded.len();
        add(self);
        if self.meet_needs().is_err() {
            self.loaded.truncate(before);
            self.done = before;
        }
    }

    fn add_guesses(&mut self) {
        let libc = self.loaded.iter().find(|one| one.name.as_deref() == Some(b"libc.so.6"));
        let libc = libc.map(|libc| libc.found.path.clone());
        while let Some(next) = self.loaded.get_mut(self.guessed) {
            let guesser = Guesser {
                root: self.root,
                shared_directories: &self.directories,
                libc: libc.as_deref(),
            };
            let guess = guesser.guess(&next.found);
            next.is_open = guess.is_open;
            let inherited = next.inherited.clone();
            self.guessed += 1;
            for name in guess.names {
                if self.tried.insert(from_bytes(&name).into()) {
                    self.attempt(|search| _ = search.load(&name, Role::Module, &inherited, &[]));
                }
            }
            for file in guess.files {
                if self.tried.insert(file.clone())
                    && let Ok(found) = self.root.elf(&file)
                {
                    self.attempt(|search| search.add(found, Role::Module, inherited.clone()));
                }
            }
        }
    }

    fn add_program(&mut self, program: Found) -> Result<()> {
        let loader = program.elf.interpreter.clone();
        self.add(program, Role::Program, Vec::new());
        let Some(loader) = loader else { return Ok(()) };
        self.add(self.root.elf(from_bytes(&loader))?, Role::Loader, Vec::new());
        for line in self.root.lines("/etc/ld.so.preload".as_ref()) {
            line.split([' ', ':'])
                .for_each(|name| _ = self.load(name.as_bytes(), Role::Module, &[], &[]));
        }
        Ok(())
    }

    fn add_seen(&mut self, file: &Path) {
        let is_known = |path| self.loaded.iter().any(|one| one.found.path == path);
        if self.root.resolve(file).is_ok_and(is_known) {
            return;
        }
        match self.root.elf(file) {
            // One without its loader cannot run.
            Ok(found) if found.elf.is_program() => {
                self.attempt(|search| _ = search.add_program(found))
            }
            Ok(found) => self.attempt(|search| search.add(found, Role::Module, Vec::new())),
            Err(_) => {}
        }
    }
}

/// The first program comes first.
pub fn closure(root: &Root, files: &super::Files) -> Result<Vec<Loaded>> {
    let mut directories =
        configured_directories(root, "/etc/ld.so.conf".as_ref(), &mut { CONFIGURATION_FILES });
    directories.extend(USUAL_DIRECTORIES.map(PathBuf::from));
    let tried = HashSet::new();
    let mut search = Search { root, directories, loaded: Vec::new(), done: 0, guessed: 0, tried };
    for program in &files.programs {
        search.add_program(root.elf(program)?)?;
    }
    for module in &files.modules {
        search.add(root.elf(module)?, Role::Module, Vec::new());
    }
    search.meet_needs()?;
    search.add_guesses();
    for file in &files.seen {
        search.add_seen(file);
        search.add_guesses();
    }
    Ok(search.loaded)
}
