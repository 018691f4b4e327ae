//! Finds a tool's registries where the tool itself would: in its files, the environment and its
//! arguments.
//!
//! Of the project's files only guarded ones count, so that one run cannot widen the next.

use std::ffi::OsString;
use std::path::PathBuf;

use toml::{Table, Value};

use super::presets::Tool;

/// One file of a tool's settings.
pub struct Settings {
    pub path: PathBuf,
    pub content: Vec<u8>,
    /// Otherwise it has come with the project.
    pub is_users: bool,
}

pub struct Registry {
    /// It may hold a password.
    pub url: String,
    pub is_users: bool,
    /// cargo knows a registry's token by this.
    pub name: Option<String>,
}

#[derive(Default)]
pub struct Found {
    pub registries: Vec<Registry>,
    /// Set if the tool will not use its public registry.
    pub replaces_default: bool,
    /// Variables that hold tokens, each with the address or the name of its registry.
    pub token_variables: Vec<(String, String, bool)>,
    /// Other variables that the tool needs.
    pub variables: Vec<String>,
    /// Files of authorities.
    pub certificates: Vec<PathBuf>,
    pub proxy: Option<String>,
}

impl Settings {
    fn text(&self) -> String {
        String::from_utf8_lossy(&self.content).trim_start_matches('\u{feff}').into()
    }

    /// The keys and values of an INI file, whatever their sections. An indented line with no key
    /// goes on with the last value.
    fn pairs(&self) -> Vec<(String, String)> {
        let mut pairs: Vec<(String, String)> = Vec::new();
        for line in self.text().lines() {
            let trimmed = line.trim();
            let delimiter = trimmed.find('=').into_iter().chain(trimmed.find(": ")).min();
            let is_address = trimmed.starts_with("http://") || trimmed.starts_with("https://");
            match (delimiter, pairs.last_mut()) {
                _ if trimmed.starts_with(['#', ';', '[']) => {}
                (_, Some((_, value))) if is_address && line.starts_with([' ', '\t']) => {
                    *value = format!("{value} {trimmed}");
                }
                (Some(at), _) => {
                    let value = trimmed[at + 1..].split(" ;").next().unwrap_or_default();
                    let value = value
                        .split(" #")
                        .next()
                        .unwrap_or_default()
                        .trim()
                        .trim_matches(['"', '\'']);
                    pairs.push((trimmed[..at].trim().into(), value.into()));
                }
                _ => {}
            }
        }
        pairs
    }

    /// The tool will say what is wrong with a file that is not TOML.
    fn table(&self) -> Table {
        self.text().parse().unwrap_or_default()
    }
}

fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

/// The values of `--name=value` and `--name value`, each with its name.
fn options(command: &[OsString]) -> Vec<(String, String)> {
    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let option = |(at, word): (usize, &std::borrow::Cow<str>)| {
        let name = word.strip_prefix('-')?.trim_start_matches('-');
        let (name, value) =
            name.split_once('=').or_else(|| Some((name, words.get(at + 1)?.as_ref())))?;
        Some((name.to_owned(), value.to_owned()))
    };
    words.iter().enumerate().filter_map(option).collect()
}

/// The files' pairs, the variables with a prefix and the command's options, each with whether it is
/// the user's. A key is in lower case, and has `-` for `_`.
fn all_pairs(
    files: &[Settings],
    prefix: &str,
    command: &[OsString],
) -> Vec<(String, String, bool)> {
    let key = |name: &str| name.to_lowercase().replace('_', "-");
    let mut pairs = Vec::new();
    for file in files {
        pairs.extend(
            file.pairs().into_iter().map(|(name, value)| (key(&name), value, file.is_users)),
        );
    }
    for (name, value) in variables() {
        pairs.extend(key(&name).strip_prefix(prefix).map(|name| (name.to_owned(), value, true)));
    }
    pairs.extend(options(command).into_iter().map(|(name, value)| (name, value, true)));
    pairs
}

impl Found {
    fn add(&mut self, urls: &str, is_users: bool) {
        for url in urls.split([' ', ',', '|']).filter(|url| url.contains("://")) {
            // uv may put a name before it.
            let url = url.split_once("=http").map_or(url.into(), |(_, rest)| format!("http{rest}"));
            self.registries.push(Registry { url, is_users, name: None });
        }
    }

    fn npm(&mut self, files: &[Settings], command: &[OsString]) {
        for (key, value, is_users) in all_pairs(files, "npm-config-", command) {
            let variable = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
            match key.rsplit_once(':').unwrap_or(("", &key)) {
                (scope, "registry") => {
                    self.replaces_default |= scope.is_empty();
                    self.add(&value, is_users);
                }
                (registry, "-authtoken" | "-auth") if let Some(name) = variable => {
                    self.token_variables.push((
                        name.trim_end_matches('?').into(),
                        registry.into(),
                        is_users,
                    ));
                }
                ("", "cafile") if is_users => self.certificates.push(value.into()),
                ("", "https-proxy" | "proxy") if is_users => self.proxy = Some(value),
                _ => {}
            }
        }
    }

