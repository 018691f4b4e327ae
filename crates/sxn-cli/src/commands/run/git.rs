//! What a run needs to know of git: its settings, its hooks, and the remotes of the project.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sxn_policy::sandbox::{Endpoint, Host};
use sxn_sandbox::plan::git::Stamp;
use sxn_sandbox::plan::names::Name;

use super::project::{Project, tree};

struct Entry {
    /// Set if it is from the user's or the system's files.
    is_users: bool,
    file: PathBuf,
    key: String,
    value: String,
}

#[derive(Default)]
pub struct Git {
    entries: Vec<Entry>,
}

#[derive(Debug, PartialEq)]
pub enum Remote {
    Web(String),
    /// The host as ssh is given it, and any port.
    Ssh(String, Option<u16>),
}

impl Remote {
    fn parse(url: &str) -> Option<Self> {
        if url.starts_with("https://") || url.starts_with("http://") {
            return Some(Self::Web(url.into()));
        }
        let (authority, has_port) = match url.split_once("://") {
            Some(("ssh" | "git+ssh", rest)) => (rest.split('/').next()?, true),
            Some(_) => return None,
            None => (url.split_once(':').filter(|(start, _)| !start.contains('/'))?.0, false),
        };
        let host = authority.rsplit('@').next()?;
        let (host, port) = match host.rsplit_once(':') {
            Some((host, port)) if has_port && !port.contains(']') => {
                (host, Some(port.parse().ok()?))
            }
            _ => (host, None),
        };
        let is_one_host =
            !host.starts_with(['-', '*']) && Host::parse(host).is_ok_and(|host| host != Host::Own);
        is_one_host.then(|| Self::Ssh(host.replace(['[', ']'], ""), port))
    }
}

/// Where ssh would connect, after the user's own settings.
pub fn ssh_server(host: &str, port: Option<u16>, project: &Project) -> Option<Endpoint> {
    let port = port.map(|port| format!("-p{port}"));
    let output = project.helper("ssh").arg("-G").args(port).args(["--", host]).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let setting = |key: &str| text.lines().find_map(|line| line.strip_prefix(key));
    let host = setting("hostname ")?;
    let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
    Endpoint::parse(&format!("tcp://{host}:{}", setting("port ")?)).ok()
}

/// The repository of a project that is a second working tree or a submodule. The file that names it
/// may have come with the project, so the repository has to vouch for that.
pub fn outer_repository(project: &Project) -> Option<PathBuf> {
    let file = project.root.join(".git");
    if !file.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let text = fs::read_to_string(&file).ok()?;
    let directory =
        project.root.join(text.strip_prefix("gitdir: ")?.trim_end()).canonicalize().ok()?;
    let repository = directory.ancestors().find(|above| above.ends_with(".git"))?;
    let is_above = project.root.starts_with(repository.parent()?)
        && directory.starts_with(repository.join("modules"));
    let named_back = fs::read_to_string(directory.join("gitdir")).unwrap_or_default();
    let names_it =
        directory.join(named_back.trim_end()).canonicalize().is_ok_and(|named| named == file);
    (is_above || names_it).then(|| repository.to_owned())
}

/// Whether the command is git, with one of these words.
pub fn has_verb(command: &[OsString], verbs: &[&str]) -> bool {
    Path::new(&command[0]).ends_with("git")
        && command.iter().any(|word| verbs.iter().any(|verb| word == verb))
}

/// The output of a command that reads the index, and runs nothing that the repository names.
fn ask_git(project: &Project, words: &[&str], files: &[&Path]) -> Vec<u8> {
    let mut git = project.helper("git");
    git.args(["--literal-pathspecs", "-c", "core.fsmonitor="]).args(words).arg("--").args(files);
    git.current_dir(&project.root).output().map(|output| output.stdout).unwrap_or_default()
}

/// Those of the project's `files` that are as the index has them.
pub fn committed(project: &Project, files: &[PathBuf]) -> BTreeMap<Name, Stamp> {
    if files.is_empty() || !project.root.join(".git").exists() {
        return BTreeMap::new();
    }
    let files: Vec<_> = files.iter().map(PathBuf::as_path).collect();
    let index = ask_git(project, &["ls-files", "--stage", "-z"], &files);
    let mut tracked = Vec::new();
    for entry in index.split(|byte| *byte == 0) {
        let Some(tab) = entry.iter().position(|byte| *byte == b'\t') else { continue };
        let path = project.root.join(OsStr::from_bytes(&entry[tab + 1..]));
        let object = entry[..tab].split(|byte| *byte == b' ').nth(1).unwrap_or_default();
        if let Ok(found) = path.symlink_metadata() {
            tracked.push((path, object, (found.ino(), found.ctime(), found.ctime_nsec())));
        }
    }
    if tracked.is_empty() {
        return BTreeMap::new();
    }
    let paths: Vec<_> = tracked.iter().map(|(path, ..)| path.as_path()).collect();
    let hashes = ask_git(project, &["hash-object", "--no-filters"], &paths);
    let pairs = tracked.iter().zip(hashes.split(|byte| *byte == b'\n'));
    let unchanged = pairs.filter(|((_, object, _), hash)| object == hash);
    unchanged.map(|((path, _, stamp), _)| (tree(path).root, *stamp)).collect()
}

