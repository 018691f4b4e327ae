//! Guesses what an object loads while it runs.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use crate::elf::root::{Found, Root, from_bytes};

/// The beginnings of the functions through which glibc loads a name service's module.
#[rustfmt::skip]
const NAME_LOOKUPS: &[&str] = &[
    "getaddrinfo", "getgr", "gethost", "getlogin", "getnameinfo", "getnet", "getproto", "getpw",
    "getserv", "getsp", "glob", "initgroups", "wordexp",
];
/// Those through which it loads the unwinder, and the converters of character sets.
const UNWINDING: &[&str] = &["backtrace", "pthread_cancel", "pthread_exit"];
const CONVERTING: &[&str] = &["iconv_open", "bind_textdomain_codeset"];
const LOADING: &[&str] = &["dlopen", "dlmopen", "lt_dlopen", "g_module_open", "apr_dso_load"];
/// Where programs keep modules.
const PREFIXES: [&str; 5] = ["/usr/lib", "/usr/local/lib", "/lib", "/opt/", "/usr/local/"];
const PAM_DIRECTORIES: [&str; 2] = ["/etc/pam.d", "/usr/lib/pam.d"];
/// A directory with more libraries than this is no program's own.
const MODULES_IN_DIRECTORY: usize = 400;
const PATH_BYTES: usize = 256;

#[derive(Default)]
pub struct Guess {
    /// Libraries to look for as the loader would.
    pub names: BTreeSet<Vec<u8>>,
    pub files: BTreeSet<PathBuf>,
    /// Whether it can load what is not among these.
    pub is_open: bool,
}

fn is_library_name(name: &[u8]) -> bool {
    let mut parts = name.split(|byte| *byte == b'.').skip_while(|part| *part != b"so");
    parts.next().is_some() && parts.all(|part| part.iter().all(u8::is_ascii_digit))
}

/// The libraries in a directory, and in those that it holds.
pub fn libraries_in(root: &Root, directory: &Path) -> Vec<PathBuf> {
    let is_library = |path: &PathBuf| {
        path.file_name().is_some_and(|name| is_library_name(name.as_encoded_bytes()))
    };
    let (mut libraries, others): (Vec<_>, Vec<_>) =
        root.entries(directory).into_iter().partition(is_library);
    libraries.extend(others.iter().flat_map(|other| root.entries(other)).filter(is_library));
    libraries
}

/// The directories that a text names, such as `--modules-path=/usr/lib/app` or `/usr/lib/app/%s`.
fn directories_in(text: &[u8]) -> impl Iterator<Item = &Path> {
    let words = text.split(|byte| !byte.is_ascii_alphanumeric() && !b"/._-+".contains(byte));
    let is_likely = |word: &&[u8]| {
        word.len() < PATH_BYTES && PREFIXES.iter().any(|start| word.starts_with(start.as_bytes()))
    };
    words.filter(is_likely).map(from_bytes)
}

/// Those that any service's configuration names. A program can choose its service's name.
fn pam_modules(root: &Root, libpam: &Path) -> BTreeSet<PathBuf> {
    let files = PAM_DIRECTORIES.iter().flat_map(|directory| root.entries(directory.as_ref()));
    let lines = files.chain(["/etc/pam.conf".into()]).flat_map(|file| root.lines(&file));
    let directory = libpam.with_file_name("security");
    let module = |line: String| {
        line.split_whitespace().find(|word| word.ends_with(".so")).map(|name| directory.join(name))
    };
    lines.filter_map(module).collect()
}

pub struct Guesser<'a> {
    pub root: &'a Root,
    /// The loader's own, which hold everybody's libraries.
    pub shared_directories: &'a [PathBuf],
    pub libc: Option<&'a Path>,
}

impl Guesser<'_> {
    fn add_directory(&self, directory: &Path, guess: &mut Guess) {
        let Ok(directory) = self.root.resolve(directory) else { return };
        let holds =
            |shared: &PathBuf| self.root.resolve(shared).is_ok_and(|it| it.starts_with(&directory));
        if self.shared_directories.iter().any(holds) {
            return;
        }
        let libraries = libraries_in(self.root, &directory);
        if libraries.len() <= MODULES_IN_DIRECTORY {
            guess.files.extend(libraries);
        }
    }

    /// For an object that calls `dlopen`.
    fn add_own_modules(&self, object: &Found, guess: &mut Guess) {
        let mut directories = BTreeSet::new();
        for text in object.elf.constant_strings() {
            if text.starts_with(b"lib") && !text.contains(&b'/') && is_library_name(text) {
                guess.names.insert(text.to_vec());
            }
            directories.extend(directories_in(text).map(Path::to_owned));
        }
        if object.elf.is_program()
            && let Some(name) = object.path.file_name()
        {
            directories.extend(["/usr/lib", "/usr/lib64"].map(|top| Path::new(top).join(name)));
        }
        for path in directories {
            if is_library_name(path.as_os_str().as_encoded_bytes()) {
                guess.files.insert(path);
            } else {
                self.add_directory(&path, guess);
            }
        }
        // Any other program can be given a module's path in its configuration.
        guess.is_open = object.elf.is_program() || guess.files.is_empty() && guess.names.is_empty();
    }

    pub fn guess(&self, object: &Found) -> Guess {
        let dynamic = object.elf.dynamic();
        let name = dynamic.name.unwrap_or_default();
        let mut guess = Guess::default();
        if name == b"libc.so.6" {
            return guess;
        }
        let imports: HashSet<_> = dynamic.imports().collect();
        let calls = |starts: &[&str]| {
            imports.iter().any(|name| starts.iter().any(|start| name.starts_with(start.as_bytes())))
        };
        if name.starts_with(b"libpam.so") {
            guess.files = pam_modules(self.root, &object.path);
        } else if calls(LOADING) {
            self.add_own_modules(object, &mut guess);
        }
        if calls(NAME_LOOKUPS) {
            for line in self.root.lines("/etc/nsswitch.conf".as_ref()) {
                let services = line.split_once(':').unwrap_or_default().1.split_whitespace();
                guess.names.extend(services.map(|name| format!("libnss_{name}.so.2").into_bytes()));
            }
        }
        if calls(UNWINDING) {
            guess.names.insert(b"libgcc_s.so.1".into());
        }
        if calls(CONVERTING)
            && let Some(libc) = self.libc
        {
            self.add_directory(&libc.with_file_name("gconv"), &mut guess);
        }
        guess
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_directory_is_found_among_other_words(before in "[ -~]{0,9}[ =:']", after in "(/%s|[ :']).*") {
            let text = format!("{before}/usr/lib/app/1.2{after}");
            let mut found = directories_in(text.as_bytes());
            prop_assert!(found.any(|path| path == Path::new("/usr/lib/app/1.2")));
        }
    }
}
