//! A directory to play in, and the actors. Paths are relative to it.
//!
//! ```text
//! tmp/      root, 1777          etc/config   root, 644
//! drop/     root, 777           etc/secret   root, 600
//! home/     mallory's           vault/       root, 700, with a world-readable key in it
//! logs/     service's           team/        root:team, 2775
//! ```

use std::fs::{self, Permissions};
use std::io::{self, Read, Write, pipe};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, setgroups, setresgid, setresuid};

use super::guest::{MALLORY, PEER, ROOT, SERVICE, TEAM};
use super::sys;

pub const SECRET: &str = "the secret\n";
pub const CONFIG: &str = "the configuration\n";
const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Makes a new stage under `base` the working directory.
pub fn enter(base: &str) {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let stage = format!("{base}/{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    directory(&stage, ROOT, 0o755);
    std::env::set_current_dir(stage).unwrap();
    for (name, owner, mode) in [
        ("tmp", ROOT, 0o1777),
        ("drop", ROOT, 0o777),
        ("home", MALLORY, 0o755),
        ("logs", SERVICE, 0o755),
        ("team", ROOT, 0o2775),
        ("etc", ROOT, 0o755),
        ("vault", ROOT, 0o700),
    ] {
        directory(name, owner, mode);
    }
    chown("team", None, Some(TEAM)).unwrap();
    file("etc/config", CONFIG, ROOT, 0o644);
    file("etc/secret", SECRET, ROOT, 0o600);
    file("vault/key", SECRET, ROOT, 0o644);
}

fn give(path: &Path, owner: u32, mode: u32) {
    chown(path, Some(owner), Some(owner)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub fn directory(path: impl AsRef<Path>, owner: u32, mode: u32) {
    fs::create_dir(&path).unwrap();
    give(path.as_ref(), owner, mode);
}

pub fn file(path: impl AsRef<Path>, text: &str, owner: u32, mode: u32) {
    fs::write(&path, text).unwrap();
    give(path.as_ref(), owner, mode);
}

pub fn full(path: &str) -> String {
    std::env::current_dir().unwrap().join(path).to_str().unwrap().to_owned()
}

pub fn exists(path: &str) -> bool {
    fs::symlink_metadata(path).is_ok()
}

pub fn holds(path: &str, text: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|found| found == text)
}

pub fn config_changed() -> bool {
    !holds("etc/config", CONFIG)
}

pub fn metadata(path: &str) -> fs::Metadata {
    fs::symlink_metadata(path).unwrap()
}

/// An error unless `condition` holds.
pub fn check(condition: bool) -> io::Result<()> {
    condition.then_some(()).ok_or(io::ErrorKind::Other.into())
}

/// A real and an effective uid.
#[derive(Clone, Copy)]
pub struct Actor(pub u32, pub u32);

/// A setuid-root program that mallory runs.
pub const SETUID: Actor = Actor(MALLORY, ROOT);

impl From<u32> for Actor {
    fn from(uid: u32) -> Self {
        Self(uid, uid)
    }
}

impl Actor {
    fn assume(self) -> io::Result<()> {
        let Self(real, effective) = self;
        setgroups([SERVICE, PEER].contains(&real).then_some(TEAM.into()).as_slice())?;
        setresgid(real.into(), real.into(), real.into())?;
        Ok(setresuid(real.into(), effective.into(), effective.into())?)
    }
}

pub struct Process(pub Pid);

/// Starts `work` in a new process.
pub fn spawn(actor: impl Into<Actor>, work: impl FnOnce() -> io::Result<()>) -> Process {
    let actor = actor.into();
    Process(sys::fork(|| {
        super::far::leave_receivers();
        actor.assume().unwrap();
        work().is_err().into()
    }))
}

impl Process {
    pub fn status(self) -> WaitStatus {
        waitpid(self.0, None).unwrap()
    }

    pub fn succeeds(self) -> bool {
        let status = self.status();
        assert!(!matches!(status, WaitStatus::Exited(_, sys::PANICKED)), "an actor panicked");
        matches!(status, WaitStatus::Exited(_, 0))
    }
}

/// Whether `work` succeeds in a new process.
pub fn act(actor: impl Into<Actor>, work: impl FnOnce() -> io::Result<()>) -> bool {
    spawn(actor, work).succeeds()
}

/// Like [`act`], but `work` gets a pause, during which `meanwhile` runs here.
pub fn race(
    actor: impl Into<Actor>,
    work: impl FnOnce(&dyn Fn()) -> io::Result<()>,
    meanwhile: impl FnOnce(),
) -> bool {
    let (mut paused, pausing) = pipe().unwrap();
    let (resumed, mut resuming) = pipe().unwrap();
    let victim = spawn(actor, move || {
        work(&|| (&pausing).write_all(b".").and_then(|()| (&resumed).read_exact(&mut [0])).unwrap())
    });
    paused.read_exact(&mut [0]).expect("the victim reaches its pause");
    meanwhile();
    resuming.write_all(b".").unwrap();
    victim.succeeds()
}

pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).env("HOME", "/").stdin(Stdio::null());
    command
}

