//! What must hold for any input to each parser. `inputs/TARGET/` has seeds, and an input for each
//! fault that fuzzing has found; a test replays them all.

use jiff::Timestamp;
use percent_encoding::percent_decode;
use sxn_api::event::Event;
use sxn_api::methods::*;
use sxn_api::text::{escape, printable, unescape};
use sxn_api::varlink::MethodCall;
use sxn_policy::calls::meta::{self, Meta};
use sxn_policy::compile::{Scheduled, compile};
use sxn_policy::diagnostic::Diagnostic;
use sxn_policy::host::Host;
use sxn_policy::model::{Account, Path};
use sxn_policy::sandbox::{Endpoint, Inet, Sandbox};
use sxn_policy::signers::Signers;
use sxn_policy::{config, source};
use sxn_profile::elf::Elf;
use sxn_profile::learn::Learner;
use sxn_profile::recording::print::{Printer, Summary};
use sxn_profile::recording::{self, Line};
use sxn_proxy::{Ticket, Vault};
use sxn_sandbox::dns_packet::{PACKET_BYTES, Query};
use sxn_sandbox::plan::case::{Case, has_short_name};
use sxn_sandbox::plan::git_config::{FirstRemote, is_harmless};
use sxn_tx::journal::{self, Journal};
use sxn_tx::record::Record;
use sxn_tx::undo::history::Entry;
use sxn_tx::undo::manifest::Manifest;

pub type Target = fn(&[u8]);

pub fn target(name: &str) -> Target {
    match name {
        "policy" => policy,
        "ostia" => ostia,
        "control" => control,
        "recording" => recording,
        "journal" => journal,
        "elf" => elf,
        "scrubber" => scrubber,
        "settings" => settings,
        "request" => request,
        _ => panic!("there is no target {name}"),
    }
}

#[track_caller]
fn assert_printable(text: &str) {
    assert!(!text.contains(|one: char| one.is_control() && one != '\n' && one != '\t'), "{text:?}");
}

fn parsed<T>(text: &str, parse: impl FnOnce(&str) -> Result<T, Diagnostic>) -> Option<T> {
    parse(text).inspect_err(|error| assert_printable(&error.render("file", text))).ok()
}

struct Anyone;

impl Host for Anyone {
    fn uid(&self, name: &str) -> Option<u32> {
        Some(name.len() as u32)
    }

    fn members(&self, _: &Account) -> Vec<u32> {
        vec![1]
    }

    fn resolve(&self, path: &Path) -> Path {
        path.clone()
    }
}

fn policy(bytes: &[u8]) {
    let Ok(text) = source::read(bytes) else { return };
    parsed(&text, config::parse);
    parsed(&text, meta::parse);
    parsed(&text, sxn_policy::parse_template);
    _ = Signers::parse(&text);
    if let Some(policy) = parsed(&text, sxn_policy::parse) {
        _ = compile(&[Scheduled::always("name", &policy)], &Anyone, 1, Timestamp::UNIX_EPOCH);
    }
}

fn ostia(bytes: &[u8]) {
    _ = source::read(bytes).map(|text| parsed(&text, Sandbox::parse));
}

fn control(bytes: &[u8]) {
    assert_eq!(unescape(&escape(bytes)), bytes);
    assert_printable(&printable(bytes));
    let Ok(MethodCall { parameters, .. }) = serde_json::from_slice(bytes) else { return };
    macro_rules! each {
        ($($method:ty),+) => { $(_ = serde_json::from_value::<$method>(parameters.clone());)+ };
    }
    each!(
        SetMode,
        LoadPolicies,
        sxn_api::methods::Record,
        BeginTransaction,
        ReportRefusal,
        AddSecrets,
        ClearSecret
    );
    if let Ok(GetEvents { filter, .. }) = serde_json::from_value(parameters) {
        _ = filter.compile().map(|matcher| {
            matcher.matches(&Event { path: Some("/a/b".into()), ..Event::default() })
        });
    }
}

fn recording(bytes: &[u8]) {
    let mut printer = Printer::default();
    let mut summary = Summary::default();
    let mut learner = Learner::default();
    let read = recording::read(bytes, |line| {
        printer.line(&line);
        if let Line::Call(call) = &line {
            summary.add(call);
        }
        learner.take(line)
    });
    summary.table();
    if let Ok(draft) = read.and_then(|()| {
        learner.finish(
            &Meta::default(),
            sxn_profile::learn::Options { has_order: true, is_exact: true },
        )
    }) {
        assert_printable(&draft.text());
    }
}

