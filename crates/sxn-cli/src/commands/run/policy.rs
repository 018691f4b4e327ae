//! Puts a run's rules together: from the presets, the project, the user's flags and their answers.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use sxn_api::text::shown;
use sxn_policy::sandbox::{Anchor, Endpoint, Host, Pattern, Rights, Sandbox};
use sxn_sandbox::launch::Extras;
use sxn_sandbox::plan::names;

use super::git::{self, Git, Remote};
use super::judge::Judge;
use super::presets::{self, Link, Preset, PresetPath, Tool};
use super::project::{Project, make_private, path_of, tree};
use super::protected::{Finished, Protected};
use super::registries::{Found, Registry, Settings};
use super::secrets::{FILE_BYTES, Secrets};
use super::{Arguments, toolchains};
use crate::files;

pub struct Policy {
    pub sandbox: Sandbox,
    pub extras: Extras,
    pub judge: Arc<Judge>,
    pub presets: Vec<String>,
}

struct Builder<'a> {
    arguments: &'a Arguments,
    project: &'a Project,
    judge: &'a Judge,
    git: Git,
    sandbox: Sandbox,
    protected: Protected<'a>,
    secrets: Secrets,
    proxy: Option<String>,
}

/// The user's own rules. In them a leading `**` is the whole project.
fn users_rules(arguments: &Arguments, project: &Project) -> Result<Sandbox> {
    let mut sandbox = arguments.rules.sandbox()?;
    if project.answers().exists() {
        let (_, answers) = files::parse(&project.answers(), Sandbox::parse)?;
        answers.grants.into_iter().for_each(|(pattern, rights)| sandbox.grant(pattern, rights));
        sandbox.connect.extend(answers.connect);
    }
    let widen = |pattern: Pattern| {
        let is_relative = pattern.anchor == Anchor::Here && pattern.root.is_empty();
        if is_relative && pattern.is_at_any_depth() {
            pattern.at(tree(&project.root).root)
        } else {
            pattern
        }
    };
    for limits in [&mut sandbox.hide, &mut sandbox.readonly, &mut sandbox.shadow] {
        *limits = std::mem::take(limits).into_iter().map(widen).collect();
    }
    for limit in sandbox.hide.iter().chain(&sandbox.shadow).filter(|limit| !limit.has_wildcards()) {
        if path_of(&project.resolve(limit, &project.here).root).symlink_metadata().is_err() {
            crate::output::warn(&format!("there is no {limit} to hide or shadow now"));
        }
    }
    Ok(sandbox)
}

/// So that `git add` passes over the secret files, which it may not read.
fn make_git_ignore(sandbox: &mut Sandbox, project: &Project, patterns: &[u8]) -> Result<()> {
    let path = project.caches().join("git.ignore");
    if !std::fs::read(&path).is_ok_and(|old| old == patterns) {
        let mut file = files::Output::create(&path, true)?;
        file.write_all(patterns)?;
        file.finish()?;
    }
    sandbox.grant(tree(&path), Rights::READ);
    let number = sandbox.env.iter().filter(|entry| entry.starts_with("GIT_CONFIG_KEY_")).count();
    sandbox.env.push(format!("GIT_CONFIG_KEY_{number}=core.excludesFile"));
    sandbox.env.push(format!("GIT_CONFIG_VALUE_{number}={}", path.display()));
    sandbox.env.push(format!("GIT_CONFIG_COUNT={}", number + 1));
    Ok(())
}