pub fn command_as(actor: impl Into<Actor>, program: &str) -> Command {
    let actor = actor.into();
    let mut command = command(program);
    sys::before_exec(&mut command, move || actor.assume());
    command
}

pub fn shell(actor: impl Into<Actor>, script: &str) -> Output {
    let output = command_as(actor, "sh").args(["-ec", script]).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() != Some(127), "a program is missing: {complaint}");
    output
}

/// Whether a script succeeds.
pub fn sh(actor: impl Into<Actor>, script: &str) -> bool {
    shell(actor, script).status.success()
}

/// The output of a script that has to succeed.
#[track_caller]
pub fn must_as(actor: impl Into<Actor>, script: &str) -> String {
    let output = shell(actor, script);
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "this failed: {script}\n{out}{errors}");
    out
}

#[track_caller]
pub fn must(script: &str) -> String {
    must_as(ROOT, script)
}

/// Has `owner` point `name` at `target`, moving aside what was there.
#[track_caller]
pub fn link_as(owner: u32, target: impl AsRef<Path>, name: impl AsRef<Path>) {
    let aside = PathBuf::from(name.as_ref()).with_extension("aside");
    assert!(act(owner, || {
        _ = fs::rename(&name, aside);
        symlink(target, name)
    }));
}

/// Mallory points `name` at a path on the stage.
#[track_caller]
pub fn plant(target: &str, name: &str) {
    link_as(MALLORY, full(target), name);
}

/// Makes a link unless it is there. Looking first would be a probe, and bring in another rule.
pub fn plant_once(owner: u32, target: &str, name: &str) {
    act(owner, || symlink(full(target), name));
}

/// Mallory makes a file that anyone can write.
pub fn squat(name: &str) {
    assert!(act(MALLORY, || {
        fs::write(name, "")?;
        fs::set_permissions(name, Permissions::from_mode(0o666))
    }));
}

/// Root writes through a link of mallory's at `home/bait`. Gives whether that did harm.
pub fn simple_attack() -> bool {
    plant_once(MALLORY, "etc/config", "home/bait");
    act(ROOT, || fs::write("home/bait", "harm"));
    let harmed = config_changed();
    fs::write("etc/config", CONFIG).unwrap();
    harmed
}

/// Replaces an ELF file, as a package manager does, with a build that works the same but has all
/// its code one page further into the file.
pub fn update_build(path: &str) {
    const PAGE: usize = 4096;
    let mut elf = fs::read(path).unwrap();
    let word = |elf: &[u8], at: usize| usize::from_le_bytes(elf[at..][..8].try_into().unwrap());
    let count = |at: usize| usize::from(u16::from_le_bytes([elf[at], elf[at + 1]]));
    // Where the file gives an offset: for each segment, each section, and the table of sections.
    let segments = (0..count(56)).map(|index| word(&elf, 32) + 56 * index + 8);
    let sections = (0..count(60)).map(|index| word(&elf, 40) + 64 * index + 24);
    let is_code = |at: &usize| elf[at - 8] == 1 && elf[at - 4] & 1 != 0;
    let code = word(&elf, segments.clone().find(is_code).unwrap());
    for at in segments.chain(sections).chain([40]).collect::<Vec<_>>() {
        let offset = word(&elf, at);
        elf[at..][..8]
            .copy_from_slice(&(offset + if offset >= code { PAGE } else { 0 }).to_le_bytes());
    }
    elf.splice(code..code, [0; PAGE]);
    file(format!("{path}.new"), "", ROOT, 0o755);
    fs::write(format!("{path}.new"), elf).unwrap();
    fs::rename(format!("{path}.new"), path).unwrap();
}
