//! What the agent runs for a sandbox beside its calls: DNS, the proxy and the way to an ssh-agent.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use sxn_policy::sandbox::{Endpoint, Host, Pattern, Rights, Sandbox};
use sxn_proxy::{Authority, Proxy, Refusal, Vault, ssh_agent};

use super::scratch::Scratch;
use crate::agent::{Brief, Resolver};
use crate::journal::Need;

/// Each names a file with all the authorities that some program trusts.
const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "npm_config_cafile",
];

#[derive(Default)]
pub struct Services {
    authority: Option<Arc<Authority>>,
    pub company_proxy: Option<String>,
    /// The sandbox's socket, and the user's.
    ssh_agent: Option<(UnixListener, PathBuf)>,
}

/// The files through which a sandbox finds the services, and the variables that name those.
#[derive(Default)]
pub struct Lent {
    directory: Option<Scratch>,
    pub variables: BTreeMap<OsString, OsString>,
}

/// The hosts for which TLS has to be ended.
fn inspected_hosts(sandbox: &Sandbox, vault: &Vault) -> Vec<Host> {
    let limited = sandbox.connect.iter().filter_map(|rule| match rule {
        Endpoint::Inet(rule) if rule.is_limited() => Some(rule),
        _ => None,
    });
    let rules = limited.chain(vault.scopes());
    let with_tls = rules.filter(|rule| rule.web.as_ref().is_some_and(|web| web.is_tls));
    let hosts: std::collections::BTreeSet<_> = with_tls.map(|rule| rule.host.clone()).collect();
    hosts.into_iter().collect()
}

/// The run's authority, and those that programs would trust outside.
fn bundle(authority: &Authority) -> Vec<u8> {
    let mut parts = vec![authority.pem().into_bytes(), sxn_proxy::system_bundle()];
    for file in BUNDLE_VARIABLES.into_iter().filter_map(std::env::var_os) {
        let content = fs::read(file).unwrap_or_default();
        // A client's key may be kept in the same file.
        let has_key = memchr::memmem::find(&content, b"PRIVATE KEY").is_some();
        if !has_key && !parts.contains(&content) {
            parts.push(content);
        }
    }
    parts.join(&b'\n')
}

impl Services {
    /// Adds to `sandbox` the rules for what it lends. It starts no thread.
    pub fn prepare(
        sandbox: &mut Sandbox,
        vault: &Vault,
        users_agent: Option<PathBuf>,
        within: &Path,
    ) -> Result<(Self, Lent)> {
        let mut services = Self::default();
        let mut lent = Lent::default();
        let hosts = inspected_hosts(sandbox, vault);
        if hosts.is_empty() && users_agent.is_none() {
            return Ok((services, lent));
        }
        let directory = lent.directory.insert(Scratch::new(within)?);
        sandbox.grant(Pattern::tree(directory.name.clone()), Rights::READ);
        if !hosts.is_empty() {
            let authority =
                Authority::new(&hosts).context("cannot make a certificate authority")?;
            let file = directory.path().join("authorities.pem");
            fs::write(&file, bundle(&authority))?;
            lent.variables.extend(BUNDLE_VARIABLES.map(|name| (name.into(), file.clone().into())));
            services.authority = Some(Arc::new(authority));
        }
        if let Some(users_agent) = users_agent {
            let socket = directory.path().join("ssh-agent");
            services.ssh_agent = Some((UnixListener::bind(&socket)?, users_agent));
            sandbox.connect.insert(Endpoint::Unix(Pattern::tree(directory.name.clone())));
            lent.variables.insert("SSH_AUTH_SOCK".into(), socket.into());
        }
        Ok((services, lent))
    }

    /// They need this machine's files, so the calling thread must not be confined.
    pub fn start(self, brief: &Arc<Brief>) -> Result<()> {
        let has_secrets = brief.vault.scopes().next().is_some();
        if brief.plan.network.needs_proxy() || has_secrets || brief.consent.is_some() {
            let journal = brief.journal.clone();
            let witness = Box::new(move |refusal, thread| match refusal {
                Refusal::NotAllowed(rule) => {
                    journal.refused(Need::Connect((*rule).into()), "connect", thread)
                }
                Refusal::Malformed(cause) => {
                    journal.refused(Need::Malformed(cause), "connect", thread)
                }
            });
            let proxy =
                Proxy::start(brief.vault.clone(), self.authority, self.company_proxy, witness);
            _ = brief.proxy.set(proxy.context("cannot start the proxy")?);
        }
        if brief.duties.resolves {
            Resolver::start(brief)
                .context("cannot answer DNS queries on the loopback interface")?;
        }
        if let Some((listener, users_agent)) = self.ssh_agent {
            ssh_agent::start(listener, users_agent).context("cannot lend the ssh-agent")?;
        }
        Ok(())
    }
}
