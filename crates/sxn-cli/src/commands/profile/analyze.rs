use std::path::PathBuf;

use anyhow::{Result, ensure};
use sxn_api::text::shown;
use sxn_profile::analysis::modules::libraries_in;
use sxn_profile::analysis::{Files, analyze};
use sxn_profile::elf::root::{Root, bytes, from_bytes};
use sxn_profile::learn::Learner;
use sxn_profile::running;

use super::learn::feed;
use crate::context::Context;
use crate::files::Output;

#[derive(clap::Args)]
pub struct Arguments {
    /// An x86-64 ELF program
    binary: PathBuf,
    /// Where to write the profile, or - for standard output
    #[arg(short, long, value_name = "POLICY")]
    output: PathBuf,
    /// A meta-policy: which sites and arguments must be constrained
    #[arg(long)]
    meta: Option<PathBuf>,
    /// Look for all files under this directory, such as an unpacked image
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// A library that analysis would not find by itself, or a directory of such
    #[arg(long = "library", value_name = "PATH")]
    libraries: Vec<PathBuf>,
    /// Add the libraries that the program loaded in this recording
    #[arg(long = "recording", value_name = "FILE")]
    recordings: Vec<PathBuf>,
}

pub fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let meta = super::read_meta(arguments.meta.as_deref())?;
    let root = Root::open(&arguments.root)?;
    let program = root.inside(&arguments.binary)?;
    let mut files = Files::of(&program);
    for path in &arguments.libraries {
        let path = root.inside(path)?;
        if !root.metadata(&path).is_ok_and(|found| found.is_dir()) {
            files.modules.push(path);
            continue;
        }
        let libraries = libraries_in(&root, &path);
        ensure!(!libraries.is_empty(), "{} holds no library", shown(&path));
        files.seen.extend(libraries);
    }
    if !arguments.recordings.is_empty() {
        let mut learner = Learner::new([bytes(&root.elf(&program)?.path)]);
        feed(&mut learner, &arguments.recordings)?;
        files.seen.extend(learner.files()?.map(|path| from_bytes(path).into()));
    }
    if root.is_machines() {
        // Any user can have a program load a file of their own.
        let mapped = running::files_of(root.resolve(&program).ok().as_slice());
        files.seen.extend(mapped.into_iter().filter(|file| root.is_roots(file)));
    }
    let mut draft = analyze(&root, &files, &meta)?;
    let real = root.resolve(&program)?;
    ensure!(
        root.inside(&arguments.output).and_then(|path| Ok(root.resolve(&path)?)).ok().as_ref()
            != Some(&real),
        "-o names the program itself"
    );
    if real.file_name() != program.file_name() {
        let [link, real] = [program, real].map(shown);
        draft.notes.push(format!("{link} is a link, and this is for {real} alone; if an update points the link elsewhere, make a new profile"));
    }
    let file = Output::create(&arguments.output, false)?;
    super::deliver(&draft.text(), &draft.notes, (file, &arguments.output), context)
}
