use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use sxn_api::CONFIG_DIR;
use sxn_api::methods::{GetPolicy, ListPolicies, LoadPolicies, PolicyText, Source};
use sxn_api::text::shown;
use sxn_policy::calls::model::{self, Calls};
use sxn_policy::model::Containers;
use sxn_policy::signers::signature_of;
use sxn_profile::elf::root::{Root, from_bytes};
use sxn_profile::rebind::{Change, Options, Rebound, rebind};
use sxn_profile::running;

use crate::context::{Context, Exit, require_root};
use crate::files::Output;
use crate::output::{self, BAD, GOOD, counted};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required_unless_present = "all")]
    policy: Option<PathBuf>,
    /// Rebind all profiles that are in force, and load them
    #[arg(long, conflicts_with_all = ["policy", "root", "output"])]
    all: bool,
    /// A library to add, which analysis does not find by itself
    #[arg(long = "library", value_name = "FILE", conflicts_with = "all")]
    libraries: Vec<PathBuf>,
    /// Look for all files under this directory, such as an unpacked image
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Where to write the profile, or - for standard output [default: in its own place]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn describe(Change { path, old_sha256, new_sha256, moved, added, removed }: &Change) -> String {
    let short = |digest: &Option<String>| {
        digest.as_ref().map_or("none".into(), |digest| digest[..12].to_owned())
    };
    let head = format!(
        "{path}: {} -> {}, {} moved",
        short(old_sha256),
        short(new_sha256),
        counted(*moved as u64, "site")
    );
    let removed = removed.iter().map(|site| format!("\n{BAD}- {site}{BAD:#}"));
    let added = added.iter().map(|site| format!("\n{GOOD}+ {site}{GOOD:#}"));
    [head].into_iter().chain(removed).chain(added).collect()
}

/// Also takes in the files of root's that its programs have mapped now.
fn rebound(root: &Root, text: &str, calls: &Calls, mut seen: Vec<PathBuf>) -> Result<Rebound> {
    if root.is_machines() && calls.rebinds() {
        let files: Vec<_> =
            calls.objects.iter().map(|object| from_bytes(&object.path).into()).collect();
        seen.extend(running::files_of(&files).into_iter().filter(|file| root.is_roots(file)));
    }
    let rebound = rebind(root, text, calls, &Options { seen, is_unattended: false })?;
    let checked = sxn_policy::parse_template(&rebound.text)
        .map_err(|error| anyhow::Error::msg(error.render("the profile", &rebound.text)));
    checked.context("the result cannot be written as a policy")?;
    Ok(rebound)
}

/// Gives what has become of a policy in force, unless it is no profile of this machine's files.
fn rebind_in_force(name: &str, context: &Context) -> Result<Option<String>> {
    let old = context.call(&GetPolicy { name: name.to_owned() })?.text;
    let policy =
        sxn_policy::parse(&old).map_err(|error| anyhow::Error::msg(error.render(name, &old)))?;
    let is_for_containers =
        policy.scope.is_some_and(|scope| scope.containers == Some(Containers::Only));
    let Some(calls) = policy.calls.filter(|calls| !calls.objects.is_empty()) else {
        return Ok(None);
    };
    if is_for_containers {
        return Ok(None);
    }
    let Rebound { text, changes, gained, .. } =
        rebound(&Root::open("/".as_ref())?, &old, &calls, Vec::new())?;
    if changes.is_empty() {
        return Ok(Some("up to date".into()));
    }
    let file = Path::new(CONFIG_DIR).join("policy.d").join(format!("{name}.toml"));
    let stored =
        std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", shown(&file)))?;
    ensure!(
        stored == old,
        "{} has changed since it was loaded; reload or rebind that",
        shown(&file)
    );
    if signature_of(&file).exists() {
        let draft = std::path::absolute(format!("{name}.toml"))?;
        ensure!(
            draft != file,
            "it is signed, so its new text is written to the working directory; go to another"
        );
        Output::create(&draft, false)?.fill(&text)?;
        bail!("it waits for a signature: sign {}, and load that", shown(&draft));
    }
    let policies = vec![PolicyText { name: name.to_owned(), text, signature: None }];
    context.change(&LoadPolicies { policies, seconds: None })?;
    let gained = if gained.is_empty() {
        String::new()
    } else {
        format!("; it now allows {}", gained.join(", "))
    };
    Ok(Some(format!("rebound to {}{gained}", counted(changes.len() as u64, "new file"))))
}

fn rebind_all(context: &Context) -> Result<Exit> {
    require_root()?;
    let mut exit = Exit::Success;
    let mut outcomes = BTreeMap::new();
    for policy in context.call(&ListPolicies {})?.policies {
        if policy.source != Source::File {
            continue;
        }
        match rebind_in_force(&policy.name, context) {
            Ok(None) => {}
            Ok(Some(outcome)) => _ = outcomes.insert(policy.name, outcome),
            Err(error) => {
                output::complain(BAD, "error", &format!("{}: {error:#}", policy.name));
                exit = Exit::Failure;
            }
        }
    }
    if context.json {
        output::json(&json!({ "policies": outcomes }))?;
    } else {
        for (name, outcome) in outcomes {
            say!("{name}: {outcome}");
        }
    }
    Ok(exit)
}

pub fn run(arguments: Arguments, context: &Context) -> Result<Exit> {
    match &arguments.policy {
        Some(policy) => rebind_file(policy, &arguments, context).map(|()| Exit::Success),
        None => rebind_all(context),
    }
}

fn rebind_file(policy: &PathBuf, arguments: &Arguments, context: &Context) -> Result<()> {
    let (old, calls) = super::read_calls(policy)?;
    let root = Root::open(&arguments.root)?;
    let mut libraries = Vec::new();
    for library in &arguments.libraries {
        libraries.push(root.elf(&root.inside(library)?)?.path);
    }
    let takes_files =
        calls.source == Some(model::Source::Analysis) || calls.source.is_some() && calls.rebinds();
    ensure!(
        libraries.is_empty() || takes_files,
        "an exact or hand-written profile takes no --library"
    );
    let Rebound { text, changes, gained, lost } = rebound(&root, &old, &calls, libraries)?;
    let path = arguments.output.as_ref().unwrap_or(policy);
    if text != old || arguments.output.is_some() {
        Output::create(path, false)?.fill(&text)?;
    }
    if context.json && path != "-" {
        return output::json(
            &json!({ "file": shown(path), "changes": changes, "gained": gained, "lost": lost }),
        );
    }
    let mut lines: Vec<_> = changes.iter().map(describe).collect();
    for (calls, how) in [(gained, "allowed from now on"), (lost, "no longer allowed")] {
        lines.extend((!calls.is_empty()).then(|| format!("{how}: {}", calls.join(", "))));
    }
    let signing = if signature_of(policy).exists() { "sign it again and " } else { "" };
    lines.push(if changes.is_empty() { "nothing has changed: the profile is bound to the builds that are installed".into() } else { format!("{} is rebound; {signing}put it in force with `sxnctl policy load`, or `reload` if it is in policy.d", shown(path)) });
    let mut screen: Box<dyn Write> =
        if path == "-" { Box::new(anstream::stderr()) } else { Box::new(anstream::stdout()) };
    Ok(writeln!(screen, "{}", lines.join("\n"))?)
}
