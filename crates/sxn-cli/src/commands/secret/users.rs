//! Finds the services and the scheduled jobs that use a file, so that a scan can trust them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use sxn_api::secrets::Trust;
use sxn_api::text::shown;
use sxn_policy::secrets::trust::{is_general_tool, is_own_service, is_web_server};
use sxn_proc::Area;

use super::kinds::{PASSWORDS, SETTINGS};
use super::mentions::{Mentions, Texts, archiver_in};
use super::terms::UNDER_CRON;

const PROPERTIES: &str =
    "Id,ExecStart,ExecStartPre,ExecReload,Environment,EnvironmentFiles,WorkingDirectory";
const CRON_DIRECTORIES: [&str; 4] =
    ["/etc/cron.hourly", "/etc/cron.daily", "/etc/cron.weekly", "/etc/cron.monthly"];
/// Commands that hand out any file of a directory.
const FILE_SERVERS: [&str; 4] = ["http.server", "http-server", "busybox httpd", "file-server"];

/// Something that can be trusted.
#[derive(Default)]
pub struct User {
    key: &'static str,
    name: String,
    /// Those that it starts or runs.
    programs: BTreeSet<String>,
    mentions: Mentions,
    /// Where it keeps its own files.
    directories: BTreeSet<PathBuf>,
    uses_pam: bool,
    is_file_server: bool,
}

/// Whether it could be one application's, and not the system's or a person's.
fn is_private(directory: &Path) -> bool {
    let is_home = directory.parent() == Some(Path::new("/home"));
    let is_shared = ["/var/www", "/var/lib", "/var/tmp"].map(Path::new).contains(&directory)
        || directory.starts_with("/usr");
    directory.components().count() > 2 && !is_home && !is_shared
}

impl User {
    pub fn trust(&self) -> Trust {
        Trust { key: self.key.into(), value: self.name.clone() }
    }

    /// Why it needs a secret of `policy`, if it does.
    pub fn reason(&self, file: &Path, policy: &str) -> Option<String> {
        let name = shown(file);
        let Mentions { paths, archived } = &self.mentions;
        let directory = file.parent()?;
        let is_near = |own: &PathBuf| {
            file.starts_with(own)
                || policy == SETTINGS && own.starts_with(directory) && is_private(directory)
        };
        if let Some(top) = archived.iter().find(|top| file.starts_with(top)) {
            Some(format!("it backs up {}", shown(top)))
        } else if paths.contains(file) || paths.contains(directory) && is_private(directory) {
            Some(format!("it uses {name}"))
        } else if self.directories.iter().any(is_near) {
            Some(format!("{name} is among its files"))
        } else if self.uses_pam && policy == PASSWORDS {
            Some("it checks passwords".into())
        } else {
            None
        }
    }

    fn of_unit(properties: &str, texts: &Texts) -> Option<Self> {
        let values = |key: &'static str| {
            let pairs = properties.lines().filter_map(|line| line.split_once('='));
            pairs.filter(move |(name, _)| name.starts_with(key)).map(|(_, value)| value)
        };
        let name = values("Id").next().filter(|unit| is_own_service(unit))?.to_owned();
        let commands: Vec<_> = values("Exec").chain(values("Environment")).collect();
        let commands = commands.join("\n");
        let mut user = Self { key: "trusted_units", name, ..Self::default() };
        user.mentions = texts.of_command(&commands);
        user.is_file_server = FILE_SERVERS.iter().any(|server| commands.contains(server));
        let starts = commands.split_whitespace().filter_map(|word| word.strip_prefix("path="));
        user.programs = starts.map(str::to_owned).collect();
        // An application lies where its script or program does.
        let arguments =
            commands.split_whitespace().map(Path::new).filter(|path| path.is_absolute());
        let files = arguments.filter(|path| path.is_file() && !path.starts_with("/etc"));
        let places =
            files.filter_map(Path::parent).chain(values("WorkingDirectory").map(Path::new));
        places.for_each(|place| user.add_directory(place));
        Some(user)
    }

    fn add_directory(&mut self, directory: &Path) {
        let real = fs::canonicalize(directory).ok();
        self.directories.extend(real.filter(|real| directory.is_absolute() && is_private(real)));
    }

    fn add_process(&mut self, pid: i32) {
        let link = |name: &str| fs::read_link(format!("/proc/{pid}/{name}")).ok();
        self.programs.extend(link("exe").map(shown));
        link("cwd").inspect(|directory| self.add_directory(directory));
        let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let open = open.filter_map(|entry| fs::read_link(entry.path()).ok());
        self.mentions.paths.extend(open.filter(|path| path.is_file()));
        let areas = Area::all(pid).unwrap_or_default();
        self.uses_pam |= areas.iter().any(|area| area.name.ends_with(b"/pam_unix.so"));
    }

    /// A package keeps its files under its own name.
    fn add_configuration(&mut self, texts: &Texts) {
        let programs = self.programs.iter().filter(|program| !is_general_tool(program));
        let names = programs.filter_map(|program| program.rsplit('/').next()).chain([&*self.name]);
        let stems = names.filter_map(|name| name.split(['.', '@']).next());
        let stems = stems.flat_map(|stem| [stem, stem.trim_end_matches("-server")]);
        for stem in
            stems.filter(|stem| !stem.is_empty()).map(str::to_owned).collect::<BTreeSet<_>>()
        {
            for place in [
                format!("/etc/{stem}"),
                format!("/etc/{stem}.conf"),
                format!("/etc/default/{stem}"),
            ] {
                texts.add_configuration(place.as_ref(), &mut self.mentions);
            }
            self.add_directory(format!("/etc/{stem}").as_ref());
            self.add_directory(format!("/var/lib/{stem}").as_ref());
            self.uses_pam |= Path::new("/etc/pam.d").join(stem).exists();
        }
    }
}

