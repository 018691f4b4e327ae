//! Which files of a run are shadowed, and which are guarded.

use std::path::{Path, PathBuf};

use sxn_policy::sandbox::{Pattern, Rights, Sandbox};
use sxn_sandbox::plan::case::Case;
use sxn_sandbox::plan::git::Repositories;
use sxn_sandbox::plan::names::{self, Name};
use sxn_sandbox::plan::protections::{PathSet, Protection, Protections};

use super::presets::{Preset, PresetPath};
use super::project::{Project, tree};
use super::scan::{Scan, scan};

pub struct Protected<'a> {
    project: &'a Project,
    /// The user's own grants that name one path.
    named: Vec<(Pattern, Rights)>,
    /// The presets' patterns, which do not hold among dependencies.
    shadow: Vec<Pattern>,
    samples: Vec<Pattern>,
    settings: Vec<Pattern>,
    guard: Vec<Pattern>,
    dependencies: Vec<Pattern>,
    /// Single paths.
    found: Vec<(Protection, Pattern)>,
    repositories: Vec<Name>,
    ignoring_case: Vec<Name>,
    /// Directories such as `Vendor`, which do not hold dependencies even if typed as `vendor`.
    respelled: Vec<Name>,
}

pub struct Finished {
    pub protections: Protections,
    /// The project's files that read in disguise.
    pub disguised: Vec<PathBuf>,
    /// Its directories that ignore case.
    pub ignoring_case: Vec<Name>,
}

impl<'a> Protected<'a> {
    pub fn new(project: &'a Project, presets: &[Preset], users: &Sandbox) -> Self {
        let all = |key: fn(&Preset) -> &Vec<PresetPath>| -> Vec<_> {
            presets.iter().flat_map(key).filter_map(|path| path.real(project)).collect()
        };
        let named = users.grants.iter().filter(|(grant, _)| !grant.has_wildcards());
        let mut settings = all(|preset| &preset.settings);
        settings.retain(Pattern::has_wildcards);
        Self {
            project,
            named: named
                .map(|(grant, rights)| (project.resolve(grant, &project.here), *rights))
                .collect(),
            shadow: all(|preset| &preset.shadow),
            samples: all(|preset| &preset.samples),
            settings,
            guard: all(|preset| &preset.guard),
            dependencies: all(|preset| &preset.dependencies),
            found: Vec::new(),
            repositories: vec![tree(&project.root).root],
            ignoring_case: Vec::new(),
            respelled: Vec::new(),
        }
    }

    pub fn guard(&mut self, path: &Path) {
        self.found.push((Protection::Guard, tree(&self.project.real(path))));
    }

    /// A `.netrc` is read by its name, so under another it becomes a plain shadow.
    pub fn add_settings(&mut self, path: &Path, real: &Path) {
        let is_netrc = |path: &Path| path.as_os_str().as_encoded_bytes().ends_with(b"netrc");
        let protection = if is_netrc(path) == is_netrc(real) {
            Protection::Credentials
        } else {
            Protection::Shadow
        };
        self.found.push((protection, tree(real)));
    }

    /// `directory` is a `.git`.
    pub fn add_repository(&mut self, directory: &Path) {
        self.repositories.extend(directory.parent().map(|above| tree(above).root));
        self.found.push((Protection::Credentials, tree(&directory.join("config"))));
    }

    /// Those of `patterns` that start at the project's root, but from `directory`.
    fn moved_to(&self, directory: &Name, patterns: &[Pattern]) -> Vec<Pattern> {
        let root = tree(&self.project.root).root;
        let from_root = patterns.iter().filter(|pattern| pattern.root == root);
        from_root.map(|pattern| pattern.at(directory.clone())).collect()
    }

