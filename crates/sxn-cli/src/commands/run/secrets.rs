//! Decides which tokens get stand-ins, and where each may be sent.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use sxn_api::text::{printable, shown};
use sxn_policy::sandbox::{Host, Inet, Pattern, READ};
use sxn_proxy::{Vault, decode};

use super::invalid;
use super::project::Project;
use super::registries::{Found, Registry, Settings};

/// A file of secrets that is longer is refused.
pub const FILE_BYTES: u64 = 1 << 20;

#[derive(Clone)]
enum Source {
    File(PathBuf),
    Variable(String),
}

/// A `--secret`.
#[derive(Clone)]
pub struct Secret {
    source: Source,
    scope: Inet,
}

/// Reads the URL to which a token may go.
pub fn scope(url: &str) -> Result<Inet, String> {
    let scope = Inet::parse_web(url)?;
    let is_one_server = match &scope.host {
        Host::Name(name) => !name.starts_with('*'),
        Host::Network(network) => network.prefix_len() == network.max_prefix_len(),
        Host::Any | Host::Own => false,
    };
    if !is_one_server || scope.ports.0 != scope.ports.1 {
        return Err("name one host and one port".into());
    }
    Ok(scope)
}

impl Secret {
    /// A path may have an `=` in it too.
    pub fn parse(text: &str) -> Result<Self, String> {
        let usage = "write PATH=URL or env:NAME=URL, as in env:TOKEN=https://api.example/path";
        let scheme = text.find("://").ok_or(usage)?;
        let (source, url) = text.split_at(text[..scheme].rfind('=').ok_or(usage)?);
        let source = match source.strip_prefix("env:") {
            Some(name) if !name.is_empty() && !name.contains('=') => Source::Variable(name.into()),
            None if !source.is_empty() => Source::File(source.into()),
            _ => return Err(usage.into()),
        };
        Ok(Self { source, scope: scope(&url[1..])? })
    }
}

/// A URL without its user and password, its query and its last slash.
fn public(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let rest = rest.split(['?', '#']).next()?;
    let authority = rest.split('/').next()?;
    let start = authority.rfind('@').map_or(0, |at| at + 1);
    Some(format!("{scheme}://{}", rest[start..].trim_end_matches('/')))
}

/// Whether a file's note of what a value is for, such as `//host:4873/`, is about this server.
fn is_about(place: &str, server: &Inet) -> bool {
    let is_tls = server.web.as_ref().is_some_and(|web| web.is_tls);
    let Some((scheme, rest)) = place.split_once("//") else { return false };
    let authority = rest.split('/').next().unwrap_or_default();
    let Ok(named) = scope(&format!("{}://{authority}", if is_tls { "https" } else { "http" }))
    else {
        return false;
    };
    // A `.netrc` names no port.
    let is_for_any_port = scheme.is_empty() && !rest.contains(['/', ':']);
    named.host == server.host
        && (named.ports == server.ports || is_for_any_port)
        && (is_tls || scheme != "https:")
}

/// The tokens of a run.
#[derive(Default)]
pub struct Secrets {
    pub vault: Vault,
    /// The variables that hold stand-ins.
    pub variables: BTreeMap<String, String>,
    /// The real files that `--secret` names.
    pub files: Vec<PathBuf>,
    /// What may be connected to.
    pub rules: Vec<Inet>,
}

impl Secrets {
    /// Gives whether the variable is set.
    pub fn add_variable(&mut self, name: &str, scope: &Inet) -> Result<bool> {
        let value = std::env::var_os(name).unwrap_or_default();
        let value = value.as_bytes().trim_ascii();
        if !value.is_empty() {
            self.variables.insert(name.into(), self.vault.add(value, scope.clone())?);
        }
        Ok(!value.is_empty())
    }

    fn add_file(
        &mut self,
        path: &std::path::Path,
        scope: &Inet,
        project: &Project,
    ) -> Result<PathBuf> {
        // A shell leaves the tilde alone in `--secret=~/file`.
        let path = path.strip_prefix("~").map_or(path.to_owned(), |rest| project.home.join(rest));
        let refuse =
            |cause: &dyn std::fmt::Display| invalid(format!("--secret {}: {cause}", shown(&path)));
        let real = project.real(&path);
        let found = real.symlink_metadata().map_err(|error| refuse(&error))?;
        if real.canonicalize().is_ok_and(|target| target != real) {
            bail!(refuse(&"it leads through a link in the project; name the file itself"));
        }
        if !found.is_file() || found.len() > FILE_BYTES {
            bail!(refuse(&"it must be a file of at most 1 MiB"));
        }
        let content = std::fs::read(&real).map_err(|error| refuse(&error))?;
        if content.contains(&0) {
            bail!(refuse(&"it is not text in UTF-8"));
        }
        let mut values = sxn_shadow::values(real.as_os_str().as_bytes(), &content).values;
        let has_values = !values.is_empty();
        let is_anothers = |place: &String| place.contains("//") && !is_about(place, scope);
        values.retain(|value| !value.place.as_ref().is_some_and(is_anothers));
        if values.is_empty() {
            bail!(refuse(if has_values {
                &"its tokens are all for other hosts"
            } else {
                &"it holds no token"
            }));
        }
        for value in values {
            self.vault.add(&decode(&content[value.range], value.encoding), scope.clone())?;
        }
        self.files.push(real);
        Ok(path)
    }

