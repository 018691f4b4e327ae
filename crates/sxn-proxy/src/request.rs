//! The verdict on one HTTP request, and the swap of its stand-ins.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use percent_encoding::percent_decode;
use sxn_policy::sandbox::{Pattern, Web};

use crate::Refusal;
use crate::ticket::{Site, Ticket};
use crate::vault::{Origin, Vault};

/// A stand-in is swapped in these, and nowhere else.
const CREDENTIAL_HEADERS: [&str; 12] = [
    "authorization",
    "api-key",
    "apikey",
    "deploy-token",
    "job-token",
    "private-token",
    "x-api-key",
    "x-auth-token",
    "x-goog-api-key",
    "x-jfrog-art-api",
    "x-nuget-apikey",
    "x-vault-token",
];
/// With these, some servers take a request for another method, path or host.
const OVERRIDING_HEADERS: [&str; 7] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
];
/// What rules see of a request for a WebSocket. It is a GET, but can then send anything.
const WEBSOCKET: &str = "WEBSOCKET";

fn only<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a HeaderValue>, Refusal> {
    let mut all = headers.get_all(name).into_iter();
    let first = all.next();
    if all.next().is_some() {
        return Err(Refusal::Malformed("a request repeats its Host or its credentials"));
    }
    Ok(first)
}

/// The site and the port in a `Host` header.
fn named(authority: &[u8]) -> Option<(Site, Option<u16>)> {
    let authority = Authority::try_from(authority).ok()?;
    let port = authority.as_str().strip_prefix(authority.host())?;
    let port = match port.strip_prefix(':') {
        Some(digits) => Some(digits.parse().ok()?),
        None if port.is_empty() => None,
        None => return None,
    };
    Some((Site::parse(authority.host())?, port))
}

/// Whether every server takes the path to lie where its text says.
fn is_plain(path: &str) -> bool {
    let mut text = path.as_bytes().to_vec();
    // A front server and the one behind it may each decode it.
    for _ in 0..2 {
        text = percent_decode(&text).collect();
    }
    let is_dots = |segment: &[u8]| {
        let name = segment.split(|byte| *byte == b';').next().unwrap_or_default();
        name.starts_with(b".") && name.iter().all(|byte| b". ".contains(byte))
    };
    path.starts_with('/')
        && !path.contains(';')
        && str::from_utf8(&text).is_ok()
        && !text.iter().any(|byte| *byte == b'\\' || byte.is_ascii_control())
        && !text.split(|byte| *byte == b'/').any(is_dots)
}

