use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey};
use sxn_api::text::shown;
use sxn_policy::signers::{NAMESPACE, signature_of};

use crate::context::Context;
use crate::files::{self, Output};
use crate::output;

const KEY_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    file: PathBuf,
    /// A private key in OpenSSH's format. For one in an agent or a token, use
    /// `ssh-keygen -Y sign -n sxn`
    #[arg(long, value_name = "SSH_KEY")]
    key: PathBuf,
}

fn read_key(path: &Path) -> Result<PrivateKey> {
    let text = io::read_to_string(File::open(path)?.take(KEY_BYTES))?;
    ensure!(PublicKey::from_openssh(&text).is_err(), "it is a public key; give the private one");
    let key = PrivateKey::from_openssh(text.trim())
        .ok()
        .context("it is not a private key in OpenSSH's format")?;
    if !key.is_encrypted() {
        return Ok(key);
    }
    let passphrase = rpassword::prompt_password(format!("Passphrase for {}: ", shown(path)));
    let passphrase =
        passphrase.context("it has a passphrase, and there is no terminal to ask for that")?;
    key.decrypt(passphrase).ok().context("that is not its passphrase")
}

pub fn run(Arguments { file, key }: Arguments, context: &Context) -> Result<()> {
    let (text, _) = files::parse(&file, sxn_policy::parse)?;
    let sign = || {
        read_key(&key)
            .and_then(|key| Ok((key.sign(NAMESPACE, HashAlg::Sha512, text.as_bytes())?, key)))
    };
    let (signature, key) = sign().with_context(|| format!("cannot sign with {}", shown(&key)))?;
    let path = if file == Path::new("-") { file } else { signature_of(&file) };
    let fingerprint = key.fingerprint(HashAlg::Sha256);
    Output::create(&path, false)?.fill(&signature.to_pem(LineEnding::LF)?)?;
    match (path == Path::new("-"), context.json) {
        (true, _) => {}
        (_, true) => {
            output::json(&json!({ "signature": shown(&path), "key": fingerprint.to_string() }))?
        }
        (_, false) => say!("{}: signed with {fingerprint}", shown(&path)),
    }
    Ok(())
}