    /// Gives the path of its file, which has to be readable.
    pub fn add(
        &mut self,
        Secret { source, scope }: &Secret,
        project: &Project,
    ) -> Result<Option<PathBuf>> {
        self.rules.push(scope.clone());
        match source {
            Source::File(path) => self.add_file(path, scope, project).map(Some),
            Source::Variable(name) if self.add_variable(name, scope)? => Ok(None),
            Source::Variable(name) => {
                bail!(invalid(format!("--secret env:{}: it is not set", printable(name))))
            }
        }
    }

    /// Gives whether it has found any.
    fn add_tokens_for(
        &mut self,
        registry: &Registry,
        scope: &Inet,
        found: &Found,
        files: &[Settings],
    ) -> Result<bool> {
        // If the user has said where a name leads, a project cannot take its token elsewhere.
        let is_users = |other: &Registry| other.is_users && other.name == registry.name;
        let has_name = registry.is_users || !found.registries.iter().any(is_users);
        let name = registry.name.as_deref().filter(|_| has_name);
        let is_its = |place: &str| {
            is_about(place, scope) || name == Some(&place.to_lowercase().replace('_', "-"))
        };
        let in_url =
            Settings { path: PathBuf::new(), content: registry.url.clone().into(), is_users: true };
        let mut has_any = false;
        for file in files.iter().chain([&in_url]) {
            let path = file.path.as_os_str().as_bytes();
            // It has the passwords for all kinds of server.
            if path.ends_with(b"netrc") && !registry.is_users {
                continue;
            }
            for value in sxn_shadow::credentials(path, &file.content).values {
                if value.place.as_deref().is_some_and(is_its) {
                    self.vault
                        .add(&decode(&file.content[value.range], value.encoding), scope.clone())?;
                    has_any = true;
                }
            }
        }
        for (variable, place, is_users) in &found.token_variables {
            // A project that names both could have any variable sent to any host.
            if is_its(place) && (*is_users || registry.is_users) {
                has_any |= self.add_variable(variable, scope)?;
            }
        }
        Ok(has_any)
    }

    /// Allows each registry, with its tokens for reading. With `keeps_path`, only at its own path.
    pub fn add_registries(
        &mut self,
        found: &Found,
        files: &[Settings],
        keeps_path: bool,
    ) -> Result<()> {
        for registry in &found.registries {
            let Some(mut whole) = public(&registry.url).and_then(|url| scope(&url).ok()) else {
                continue;
            };
            let Some(web) = &mut whole.web else { continue };
            if !keeps_path {
                web.path = None;
            }
            let is_encrypted = web.is_tls;
            let mut reading = whole.clone();
            reading.web.iter_mut().for_each(|web| _ = web.methods.insert(READ.into()));
            let has_token = self.add_tokens_for(registry, &reading, found, files)?;
            // To tell reading from writing, TLS has to be ended.
            self.rules.push(if has_token || keeps_path || !is_encrypted { reading } else { whole });
        }
        Ok(())
    }

    /// A variable's value without the passwords of its URLs. `None` if it has none.
    pub fn disguised(&self, value: &[u8]) -> Option<String> {
        if let Some(stand_in) = self.vault.stand_in_for(value) {
            return Some(stand_in.into());
        }
        let form = sxn_shadow::credentials(b"", value);
        let has_password =
            form.values.iter().any(|value| value.encoding == sxn_shadow::Encoding::Percent);
        has_password
            .then(|| String::from_utf8_lossy(&self.vault.fill_in(&form, value)).into_owned())
    }

    pub fn patterns(&self) -> impl Iterator<Item = Pattern> {
        self.files.iter().map(|file| super::project::tree(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_names_one_server() {
        let parse = |text| {
            Secret::parse(text)
                .map(|secret| sxn_policy::sandbox::Endpoint::Inet(secret.scope).to_string())
        };
        assert_eq!(parse("a=b/file=https://a.test/me/").unwrap(), "https://a.test:443/me/");
        assert_eq!(parse("env:A=GET https://a.test").unwrap(), "GET https://a.test:443");
        for bad in [
            "file",
            "=https://a.test",
            "env:=https://a.test",
            "a=https://*.test",
            "a=tcp://a.test:1",
            "a=https://a.test:*",
        ] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_token_is_about_its_own_server() {
        let server = scope("https://a.test:8443").unwrap();
        let places = [
            "//a.test:8443/",
            "https://A.test:8443/b",
            "//a.test",
            "//a.test/",
            "//b.test:8443/",
            "a.test",
        ];
        assert_eq!(
            places.map(|place| is_about(place, &server)),
            [true, true, true, false, false, false]
        );
        assert!(!is_about("https://a.test:80", &scope("http://a.test").unwrap()));
    }
}
