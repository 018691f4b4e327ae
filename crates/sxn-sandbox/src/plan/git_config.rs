//! Tells whether a change to a repository's configuration is one that can run nothing, such as those
//! of `git init`, `git clone` and `git switch`.

/// With `*` for any subsection.
const HARMLESS: [&str; 18] = [
    "core.repositoryformatversion",
    "core.filemode",
    "core.bare",
    "core.logallrefupdates",
    "core.ignorecase",
    "core.symlinks",
    "core.autocrlf",
    "extensions.objectformat",
    "extensions.refstorage",
    "gc.auto",
    "advice.detachedhead",
    "pull.rebase",
    "user.name",
    "user.email",
    "branch.*.merge",
    "branch.*.rebase",
    "remote.*.fetch",
    "remote.*.tagopt",
];

#[derive(Debug, PartialEq)]
struct Entry<'a> {
    /// In lower case, and as [`HARMLESS`] has it.
    key: String,
    subsection: &'a str,
    /// As it is spelled.
    value: &'a str,
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// The start of the keys in a section, and its subsection.
fn section(line: &str) -> Option<(String, &str)> {
    let inside = line.strip_prefix('[')?.strip_suffix(']')?;
    let Some((name, quoted)) = inside.split_once(' ') else {
        return is_name(inside).then(|| (inside.to_ascii_lowercase(), ""));
    };
    let subsection = quoted.strip_prefix('"')?.strip_suffix('"')?;
    let is_plain = is_name(name) && !subsection.contains(['"', '\\']);
    is_plain.then(|| (format!("{}.*", name.to_ascii_lowercase()), subsection))
}

/// `None` unless each line is one whole section, entry or comment, as git itself writes them.
fn entries(text: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut entries = Vec::new();
    let mut current = None;
    for line in str::from_utf8(text).ok()?.trim_start_matches('\u{feff}').lines() {
        let line = line.trim_ascii();
        if line.ends_with('\\') || line.contains(|one: char| one.is_control() && one != '\t') {
            return None;
        }
        if line.starts_with('[') {
            current = Some(section(line)?);
        } else if !line.is_empty() && !line.starts_with(['#', ';']) {
            let (start, subsection) = current.as_ref()?;
            let (name, value) = line.split_once('=').unwrap_or((line, ""));
            let name = Some(name.trim_ascii()).filter(|name| is_name(name))?;
            let key = format!("{start}.{}", name.to_ascii_lowercase());
            entries.push(Entry { key, subsection, value: value.trim_ascii() });
        }
    }
    Some(entries)
}

/// Which addresses a repository with no remote may get. A later run trusts a project's remotes, and a
/// push to a path runs the hooks there.
#[derive(Clone, Copy, PartialEq)]
pub enum FirstRemote {
    None,
    OnNetwork,
    Any,
}

fn is_on_network(url: &str) -> bool {
    let Some((start, rest)) = url.split_once(':') else { return false };
    let is_host = |byte: u8| byte.is_ascii_alphanumeric() || b"@._-".contains(&byte);
    match rest.strip_prefix("//") {
        Some(_) => matches!(start, "https" | "http" | "ssh"),
        None => start.bytes().all(is_host) && !rest.starts_with(':'),
    }
}

pub fn is_harmless(old: &[u8], new: &[u8], first_remote: FirstRemote) -> bool {
    let (Some(old), Some(new)) = (entries(old), entries(new)) else { return false };
    let has_remote = old.iter().any(|entry| entry.key == "remote.*.url");
    let is_remote = |name: &str| {
        is_name(name)
            && new.iter().any(|entry| entry.key == "remote.*.url" && entry.subsection == name)
    };
    let is_free = |entry: &Entry| match entry.key.as_str() {
        // git takes any other word for an address.
        "branch.*.remote" => entry.value == "." || is_remote(entry.value),
        "remote.*.url" if has_remote => false,
        "remote.*.url" => {
            first_remote == FirstRemote::Any
                || first_remote == FirstRemote::OnNetwork && is_on_network(entry.value)
        }
        key => HARMLESS.contains(&key),
    };
    // The last entry for a key wins, so their order matters too.
    old.iter().filter(|entry| !is_free(entry)).eq(new.iter().filter(|entry| !is_free(entry)))
}

/// `new` with the lines of `real` in the place of those that git was `shown` for them.
pub fn restored(real: &[u8], shown: &[u8], new: &[u8]) -> Vec<u8> {
    let lines = |text| <[u8]>::split_inclusive(text, |byte| *byte == b'\n');
    let mut hidden = lines(real).zip(lines(shown)).filter(|(real, shown)| real != shown).peekable();
    let restore = |line| hidden.next_if(|(_, shown)| *shown == line).map_or(line, |(real, _)| real);
    lines(new).map(restore).collect::<Vec<_>>().concat()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn is_harmless(old: &[u8], new: &[u8]) -> bool {
        super::is_harmless(old, new, FirstRemote::OnNetwork)
    }

    #[test]
    fn what_git_has_not_seen_is_kept() {
        assert_eq!(
            restored(b"# a\nb\n# c\n", b"#xx\nb\n#xx\n", b"#xx\nb\nd\n#xx\n"),
            b"# a\nb\nd\n# c\n"
        );
    }

    const OLD: &str = "[core]\n\tpager = less\n[remote \"origin\"]\n\turl = https://a.example/r\n";

    #[test]
    fn a_branch_may_be_added_and_a_remote_may_not() {
        let adds = |more: &str| is_harmless(OLD.as_bytes(), format!("{OLD}{more}").as_bytes());
        assert!(adds("[branch \"a/b\"]\n\tremote = origin\n\tmerge = refs/heads/a\n"));
        assert!(!adds("[branch \"a\"]\n\tremote = https://b.example/r\n"));
        assert!(!adds("[branch \"a\"]\n\tremote = directory\n"));
        assert!(!is_harmless(b"", b"[remote \"origin\"]\n\turl = /a\n"));
        assert!(!adds("\turl = https://b.example/r\n"));
        assert!(!is_harmless(OLD.as_bytes(), b"[core]\n\tpager = less\n"));
        assert!(is_harmless(b"", b"[remote \"origin\"]\n\turl = https://a.example/r\n"));
    }

    proptest! {
        #[test]
        fn no_spelling_adds_a_command(
            before in r#"(\[user\]|\[Core\]|\[branch "a"\]|name = a|[\\"\]\r\n ])*"#,
            after in r#"[\\"\]\n ]*"#,
        ) {
            // Alone on its line, or after a section's name, git takes it for an entry.
            for start in ["\n", "\n[core] ", "\n[core]\n"] {
                let new = format!("{OLD}{before}{start}fsmonitor = run{after}");
                prop_assert!(!is_harmless(OLD.as_bytes(), new.as_bytes()));
            }
        }
    }
}
