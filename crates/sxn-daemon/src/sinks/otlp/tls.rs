//! Whom the exporter trusts, and who it says that it is.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use sxn_api::text::shown;
use sxn_policy::config::Otlp;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::files;

fn read(path: &Path) -> Result<String> {
    let name = shown(path);
    let text = files::read_untrusted(path).map_err(|error| anyhow!(error.cause.summary(&name, "")));
    text?.with_context(|| format!("there is no file {name}"))
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let mut all = Vec::new();
    for item in parse_pem(read(path)?.trim_start_matches('\u{feff}').as_bytes()) {
        let item = item.with_context(|| format!("cannot read {}", shown(path)))?;
        if let PemItem::Certificate(certificate) = item {
            all.push(certificate);
        }
    }
    ensure!(!all.is_empty(), "{} holds no certificate in PEM", shown(path));
    Ok(all)
}

fn system_authorities() -> Result<Vec<Certificate<'static>>> {
    let found = rustls_native_certs::load_native_certs().certs;
    ensure!(
        !found.is_empty(),
        "this machine trusts no authority: install ca-certificates, or set ca_file"
    );
    Ok(found.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and quick to build"
)]
pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// ureq panics on a pair that rustls does not take.
fn check_pair(chain: &[Certificate], key: &PrivateKey) -> Result<()> {
    let chain = chain.iter().map(|certificate| certificate.der().to_vec().into()).collect();
    let key = PrivateKeyDer::try_from(key.der().to_vec()).map_err(anyhow::Error::msg)?;
    CertifiedKey::from_der(chain, key, &provider())?;
    Ok(())
}

pub fn config(otlp: &Otlp) -> Result<TlsConfig> {
    let authorities = match &otlp.ca_file {
        Some(path) => certificates(path)?,
        None => system_authorities()?,
    };
    let mut identity = None;
    if let Some((cert_file, key_file)) = &otlp.identity {
        let key = PrivateKey::from_pem(read(key_file)?.trim_start_matches('\u{feff}').as_bytes());
        let key = key.with_context(|| format!("{} holds no plain key in PEM", shown(key_file)))?;
        let chain = certificates(cert_file)?;
        let mismatch = || format!("{} is not the key of {}", shown(key_file), shown(cert_file));
        check_pair(&chain, &key).with_context(mismatch)?;
        identity = Some(ClientCert::new_with_certs(&chain, key));
    }
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(RootCerts::from(authorities))
        .client_cert(identity)
        .build())
}