impl Builder<'_> {
    /// For a path that sxn has chosen. What is missing, or holds more than a tool, is left out.
    fn grant(&mut self, path: &Path, rights: Rights) {
        let real = self.project.real(path);
        let is_too_wide =
            real.is_dir() && real != Path::new("/etc") && self.judge.holds_secrets(&real);
        if path.is_absolute() && !self.project.has(&real) && real.exists() && !is_too_wide {
            self.sandbox.grant(tree(path), rights);
        }
    }

    /// A wildcard stands for what it matches now, in one directory.
    fn paths(&self, all: &[PresetPath]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for pattern in all.iter().filter_map(|path| path.spelled(self.project)) {
            let root = path_of(&pattern.root);
            if !pattern.has_wildcards() {
                paths.push(root.to_owned());
            } else if !self.project.has(root) {
                let entries =
                    root.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
                paths.extend(entries.filter(|path| pattern.matches(path.as_os_str().as_bytes())));
            }
        }
        paths
    }

    /// Makes a tool's file readable without its credentials, and gives what is in it.
    fn add_settings(&mut self, path: &Path) -> Option<Settings> {
        let real = self.project.real(path);
        let found = real.symlink_metadata().ok()?;
        // A link in the project could name any file of the user's.
        if !found.is_file() || found.len() > FILE_BYTES || real.canonicalize().ok()? != real {
            return None;
        }
        self.grant(path, Rights::READ);
        self.protected.add_settings(path, &real);
        let content = std::fs::read(&real).ok()?;
        Some(Settings { path: path.to_owned(), content, is_users: !self.project.has(&real) })
    }

    fn add_ssh_remotes(&mut self) {
        for remote in self.git.remotes(&self.arguments.command) {
            if let Remote::Ssh(host, port) = remote {
                self.sandbox.connect.extend(git::ssh_server(&host, port, self.project));
            }
        }
    }

    fn add_web_remotes(&self, found: &mut Found) {
        for remote in self.git.remotes(&self.arguments.command) {
            if let Remote::Web(url) = remote {
                found.registries.push(Registry { url, is_users: true, name: None });
            }
        }
        found.proxy = self.git.proxy();
    }

    fn add_tool(&mut self, tool: Tool, preset: &Preset, mut files: Vec<Settings>) -> Result<()> {
        let mut found = Found::of(tool, &files, &self.arguments.command);
        if tool == Tool::Git {
            self.add_web_remotes(&mut found);
            let own: BTreeSet<_> =
                self.git.settings().chain([self.project.root.join(".git/config")]).collect();
            files.extend(own.iter().filter_map(|path| self.add_settings(path)));
        }
        if !found.replaces_default {
            let urls =
                preset.registries.iter().map(|url| Endpoint::Inet(url.0.clone()).to_string());
            found.registries.extend(urls.map(|url| Registry { url, is_users: true, name: None }));
        }
        self.sandbox.env.extend_from_slice(&found.variables);
        found.certificates.iter().for_each(|path| self.grant(path, Rights::READ));
        self.proxy = self.proxy.take().or(found.proxy.clone().filter(|proxy| proxy.contains(':')));
        self.secrets.add_registries(&found, &files, tool == Tool::Git)
    }

    /// A command may have put anything in a cache, so no link in one is followed.
    fn add_link(&self, Link { at, to }: &Link) -> Result<()> {
        let path = self.project.real(&self.project.caches()).join(&at.0);
        let (directory, last) = names::split(path.as_os_str().as_bytes());
        let directory =
            names::pin(directory).with_context(|| format!("cannot make {}", shown(&path)))?;
        let target = self.paths(to).into_iter().find(|target| target.is_file());
        let old = rustix::fs::readlinkat(&directory, last, Vec::new()).ok();
        if old.as_ref().map(|old| old.as_bytes())
            == target.as_ref().map(|target| target.as_os_str().as_bytes())
        {
            return Ok(());
        }
        // It may be missing, and another run may be doing the same.
        _ = rustix::fs::unlinkat(&directory, last, rustix::fs::AtFlags::empty());
        _ = target.map(|target| rustix::fs::symlinkat(target, &directory, last));
        Ok(())
    }

    /// Unix sockets may be made and used in it too.
    fn give_whole(&mut self, directory: &Path) {
        self.sandbox.grant(tree(directory), Rights::ALL);
        self.sandbox.connect.insert(Endpoint::Unix(tree(directory)));
        self.sandbox.listen.insert(Endpoint::Unix(tree(directory)));
    }

    fn add_preset(&mut self, preset: &Preset) -> Result<()> {
        self.paths(&preset.exec)
            .iter()
            .for_each(|path| self.grant(path, Rights::READ | Rights::EXEC));
        self.paths(&preset.read).iter().for_each(|path| self.grant(path, Rights::READ));
        self.sandbox.env.extend(preset.env.iter().map(|entry| entry.0.clone()));
        self.sandbox.connect.extend(preset.connect.iter().map(|address| address.0.clone()));
        for (variable, name) in &preset.caches {
            let caches = self.project.caches();
            let cache = caches.join(name.0.split('/').next().unwrap_or_default());
            make_private(&cache)?;
            self.give_whole(&cache);
            let value = caches.join(&name.0).into_os_string().into_string().ok();
            let value = value.with_context(|| format!("{} is not UTF-8", shown(&caches)))?;
            self.sandbox.env.push(format!("{variable}={value}"));
        }
        preset.links.iter().try_for_each(|link| self.add_link(link))?;
        for (variable, url) in &preset.secrets {
            if self.secrets.add_variable(variable, &url.0)? {
                self.secrets.rules.push(url.0.clone());
            }
        }
        let paths = self.paths(&preset.settings);
        let files = paths.iter().filter_map(|path| self.add_settings(path)).collect();
        preset.tool.map_or(Ok(()), |tool| self.add_tool(tool, preset, files))
    }

    fn add_project(&mut self) {
        let project = self.project;
        self.give_whole(&project.root);
        // The links by which the user has come here lead here inside too.
        let typed = std::env::var_os("PWD").map(PathBuf::from).filter(|typed| typed.is_absolute());
        if let Some(typed) =
            typed.filter(|typed| *typed != project.here && project.real(typed) == project.here)
        {
            self.sandbox.grant(tree(&typed), Rights::READ);
        }
        if let Some(repository) = git::outer_repository(project) {
            self.sandbox.grant(tree(&repository), Rights::READ | Rights::CHANGE);
            self.protected.add_repository(&repository);
        }
        let settings: BTreeSet<_> = self.git.settings().collect();
        settings.iter().for_each(|path| _ = self.add_settings(path));
        self.git.public_files(project).iter().for_each(|path| self.grant(path, Rights::READ));
        for path in toolchains::find(&self.arguments.command[0], project) {
            self.grant(&path, Rights::READ | Rights::EXEC);
        }
        let own =
            [project.settings(), project.state()].into_iter().chain(self.arguments.report.clone());
        self.git
            .runs_later(project)
            .into_iter()
            .chain(own)
            .for_each(|path| self.protected.guard(&path));
    }

    /// No variable that a preset passes on may carry a token. A stand-in goes before the user's
    /// `--env` too.
    fn finish_environment(&mut self, users: &[String]) {
        let inherited =
            sxn_sandbox::launch::environment(&self.sandbox.env, None, std::env::vars_os());
        for (name, value) in inherited {
            if let Some(disguised) = self.secrets.disguised(value.as_bytes()) {
                self.sandbox.env.push(format!("{}={disguised}", name.to_string_lossy()));
            }
        }
        if self.proxy.is_some() {
            // The agent uses the proxy, and the tools must not.
            let hosts = self.secrets.rules.iter().filter_map(|rule| match &rule.host {
                Host::Name(name) => Some(name.as_str()),
                _ => None,
            });
            let hosts = Vec::from_iter(hosts).join(",");
            self.sandbox.env.extend(["no_proxy", "NO_PROXY"].map(|name| format!("{name}={hosts}")));
        }
        let is_asked_for = |entry: &String| {
            entry.split_once('=').is_some_and(|(name, _)| users.iter().any(|own| own == name))
        };
        self.sandbox.env.retain(|entry| !is_asked_for(entry));
        self.sandbox.env.extend_from_slice(users);
        self.sandbox
            .env
            .extend(self.secrets.variables.iter().map(|(name, value)| format!("{name}={value}")));
    }
}