    /// `readable` may be read as they are, and `writable` may be changed.
    fn build(&self, readable: &[Pattern], writable: &[Pattern]) -> Protections {
        let found = |wanted| {
            let all = self.found.iter().filter(move |(protection, _)| *protection == wanted);
            all.map(|(_, path)| path.clone()).collect::<Vec<_>>()
        };
        let git = Repositories {
            roots: self.repositories.clone(),
            except: writable.to_vec(),
            ..Repositories::default()
        };
        let mut protections = Protections { sets: Vec::new(), git };
        let mut add = |protection, paths: &[Pattern], except: &[&[Pattern]]| {
            protections.add(protection, PathSet::new(paths.to_vec(), except.concat()));
        };
        add(Protection::Values, &found(Protection::Values), &[]);
        add(Protection::Shadow, &found(Protection::Shadow), &[readable]);
        add(Protection::Shadow, &self.shadow, &[&self.dependencies, &self.samples, readable]);
        add(Protection::Credentials, &found(Protection::Credentials), &[readable]);
        add(Protection::Credentials, &self.settings, &[&self.dependencies, readable]);
        add(Protection::Guard, &[&found(Protection::Guard), readable].concat(), &[writable]);
        add(Protection::Guard, &self.guard, &[&self.dependencies, writable]);
        for directory in &self.respelled {
            let inside = |patterns| self.moved_to(directory, patterns);
            let dependencies = inside(&self.dependencies);
            let samples = &self.samples;
            add(Protection::Shadow, &inside(&self.shadow), &[&dependencies, samples, readable]);
            add(Protection::Credentials, &inside(&self.settings), &[&dependencies, readable]);
            add(Protection::Guard, &inside(&self.guard), &[&dependencies, writable]);
        }
        let named: Vec<_> = self.named.iter().map(|(grant, _)| grant.clone()).collect();
        add(Protection::Public, &[Pattern::tree("/etc")], &[&named]);
        protections.ignore_case(&self.ignoring_case);
        protections
    }

    /// Gives a grant's directory if that ignores case, and the grant names a protected file in
    /// some spelling. The search may not go there.
    fn caseless_directory(&self, grant: &Pattern) -> Option<Name> {
        let directory = names::split(&grant.root).0.to_vec();
        let is_inside = names::is_beneath(&directory, &tree(&self.project.root).root);
        if !is_inside || Case::at(&directory) == Case::Kept {
            return None;
        }
        let mut folded = self.build(&[], &[]);
        folded.ignore_case(std::slice::from_ref(&directory));
        (!folded.taken(&grant.root).is_empty()).then_some(directory)
    }

    /// A directory that ignores case widens the patterns, so the project is then searched again.
    fn search(&mut self) -> Scan {
        let first = scan(self.project, &self.build(&[], &[]), &self.dependencies);
        self.ignoring_case = first.ignoring_case.clone();
        self.respelled = first.respelled.clone();
        let granted = self.named.iter().filter_map(|(grant, _)| self.caseless_directory(grant));
        let granted: Vec<_> = granted.collect();
        self.ignoring_case.extend(granted);
        if self.ignoring_case.is_empty() {
            return first;
        }
        scan(self.project, &self.build(&[], &[]), &self.dependencies)
    }

    /// A grant of the user's lifts a protection only if it names the protected path itself.
    pub fn finish(mut self, secret_files: Vec<Pattern>) -> Finished {
        self.found.extend(secret_files.into_iter().map(|path| (Protection::Values, path)));
        let Scan { found, mut secrets, .. } = self.search();
        self.found.extend(found.into_iter().map(|(protection, path)| (protection, tree(&path))));
        let all = self.build(&[], &[]);
        let lifting = |needed: Rights| -> Vec<_> {
            let named = self.named.iter().filter(|(_, rights)| rights.has(needed));
            named
                .filter(|(grant, _)| !all.taken(&grant.root).is_empty())
                .map(|(grant, _)| grant.clone())
                .collect()
        };
        let readable = lifting(Rights::READ);
        let writable = lifting(Rights::WRITE);
        let protections = if readable.is_empty() && writable.is_empty() {
            all
        } else {
            self.build(&readable, &writable)
        };
        secrets.retain(|path| protections.disguise(&tree(path).root).is_some());
        Finished { protections, disguised: secrets, ignoring_case: self.ignoring_case }
    }
}
