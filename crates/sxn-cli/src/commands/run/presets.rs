//! Presets: data files that say what a tool needs. `docs/run.md` describes their keys.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use serde::Deserialize;
use sxn_api::text::printable;
use sxn_policy::diagnostic::Diagnostic;
use sxn_policy::sandbox::{Endpoint, Inet, Pattern, variable};

use super::invalid;
use super::project::{Project, tree};
use crate::files;

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../../policies/presets/", $name, ".toml")))),*]
    };
}

#[rustfmt::skip]
const BUILT_IN: [(&str, &str); 16] = built_in![
    "base", "c", "cargo", "go", "npm", "pnpm", "pip", "uv", "git", "ssh", "shell",
    "aider", "claude", "codex", "gemini", "opencode"
];
const VERSION: u32 = 1;

/// The tools whose settings sxn can read.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Tool {
    Cargo,
    Git,
    Go,
    Npm,
    Pip,
    Uv,
}

/// A path as a policy has it, or one that starts with `$NAME`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct PresetPath {
    variable: Option<String>,
    pattern: Pattern,
}

impl TryFrom<String> for PresetPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some(named) = text.strip_prefix('$') else {
            return Ok(Self { variable: None, pattern: Pattern::parse(&text)? });
        };
        let (name, rest) = named.split_once('/').unwrap_or((named, ""));
        Ok(Self { variable: Some(name.into()), pattern: Pattern::parse(&format!("./{rest}"))? })
    }
}

impl PresetPath {
    /// With `~`, `.` and the variable filled in. `None` if that is not set to a path.
    pub fn spelled(&self, project: &Project) -> Option<Pattern> {
        let start = match (&self.variable, self.pattern.anchor) {
            (Some(name), _) => {
                std::env::var_os(name).filter(|value| value.as_bytes().starts_with(b"/"))?.into()
            }
            (None, sxn_policy::sandbox::Anchor::Root) => return Some(self.pattern.clone()),
            (None, sxn_policy::sandbox::Anchor::Home) => project.home.clone(),
            (None, sxn_policy::sandbox::Anchor::Here) => project.root.clone(),
        };
        Some(self.pattern.at([tree(&start).root, self.pattern.root.clone()].concat()))
    }

    /// The same with its links followed.
    pub fn real(&self, project: &Project) -> Option<Pattern> {
        let spelled = self.spelled(project)?;
        let is_known = project.has(super::project::path_of(&spelled.root));
        Some(if is_known { spelled } else { project.resolve(&spelled, &project.root) })
    }
}

macro_rules! checked_text {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                $parse(&text).map(Self)
            }
        }
    };
}

checked_text!(Address(Endpoint), Endpoint::parse);
checked_text!(Url(Inet), super::secrets::scope);
checked_text!(Variable(String), variable);
checked_text!(CacheName(String), cache_name);

fn cache_name(text: &str) -> Result<String, String> {
    let is_plain = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('\0');
    if text.split('/').count() > 2 || !text.split('/').all(is_plain) {
        return Err("write the name of a cache, or cache/file".into());
    }
    Ok(text.into())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preset {
    #[serde(skip)]
    pub name: String,
    version: Option<u32>,
    commands: Vec<String>,
    includes: Vec<String>,
    pub exec: Vec<PresetPath>,
    pub read: Vec<PresetPath>,
    pub settings: Vec<PresetPath>,
    pub env: Vec<Variable>,
    pub connect: Vec<Address>,
    pub tool: Option<Tool>,
    pub registries: Vec<Url>,
    pub secrets: BTreeMap<String, Url>,
    pub ssh_agent: bool,
    pub caches: BTreeMap<String, CacheName>,
    pub links: Vec<Link>,
    pub shadow: Vec<PresetPath>,
    pub samples: Vec<PresetPath>,
    pub guard: Vec<PresetPath>,
    pub dependencies: Vec<PresetPath>,
    pub routine: Vec<PresetPath>,
    pub routine_reads: Vec<PresetPath>,
    pub suspicious: Vec<PresetPath>,
}

/// A link in a cache, to the first of some files that exists.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub at: CacheName,
    pub to: Vec<PresetPath>,
}