    fn pip(&mut self, files: &[Settings], command: &[OsString]) {
        for (key, value, is_users) in all_pairs(files, "pip-", command) {
            match key.as_str() {
                "index-url" | "i" if value.contains("://") => {
                    self.replaces_default = true;
                    self.add(&value, is_users);
                }
                "extra-index-url" | "find-links" => self.add(&value, is_users),
                "cert" if is_users => self.certificates.push(value.into()),
                _ => {}
            }
        }
    }

    fn uv(&mut self, files: &[Settings], command: &[OsString]) {
        for (key, value, is_users) in all_pairs(files, "uv-", command) {
            match key.as_str() {
                "index-url" | "default-index" | "i" if value.contains("://") => {
                    self.replaces_default = true;
                    self.add(&value, is_users);
                }
                // The last is that of an [[index]].
                "extra-index-url" | "index" | "url" => {
                    self.add(&value.replace(['[', ']', '"', '\''], " "), is_users)
                }
                "default" if value == "true" => self.replaces_default = true,
                _ => {}
            }
        }
    }

    fn go(&mut self, files: &[Settings]) {
        for (key, value, is_users) in all_pairs(files, "", &[]) {
            if key == "goproxy" && !value.is_empty() {
                self.replaces_default = !value.contains("//proxy.golang.org");
                self.add(&value, is_users);
            }
        }
    }

    fn add_index(&mut self, name: &str, url: &str, is_users: bool) {
        let name = Some(format!("registries.{}", name.to_lowercase().replace('_', "-")));
        self.registries.push(Registry {
            url: url.trim_start_matches("sparse+").into(),
            is_users,
            name,
        });
    }

    fn cargo(&mut self, files: &[Settings]) {
        for file in files {
            let table = file.table();
            let entries = |key| table.get(key).and_then(Value::as_table).into_iter().flatten();
            for (name, entry) in entries("registries").chain(entries("source")) {
                if let Some(url) =
                    entry.get("index").or(entry.get("registry")).and_then(Value::as_str)
                {
                    self.add_index(name, url, file.is_users);
                }
                self.replaces_default |= name == "crates-io" && entry.get("replace-with").is_some();
            }
            let http = |key| table.get("http")?.get(key)?.as_str().filter(|_| file.is_users);
            self.certificates.extend(http("cainfo").map(Into::into));
            self.proxy = http("proxy").map(Into::into).or(self.proxy.take());
        }
        for (variable, value) in variables() {
            let Some(rest) = variable.strip_prefix("CARGO_REGISTRIES_") else { continue };
            if let Some(name) = rest.strip_suffix("_INDEX") {
                self.add_index(name, &value, true);
                self.variables.push(variable.clone());
            } else if let Some(name) = rest.strip_suffix("_TOKEN") {
                self.token_variables.push((variable.clone(), format!("registries.{name}"), true));
            }
        }
    }

    /// git's remotes are found elsewhere.
    pub fn of(tool: Tool, files: &[Settings], command: &[OsString]) -> Self {
        let mut found = Self::default();
        match tool {
            Tool::Cargo => found.cargo(files),
            Tool::Git => {}
            Tool::Go => found.go(files),
            Tool::Npm => found.npm(files, command),
            Tool::Pip => found.pip(files, command),
            Tool::Uv => found.uv(files, command),
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_each_tools_registries() {
        let cases = [
            (
                Tool::Npm,
                "registry = \"https://a.test/\" ; mine\n@s:registry=https://b.test\n; registry=https://c.test",
            ),
            (
                Tool::Pip,
                "[global]\nindex-url: https://a.test/\nextra_index_url =\n    https://b.test\n",
            ),
            (Tool::Uv, "index-url = 'https://a.test/'\n[[index]]\nurl = \"https://b.test\"\n"),
            (Tool::Go, "GOPROXY=https://a.test/,https://b.test|direct\n"),
            (
                Tool::Cargo,
                "source.crates-io.replace-with = 'a'\nregistries.a.index = 'sparse+https://a.test/'\n\
                 source.b.registry = 'https://b.test'",
            ),
        ];
        for (tool, text) in cases {
            for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
                let file = Settings {
                    path: PathBuf::new(),
                    content: text.clone().into(),
                    is_users: false,
                };
                let found = Found::of(tool, &[file], &[]);
                // The rest are from this process's environment.
                let own = found.registries.iter().filter(|registry| !registry.is_users);
                let urls: Vec<_> = own.map(|registry| registry.url.as_str()).collect();
                assert_eq!(urls, ["https://a.test/", "https://b.test"], "{text}");
            }
        }
    }
}