impl Policy {
    pub fn new(arguments: &Arguments, project: &Project) -> Result<Self> {
        let presets = presets::choose(&arguments.command[0], &arguments.preset, project)?;
        let judge = Arc::new(Judge::new(&presets, project));
        let mut sandbox = users_rules(arguments, project)?;
        let users_variables = std::mem::take(&mut sandbox.env);
        let mut builder = Builder {
            arguments,
            project,
            judge: &judge,
            git: Git::read(project),
            protected: Protected::new(project, &presets, &sandbox),
            sandbox,
            secrets: Secrets::default(),
            proxy: None,
        };
        builder.add_project();
        let has_ssh = presets.iter().any(|preset| preset.ssh_agent);
        if has_ssh {
            builder.add_ssh_remotes();
        }
        presets.iter().try_for_each(|preset| builder.add_preset(preset))?;
        for secret in &arguments.secret {
            if let Some(path) = builder.secrets.add(secret, project)? {
                builder.grant(&project.here.join(path), Rights::READ);
            }
        }
        builder.finish_environment(&users_variables);

        let Builder { mut sandbox, protected, secrets, proxy, git, .. } = builder;
        let Finished { mut protections, mut disguised, ignoring_case } =
            protected.finish(secrets.patterns().collect());
        protections.git.adds_remote = git::has_verb(&arguments.command, &["clone", "remote"]);
        protections.git.committed = git::committed(project, &disguised);
        disguised.retain(|file| !protections.git.committed.contains_key(&tree(file).root));
        if !disguised.is_empty() {
            make_git_ignore(&mut sandbox, project, &git.ignoring(project, &disguised))?;
        }
        sandbox.connect.extend(secrets.rules.iter().cloned().map(Endpoint::from));
        let ssh_agent =
            std::env::var_os("SSH_AUTH_SOCK").filter(|socket| has_ssh && !socket.is_empty());
        let extras = Extras {
            protections,
            ignoring_case,
            vault: secrets.vault,
            has_loopback: true,
            has_private_tmp: true,
            lists_refusals: true,
            ssh_agent: ssh_agent.map(Into::into),
            company_proxy: proxy,
            ..Extras::default()
        };
        let mut names: Vec<_> = presets.into_iter().map(|preset| preset.name).collect();
        names.sort();
        names.dedup();
        Ok(Self { sandbox, extras, judge, presets: names })
    }
}
