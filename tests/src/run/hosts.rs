//! A host name means that host, and a rule can name methods and paths. All the names here have one
//! address.

use super::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = in_both_engines![another_site_at_the_address_is_refused];
    trials.extend(trials![once:
        methods_and_paths_are_checked,
        tls_is_ended_only_where_a_rule_needs_it,
        the_server_is_verified,
        an_ambiguous_request_is_refused,
        a_companys_proxy_is_used,
        other_protocols_pass_under_a_tcp_rule,
    ]);
    trials
}

/// A script that prints the status of each request, or 000 if it has none.
pub fn statuses(requests: &[&str]) -> String {
    let options = "-s -o /dev/null -w '%{http_code} '";
    let each: Vec<_> = requests.iter().map(|request| format!("{options} {request}")).collect();
    format!("curl {} || true", each.join(" --next "))
}

fn sandbox(engine: Engine, flags: &str, script: &str) -> Run {
    let run = format!(
        "sxnctl sandbox run --engine {} --exec /usr --read /etc --refusals always",
        engine.0
    );
    typed(&format!("{run} {flags} -- sh -ec \"$0\""), script)
}

fn another_site_at_the_address_is_refused(engine: Engine) {
    web::serve();
    let script = statuses(&[
        "https://api.test",
        "http://api.test",
        "https://other.test",
        "--connect-to ::api.test: https://other.test",
        "-H 'Host: other.test' http://api.test",
        "https://127.0.0.1",
        "http://127.0.0.1",
    ]);
    assert_eq!(outside(&script), "200 ".repeat(7));
    for flags in
        ["--connect https://api.test --connect http://api.test", "--connect 'tcp://api.test:*'"]
    {
        web::requests();
        let run = sandbox(engine, flags, &script).exits(0).says("connect https://other.test:443");
        assert_eq!(run.out, "200 200 000 000 403 000 403 ");
        assert_eq!(web::requests().len(), 2);
    }
}

fn methods_and_paths_are_checked() {
    web::serve();
    let script = statuses(&[
        "https://api.test/me/a",
        "-d a https://api.test/me/a/comments",
        "-d a https://api.test/me/a",
        "https://api.test/mean",
        "--path-as-is https://api.test/me/%2e%2e/you",
        "-H 'Host: other.test' https://api.test/me/a",
    ]);
    let flags = "--connect 'GET https://api.test/me' --connect 'post https://api.test/me/*/comments' --connect https://other.test";
    let run =
        sandbox(Engine::VIEW, flags, &script).exits(0).says("POST https://api.test:443/me/a/");
    assert_eq!(run.out, "200 200 403 403 400 400 ");
    assert_eq!(web::requests().len(), 2);
}

fn tls_is_ended_only_where_a_rule_needs_it() {
    web::serve();
    let script = "for host in api other; do curl -sv https://$host.test/me 2>&1 | grep -o 'issuer: .*'; done
        openssl x509 -in $SSL_CERT_FILE -noout -ext nameConstraints | grep -o 'DNS:.*'; echo $SSL_CERT_FILE";
    let run =
        sandbox(Engine::VIEW, "--connect https://api.test/me --connect https://other.test", script);
    let out = run.exits(0).out;
    let (facts, bundle) = out.trim_end().rsplit_once('\n').unwrap();
    assert_eq!(facts, "issuer: CN=sxn, for one run\nissuer: CN=tests\nDNS:api.test");
    assert!(!exists(bundle));
}

fn the_server_is_verified() {
    web::serve();
    let script = "curl -sk https://api.test:8443/me";
    assert_eq!(outside(script), "api.test:8443\n");
    web::requests();
    sandbox(Engine::VIEW, "--connect https://api.test:8443/me", script)
        .says("invalid peer certificate");
    assert_eq!(web::requests(), [Value::Null; 0]);
}

fn an_ambiguous_request_is_refused() {
    web::serve();
    let requests = [
        "GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test\r\n\r\n",
        "GET http://other.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
        "GET / HTTP/1.0\r\n\r\n",
        "GET / HTTP/1.1\r\nHost : other.test\r\nHost: api.test\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 0\r\nContent-Length: 1\r\n\r\na",
        "CONNECT other.test:443 HTTP/1.1\r\nHost: api.test\r\n\r\n",
    ];
    let send = |request: &&str| {
        format!("printf '{request}' | nc -N api.test 80 | head -1 | cut -c10-12\n")
    };
    let script: String = requests.iter().map(send).collect();
    assert!(outside(&script).matches("200").count() >= 5);
    web::requests();
    let run = sandbox(Engine::VIEW, "--connect http://api.test", &script)
        .exits(0)
        .says("its length in two ways");
    assert_eq!(run.out, "400\n".repeat(requests.len()));
    assert_eq!(web::requests(), [Value::Null; 0]);
}

fn a_companys_proxy_is_used() {
    web::serve();
    let proxy = "http://me:MARKED@127.0.0.1:80";
    let variables =
        format!("https_proxy={proxy} http_proxy={proxy} no_proxy=api.test TOKEN=MARKED-token");
    let script = "env | grep -c MARKED || true
        curl -sH \"Authorization: Bearer $TOKEN\" https://remote.test http://remote.test https://api.test";
    let plain = "--connect http://remote.test --connect https://api.test --env TOKEN=none";
    for flags in ["--connect https://remote.test", "--secret env:TOKEN=https://remote.test"] {
        let out = Engine::VIEW.must(&format!("{variables} -- {plain} {flags}"), script);
        assert_eq!(out, "0\nremote.test\nremote.test\napi.test\n");
        let requests = web::requests();
        let by_proxy =
            requests.iter().filter(|one| one["headers"]["proxy-authorization"].is_string());
        let targets: Vec<_> = by_proxy.map(|one| one["target"].clone()).collect();
        assert_eq!(targets, ["remote.test:443", "http://remote.test:80/"]);
    }
}

fn other_protocols_pass_under_a_tcp_rule() {
    web::serve();
    let server = "(echo greeting | nc -l 127.0.0.1 7950 > heard 2>&1 &); until ss -ltn | grep -q 7950; do sleep 0.1; done";
    outside(server);
    let script =
        "(sleep 1; echo answer) | nc -N api.test 7950; nc -zv api.test 7951 2>&1 | grep -o refused";
    assert_eq!(
        sandbox(Engine::VIEW, "--connect tcp://api.test:7950-7951", script).exits(0).out,
        "greeting\nrefused\n"
    );
    eventually("the server has heard it", || holds("heard", "answer\n"));
}
