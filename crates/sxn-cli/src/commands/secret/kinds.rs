//! Tells from a file's path and start what kind of secret it is likely to be.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

/// So much of a file is read.
pub const HEAD_BYTES: u64 = 64 << 10;

pub const PASSWORDS: &str = "found-passwords";
pub const SETTINGS: &str = "found-settings";

const SSH: &str = "SSH private key";
const GPG: &str = "GPG private key";
const PEM: &str = "private key";
const CLOUD: &str = "cloud credentials";
const KUBE: &str = "kube credentials";
const REGISTRY: &str = "registry credentials";
const LOGIN: &str = "stored passwords";
const SHADOW: &str = "password hashes";
const ENVIRONMENT: &str = "environment file";
const MAILBOX: &str = "mailbox";
const MAILDIR: &str = "Maildir";
const ETCKEEPER: &str = "history of /etc";

/// What lies beneath one of these has come with a package or is for tests, and so is public.
const SAMPLE_DIRECTORIES: [&str; 7] = [
    "/node_modules/",
    "/site-packages/",
    "/vendor/",
    "/.cargo/registry/",
    "/pkg/mod/",
    "/testdata/",
    "/fixtures/",
];

/// The body of a key, after any headers. Text that only speaks of keys has none.
const BODY: &str = r"-----(?:\s|\\[rn])+(?:[A-Za-z-]+: [^\n]*\n\s*)*[A-Za-z0-9+/]{40}";

/// The kind, the end of its path, a text that it must hold, and an expression that it must match.
#[rustfmt::skip]
const SIGNS: [(&str, &str, &str, &str); 23] = [
    (SSH, "", "OPENSSH PRIVATE KEY", "BEGIN OPENSSH PRIVATE KEY@"),
    (SSH, "", "PuTTY-User-Key-File-", r"^PuTTY-User-Key-File-"),
    (GPG, "", "PGP PRIVATE KEY BLOCK", "BEGIN PGP PRIVATE KEY BLOCK@"),
    (CLOUD, "", "service_account", r#"(?s)"service_account".*PRIVATE KEY@"#),
    (PEM, "", "PRIVATE KEY", "BEGIN [A-Z0-9 ]*PRIVATE KEY@"),
    (PEM, "", "AGE-SECRET-KEY-1", "AGE-SECRET-KEY-1[0-9A-Z]{50}"),
    (CLOUD, "", "aws_secret_access_key", r#"aws_secret_access_key"?\s*[=:]\s*"?[A-Za-z0-9+/]{40}"#),
    (CLOUD, "", "AWS_SECRET_ACCESS_KEY", r#"AWS_SECRET_ACCESS_KEY"?\s*[=:]\s*["']?[A-Za-z0-9+/]{40}"#),
    (CLOUD, ".json", "refresh_token", r#""refresh_token"\s*:\s*"[^"]{16}"#),
    (KUBE, "", "kind: Config", r"(?m)^\s*(client-key-data|token|password):\s*\S{4}"),
    (KUBE, "", "\"clusters\"", r#""(client-key-data|token|password)"\s*:\s*"[^"]{4}"#),
    (REGISTRY, ".json", "\"auths\"", r#""(auth|identitytoken)"\s*:\s*"[^"]"#),
    (REGISTRY, "npmrc", "_", r"(?m)_(authToken|auth|password)\s*=\s*[^$\s]"),
    (REGISTRY, ".pypirc", "password", r"(?m)^\s*password\s*[=:]\s*\S"),
    (REGISTRY, "/.cargo/credentials.toml", "token", ""),
    (REGISTRY, "/.gem/credentials", "key", ""),
    (LOGIN, "netrc", "password", ""),
    (LOGIN, "/.git-credentials", "@", ""),
    (LOGIN, "/.pgpass", ":", ""),
    (SHADOW, "shadow", ":", r"^[\w.$-]+:[^:\n]*(:[^:\n]*){2}"),
    (SHADOW, "shadow-", ":", r"^[\w.$-]+:[^:\n]*(:[^:\n]*){2}"),
    (SHADOW, "htpasswd", ":", ""),
    (MAILBOX, "", "From ", r"^From \S+ [^\n]*\d\d:\d\d[^\n]*\n[A-Za-z-]+:"),
];

static EXPRESSIONS: LazyLock<[Regex; SIGNS.len()]> = LazyLock::new(|| {
    SIGNS.map(|(.., expression)| Regex::new(&expression.replace('@', BODY)).expect("it is valid"))
});
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)^\s*(export\s+)?[A-Za-z_]\w*\s*=[ \t]*\S").expect("it is valid")
});

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_environment(name: &str) -> bool {
    let is_template = name
        .split(['.', '-', '_'])
        .any(|part| ["example", "sample", "template", "dist"].contains(&part));
    (name.ends_with(".env") || name.starts_with(".env.")) && !is_template
}

pub fn of_directory(path: &Path) -> Option<&'static str> {
    // Anyone could make a shared directory look like one.
    let directory =
        path.symlink_metadata().ok().filter(|directory| directory.mode() & 0o002 == 0)?;
    let is_owners = |found: std::fs::Metadata| found.is_dir() && found.uid() == directory.uid();
    let is_maildir = ["cur", "new", "tmp"]
        .iter()
        .all(|name| path.join(name).symlink_metadata().is_ok_and(is_owners));
    match path.to_str() {
        _ if is_maildir => Some(MAILDIR),
        _ if name(path) == "private-keys-v1.d" => Some(GPG),
        Some("/etc/.git/objects") => Some(ETCKEEPER),
        _ => None,
    }
}

/// Whether a kind lets its holder log in somewhere.
pub fn is_credential(kind: &str) -> bool {
    ![MAILBOX, MAILDIR, ETCKEEPER].contains(&kind)
}

pub fn is_sample(path: &str) -> bool {
    SAMPLE_DIRECTORIES.iter().any(|directory| path.contains(directory))
}

/// The policy that has the terms for a kind.
pub fn policy_for(kind: &str, path: &str) -> &'static str {
    match kind {
        SSH => "found-ssh-keys",
        GPG => "found-gpg-keys",
        PEM => "found-keys",
        SHADOW if path.ends_with("htpasswd") => "found-web-passwords",
        SHADOW => PASSWORDS,
        ENVIRONMENT => SETTINGS,
        MAILBOX | MAILDIR => "found-mail",
        ETCKEEPER => "found-etckeeper",
        _ => "found-tokens",
    }
}

/// For a file that cannot be read, or whose format says nothing.
pub fn by_name(path: &Path) -> Option<&'static str> {
    let directory = path.parent().map(self::name).unwrap_or_default();
    let name = name(path);
    let is_ssh = directory == ".ssh" && name.starts_with("id_")
        || name.starts_with("ssh_host_") && name.ends_with("_key");
    Some(match (&*directory, &*name) {
        _ if is_ssh && !name.ends_with(".pub") => SSH,
        (_, "secring.gpg") => GPG,
        _ if [".p12", ".pfx", ".jks"].iter().any(|end| name.ends_with(end)) => PEM,
        (".aws", "credentials") | ("gcloud", "credentials.db" | "access_tokens.db") => CLOUD,
        (".azure", "accesstokens.json" | "msal_token_cache.json" | "msal_token_cache.bin") => CLOUD,
        ("etc", "shadow" | "gshadow" | "shadow-" | "gshadow-") => SHADOW,
        _ => return None,
    })
}

