//! The files through which git can be made to run a command: its hooks and its configuration, and
//! those that would send it to look for these elsewhere.

use std::collections::BTreeMap;

use sxn_policy::sandbox::{Pattern, Rights};

use super::case::Case;
use super::git_config::FirstRemote;
use super::names::{Name, parts, within};

/// The repositories at or beneath some directories.
#[derive(Clone, Debug, Default)]
pub struct Repositories {
    pub roots: Vec<Name>,
    /// What the user has said may be changed.
    pub except: Vec<Pattern>,
    /// Set if the user has typed the command of git's that adds a remote.
    pub adds_remote: bool,
    /// Secret files that are as the index has them, and so hide nothing from git.
    pub committed: BTreeMap<Name, Stamp>,
    pub case: Case,
    /// The directories, folded, in which `head` is `HEAD`.
    pub without_case: Vec<Name>,
}

/// A file's inode, and the seconds and nanoseconds of its last change.
pub type Stamp = (u64, i64, i64);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    /// In the working tree.
    Outside,
    /// An object, a reference or its log.
    Data,
    /// Another file of a repository's, such as the index.
    State,
    /// In the directory of a submodule or of another working tree, which no link may replace.
    Linked,
    /// The agent replaces it, after a look at what has changed.
    Configuration,
    /// No file may have this name. As `.git` it would name another directory, and as `HEAD` it
    /// would make its directory a repository.
    Directory,
    Forbidden,
}

/// The names that [`role`] keeps from being changed.
const KEPT: [&str; 6] = [
    "/**/HEAD/.",
    "/**/.git/**/hooks",
    "/**/.git/**/commondir",
    "/**/.git/**/config*",
    "/**/.git/remotes",
    "/**/.git/branches",
];

/// For a path that has been folded.
fn role(path: &[u8], is_head: bool) -> Role {
    if memchr::memmem::find(path, b"/.git").is_none() && !is_head {
        return Role::Outside;
    }
    let names: Vec<_> = parts(path).collect();
    let Some(at) = names.iter().position(|name| name == b".git") else {
        return if is_head { Role::Directory } else { Role::Outside };
    };
    let runs =
        |name: &&[u8]| matches!(*name, b"hooks" | b"commondir") || name.starts_with(b"config");
    match &names[at + 1..] {
        [] | [b"hooks"] => Role::Directory,
        [b"config"] => Role::Configuration,
        [b"config.lock"] => Role::State,
        [b"hooks", hook] if hook.ends_with(b".sample") => Role::State,
        [b"objects" | b"refs" | b"logs", _, ..] => Role::Data,
        inside if inside.iter().any(runs) => Role::Forbidden,
        // An old way to name remotes.
        [b"remotes" | b"branches"] => Role::Directory,
        [b"remotes" | b"branches", ..] => Role::Forbidden,
        [b"modules" | b"worktrees", ..] => Role::Linked,
        _ => Role::State,
    }
}

impl Repositories {
    pub(super) fn ignore_case(&mut self, directories: &[Name]) {
        let fold = |name: &Name| Case::Ignored.name(name).into_owned();
        self.case = Case::Ignored;
        self.without_case = directories.iter().map(fold).collect();
        self.roots = self.roots.iter().map(fold).collect();
    }

    /// Those of the names that it may keep.
    pub(super) fn patterns(&self) -> impl Iterator<Item = Pattern> {
        let tails = KEPT.into_iter().flat_map(Pattern::parse);
        tails.flat_map(|tail| self.roots.iter().map(move |root| tail.at(root.clone())))
    }

    /// Without regard to the exceptions. `None` outside the roots.
    fn plain_role(&self, name: &[u8]) -> Option<Role> {
        let folded = self.case.name(name);
        let path = self.path_of(&folded)?;
        let ignores_case = self.without_case.iter().any(|root| within(&folded, root).is_some());
        let is_head =
            if ignores_case { path.ends_with(b"/head") } else { name.ends_with(b"/HEAD") };
        Some(role(path, is_head && !path.is_empty()))
    }

    fn path_of<'a>(&self, name: &'a [u8]) -> Option<&'a [u8]> {
        self.roots.iter().find_map(|root| within(name, root))
    }

    fn role(&self, name: &[u8]) -> Role {
        let role = self.plain_role(name).unwrap_or(Role::Outside);
        if role != Role::Outside && self.except.iter().any(|path| path.matches(name)) {
            return Role::State;
        }
        role
    }

    pub fn is_configuration(&self, name: &[u8]) -> bool {
        self.role(name) == Role::Configuration
    }

    /// Whether git could commit what it reads at this name.
    pub fn is_in_working_tree(&self, name: &[u8]) -> bool {
        self.plain_role(name) == Some(Role::Outside)
    }

    /// For the configuration at `name`.
    pub fn first_remote(&self, name: &[u8]) -> FirstRemote {
        match self.path_of(&self.case.name(name)) {
            _ if self.adds_remote => FirstRemote::Any,
            Some(b"/.git/config") => FirstRemote::None,
            _ => FirstRemote::OnNetwork,
        }
    }

    /// A repository that a build has cloned can be removed again.
    pub fn taken(&self, name: &[u8]) -> Rights {
        let folded = self.case.name(name);
        match self.role(name) {
            Role::Outside | Role::Data | Role::State | Role::Linked => Rights::NONE,
            _ if self.path_of(&folded).is_some_and(|path| within(path, b"/.git").is_some()) => {
                Rights::CHANGE
            }
            _ => Rights::WRITE,
        }
    }

    pub fn allows_directory(&self, name: &[u8]) -> bool {
        !matches!(self.role(name), Role::Configuration | Role::Forbidden)
    }

    pub fn takes_no_link(&self, name: &[u8]) -> bool {
        self.role(name) == Role::Linked
    }

    pub fn allows_move(&self, from: &[u8], to: &[u8]) -> bool {
        let roles = [from, to].map(|name| self.plain_role(name));
        roles[0] == roles[1] && matches!(roles[0], None | Some(Role::Outside | Role::Data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_can_run_is_kept() {
        let git = Repositories { roots: vec![b"/p".into()], ..Repositories::default() };
        let is_kept = |path: &str| !git.taken(format!("/p/{path}").as_bytes()).is_empty();
        let kept = ".git .git/config .git/hooks/pre-commit .git/commondir .git/config.worktree \
                    .git/modules/a/config .git/modules/a/hooks/b .git/worktrees/a/commondir a/.git \
                    a/.git/config a/HEAD";
        let free = ".gitignore config hooks/a .git/HEAD .git/index .git/config.lock \
                    .git/refs/heads/config .git/logs/refs/heads/hooks/a .git/hooks/a.sample";
        assert_eq!(kept.split(' ').find(|path| !is_kept(path)), None);
        assert_eq!(free.split(' ').find(|path| is_kept(path)), None);
    }

    #[test]
    fn each_kept_name_has_a_pattern() {
        let git = Repositories { roots: vec![b"/p".into()], ..Repositories::default() };
        let has_pattern = |path: &str| {
            git.patterns().any(|pattern| pattern.matches(format!("/p/{path}").as_bytes()))
        };
        let kept = ".git/config .git/hooks/pre-commit .git/commondir .git/config.worktree \
                    .git/modules/a/hooks/b .git/remotes/a a/.git/branches/b a/HEAD";
        assert_eq!(kept.split(' ').find(|path| !has_pattern(path)), None);
    }
}