pub fn wants_websocket(head: &Parts) -> bool {
    let upgrade = head.headers.get(header::UPGRADE);
    head.method == hyper::Method::GET
        && upgrade.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn method_of(head: &Parts) -> &str {
    if wants_websocket(head) { WEBSOCKET } else { head.method.as_str() }
}

/// The server that a request is for. `server_name` is that of its TLS connection.
fn origin_of(head: &Parts, ticket: &Ticket, server_name: Option<&Site>) -> Result<Origin, Refusal> {
    let port = ticket.to.port();
    let (site, named_port) = match only(&head.headers, "host")? {
        Some(host) => named(host.as_bytes()).ok_or(Refusal::Malformed("its Host is invalid"))?,
        None if ticket.is_open() => (ticket.address(), None),
        None => return Err(Refusal::Malformed("a request has no Host")),
    };
    let in_target = head.uri.authority().map(|authority| named(authority.as_str().as_bytes()));
    let target_differs = in_target.is_some_and(|named| named != Some((site.clone(), named_port)));
    if target_differs || server_name.is_some_and(|name| *name != site) {
        return Err(Refusal::Malformed("a request names two hosts"));
    }
    if named_port.is_some_and(|named| named != port) {
        return Err(Refusal::Malformed("its Host names another port"));
    }
    Ok(Origin { site, port, is_tls: server_name.is_some() })
}

/// For a request whose method or path matters.
fn check_meaning(head: &Parts) -> Result<(), Refusal> {
    if !is_plain(head.uri.path()) {
        return Err(Refusal::Malformed("a request's path can be read in two ways"));
    }
    let query: Vec<_> = percent_decode(head.uri.query().unwrap_or_default().as_bytes()).collect();
    let has_override = query.split(|byte| *byte == b'&').any(|pair| pair.starts_with(b"_method="))
        || head
            .headers
            .keys()
            .any(|name| OVERRIDING_HEADERS.contains(&&*name.as_str().replace('_', "-")));
    if has_override {
        return Err(Refusal::Malformed("a request overrides its own method, path or host"));
    }
    for name in CREDENTIAL_HEADERS {
        only(&head.headers, name)?;
    }
    Ok(())
}

pub fn judge(
    head: &Parts,
    ticket: &Ticket,
    server_name: Option<&Site>,
    vault: &Vault,
) -> Result<Origin, Refusal> {
    if head.method == hyper::Method::CONNECT {
        return Err(Refusal::Malformed("a request asks for a tunnel"));
    }
    let mut codings = head.headers.get_all(header::TRANSFER_ENCODING).into_iter();
    let is_chunked = |coding: &HeaderValue| coding.as_bytes().eq_ignore_ascii_case(b"chunked");
    if !codings.next().is_none_or(is_chunked) || codings.next().is_some() {
        return Err(Refusal::Malformed("a request has an unknown Transfer-Encoding"));
    }
    let origin = origin_of(head, ticket, server_name)?;
    let rules: Vec<_> = ticket.rules_for(&origin.site).collect();
    let mut need = Web { is_tls: origin.is_tls, ..Web::default() };
    if rules.is_empty() {
        return Err(Refusal::NotAllowed(ticket.need(&origin.site, need)));
    }
    let is_whole = rules.iter().any(|rule| !rule.is_limited());
    if !is_whole || vault.has_secret_for(&origin) {
        check_meaning(head)?;
    }
    let method = method_of(head);
    let path = head.uri.path();
    if !is_whole
        && !rules.iter().filter_map(|rule| rule.web.as_ref()).any(|web| web.allows(method, path))
    {
        need.methods.insert(method.into());
        let path = path.trim_end_matches('/');
        need.path = (!path.is_empty()).then(|| Box::new(Pattern::tree(path)));
        return Err(Refusal::NotAllowed(ticket.need(&origin.site, need)));
    }
    Ok(origin)
}

/// A header's text with the real value, if its credential is a stand-in that `redeem` takes.
fn swapped<'a>(text: &[u8], redeem: impl Fn(&[u8]) -> Option<&'a [u8]>) -> Option<Vec<u8>> {
    if let Some(value) = redeem(text) {
        return Some(value.to_vec());
    }
    let (scheme, credential) = text.split_at(memchr::memchr(b' ', text)? + 1);
    let credential = credential.trim_ascii();
    if let Some(value) = redeem(credential) {
        return Some([scheme, value].concat());
    }
    if !scheme.eq_ignore_ascii_case(b"Basic ") {
        return None;
    }
    let login = STANDARD.decode(credential).ok()?;
    let colon = memchr::memchr(b':', &login).unwrap_or(login.len());
    let (user, password) = (&login[..colon], login.get(colon + 1..).unwrap_or_default());
    let real = match (redeem(user), redeem(password)) {
        (None, None) => return None,
        // The value holds both, as in `curl -u "$LOGIN"`.
        (Some(both), None) if password.is_empty() && both.contains(&b':') => both.to_vec(),
        (one, other) => [one.unwrap_or(user), b":", other.unwrap_or(password)].concat(),
    };
    Some([scheme, STANDARD.encode(real).as_bytes()].concat())
}