/// The pids in each unit.
fn processes() -> BTreeMap<String, Vec<i32>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for pid in sxn_proc::pids() {
        let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let unified = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
        if let Some(unit) = sxn_api::event::unit_of(unified) {
            all.entry(unit.to_owned()).or_default().push(pid);
        }
    }
    all
}

/// Those that systemd has loaded: running, enabled, or waiting for a timer or a socket.
fn services(texts: &Texts) -> Result<Vec<User>> {
    if !Path::new("/run/systemd/system").exists() {
        return Ok(Vec::new());
    }
    let mut show = Command::new("systemctl");
    show.args(["show", "--all", "--property", PROPERTIES, "*.service"]);
    let output = show.output().context("cannot run systemctl")?;
    ensure!(output.status.success(), "systemctl cannot list the services ({})", output.status);
    let units = String::from_utf8_lossy(&output.stdout);
    let mut all: Vec<_> =
        units.split("\n\n").filter_map(|unit| User::of_unit(unit, texts)).collect();
    let processes = processes();
    for user in &mut all {
        processes.get(&user.name).into_iter().flatten().for_each(|pid| user.add_process(*pid));
    }
    all.retain(|user| !user.is_file_server && !user.programs.iter().any(|one| is_web_server(one)));
    // systemd's own services name much, and read none of it.
    all.retain(|user| !user.name.starts_with("systemd-"));
    all.iter_mut().for_each(|user| user.add_configuration(texts));
    Ok(all)
}

fn files_in(directory: &str) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// All that cron is told to run for root.
fn cron_tables(texts: &Texts) -> String {
    let others = ["/etc/crontab", "/var/spool/cron/crontabs/root"].map(PathBuf::from);
    let tables = files_in("/etc/cron.d").chain(others);
    tables.filter_map(|table| texts.read(&table)).collect::<Vec<_>>().join("\n")
}

/// The archivers that lines of those tables run with no script.
fn cron_archivers(tables: &str) -> impl Iterator<Item = User> {
    tables.lines().filter_map(|line| {
        let name = format!("/usr/bin/{}", archiver_in(line)?);
        let mut user = User { key: UNDER_CRON, name, ..User::default() };
        user.mentions.add(line);
        Some(user)
    })
}

/// The scripts that cron runs.
fn jobs(tables: &str, texts: &Texts) -> Vec<User> {
    let mut named = Mentions::default();
    named.add(tables);
    let periodic = CRON_DIRECTORIES.into_iter().flat_map(files_in);
    named.paths.extend(periodic.filter_map(|script| fs::canonicalize(script).ok()));
    let job = |script: PathBuf| {
        let text = texts.read(&script).filter(|text| text.starts_with("#!"))?;
        let name = shown(script);
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+@".contains(c));
        let mut user = User { key: "trusted_jobs", name, ..User::default() };
        user.mentions.add(&text);
        is_plain.then_some(user)
    };
    named.paths.into_iter().filter_map(job).collect()
}

/// With PHP as its module, Apache is the application too.
fn apache_with_php() -> Option<User> {
    let mut modules = fs::read_dir("/etc/apache2/mods-enabled").ok()?.flatten();
    modules.find(|module| module.file_name().to_string_lossy().starts_with("php"))?;
    let directories = ["/var/www".into()].into();
    Some(User {
        key: "trusted_programs",
        name: "/usr/sbin/apache2".into(),
        directories,
        ..User::default()
    })
}

/// PHP's own command, if it manages the application that has this `.env`. It can also serve files.
pub fn php_console(settings: &Path) -> Option<(Trust, String)> {
    let consoles = ["artisan", "bin/console"].map(|name| settings.with_file_name(name));
    let console = consoles.into_iter().find(|console| console.is_file())?;
    let trust = Trust { key: "trusted_programs".into(), value: "/usr/bin/php*".into() };
    Some((trust, format!("it runs {}", shown(console))))
}

pub fn all(texts: &Texts) -> Result<Vec<User>> {
    let mut all = services(texts)?;
    let tables = cron_tables(texts);
    all.extend(jobs(&tables, texts));
    all.extend(cron_archivers(&tables));
    all.extend(apache_with_php());
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_service_uses_what_its_configuration_names_and_what_lies_with_it() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        for file in ["app/bin/run", "app/.env", "other/.env", "keys/a.key", "more/b.key"] {
            fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
            fs::write(top.join(file), format!("key = {}/keys/a.key", top.display())).unwrap();
        }
        let texts = Texts { labelled: &HashSet::new() };
        let unit = |name: &str| {
            let start =
                format!("{{ path=/bin/sh ; argv[]=/bin/sh {}/app/bin/run ; }}", top.display());
            User::of_unit(&format!("ExecStart={start}\nId={name}"), &texts)
        };
        let user = unit("app.service").unwrap();
        let uses = |file, policy| user.reason(&top.join(file), policy).is_some();
        assert!(uses("keys/a.key", "found-keys") && !uses("more/b.key", "found-keys"));
        assert!(uses("app/.env", SETTINGS) && !uses("other/.env", SETTINGS));
        assert!(unit("cron.service").is_none());
    }
}
