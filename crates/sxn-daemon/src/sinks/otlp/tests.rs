use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::thread;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use super::*;

/// Reads one request, and gives its header. `reply` is what follows `HTTP/1.1`.
fn answer(stream: impl Read + Write, reply: &str) -> std::io::Result<String> {
    let mut stream = BufReader::new(stream);
    let mut header = String::new();
    while stream.read_line(&mut header)? > 2 {}
    let length = header.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    stream.read_exact(&mut vec![0; length.parse().unwrap()])?;
    let (head, body) = reply.split_once("\r\n\r\n").unwrap_or((reply, ""));
    write!(stream.get_mut(), "HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
    stream.get_mut().flush()?;
    Ok(header)
}

/// Sends two events with these settings. Also gives the header that the collector got.
fn export(settings: &str, tls: Option<ServerConfig>, reply: &str) -> (Written, Option<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let scheme = if tls.is_some() { "https" } else { "http" };
    let address = listener.local_addr().unwrap();
    let text = format!("[otlp]\nendpoint = '{scheme}://{address}'\n{settings}");
    let otlp = sxn_policy::config::parse(&text).unwrap().otlp.unwrap();
    let reply = reply.to_owned();
    let collector = thread::spawn(move || {
        let (stream, _) = listener.accept()?;
        match tls {
            Some(config) => {
                let connection = ServerConnection::new(config.into()).unwrap();
                answer(StreamOwned::new(connection, stream), &reply)
            }
            None => answer(stream, &reply),
        }
    });
    let written = Exporter::default().send(&otlp, &[Event::default(), Event::default()]);
    // It is still waiting if the exporter has not even connected.
    drop(std::net::TcpStream::connect(address));
    (written, collector.join().ok().and_then(Result::ok))
}

#[test]
fn only_four_answers_get_another_try() {
    for status in [200, 204, 301, 400, 401, 403, 404, 408, 413, 429, 500, 501, 502, 503, 504] {
        let (written, _) = export("", None, &format!("{status} Any"));
        let expected = match status {
            200 | 204 => (2, 0, false),
            429 | 502 | 503 | 504 => (0, 0, true),
            _ => (2, 2, false),
        };
        assert_eq!(
            (written.count, written.dropped, written.failure.is_some()),
            expected,
            "{status}"
        );
        assert_eq!(written.rejection.is_some(), written.dropped != 0);
    }
}

#[test]
fn a_partial_success_is_counted_and_not_repeated() {
    for count in ["1", "\"1\""] {
        let body = format!(
            r#"{{"partialSuccess": {{"rejectedLogRecords": {count}, "errorMessage": "old"}}}}"#
        );
        let (written, _) = export("", None, &format!("200 OK\r\n\r\n{body}"));
        assert_eq!((written.count, written.dropped), (2, 1));
        assert!(written.rejection.unwrap().ends_with("200 OK old"));
    }
}

#[test]
fn retry_after_is_seconds_or_a_date() {
    let (written, _) = export("", None, "429 Busy\r\nRetry-After: 120");
    assert_eq!(written.retry_after, Some(Duration::from_secs(120)));
    let now = "2027-01-05T10:00:00Z".parse().unwrap();
    let seconds = |header| retry_after(header, now).map(|pause| pause.as_secs());
    assert_eq!(seconds("Tue, 05 Jan 2027 10:01:30 GMT"), Some(90));
    assert_eq!(seconds("Tue, 05 Jan 2027 09:00:00 GMT"), None);
    assert_eq!(seconds("99999999999"), Some(3600));
    assert_eq!(seconds("soon"), None);
}

/// Makes two authorities, and with the first the certificates `server` and `client`.
fn make_certificates(directory: &Path) {
    let script = "
        new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
            -nodes -subj /CN=$name -keyout $name.key -out $name.pem \"$@\"; }
        new ca; new stranger
        for name in server client; do
            new $name -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 \
                -addext basicConstraints=CA:FALSE
        done";
    let made = Command::new("sh").current_dir(directory).args(["-ec", script]).output().unwrap();
    assert!(made.status.success(), "{made:?}");
}

/// One that demands a client's certificate.
fn server(directory: &Path) -> ServerConfig {
    let provider = super::tls::provider();
    let certificate = |name| CertificateDer::from_pem_file(directory.join(name)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(directory.join("server.key")).unwrap();
    let config =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_client_cert_verifier(verifier.build().unwrap());
    config.with_single_cert(vec![certificate("server.pem")], key).unwrap()
}

#[test]
fn the_token_goes_only_to_a_collector_that_is_trusted() {
    let directory = tempfile::tempdir().unwrap();
    make_certificates(directory.path());
    let top = directory.path().display();
    let export_with = |ca: Option<&str>, client: &str, key: &str| {
        let ca = ca.map(|name| format!("ca_file = '{top}/{name}.pem'")).unwrap_or_default();
        let settings = format!(
            "headers = {{ Authorization = 'Bearer token' }}\n{ca}
             cert_file = '{top}/{client}.pem'\nkey_file = '{top}/{key}.key'"
        );
        export(&settings, Some(server(directory.path())), "200 OK")
    };
    let (written, header) = export_with(Some("ca"), "client", "client");
    assert!(written.count == 2 && header.unwrap().contains("authorization: Bearer token\r\n"));
    for (ca, client, key) in [
        (Some("stranger"), "client", "client"),
        (None, "client", "client"),
        (Some("ca"), "stranger", "stranger"),
        (Some("ca"), "client", "stranger"),
        (Some("missing"), "client", "client"),
    ] {
        let (written, header) = export_with(ca, client, key);
        assert!(written.count == 0 && written.failure.is_some() && header.is_none());
    }
}