/// For a file that has a label, and so is not read.
pub fn of_labelled(path: &Path) -> Option<&'static str> {
    if is_environment(&name(path)) { Some(ENVIRONMENT) } else { by_name(path) }
}

pub fn of_file(path: &Path, head: &[u8]) -> Option<&'static str> {
    // Windows saves text as UTF-16, in which each of these signs has a zero after every byte.
    let is_wide = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    let narrow: Vec<_> =
        head.iter().skip(if is_wide { 2 } else { 0 }).copied().filter(|byte| *byte != 0).collect();
    let text =
        String::from_utf8_lossy(if is_wide || narrow.len() == head.len() { &narrow } else { &[] });
    let text = text.trim_start_matches('\u{feff}');
    let whole = path.to_string_lossy();
    if is_environment(&name(path)) && ASSIGNMENT.is_match(text) {
        return Some(ENVIRONMENT);
    }
    let mut signs = SIGNS
        .iter()
        .enumerate()
        .filter(|(_, (_, end, sign, _))| whole.ends_with(end) && text.contains(sign));
    let by_content =
        signs.find(|(index, _)| EXPRESSIONS[*index].is_match(text)).map(|(_, (kind, ..))| *kind);
    if head.is_empty() { by_content } else { by_name(path).or(by_content) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(path: &str, text: &str) -> Option<&'static str> {
        let text = text.replace("BODY", &"Ab9+".repeat(16));
        let windows: Vec<u8> = format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let found = of_file(path.as_ref(), text.as_bytes());
        assert_eq!(of_file(path.as_ref(), &windows), found, "{path}, as Windows saves it");
        found
    }

    #[test]
    fn knows_each_kind() {
        for (path, text, expected) in [
            ("/a/deploy", "-----BEGIN OPENSSH PRIVATE KEY-----\nBODY\n", SSH),
            ("/a/.ssh/id_old", "binary", SSH),
            (
                "/a/tls.pem",
                "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: x\n\nBODY\n",
                PEM,
            ),
            ("/a/backup.asc", "-----BEGIN PGP PRIVATE KEY BLOCK-----\n\nBODY\n", GPG),
            (
                "/a/key.json",
                r#"{"type": "service_account", "private_key": "-----BEGIN PRIVATE KEY-----\nBODY"}"#,
                CLOUD,
            ),
            ("/a/keys", "[default]\naws_secret_access_key = BODY\n", CLOUD),
            ("/a/.kube/config", "kind: Config\nusers:\n  - user:\n      token: abcdef\n", KUBE),
            ("/a/.docker/config.json", r#"{"auths": {"r.example": {"auth": "eDp5"}}}"#, REGISTRY),
            ("/a/.npmrc", "//r.example/:_authToken=abc\n", REGISTRY),
            ("/a/.env.production", "# keys\nexport KEY=1\n", ENVIRONMENT),
            ("/backup/shadow", "root:$y$x:19000:0:99999:7:::\n", SHADOW),
            ("/var/mail/a", "From a@example.org Mon Jan  5 10:00:00 2026\nSubject: x\n", "mailbox"),
        ] {
            assert_eq!(kind(path, text), Some(expected), "{path}");
        }
    }

    #[test]
    fn leaves_their_likes_alone() {
        for (path, text) in [
            ("/a/.ssh/id_x.pub", "ssh-ed25519 BODY"),
            ("/a/tls.crt", "-----BEGIN CERTIFICATE-----\nBODY\n"),
            ("/a/README", "It starts with -----BEGIN PRIVATE KEY----- and ends so.\n"),
            ("/a/.env.example", "KEY=1\n"),
            ("/a/.npmrc", "//r.example/:_authToken=${TOKEN}\n"),
            ("/a/.docker/config.json", r#"{"auths": {}}"#),
            ("/a/story", "From here on\nSubject: none\n"),
            ("/a/box-shadow", "a { color: red }\n"),
        ] {
            assert_eq!(kind(path, text), None, "{path}");
        }
    }
}