impl Git {
    /// It has no entries if git is not installed.
    pub fn read(project: &Project) -> Self {
        let mut git = project.helper("git");
        git.args(["config", "--list", "--null", "--show-scope", "--show-origin"]);
        let output = git.current_dir(&project.root).output().map(|output| output.stdout);
        let text = String::from_utf8_lossy(output.as_deref().unwrap_or_default());
        let fields: Vec<_> = text.split('\0').collect();
        let entries = fields.as_chunks().0.iter().filter_map(|[scope, origin, entry]| {
            let (key, value) = entry.split_once('\n')?;
            Some(Entry {
                is_users: matches!(*scope, "system" | "global"),
                file: project.root.join(origin.strip_prefix("file:")?),
                key: key.into(),
                value: value.into(),
            })
        });
        Self { entries: entries.collect() }
    }

    fn path(value: &str, start: &Path, project: &Project) -> PathBuf {
        value.strip_prefix("~/").map_or_else(|| start.join(value), |rest| project.home.join(rest))
    }

    /// The files of the user's settings, with those that they include.
    pub fn settings(&self) -> impl Iterator<Item = PathBuf> {
        self.entries.iter().filter(|entry| entry.is_users).map(|entry| entry.file.clone())
    }

    fn users<'a>(&'a self, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let entries =
            self.entries.iter().filter(|entry| entry.is_users && keys.contains(&&*entry.key));
        entries.map(|entry| entry.value.as_str())
    }

    /// The other files that those name, and that hold no secret.
    pub fn public_files(&self, project: &Project) -> Vec<PathBuf> {
        const KEYS: [&str; 5] = [
            "core.excludesfile",
            "core.attributesfile",
            "commit.template",
            "gpg.ssh.allowedsignersfile",
            "http.sslcainfo",
        ];
        let keys = self.users(&["user.signingkey"]).filter(|value| value.ends_with(".pub"));
        self.users(&KEYS)
            .chain(keys)
            .map(|value| Self::path(value, &project.root, project))
            .collect()
    }

    /// The user's own patterns of files to ignore, and one for each of the project's `files`.
    pub fn ignoring(&self, project: &Project, files: &[PathBuf]) -> Vec<u8> {
        let own = match self.users(&["core.excludesfile"]).last() {
            Some(value) => Self::path(value, &project.root, project),
            None => project.settings().with_file_name("git/ignore"),
        };
        let mut text = fs::read(own).unwrap_or_default();
        for file in files.iter().filter_map(|file| file.strip_prefix(&project.root).ok()) {
            text.extend(b"\n/");
            for byte in file.as_os_str().as_bytes() {
                match byte {
                    b'\n' | b'\r' => text.push(b'?'),
                    b'\\' | b'*' | b'?' | b'[' | b' ' => text.extend([b'\\', *byte]),
                    _ => text.push(*byte),
                }
            }
        }
        text
    }

    pub fn proxy(&self) -> Option<String> {
        self.users(&["http.proxy"]).last().map(Into::into)
    }

    /// Hooks and configuration that lie outside `.git`.
    pub fn runs_later(&self, project: &Project) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let mut hooks = project.root.join(".git/hooks");
        for Entry { file, key, value, .. } in &self.entries {
            if key == "core.hookspath" {
                hooks = Self::path(value, &project.root, project);
                paths.push(hooks.clone());
            } else if key.starts_with("include") && key.ends_with(".path") {
                paths.push(Self::path(value, file.parent().unwrap_or(file), project));
            }
        }
        let each_hook =
            fs::read_dir(&hooks).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.extend(each_hook.chain([hooks]).filter(|path| path.is_symlink()));
        let targets: Vec<_> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
        paths.extend(targets);
        // Hooks may be kept in the project's own top.
        paths.retain(|path| !project.root.starts_with(project.real(path)));
        paths
    }

    /// As `url.<base>.insteadOf` has it.
    fn rewritten(&self, url: &str) -> String {
        let rules = self.entries.iter().filter_map(|entry| {
            let base = entry.key.strip_prefix("url.")?.strip_suffix(".insteadof")?;
            Some((url.strip_prefix(&entry.value)?, base))
        });
        rules
            .min_by_key(|(rest, _)| rest.len())
            .map_or(url.into(), |(rest, base)| format!("{base}{rest}"))
    }

    /// Those of the project, and those that a command of git's names.
    pub fn remotes(&self, command: &[OsString]) -> Vec<Remote> {
        let is_url = |key: &str| {
            key.starts_with("remote.") && (key.ends_with(".url") || key.ends_with(".pushurl"))
        };
        let configured = self
            .entries
            .iter()
            .filter(|entry| is_url(&entry.key))
            .map(|entry| entry.value.as_str());
        let is_git = Path::new(&command[0]).ends_with("git");
        let words = command.iter().filter(|_| is_git).filter_map(|word| word.to_str());
        let fetching = ["clone", "fetch", "pull", "push", "ls-remote"];
        let after_verb = words.skip_while(|word| !fetching.contains(word));
        let named = after_verb.filter(|word| {
            // To the other verbs, `a:b` is a pair of branches.
            word.contains("://") || word.contains('@') || has_verb(command, &["clone"])
        });
        configured.chain(named).filter_map(|url| Remote::parse(&self.rewritten(url))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Remote;

    #[test]
    fn reads_the_forms_of_a_remote() {
        let ssh = |host: &str, port| Some(Remote::Ssh(host.into(), port));
        assert_eq!(Remote::parse("git@code.example:me/a.git"), ssh("code.example", None));
        assert_eq!(Remote::parse("ssh://git@[::1]:2222/a"), ssh("::1", Some(2222)));
        for other in ["../a", "./a:b", "file:///a", "ssh://-oProxyCommand=a/b", "*:a", "self:a"] {
            assert_eq!(Remote::parse(other), None, "{other}");
        }
    }
}
