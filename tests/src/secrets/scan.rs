//! `secret scan`, on what real programs make.

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets: finds_secrets_and_labels_them_only_if_asked]
}

fn finds_secrets_and_labels_them_only_if_asked() {
    must(
        r#"mkdir -p in/Maildir/cur in/Maildir/new in/Maildir/tmp; cd in; echo letter > Maildir/cur/1
           ssh-keygen -q -t ed25519 -N '' -f deploy; openssl genpkey -algorithm ed25519 -out "$(printf 'tls\033[2J')"
           age-keygen -o age.txt 2> /dev/null; echo TOKEN=hunter2 > .env; echo plain > notes; mkfifo id.p12
           mkdir -m 1777 shared; mkdir shared/cur shared/new shared/tmp"#,
    );
    let scan = sxnctl("secret scan in").exits(0).says("5 new secrets found; --apply labels them");
    let expected = "environment file      .env\nMaildir               Maildir/\nprivate key           age.txt\n\
                    SSH private key       deploy\nprivate key           tls\\x1b[2J\n";
    let (findings, plan) = scan.out.split_once("\npolicy ").unwrap();
    assert_eq!(findings.replace(&full("in/"), ""), expected);
    assert!(
        plan.contains("found-ssh-keys: only the trusted may open") && plan.contains("/usr/bin/ssh")
    );
    assert!(leaks("in/deploy"));
    assert!(
        must("script -qec 'sxnctl secret scan /usr/share/doc/gcc* /usr/include/linux' /dev/null")
            .contains("files looked at, 0 found\r")
    );

    sxnctl("secret scan in --apply").exits(0).says("and labelled");
    assert!(
        ["deploy", ".env", "Maildir/cur/1"].iter().all(|name| !leaks(&format!("in/{name}")))
            && leaks("in/deploy.pub")
    );
    assert!(can(ROOT, "ssh-keygen -yf in/deploy; age-keygen -y in/age.txt; cat in/.env"));
    assert!(!can(ROOT, "cat in/deploy"));
    let again = sxnctl("secret scan in --json").exits(0).says("0 new secrets").json();
    assert!(again.len() == 5 && again.iter().all(|found| found["labelled"] == true));
    must("mkdir in/release; cp in/.env in/release/.env; cp in/.env in/stray");
    sxnctl("secret scan in --apply").exits(0).says("1 new secret found");
    assert_eq!(why("in/release/.env").secret_of, ["found-settings"]);
    sxnctl("policy remove found-ssh-keys").exits(0);
    assert!(leaks("in/deploy"));
    must("sxnctl secret remove in/.env in/release/.env in/Maildir in/age.txt in/tls*");
    sxnctl("secret scan missing").exits(1).says("missing");
}
