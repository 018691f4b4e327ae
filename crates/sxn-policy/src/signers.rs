//! Policies' signatures and `allowed_signers`, in the formats of `ssh-keygen -Y`.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use ssh_key::public::KeyData;
use ssh_key::{Certificate, HashAlg, PublicKey, SshSig};

pub const NAMESPACE: &str = "sxn";
/// In the configuration directory.
pub const FILE: &str = "allowed_signers";

/// Where the signature of a file is kept.
pub fn signature_of(file: &Path) -> PathBuf {
    file.with_added_extension("sig")
}

/// One line of the file.
#[derive(Clone, Debug)]
struct Signer {
    /// A list of patterns.
    principals: String,
    key: PublicKey,
    /// The key signs certificates, and their keys sign policies.
    is_authority: bool,
    /// A list of patterns.
    namespaces: Option<String>,
    valid_after: Option<Timestamp>,
    valid_before: Option<Timestamp>,
}

#[derive(Clone, Debug, Default)]
pub struct Signers {
    signers: Vec<Signer>,
    /// As for OpenSSH, a line with a mistake allows nobody, and the others still count.
    mistakes: Vec<String>,
}

/// The parts of `text` between those `separators` that are outside double quotes.
fn fields<'a>(text: &'a str, separators: &[char]) -> impl Iterator<Item = &'a str> {
    let mut is_quoted = false;
    text.split(move |character| {
        is_quoted ^= character == '"';
        !is_quoted && separators.contains(&character)
    })
}

/// `YYYYMMDD[HHMM[SS]]`, in local time unless `Z` or `UTC` follows.
fn moment(text: &str) -> Option<Timestamp> {
    let text = text.to_ascii_uppercase();
    let in_utc = text.strip_suffix('Z').or(text.strip_suffix("UTC"));
    let digits = in_utc.unwrap_or(&text);
    if ![8, 12, 14].contains(&digits.len()) {
        return None;
    }
    let zone = if in_utc.is_some() { TimeZone::UTC } else { TimeZone::system() };
    let time = DateTime::strptime("%Y%m%d%H%M%S", format!("{digits:0<14}")).ok()?;
    zone.to_timestamp(time).ok().filter(|moment| *moment > Timestamp::UNIX_EPOCH)
}

/// As OpenSSH matches a list of patterns, in which `!` excludes.
fn is_listed(word: &str, patterns: &str) -> bool {
    let matches = |pattern: &str| {
        let expression = regex::escape(pattern).replace(r"\*", ".*").replace(r"\?", ".");
        regex::Regex::new(&format!("^{expression}$")).is_ok_and(|found| found.is_match(word))
    };
    let mut excluded = patterns.split(',').filter_map(|pattern| pattern.strip_prefix('!'));
    !excluded.any(matches) && patterns.split(',').any(matches)
}

fn set_once<T>(option: &mut Option<T>, name: &str, value: T) -> Result<(), String> {
    match option.replace(value) {
        Some(_) => Err(format!("it has {name} twice")),
        None => Ok(()),
    }
}

impl Signer {
    fn parse(line: &str) -> Result<Self, String> {
        let words: Vec<_> = fields(line, &[' ', '\t']).filter(|word| !word.is_empty()).collect();
        let key = |at: usize| PublicKey::from_openssh(&words.get(at..at + 2)?.join(" ")).ok();
        let (options, key) = match (key(1), key(2)) {
            (Some(key), _) => (None, key),
            (_, Some(key)) => (Some(words[1]), key),
            _ => return Err("it is not a name, then options if any, then a public key".into()),
        };
        let mut signer = Self {
            principals: words[0].replace('"', ""),
            key,
            is_authority: false,
            namespaces: None,
            valid_after: None,
            valid_before: None,
        };
        for option in options.into_iter().flat_map(|options| fields(options, &[','])) {
            signer.set(option)?;
        }
        if let (Some(after), Some(before)) = (signer.valid_after, signer.valid_before)
            && before <= after
        {
            return Err("its valid-before is not later than its valid-after".into());
        }
        Ok(signer)
    }

