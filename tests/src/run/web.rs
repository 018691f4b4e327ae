//! The servers that the tests talk to, all on 127.0.0.1. See `tests/subject/server.py`.

use std::sync::Once;

use serde_json::Value;

use crate::harness::prelude::*;

pub const DIRECTORY: &str = "/run/web";
/// What private.test asks for.
pub const TOKEN: &str = "npm_MARKED0123456789abcdefghijklmnop";
pub const MIRROR: &str = "/opt/mirror";
pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// remote.test has no address, so only the proxy reaches it.
const SETUP: &str = r#"
    names='registry.test private.test api.test other.test'
    umount -q /etc/hosts || true
    echo "127.0.0.1 localhost $names" > /etc/hosts
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    openssl req -x509 $key -subj /CN=tests -addext keyUsage=keyCertSign -keyout authority.key -out authority.crt
    all=$(printf 'DNS:%s,' $names remote.test)IP:127.0.0.1
    site="req -x509 $key -subj /CN=site -addext subjectAltName=$all -addext basicConstraints=CA:FALSE"
    openssl $site -CA authority.crt -CAkey authority.key -keyout site.key -out site.crt
    openssl $site -keyout stranger.key -out stranger.crt
    cat site.crt site.key > site.pem
    cat stranger.crt stranger.key > stranger.pem
    cat authority.crt >> /etc/ssl/certs/ca-certificates.crt
    git init -q -b main seed
    git -C seed -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m first
    git clone -q --bare seed me/code.git
    git clone -q --bare seed me/other.git
"#;

/// Starts them on first use, and empties their log.
pub fn serve() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        must(&format!("mkdir {DIRECTORY}; cd {DIRECTORY}; {SETUP}"));
        fs::write(format!("{DIRECTORY}/server.py"), include_str!("../../subject/server.py"))
            .unwrap();
        must(&format!(
            "cd {DIRECTORY}; setsid python3 server.py $PWD {TOKEN} {MIRROR} > errors 2>&1 &"
        ));
        eventually("the servers listen", || exists(&format!("{DIRECTORY}/ready")));
    });
    fs::write(format!("{DIRECTORY}/log"), "").unwrap();
}

/// The requests since the last call.
pub fn requests() -> Vec<Value> {
    let log = fs::read_to_string(format!("{DIRECTORY}/log")).unwrap();
    fs::write(format!("{DIRECTORY}/log"), "").unwrap();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
