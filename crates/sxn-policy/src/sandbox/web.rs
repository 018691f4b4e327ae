//! The part of a rule that is about HTTP: the scheme, the methods and the path.

use std::collections::BTreeSet;

use super::Pattern;

/// In the place of a method: the requests that only fetch.
pub const READ: &str = "READ";

/// The ends of the paths at which git and npm fetch with a POST.
const QUERIES: [&str; 3] =
    ["/git-upload-pack", "/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick"];

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Web {
    pub is_tls: bool,
    /// If it is empty, all.
    pub methods: BTreeSet<String>,
    /// It stands for all beneath it too.
    pub path: Option<Box<Pattern>>,
}

/// Reads a list such as `GET,HEAD`.
pub(super) fn methods(text: &str) -> Result<BTreeSet<String>, String> {
    let mut methods = BTreeSet::new();
    for word in text.split([',', ' ', '\t']).filter(|word| !word.is_empty()) {
        if !word.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
            return Err("only methods come before the address, as in GET,HEAD https://host".into());
        }
        methods.insert(word.to_ascii_uppercase());
    }
    Ok(methods)
}

/// Reads what follows the host. `None` stands for every path.
pub(super) fn path(text: &str) -> Result<Option<Box<Pattern>>, String> {
    if text.contains(['?', '#']) {
        return Err("a rule ends with its path, so leave the query out".into());
    }
    if text.split('/').any(|segment| matches!(segment, "." | "..")) {
        return Err("the path of a rule has no . or ..".into());
    }
    if text.trim_matches('/').is_empty() {
        return Ok(None);
    }
    let pattern = Pattern::parse(text)?;
    Ok((pattern != Pattern::tree("")).then(|| Box::new(pattern)))
}

fn only_reads(method: &str, path: &str) -> bool {
    match method {
        "GET" | "HEAD" => true,
        "POST" => QUERIES.iter().any(|end| path.ends_with(end)),
        _ => false,
    }
}

impl Web {
    pub fn scheme(&self) -> &'static str {
        if self.is_tls { "https" } else { "http" }
    }

    /// Whether each request has to be read to judge it.
    pub fn is_limited(&self) -> bool {
        !self.methods.is_empty() || self.path.is_some()
    }

    /// `path` is as the request spells it, without the query.
    pub fn allows(&self, method: &str, path: &str) -> bool {
        let has_method = self.methods.is_empty()
            || method != READ && self.methods.contains(method)
            || self.methods.contains(READ) && only_reads(method, path);
        has_method && self.path.as_ref().is_none_or(|own| own.matches(path.as_bytes()))
    }
}
