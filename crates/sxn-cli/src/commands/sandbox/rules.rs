//! A policy file, and the flags that add to it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use sxn_api::text::{printable, shown};
use sxn_policy::model::Account;
use sxn_policy::sandbox::{Endpoint, Pattern, Rights, Sandbox, place, variable};
use sxn_sandbox::Engine;

use crate::files;

#[derive(clap::Args)]
pub struct Rules {
    /// A TOML policy with a [sandbox] table, or one in Ostia's language
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// [default: view, if it can express the policy here]
    #[arg(long, value_parser = PossibleValuesParser::new(["view", "delegate"]).map(engine))]
    pub engine: Option<Engine>,
    /// May be read and listed
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    read: Vec<Pattern>,
    /// May be read, created, changed and deleted
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    write: Vec<Pattern>,
    /// May be read and run
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    exec: Vec<Pattern>,
    /// May be created and changed, and no more
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    modify: Vec<Pattern>,
    /// May be deleted, and no more
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    unlink: Vec<Pattern>,
    /// May be read and not changed, whatever a wider rule says
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    readonly: Vec<Pattern>,
    /// Is out of reach, whatever a wider rule says
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    hide: Vec<Pattern>,
    /// Reads as its shadow, with names but no values, and cannot be changed
    #[arg(long, value_name = "PATH", value_parser = path(Pattern::parse))]
    shadow: Vec<Pattern>,
    /// Show one path in the place of another
    #[arg(long, value_name = "INSIDE=REAL", value_parser = remap)]
    remap: Vec<(Pattern, Pattern)>,
    /// Give it an empty $TMPDIR, which is removed afterwards
    #[arg(long)]
    tmpdir: bool,
    /// Such as tcp://192.0.2.0/24:443, udp://[::1]:53, https://packages.example,
    /// 'GET https://api.example/path' or unix:///run/app.sock
    #[arg(long, value_name = "URL", value_parser = Endpoint::parse)]
    connect: Vec<Endpoint>,
    /// An address that it may bind, written as for --connect
    #[arg(long, value_name = "URL", value_parser = |url: &str| Endpoint::parse(url)?.for_listening())]
    listen: Vec<Endpoint>,
    /// Take TCP connections only from these networks
    #[arg(long, value_name = "NETWORK", value_parser = sxn_policy::sandbox::peers)]
    accept: Vec<ipnet::IpNet>,
    /// NAME or PREFIX* to inherit, NAME=value to set
    #[arg(long, value_name = "NAME", value_parser = variable)]
    env: Vec<String>,
    /// The starting user: real for root, else emulated
    #[arg(long, value_parser = account)]
    user: Option<Account>,
    /// The starting group
    #[arg(long, value_parser = account)]
    group: Option<Account>,
    /// The starting directory
    #[arg(long, value_name = "PATH", value_parser = path(place))]
    dir: Option<Pattern>,
}

fn engine(word: String) -> Engine {
    if word == "view" { Engine::View } else { Engine::Delegate }
}

/// Unlike a file, a command line may hold a bare relative path.
fn anchored(text: &str) -> String {
    let is_anchored =
        matches!(text, "" | ".") || text.starts_with(['/', '~']) || text.starts_with("**/");
    if is_anchored { text.into() } else { format!("./{text}") }
}

fn path(parse: fn(&str) -> Result<Pattern, String>) -> impl TypedValueParser<Value = Pattern> {
    OsStringValueParser::new().try_map(move |path: OsString| {
        let text = anchored(&printable(path.as_bytes()));
        // In the name of a file that is there, brackets are no attempt at a wildcard.
        if Path::new(&path).exists() {
            parse(&text.replace('[', r"\x5b").replace('{', r"\x7b"))
        } else {
            parse(&text)
        }
    })
}

fn remap(text: &str) -> Result<(Pattern, Pattern), String> {
    let (inside, real) = text.split_once('=').ok_or("write it as INSIDE=REAL")?;
    Ok((place(&anchored(inside))?, place(&anchored(real))?))
}

fn account(text: &str) -> Result<Account, String> {
    match text.parse() {
        Ok(u32::MAX) => Err("this is not a user or group id".into()),
        Ok(id) => Ok(Account::Id(id)),
        Err(_) => Ok(Account::Name(text.into())),
    }
}

impl Rules {
    /// As events call the policy.
    pub fn name(&self) -> Option<String> {
        self.policy.as_ref()?.file_stem().map(shown)
    }

    pub fn sandbox(&self) -> Result<Sandbox> {
        let file =
            self.policy.as_ref().map(|path| files::parse(path, Sandbox::parse)).transpose()?;
        let mut sandbox = file.map(|(_, sandbox)| sandbox).unwrap_or_default();
        let file = self.policy.as_ref().map(std::path::absolute).transpose()?;
        sandbox.file = file.map(|path| Pattern::tree(path.as_os_str().as_bytes()));
        // In the order of the keys.
        let grants = [&self.exec, &self.write, &self.read, &self.modify, &self.unlink];
        for ((_, rights), patterns) in Rights::KEYS.into_iter().zip(grants) {
            patterns.iter().for_each(|pattern| sandbox.grant(pattern.clone(), rights));
        }
        sandbox.readonly.extend(self.readonly.clone());
        sandbox.hide.extend(self.hide.clone());
        sandbox.shadow.extend(self.shadow.clone());
        sandbox.remap.extend(self.remap.clone());
        sandbox.connect.extend(self.connect.clone());
        sandbox.listen.extend(self.listen.clone());
        sandbox.accept.extend(&self.accept);
        sandbox.env.extend(self.env.clone());
        sandbox.tmpdir |= self.tmpdir;
        sandbox.user = self.user.clone().or(sandbox.user);
        sandbox.group = self.group.clone().or(sandbox.group);
        sandbox.dir = self.dir.clone().or(sandbox.dir);
        Ok(sandbox)
    }
}
