//! The certificate authority of one run. Its key never leaves this process's memory.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
    SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sxn_policy::sandbox::Host;
use time::{Duration, OffsetDateTime};

use crate::ticket::Site;

/// Longer than a run. The key is gone when that ends.
const VALID_DAYS: i64 = 90;
/// Sites whose certificates are kept.
const KEPT: usize = 256;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// That of every site.
    key: KeyPair,
    configurations: Mutex<BTreeMap<String, Arc<ServerConfig>>>,
}

/// The file of authorities that this machine, or `SSL_CERT_FILE`, trusts.
pub fn system_bundle() -> Vec<u8> {
    let file = openssl_probe::probe().cert_file;
    file.and_then(|file| std::fs::read(file).ok()).unwrap_or_default()
}

fn parameters(names: Vec<String>, title: &str) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    let now = OffsetDateTime::now_utc();
    parameters.not_before = now - Duration::hours(1);
    parameters.not_after = now + Duration::days(VALID_DAYS);
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, title);
    Ok(parameters)
}

/// `None` if a rule is for every host.
fn constraints(hosts: &[Host]) -> Option<NameConstraints> {
    let network =
        |address, bits| GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, bits));
    let mut names = Vec::new();
    let mut networks = Vec::new();
    for host in hosts {
        match host {
            Host::Name(name) => {
                names.push(GeneralSubtree::DnsName(name.trim_start_matches("*.").into()))
            }
            Host::Network(given) => networks.push(network(given.addr(), given.prefix_len())),
            Host::Any | Host::Own => return None,
        }
    }
    // A kind of name that no constraint mentions would be free.
    if names.is_empty() {
        names.push(GeneralSubtree::DnsName("invalid".into()));
    }
    if networks.is_empty() {
        networks.push(network(IpAddr::from([0; 4]), 32));
    }
    Some(NameConstraints {
        permitted_subtrees: [names, networks].concat(),
        excluded_subtrees: Vec::new(),
    })
}

impl Authority {
    /// It can vouch only for `hosts`.
    pub fn new(hosts: &[Host]) -> Result<Self> {
        let mut parameters = parameters(Vec::new(), "sxn, for one run")?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        parameters.name_constraints = constraints(hosts);
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?,
            key: KeyPair::generate()?,
            configurations: Mutex::default(),
        })
    }

    /// Its certificate.
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    fn issue(&self, name: &str) -> Result<ServerConfig> {
        let mut parameters = parameters(vec![name.into()], "a site, as sxn shows it")?;
        // It would be derived from the key, which all sites share.
        let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
        parameters.serial_number = Some(SerialNumber::from_slice(&digest.as_ref()[..16]));
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = parameters.signed_by(&self.key, &self.issuer)?;
        let key = PrivatePkcs8KeyDer::from(self.key.serialize_der());
        let mut configuration = ServerConfig::builder_with_provider(crate::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key.into())?;
        configuration.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        Ok(configuration)
    }

    pub(crate) fn configuration(&self, site: &Site) -> Result<Arc<ServerConfig>> {
        let name = site.bare();
        let mut kept = self.configurations.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(configuration) = kept.get(&name) {
            return Ok(configuration.clone());
        }
        if kept.len() >= KEPT {
            kept.clear();
        }
        let configuration = Arc::new(self.issue(&name)?);
        kept.insert(name, configuration.clone());
        Ok(configuration)
    }
}
