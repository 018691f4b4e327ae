//! `policy sign` and `allowed_signers`, against OpenSSH.

use std::fs;
use std::path::Path;
use std::process::Command;

use jiff::Timestamp;
use sxn_policy::signers::Signers;

const POLICY: &str = "[races]\r\nswap = 'kill'\r\n";
const OPENSSH_VERIFIES: &str =
    "ssh-keygen -Y verify -n sxn -I admin -f signers -s p.toml.sig < p.toml";

fn sh(directory: &Path, script: &str) -> bool {
    let mut shell = Command::new("sh");
    shell.current_dir(directory).env("SXNCTL", env!("CARGO_BIN_EXE_sxnctl")).args(["-ec", script]);
    shell.output().unwrap().status.success()
}

fn sxn_verifies(directory: &Path, text: &str) -> bool {
    let read = |name| fs::read_to_string(directory.join(name)).unwrap();
    let signers = Signers::parse(&read("signers"));
    signers.verify(text, Some(&read("p.toml.sig")), Timestamp::now()).is_ok()
}

fn with_key(kind: &str) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("p.toml"), POLICY).unwrap();
    let script =
        format!("ssh-keygen -q -N '' -f key -t {kind}; echo admin $(cat key.pub) > signers");
    assert!(sh(directory.path(), &script));
    directory
}

#[test]
fn each_takes_the_others_signatures() {
    for directory in ["ed25519", "ecdsa -b 256", "ecdsa -b 384", "rsa -b 2048"].map(with_key) {
        let directory = directory.path();
        assert!(
            sh(directory, "$SXNCTL policy sign p.toml --key key")
                && sh(directory, OPENSSH_VERIFIES)
        );
        assert!(sh(directory, "rm p.toml.sig; ssh-keygen -Y sign -n sxn -f key p.toml"));
        assert!(sxn_verifies(directory, POLICY));
        assert!(sh(directory, "rm p.toml.sig; ssh-keygen -Y sign -n git -f key p.toml"));
        assert!(!sxn_verifies(directory, POLICY));
    }
}

#[test]
fn any_changed_byte_is_refused() {
    let directory = with_key("ed25519");
    assert!(sh(directory.path(), "$SXNCTL policy sign p.toml --key key"));
    for at in 0..POLICY.len() {
        assert!(!sxn_verifies(
            directory.path(),
            &format!("{}#{}", &POLICY[..at], &POLICY[at + 1..])
        ));
    }
    assert!(sxn_verifies(directory.path(), POLICY));
}

#[test]
fn options_mean_what_they_do_to_openssh() {
    let directory = with_key("ed25519");
    let directory = directory.path();
    assert!(sh(directory, "$SXNCTL policy sign p.toml --key key"));
    let key = fs::read_to_string(directory.join("key.pub")).unwrap();
    for (options, allowed) in [
        ("namespaces=\"git,sx?\"", true),
        ("namespaces=\"git\"", false),
        ("namespaces=\"*,!sxn\"", false),
        ("valid-after=\"20000101\",valid-before=\"299901010000Z\"", true),
        ("valid-before=\"20000101\"", false),
        ("valid-after=\"29990101\"", false),
        ("valid-before=\"29990101UTC\"", true),
        ("NAMESPACES=\"sxn\"", true),
        ("namespaces=sxn", false),
        ("namespaces=\"git\",namespaces=\"sxn\"", false),
        ("valid-before=\"20000101\",valid-before=\"29990101\"", false),
        ("valid-before=\"2999\"", false),
        ("no-such-option", false),
        ("cert-authority", false),
    ] {
        fs::write(directory.join("signers"), format!("# Keys.\n\nadmin {options} {key}")).unwrap();
        assert_eq!(
            (sh(directory, OPENSSH_VERIFIES), sxn_verifies(directory, POLICY)),
            (allowed, allowed),
            "{options}"
        );
    }
}

fn both_verify(directory: &Path) -> [bool; 2] {
    [sh(directory, OPENSSH_VERIFIES), sxn_verifies(directory, POLICY)]
}

#[test]
fn a_bad_line_does_not_shut_out_the_others() {
    let directory = with_key("ed25519");
    let directory = directory.path();
    assert!(sh(directory, "$SXNCTL policy sign p.toml --key key"));
    let good = fs::read_to_string(directory.join("signers")).unwrap();
    for bad in ["other ssh-ed25519 AAAA", "other bad-option ssh-rsa AAAA", "other"] {
        fs::write(directory.join("signers"), format!("{bad}\n{good}")).unwrap();
        assert_eq!(both_verify(directory), [true; 2], "{bad}");
    }
}

#[test]
fn certificates_mean_what_they_do_to_openssh() {
    let directory = with_key("ed25519");
    let directory = directory.path();
    assert!(sh(
        directory,
        "ssh-keygen -q -N '' -t ed25519 -f ca; ssh-keygen -q -N '' -t ed25519 -f other"
    ));
    for (line, certificate, allowed) in [
        ("admin cert-authority", "-s ca -n admin", true),
        ("ad*,root cert-authority", "-s ca -n guest,admin", true),
        ("admin cert-authority", "-s ca -n guest", false),
        ("admin cert-authority", "-s other -n admin", false),
        ("admin cert-authority", "-s ca -n admin -V 20000101:20010101", false),
        ("admin cert-authority", "-s ca -n admin -h", false),
        ("admin cert-authority,namespaces=\"git\"", "-s ca -n admin", false),
        ("admin", "-s ca -n admin", false),
    ] {
        let script = format!(
            "echo '{line}' $(cat ca.pub) > signers; ssh-keygen -q -I id {certificate} key.pub
             rm -f p.toml.sig; ssh-keygen -Y sign -n sxn -f key-cert.pub p.toml"
        );
        assert!(sh(directory, &script));
        assert_eq!(both_verify(directory), [allowed; 2], "{line}, {certificate}");
    }
}