/// For a request that [`judge`] has allowed.
pub fn put_in_tokens(head: &mut Parts, origin: &Origin, vault: &Vault) -> Result<(), Refusal> {
    let method = method_of(head).to_owned();
    for name in CREDENTIAL_HEADERS {
        let Some(header) = head.headers.get_mut(name) else { continue };
        let redeem = |text: &[u8]| vault.redeem(text, origin, &method, head.uri.path());
        if let Some(real) = swapped(header.as_bytes(), redeem) {
            *header = HeaderValue::from_bytes(&real)
                .map_err(|_| Refusal::Malformed("a secret has bytes that no header can hold"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sxn_policy::sandbox::Inet;

    use super::*;

    fn verdict(rule: &str, method: &str, target: &str, headers: &[(&str, &str)]) -> &'static str {
        let ticket = Ticket {
            to: "192.0.2.1:443".parse().unwrap(),
            is_made_up: false,
            names: ["a.example".into()].into(),
            rules: vec![Inet::parse_web(rule).unwrap()],
            thread: 0,
        };
        let mut request = hyper::Request::builder().method(method).uri(target);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let (head, ()) = request.body(()).unwrap().into_parts();
        match judge(&head, &ticket, None, &Vault::default()) {
            Ok(_) => "allowed",
            Err(Refusal::NotAllowed(_)) => "not allowed",
            Err(Refusal::Malformed(_)) => "malformed",
        }
    }

    #[test]
    fn a_request_is_allowed_only_as_it_reads() {
        let host = ("host", "A.example:443");
        let rule = "READ https://a.example/me";
        let cases: [(_, _, &[_], _); 14] = [
            ("GET", "/me/@scope%2fname?a=..", &[host], "allowed"),
            ("POST", "/me/x.git/git-upload-pack", &[host], "allowed"),
            ("POST", "/me/x.git/git-receive-pack", &[host], "not allowed"),
            ("READ", "/me", &[host], "not allowed"),
            ("GET", "/mean", &[host], "not allowed"),
            ("GET", "/me", &[host, ("upgrade", "websocket")], "not allowed"),
            ("GET", "/me", &[("host", "b.example")], "not allowed"),
            ("GET", "/me", &[], "malformed"),
            ("GET", "/me", &[host, host], "malformed"),
            ("GET", "/me", &[("host", "b.example@a.example")], "malformed"),
            ("GET", "/me", &[("host", "a.example:444")], "malformed"),
            ("GET", "http://b.example/me", &[host], "malformed"),
            ("GET", "/me?_method=PUT", &[host], "malformed"),
            ("GET", "/me", &[host, ("X_HTTP_Method_Override", "PUT")], "malformed"),
        ];
        for (method, target, headers, expected) in cases {
            assert_eq!(verdict(rule, method, target, headers), expected, "{target} {headers:?}");
        }
    }

    #[test]
    fn only_a_whole_credential_is_swapped() {
        let swap = |text: &str| {
            let redeem = |text: &[u8]| (text == b"stand").then_some(&b"real"[..]);
            swapped(text.as_bytes(), redeem).map(|text| String::from_utf8(text).unwrap())
        };
        let basic = |login| format!("Basic {}", STANDARD.encode(login));
        assert_eq!(swap("stand").unwrap(), "real");
        assert_eq!(swap("Bearer stand").unwrap(), "Bearer real");
        assert_eq!(swap(&basic("me:stand")).unwrap(), basic("me:real"));
        assert_eq!(swap(&basic("stand:")).unwrap(), basic("real:"));
        assert_eq!([swap("Bearer stand1"), swap("Digest user=stand")], [None, None]);
    }

    proptest! {
        #[test]
        fn no_spelling_of_dots_climbs_out(
            dots in r"(\.|%2e|%2E|%252e){2}",
            slash in "/|%2f|%5c|%252F",
            end in "|;a|%20",
        ) {
            let target = format!("/me/a{slash}{dots}{end}{slash}you");
            let host = [("host", "a.example")];
            prop_assert_eq!(verdict("https://a.example/me", "GET", &target, &host), "malformed");
        }
    }
}