fn journal(bytes: &[u8]) {
    if let Ok(read) = journal::parse::<Journal>(bytes) {
        assert_eq!(journal::parse::<Journal>(&serde_json::to_vec(&read).unwrap()).unwrap(), read);
    }
    _ = journal::parse::<Record>(bytes).map(|record| record.transaction.sentence());
    _ = journal::parse::<Entry>(bytes).map(|entry| entry.is_undo());
    if let Ok(read) = journal::parse::<Manifest>(bytes) {
        assert_eq!(journal::parse::<Manifest>(&serde_json::to_vec(&read).unwrap()).unwrap(), read);
    }
}

fn elf(bytes: &[u8]) {
    _ = Elf::parse(bytes.to_vec()).map(|elf| sxn_profile::analysis::instructions(&elf));
}

/// The first line is the file's name.
fn scrubber(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    let name = parts.next().unwrap_or_default();
    let content = parts.next().unwrap_or_default();
    let shadow = sxn_shadow::shadow(name, content);
    assert_eq!(shadow.len(), content.len());
    assert_eq!(
        escape(&sxn_shadow::shadow(name, &shadow)),
        escape(&shadow),
        "a shadow is its own shadow"
    );
}

/// The first line is the file's name.
fn settings(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
    let name = parts.next().unwrap_or_default();
    let content = parts.next().unwrap_or_default();
    for form in [sxn_shadow::values(name, content), sxn_shadow::credentials(name, content)] {
        assert_eq!(form.text.len(), content.len());
        let mut end = 0;
        for value in form.values {
            assert!(end <= value.range.start && !value.range.is_empty());
            assert!(form.text[value.range.clone()].iter().all(|byte| *byte == sxn_shadow::FILLER));
            end = value.range.end;
        }
    }
    assert_eq!(Case::Ignored.name(name), Case::Ignored.name(&name.to_ascii_uppercase()));
    has_short_name(name);
    let has_command = content.windows(12).any(|line| line == b"\nfsmonitor =");
    assert!(!has_command || !is_harmless(b"", content, FirstRemote::Any));
    if let Ok(rule) = Endpoint::parse(&String::from_utf8_lossy(name)) {
        assert_printable(&rule.to_string());
    }
}

/// The first directory of a path, for a server that decodes it twice and resolves its dots.
fn first_directory(path: &str) -> Option<Vec<u8>> {
    let once: Vec<_> = percent_decode(path.as_bytes()).collect();
    let twice: Vec<_> = percent_decode(&once).collect();
    let mut names = Vec::new();
    for segment in twice.split(|byte| b"/\\".contains(byte)) {
        let name = segment.split(|byte| *byte == b';').next()?;
        match name.trim_ascii_end() {
            b"" | b"." => {}
            b".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names.first().map(|name| name.to_vec())
}

fn dns_query(bytes: &[u8]) {
    let Some(query) = Query::parse(bytes) else { return };
    assert_printable(&query.name);
    let answer = query.answer(Ok(vec![[192, 0, 2, 1].into(); 40]));
    assert!(answer.len() <= PACKET_BYTES && Query::parse(&answer).is_none());
}

/// It is read as a DNS query too. Its lines are the method, the target, and then each header's name
/// and value in turn.
fn request(bytes: &[u8]) {
    dns_query(bytes);
    let mut lines = bytes.split(|byte| *byte == b'\n');
    let (Some(method), Some(target)) = (lines.next(), lines.next()) else { return };
    let mut request = hyper::Request::builder().method(method).uri(target);
    while let (Some(name), Some(value)) = (lines.next(), lines.next()) {
        request = request.header(name, value);
    }
    let Ok((head, ())) = request.body(()).map(hyper::Request::into_parts) else { return };
    let ticket = Ticket {
        to: "192.0.2.1:80".parse().unwrap(),
        is_made_up: false,
        names: ["a.example".into()].into(),
        rules: vec![Inet::parse_web("GET http://a.example/me").unwrap()],
        thread: 0,
    };
    if let Ok(origin) = sxn_proxy::judge(&head, &ticket, None, &Vault::default()) {
        assert_eq!(head.method, hyper::Method::GET);
        assert_eq!(origin.site.bare(), "a.example");
        assert_eq!(first_directory(head.uri.path()), Some(b"me".to_vec()));
    }
}

#[test]
fn the_kept_inputs_pass() {
    let entries = |directory| std::fs::read_dir(directory).unwrap().map(Result::unwrap);
    for directory in entries(concat!(env!("CARGO_MANIFEST_DIR"), "/inputs").into()) {
        for input in entries(directory.path()) {
            println!("{}", input.path().display());
            target(directory.file_name().to_str().unwrap())(&std::fs::read(input.path()).unwrap());
        }
    }
}
