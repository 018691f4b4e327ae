//! The way to a server: straight there, or through the proxy that the user's environment names.

use std::io;
use std::sync::{Arc, LazyLock};

use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tower_service::Service;

use crate::ticket::Site;

static VERIFYING: LazyLock<Result<TlsConnector, rustls::Error>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let mut configuration = ClientConfig::builder_with_provider(crate::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    configuration.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(TlsConnector::from(Arc::new(configuration)))
});

pub struct Upstream {
    proxies: Matcher,
}

fn connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector
}

fn uri(scheme: &str, site: &Site, port: u16) -> io::Result<Uri> {
    format!("{scheme}://{}:{port}", site.in_url()).parse().map_err(io::Error::other)
}

/// Keeps the system's error number, for the program's `connect`.
fn cause(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    match source.and_then(io::Error::raw_os_error) {
        Some(number) => io::Error::from_raw_os_error(number),
        None => io::Error::other(error),
    }
}

async fn dial(uri: Uri) -> io::Result<TcpStream> {
    Ok(connector().call(uri).await.map_err(cause)?.into_inner())
}

/// Starts TLS, and verifies the server against the system's store.
pub async fn secure(site: &Site, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(site.bare()).map_err(io::Error::other)?;
    VERIFYING.clone().map_err(io::Error::other)?.connect(name, stream).await
}

impl Upstream {
    /// `configured` is the proxy in some tool's settings. The environment's goes first.
    pub fn new(configured: Option<String>) -> Self {
        let variable = |name: &str| std::env::var(name.to_lowercase()).or(std::env::var(name)).ok();
        let proxies = match configured {
            Some(proxy) if variable("HTTPS_PROXY").or(variable("ALL_PROXY")).is_none() => {
                Matcher::builder()
                    .all(proxy)
                    .no(variable("NO_PROXY").unwrap_or_default())
                    .build_lossy()
            }
            _ => Matcher::from_env(),
        };
        Self { proxies }
    }

    /// Only a name of another machine is reached through a proxy.
    fn proxy_for(&self, scheme: &str, site: &Site, port: u16) -> Option<Intercept> {
        if !matches!(site, Site::Name(name) if name != "localhost") {
            return None;
        }
        self.proxies.intercept(&uri(scheme, site, port).ok()?)
    }

    pub fn is_remote(&self, name: &str) -> bool {
        let site = Site::Name(name.into());
        self.proxy_for("https", &site, 443).or(self.proxy_for("http", &site, 80)).is_some()
    }

    /// A connection whose bytes reach the server as they are.
    pub async fn tunnel(&self, site: &Site, port: u16) -> io::Result<TcpStream> {
        let server = uri("https", site, port)?;
        let Some(proxy) = self.proxy_for("https", site, port) else { return dial(server).await };
        if proxy.uri().scheme_str() != Some("http") {
            return Err(io::Error::other("HTTPS_PROXY must start with http://"));
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), connector());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        Ok(tunnel.call(server).await.map_err(io::Error::other)?.into_inner())
    }

    /// A connection for plain HTTP, with the proxy if it leads to one.
    pub async fn plain(
        &self,
        site: &Site,
        port: u16,
    ) -> io::Result<(TcpStream, Option<Intercept>)> {
        match self.proxy_for("http", site, port) {
            Some(proxy) if proxy.uri().scheme_str() != Some("http") => {
                Err(io::Error::other("HTTP_PROXY must start with http://"))
            }
            Some(proxy) => Ok((dial(proxy.uri().clone()).await?, Some(proxy))),
            None => Ok((dial(uri("http", site, port)?).await?, None)),
        }
    }
}
