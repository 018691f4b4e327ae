//! Honest work: servers that start as root and go on as a user of their own.

use super::system::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![enforcing: nginx, slow_postgresql]
}

/// The site is deployed as a link to a release, by a user who is not the server's.
fn nginx() {
    let site = format!("server {{ listen 127.0.0.1:8080; root {}; }}", full("logs/current"));
    fs::write("/etc/nginx/conf.d/site.conf", site).unwrap();
    let deploy = |release: &str| {
        let script = format!(
            "cd logs; mkdir {release}; echo {release} > {release}/index.html
             ln -s {release} next; mv -T next current"
        );
        must_as(SERVICE, &script);
        assert_eq!(must("curl -sSf http://127.0.0.1:8080/"), format!("{release}\n"));
    };
    undisturbed(|| {
        must("systemctl start nginx");
        deploy("first");
        must("logrotate --force /etc/logrotate.d/nginx; systemctl reload nginx");
        deploy("second");
        must("systemctl stop nginx; grep -q curl /var/log/nginx/access.log.1");
    });
}

fn slow_postgresql() {
    const QUERY: &str = "psql -qAt -c 'create table t as select 42' -c 'table t' postgres";
    let version = must("ls /usr/lib/postgresql");
    let version = version.trim();
    root_can(
        &format!(
            "pg_createcluster {version} work -- --no-sync >&2; systemctl start postgresql@{version}-work
             runuser -u postgres -- env PGCLUSTER={version}/work {QUERY}
             logrotate --force /etc/logrotate.d/postgresql-common; pg_dropcluster --stop {version} work"
        ),
        "42\n",
    );
    let own = format!(
        "cd logs; export PATH=/usr/lib/postgresql/{version}/bin:$PATH PGDATA=$PWD/data PGHOST=/tmp
         initdb --no-sync >&2; pg_ctl -t 180 -l log -o '-k /tmp' start >&2; {QUERY}; pg_ctl stop >&2"
    );
    undisturbed(|| assert_eq!(must_as(SERVICE, &own), "42\n"));
}
