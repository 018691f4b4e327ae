//! The example policies for secrets, with the real programs that they are for.
//!
//! What a tainted process prints goes nowhere, since the suite must stay clean.

use sxn_api::event::SECRETS;
use sxn_api::methods::ListSecrets;

use super::system::*;
use crate::harness::far::{self, FAR, NEAR, THERE};
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![enforcing: slow_nginx_serves_no_secret, slow_a_scan_breaks_nothing, slow_a_workstation_works_and_scp_sends_no_secret]
}

pub fn after_reboot() -> Vec<Trial> {
    trials![untouched: slow_only_what_derives_from_a_secret_is_labelled]
}

const EXAMPLES: &str = "/usr/share/doc/sxn/examples";

fn quietly(user: u32, script: &str) -> bool {
    sh(user, &format!("exec > /dev/null 2>&1; {script}"))
}

fn slow_nginx_serves_no_secret() {
    far::connect();
    must(&format!(
        "mkdir -p /srv/private; yes the secret | head -n 3000 > /srv/private/dump.html; ln -s /srv/private /var/www/html/private
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=near -keyout /etc/ssl/private/near.key -out /etc/ssl/near.crt
         rm -f /etc/nginx/conf.d/*; echo public > /var/www/html/public
         echo 'server {{ listen {NEAR}:8080; listen {NEAR}:8443 ssl; root /var/www/html; sendfile on; gzip on;
               ssl_certificate /etc/ssl/near.crt; ssl_certificate_key /etc/ssl/private/near.key; }}' > /etc/nginx/conf.d/site.conf"
    ));
    let ways = [
        format!("http://{NEAR}:8080"),
        format!("--compressed http://{NEAR}:8080"),
        format!("-k https://{NEAR}:8443"),
    ];
    let get = |way: &str, path: &str| must(&format!("{THERE} curl -s {way}/{path} || true"));
    must("systemctl start nginx");
    assert!(ways.iter().all(|way| get(way, "private/dump.html").contains("the secret")));

    must(&format!(
        "sxnctl policy load {EXAMPLES}/web-server-keys.toml {EXAMPLES}/web-server-secrets.toml; systemctl restart nginx"
    ));
    let events = Events::from_now();
    for way in &ways {
        assert!(get(way, "private/dump.html").contains("403 Forbidden"), "{way}");
        assert_eq!(get(way, "public"), "public\n", "{way}");
    }
    assert!(
        !quietly(
            ROOT,
            &format!("curl --data-binary @/etc/ssl/private/near.key http://{NEAR}:8080/")
        ) && get(&ways[2], "public") == "public\n"
    );
    let leak = events.of_rule("leak").remove(0);
    assert_eq!((&*leak.action, leak.path.as_deref()), ("denied", Some("/srv/private/dump.html")));
    sxnctl("status").exits(0);
    must("systemctl stop nginx; rm /etc/nginx/conf.d/site.conf /var/www/html/private");
}

fn slow_a_scan_breaks_nothing() {
    must(
        "mkdir -p /srv/app; echo TOKEN=hunter2 > /srv/app/.env
         printf '#!/bin/sh\\ntar czf /srv/app.tgz /etc/ssh /etc/shadow\\n' > /usr/local/sbin/save; chmod +x /usr/local/sbin/save
         printf '[Service]\\nType=oneshot\\nExecStart=/usr/local/sbin/save\\n[Install]\\nWantedBy=graphical.target\\n' > /run/systemd/system/save.service
         systemctl enable -q --runtime save",
    );
    sxnctl("secret scan /etc /srv/app --apply").exits(0).says("trusts save.service: it backs up");
    undisturbed(|| {
        must(
            "systemctl start save; useradd brief; echo brief:x | chpasswd; su brief -c true; userdel -f brief",
        );
        must(
            "mkdir -p /run/sshd; sshd -t; systemctl start nginx; systemctl reload nginx; systemctl stop nginx",
        );
    });
    assert!(!quietly(ROOT, "cat /etc/shadow") && !quietly(ROOT, "tar czf /dev/zero /etc/ssh"));
    must("rm /etc/sxn/policy.d/found-*; sxnctl policy reload; systemctl disable -q --runtime save");
}

/// peer's, with a key for the far machine, where sshd serves this same disk.
const WORK: &str = "cd; export HOME=$PWD GIT_AUTHOR_NAME=p GIT_COMMITTER_NAME=p EMAIL=p@example.org
    ssh far true; git init -q --bare served; git clone -q far:served work; cd work
    echo 'int main(void) {}' > a.c; make a; git add .; git commit -qm first; git push -q origin HEAD
    gpg -q --batch --passphrase '' --quick-gen-key p@example.org ed25519; gpg -qb a.c; gpg -q --verify a.c.sig
    vim -es -c 'normal ix' -c wq a.c; tar czf ../work.tgz .; rsync -a . far:mirror; scp -q a.c far:sent
    sudo useradd -m passing; echo passing:x | sudo chpasswd; sudo su passing -c true; sudo userdel -rf passing
    sudo systemd-run -q --wait -p User=peer -p PAMName=login true
    # login drops what is typed before the shell starts.
    while sleep 1; do echo exit; done | sudo script -qec 'login -f admin' /dev/null
    sudo logrotate -f /etc/logrotate.conf; gpgconf --kill all";

fn slow_a_workstation_works_and_scp_sends_no_secret() {
    far::connect();
    must(&format!("mkdir -p /run/sshd; {THERE} /usr/sbin/sshd"));
    must_as(PEER, &format!(
        "cd ~peer; mkdir -p .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cp .ssh/id_ed25519.pub .ssh/authorized_keys
         printf 'Host far\nHostname {FAR}\nStrictHostKeyChecking no\nLogLevel error\n' > .ssh/config
         mkdir -p Maildir; echo private > Maildir/letter; scp -q Maildir/letter far:without"
    ));
    assert!(holds("/home/peer/without", "private\n"));

    must(&format!("sxnctl policy load {EXAMPLES}/workstation-secrets.toml"));
    sxnd::load("notes", "[secrets]\npaths = ['/home/peer/diary']");
    undisturbed(|| {
        let done = command_as(PEER, "bash")
            .env("HOME", "/home/peer")
            .args(["-exc", WORK])
            .output()
            .unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    });
    let events = Events::from_now();
    assert!(quietly(
        PEER,
        "cd ~peer; echo private > diary; gzip < diary > letter.gz; ln .ssh/id_ed25519 moved"
    ));
    for path in ["Maildir/letter", ".ssh/id_ed25519", "letter.gz"] {
        assert!(!quietly(PEER, &format!("cd ~peer; scp {path} far:with")));
        assert!(fs::read("/home/peer/with").unwrap_or_default().is_empty());
    }
    assert!(
        events
            .all()
            .iter()
            .any(|event| event.kind == SECRETS && event.message.starts_with("ssh (peer"))
    );
    must("kill $(cat /run/sshd.pid)");
}

fn slow_only_what_derives_from_a_secret_is_labelled() {
    let derived =
        sxnd::call(ListSecrets {}).secrets.into_iter().filter(|one| one.source == "derived");
    assert_eq!(derived.map(|one| one.path).collect::<Vec<_>>(), ["/home/peer/letter.gz"]);
    assert_eq!(
        must(
            "for pid in $(pgrep -v -P 2); do sxnctl secret why $pid; done 2> /dev/null | grep -v 'not tainted' || true"
        ),
        ""
    );
    let receiver = far::Receiver::new();
    for (path, arrives) in [("letter.gz", false), ("moved", false), ("sent", true)] {
        let send = || {
            io::copy(
                &mut File::open(format!("/home/peer/{path}"))?,
                &mut std::net::TcpStream::connect((FAR, far::PORT))?,
            )
            .map(drop)
        };
        assert_eq!(receiver.collect(spawn(PEER, send)).is_empty(), !arrives, "{path}");
    }
}