fn parse(text: &str) -> Result<Preset, Diagnostic> {
    let text_starts = text.len() - text.trim_start_matches('\u{feff}').len();
    let preset: Preset =
        toml::from_str(&text[text_starts..]).map_err(|error| match error.span() {
            Some(span) => {
                Diagnostic::at(text_starts + span.start..text_starts + span.end, error.message())
            }
            None => Diagnostic::new(error.message()),
        })?;
    match preset.version {
        None | Some(VERSION) => Ok(preset),
        Some(other) => Err(Diagnostic::new(format!(
            "this sxn reads presets of version {VERSION}, not {other}"
        ))),
    }
}

/// The built-in ones and then the user's. One of theirs adds to a built-in one of its name.
fn all(project: &Project) -> Result<Vec<Preset>> {
    let mut all = Vec::new();
    for (name, text) in BUILT_IN {
        let preset = parse(text).map_err(|error| invalid(error.render(name, text)))?;
        all.push(Preset { name: name.into(), ..preset });
    }
    let entries = std::fs::read_dir(project.settings().join("presets")).into_iter().flatten();
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths.iter().filter(|path| path.extension() == Some(OsStr::new("toml"))) {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        // Editors leave such files.
        if !name.starts_with(['.', '#']) {
            all.push(Preset { name, ..files::parse(path, parse)?.1 });
        }
    }
    Ok(all)
}

/// `pip3.13` and `gcc-14` are `pip` and `gcc`.
fn is_for(preset: &Preset, program: &OsStr) -> bool {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let plain = name.trim_end_matches(|last: char| last.is_ascii_digit() || ".-".contains(last));
    preset.commands.iter().any(|command| *command == name || command == plain)
}

/// Those for a program, those that are asked for, and all that they include.
pub fn choose(program: &OsStr, asked: &[String], project: &Project) -> Result<Vec<Preset>> {
    let mut all = all(project)?;
    let own = all.iter().filter(|preset| is_for(preset, program)).map(|preset| preset.name.clone());
    let mut wanted: Vec<_> =
        ["base".to_owned()].into_iter().chain(own).chain(asked.to_vec()).collect();
    let mut next = 0;
    while let Some(name) = wanted.get(next).cloned() {
        let named: Vec<_> = all.iter().filter(|preset| preset.name == name).collect();
        if named.is_empty() {
            let known: Vec<_> = all.iter().map(|preset| preset.name.as_str()).collect();
            bail!(invalid(format!(
                "there is no preset `{}`; there are {}",
                printable(&name),
                known.join(", ")
            )));
        }
        for included in named.iter().flat_map(|preset| &preset.includes) {
            if !wanted.contains(included) {
                wanted.push(included.clone());
            }
        }
        next += 1;
    }
    all.retain(|preset| wanted.contains(&preset.name));
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_presets_are_whole() {
        for (name, text) in BUILT_IN {
            let preset = parse(text).unwrap_or_else(|error| panic!("{}", error.render(name, text)));
            let is_known = |included: &String| BUILT_IN.iter().any(|(name, _)| name == included);
            assert!(preset.includes.iter().all(is_known), "{name}");
        }
    }

    #[test]
    fn a_version_in_a_name_does_not_count() {
        let preset = parse("commands = ['python', 'b2']").unwrap();
        let chosen = ["/usr/bin/python3.13", "python", "b2", "pythonw"]
            .map(|name| is_for(&preset, name.as_ref()));
        assert_eq!(chosen, [true, true, true, false]);
    }

    #[test]
    fn a_bad_entry_is_named() {
        for (text, cause) in
            [("read = ['a']", "starts with /"), ("raed = []", "raed"), ("version = 2", "version 1")]
        {
            assert!(parse(text).err().unwrap().message.contains(cause), "{text}");
        }
    }
}