    fn set(&mut self, option: &str) -> Result<(), String> {
        const KNOWN: &str =
            "its options can be cert-authority, namespaces, valid-after and valid-before";
        if option.eq_ignore_ascii_case("cert-authority") {
            self.is_authority = true;
            return Ok(());
        }
        let (name, value) = option.split_once('=').ok_or(KNOWN)?;
        let name = name.to_ascii_lowercase();
        let value = value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let value = value.ok_or("an option's value has to be in double quotes")?;
        let moment = || moment(value).ok_or(format!("{name} takes YYYYMMDD[HHMM[SS]][Z]"));
        match name.as_str() {
            "namespaces" => set_once(&mut self.namespaces, &name, value.to_owned()),
            "valid-after" => set_once(&mut self.valid_after, &name, moment()?),
            "valid-before" => set_once(&mut self.valid_before, &name, moment()?),
            _ => Err(KNOWN.into()),
        }
    }

    /// Whether this line is about the key that has made a signature.
    fn names(&self, key: &KeyData) -> bool {
        match key.certificate() {
            Some(certificate) if self.is_authority => {
                certificate.signature_key() == self.key.key_data()
            }
            _ => !self.is_authority && key == self.key.key_data(),
        }
    }

    fn takes(&self, certificate: &Certificate, now: Timestamp) -> bool {
        let authority = self.key.fingerprint(HashAlg::Sha256);
        let is_valid = certificate.validate_at(now.as_second() as u64, [&authority]).is_ok();
        let mut principals = certificate.valid_principals().iter();
        is_valid
            && certificate.cert_type().is_user()
            && principals.any(|principal| is_listed(principal, &self.principals))
    }

    /// Whether it lets a key that it [names](Self::names) sign policies.
    fn allows(&self, key: &KeyData, now: Timestamp) -> bool {
        if self.is_authority && !key.certificate().is_some_and(|one| self.takes(one, now)) {
            return false;
        }
        self.namespaces.as_ref().is_none_or(|patterns| is_listed(NAMESPACE, patterns))
            && self.valid_after.is_none_or(|after| after <= now)
            && self.valid_before.is_none_or(|before| now.as_second() <= before.as_second())
    }
}

impl Signers {
    pub fn parse(text: &str) -> Self {
        let mut all = Self::default();
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        for (number, line) in (1..).zip(lines) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            match Signer::parse(line) {
                Ok(signer) => all.signers.push(signer),
                Err(cause) => all.mistakes.push(format!("line {number} is ignored, since {cause}")),
            }
        }
        all
    }

    fn check_key(&self, key: &KeyData, now: Timestamp) -> Result<(), String> {
        let fingerprint = plain(key).fingerprint(HashAlg::Sha256);
        let lines: Vec<_> = self.signers.iter().filter(|signer| signer.names(key)).collect();
        if lines.iter().any(|signer| signer.allows(key, now)) {
            return Ok(());
        }
        let refusal = if lines.is_empty() {
            format!("it is signed with the key {fingerprint}, which is not in {FILE}")
        } else {
            format!("{FILE} does not let the key {fingerprint} sign policies now")
        };
        match self.mistakes.first() {
            Some(mistake) => Err(format!("{refusal} ({mistake})")),
            None => Err(refusal),
        }
    }

    /// The error is a sentence about the policy whose bytes are `text`.
    pub fn verify(
        &self,
        text: &str,
        signature: Option<&str>,
        now: Timestamp,
    ) -> Result<(), String> {
        let signature = signature.ok_or(format!(
            "it has no signature, and {FILE} demands one: run `sxnctl policy sign FILE --key KEY`, or use --for, which needs none"
        ))?;
        let signature = SshSig::from_pem(signature.trim_start_matches('\u{feff}').trim())
            .map_err(|error| format!("its signature cannot be read: {error}"))?;
        if signature.namespace() != NAMESPACE {
            return Err(format!("its signature is not for the namespace {NAMESPACE}"));
        }
        self.check_key(signature.public_key(), now)?;
        let key = plain(signature.public_key());
        let bare = SshSig::new(
            key.clone(),
            NAMESPACE,
            signature.hash_alg(),
            signature.signature().clone(),
        );
        let verified = bare.and_then(|bare| {
            PublicKey::from(key.clone()).verify(NAMESPACE, text.as_bytes(), &bare)
        });
        verified
            .map_err(|_| "its signature does not match: it has changed since it was signed".into())
    }
}

/// The key itself, or the one that a certificate is for.
fn plain(key: &KeyData) -> &KeyData {
    key.certificate().map_or(key, Certificate::public_key)
}
