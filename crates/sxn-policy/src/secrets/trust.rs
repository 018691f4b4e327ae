//! Whom a policy trusts, as the kernel has it, and whom it would be wise to.

use std::collections::BTreeSet;

use sxn_api::secrets::{Reader, Trust};
use sxn_api::text::unescape;

use super::compile::forms;
use super::{Secrets, matches};
use crate::host::Host;

/// They hand out whatever file they are asked for. Their masters read keys as root.
const WEB_SERVERS: [&str; 4] = ["nginx", "apache2", "httpd", "lighttpd"];

/// Names without a version. Trusting one of these would trust whatever it is told to do.
const GENERAL_TOOLS: &str = "
    sh dash bash zsh fish ksh busybox coreutils env perl python ruby node nodejs php java lua awk
    gawk mawk sed grep rg cat tac head tail less more cut sort tr od xxd base dd cp mv install tar
    zip gzip xz zstd bzip cpio rsync scp sftp sftp-server curl wget nc nc.openbsd nc.traditional
    ncat socat openssl vi vim vim.basic vim.tiny nvim nano emacs git find xargs file strings diff";

/// These run what users or other packages tell them to.
const SHARED_UNITS: [&str; 17] = [
    "user@*",
    "ssh.*",
    "ssh@*",
    "sshd.*",
    "sshd@*",
    "cron.*",
    "crond.*",
    "anacron.*",
    "atd.*",
    "*getty*",
    "gdm*",
    "lightdm.*",
    "sddm.*",
    "docker.*",
    "containerd.*",
    "sxn*",
    "run-*",
];

/// The forms of a policy's patterns for trust.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trusted {
    programs: BTreeSet<Vec<u8>>,
    root_programs: BTreeSet<Vec<u8>>,
    jobs: BTreeSet<Vec<u8>>,
    units: BTreeSet<Vec<u8>>,
}

impl Trusted {
    pub fn new(secrets: &Secrets, host: &impl Host) -> Self {
        Self {
            programs: forms(&secrets.trusted_programs, host),
            root_programs: forms(&secrets.trusted_root_programs, host),
            jobs: forms(&secrets.trusted_jobs, host),
            units: secrets.trusted_units.iter().map(|unit| unit.as_bytes().into()).collect(),
        }
    }

    pub fn has(&self, reader: &Reader) -> bool {
        let is_in = |forms: &BTreeSet<Vec<u8>>, text: &[u8]| {
            !text.is_empty() && forms.iter().any(|form| matches(form, text))
        };
        let program = unescape(&reader.exe);
        let script = unescape(reader.script.as_deref().unwrap_or_default());
        let by_path = is_in(&self.programs, &program)
            || reader.uid == 0 && is_in(&self.root_programs, &program)
            || reader.runs_script && is_in(&self.programs, &script)
            || is_in(&self.jobs, &script);
        by_path && !reader.in_container
            || is_in(&self.units, reader.unit.as_deref().unwrap_or_default().as_bytes())
    }
}

fn name_of(program: &str) -> &str {
    program.rsplit_once('/').map_or(program, |(_, name)| name)
}

pub fn is_web_server(program: &str) -> bool {
    WEB_SERVERS.contains(&name_of(program))
}

pub fn is_general_tool(program: &str) -> bool {
    let name = name_of(program).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    GENERAL_TOOLS.split_whitespace().any(|tool| tool == name)
}

/// Whether it is a service that does one job, and can be trusted as a whole.
pub fn is_own_service(unit: &str) -> bool {
    let is_shared = SHARED_UNITS.iter().any(|shared| matches(shared.as_bytes(), unit.as_bytes()));
    unit.ends_with(".service") && !is_shared
}

/// The narrowest entry that trusts `reader`, unless any would trust much else.
pub fn suggest(reader: &Reader) -> Option<Trust> {
    let entry = |key: &str, value: &str| Some(Trust { key: key.into(), value: value.into() });
    let unit = reader.unit.as_deref().unwrap_or_default();
    let is_scheduled = ["cron.service", "crond.service", "anacron.service"].contains(&unit);
    match &reader.script {
        _ if reader.in_container && is_own_service(unit) => entry("trusted_units", unit),
        _ if reader.in_container => None,
        _ if is_web_server(&reader.exe) && reader.uid != 0 => None,
        _ if is_web_server(&reader.exe) => entry("trusted_root_programs", &reader.exe),
        Some(script) if reader.runs_script => entry("trusted_programs", script),
        _ if !is_general_tool(&reader.exe) => entry("trusted_programs", &reader.exe),
        _ if is_own_service(unit) => entry("trusted_units", unit),
        Some(script) if is_scheduled => entry("trusted_jobs", script),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    struct Bare;

    impl Host for Bare {
        fn uid(&self, _: &str) -> Option<u32> {
            None
        }

        fn members(&self, _: &crate::model::Account) -> Vec<u32> {
            Vec::new()
        }
    }

    proptest! {
        #[test]
        fn a_suggestion_trusts_its_reader_and_no_shell_of_a_user(
            exe in select(&["/opt/app", "/usr/bin/cat", "/usr/bin/python3.13", "/usr/sbin/nginx"][..]),
            script in select(&[None, Some("/opt/job")][..]),
            runs_script: bool,
            unit in select(&["app.service", "cron.service", "ssh.service", "session-1.scope"][..]),
            uid in 0..2u32,
            in_container: bool,
        ) {
            let script = script.map(str::to_owned);
            let reader = Reader { exe: exe.into(), script, runs_script, unit: Some(unit.into()), uid, in_container };
            let Some(Trust { key, value }) = suggest(&reader) else { return Ok(()) };
            let policy = crate::parse(&format!("[secrets]\n{key} = ['{value}']")).unwrap();
            let trusted = Trusted::new(&policy.secrets.unwrap(), &Bare);
            prop_assert!(trusted.has(&reader));
            for exe in ["/usr/bin/cat", "/usr/bin/python3.13", "/usr/sbin/nginx"] {
                let unit = Some("ssh.service".into());
                let other = Reader { exe: exe.into(), unit, uid: 1, ..Reader::default() };
                prop_assert!(!trusted.has(&other));
            }
        }
    }
}
