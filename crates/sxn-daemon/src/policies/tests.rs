//! The policies' files, edits and last good versions, in a directory of their own.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use clap::Parser;
use sxn_api::methods::{PolicyText, Source};
use sxn_common::limits::POLICIES;
use tempfile::TempDir;

use super::disk::Disk;
use super::edits::{self, Proposal};
use super::set::PolicySet;
use super::settings::Settings;
use super::start::Found;
use super::*;
use crate::Options;
use crate::files::Edits;

const LENIENT: &str = "[[except]]\nculprits = [7]\n";

struct Machine {
    top: TempDir,
    disk: Disk,
    policies: PolicySet,
}

impl Machine {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        let option = |name| format!("--{name}-dir={}/{name}", top.path().display());
        let disk =
            Disk::new(&Options::parse_from(["sxnd".into(), option("config"), option("state")]));
        disk.make_directory();
        let mut machine = Self { top, disk, policies: PolicySet::default() };
        machine.start();
        machine
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.top.path().join("config/policy.d").join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    }

    fn start(&mut self) {
        self.policies = Found::read(&self.disk).unwrap().set(&PolicySet::default());
        self.policies.complete(&PolicySet::default());
    }

    fn carry_out(&mut self, proposal: Proposal, removed: &[String]) {
        Edits::default().make(&proposal.files).unwrap();
        self.policies = proposal.policies;
        self.disk.remember(&self.policies, &Settings::default(), removed).unwrap();
    }

    fn load(&self, texts: &[(&str, &str)]) -> anyhow::Result<Proposal> {
        let text = |(name, text): &(&str, &str)| PolicyText {
            name: name.to_string(),
            text: text.to_string(),
            signature: None,
        };
        edits::load(&self.policies, &self.disk, texts.iter().map(text).collect())
    }

    fn reload(&self) -> anyhow::Result<Proposal> {
        edits::reload(&self.policies, &Settings::default(), &self.disk)
    }

    fn source_of(&self, name: &str) -> Option<Source> {
        Some(self.policies.get(name)?.source)
    }
}

fn refusal(outcome: anyhow::Result<Proposal>) -> String {
    outcome.err().expect("it is refused").to_string()
}

#[test]
fn one_invalid_policy_refuses_all() {
    let machine = Machine::new();
    let said = refusal(machine.load(&[("good", LENIENT), ("bad", "[races]\nsymlnk = 'allow'")]));
    assert!(said.contains("bad.toml:2:1") && said.contains("did you mean `symlink`?"), "{said}");
    assert!(
        refusal(machine.load(&[("one", ""), ("one", "")])).contains("two policies are named one")
    );
    assert!(refusal(machine.load(&[("../sxnd", "")])).contains("name"));
}

#[test]
fn a_reload_passes_over_what_editors_leave() {
    let machine = Machine::new();
    machine.write("good.toml", LENIENT);
    for name in ["good.toml~", ".good.toml.swp", "#good.toml#", "good.toml.dpkg-old", "notes.txt"] {
        machine.write(name, "[[broken");
    }
    let proposal = machine.reload().unwrap();
    assert_eq!(proposal.changes, ["policy good added"]);
    let [warning] = &proposal.warnings[..] else { panic!("{:?}", proposal.warnings) };
    assert!(warning.contains("notes.txt is ignored"));
    machine.write("bad.toml", "mode = 'enforc'");
    assert!(refusal(machine.reload()).contains("bad.toml:1:8"));
}

#[test]
fn policies_past_a_limit_together_do_not_compile() {
    let machine = Machine::new();
    let many = LENIENT.repeat(600);
    let compile = |texts: &[_]| {
        let policies = machine.load(texts).unwrap().policies;
        Desired { policies, ..Desired::default() }.compile(1)
    };
    compile(&[("first", &many)]).unwrap();
    let said = compile(&[("first", &many), ("second", &many)]).unwrap_err().to_string();
    assert!(said.contains("1200 exceptions in all; the limit is 1024"), "{said}");
}

#[test]
fn last_good_versions_follow_commands_while_the_directory_cannot_be_applied() {
    let mut machine = Machine::new();
    (0..=POLICIES).for_each(|number| machine.write(&format!("extra{number}.toml"), ""));
    machine.start();
    assert!(machine.policies.problems[""].contains("the policy directory cannot be applied"));
    machine.carry_out(machine.load(&[("lenient", LENIENT)]).unwrap(), &[]);
    machine.start();
    assert_eq!(machine.source_of("lenient"), Some(Source::LastGood));
    let removal = edits::remove(&machine.policies, &machine.disk, "lenient").unwrap();
    machine.carry_out(removal, &["lenient".into()]);
    machine.start();
    assert_eq!(machine.source_of("lenient"), None);
}

#[test]
fn a_file_that_others_can_write_keeps_its_last_good_version() {
    let mut machine = Machine::new();
    machine.carry_out(machine.load(&[("lenient", LENIENT)]).unwrap(), &[]);
    machine.write("lenient.toml", "");
    let path = machine.top.path().join("config/policy.d/lenient.toml");
    fs::set_permissions(path, fs::Permissions::from_mode(0o664)).unwrap();
    machine.start();
    assert_eq!(machine.policies.get("lenient").unwrap().text, LENIENT);
    assert!(machine.policies.problems["lenient"].contains("can be written by its group"));
}
