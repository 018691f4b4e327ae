//! `policy sign` and `allowed_signers`, against OpenSSH.

use std::fs;
use std::path::Path;
use std::process::Command;

use jiff::Timestamp;
use sxn_policy::signers::Signers;

const POLICY: &str = "[races]\r\nswap = 'kill'\r\n";
const OPENSSH_VERIFIES: &str =
    "ssh-keygen -Y verify -n sxn -I admin -f signers -s p.toml.sig < p.toml";

fn sh(folder: &Path, script: &str) -> bool {
    let mut shell = Command::new("sh");
    shell.current_dir(folder).env("SXNCTL", env!("CARGO_BIN_EXE_sxnctl")).args(["-ec", script]);
    shell.output().unwrap().status.success()
}

fn sxn_verifies(folder: &Path, text: &str) -> bool {
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    let signers = Signers::parse(&read("signers")).unwrap();
    signers.verify(text, Some(&read("p.toml.sig")), Timestamp::now()).is_ok()
}

fn with_key(kind: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("p.toml"), POLICY).unwrap();
    let script =
        format!("ssh-keygen -q -N '' -f key -t {kind}; echo admin $(cat key.pub) > signers");
    assert!(sh(folder.path(), &script));
    folder
}

#[test]
fn each_takes_the_others_signatures() {
    for folder in ["ed25519", "ecdsa -b 256", "ecdsa -b 384", "rsa -b 2048"].map(with_key) {
        let folder = folder.path();
        assert!(sh(folder, "$SXNCTL policy sign p.toml --key key") && sh(folder, OPENSSH_VERIFIES));
        assert!(sh(folder, "rm p.toml.sig; ssh-keygen -Y sign -n sxn -f key p.toml"));
        assert!(sxn_verifies(folder, POLICY));
        assert!(sh(folder, "rm p.toml.sig; ssh-keygen -Y sign -n git -f key p.toml"));
        assert!(!sxn_verifies(folder, POLICY));
    }
}

#[test]
fn any_changed_byte_is_refused() {
    let folder = with_key("ed25519");
    assert!(sh(folder.path(), "$SXNCTL policy sign p.toml --key key"));
    for at in 0..POLICY.len() {
        assert!(!sxn_verifies(folder.path(), &format!("{}#{}", &POLICY[..at], &POLICY[at + 1..])));
    }
    assert!(sxn_verifies(folder.path(), POLICY));
}

#[test]
fn options_mean_what_they_do_to_openssh() {
    let folder = with_key("ed25519");
    let folder = folder.path();
    assert!(sh(folder, "$SXNCTL policy sign p.toml --key key"));
    let key = fs::read_to_string(folder.join("key.pub")).unwrap();
    for (options, allowed) in [
        ("namespaces=\"git,sx?\"", true),
        ("namespaces=\"git\"", false),
        ("namespaces=\"*,!sxn\"", false),
        ("valid-after=\"20000101\",valid-before=\"299901010000Z\"", true),
        ("valid-before=\"20000101\"", false),
        ("valid-after=\"29990101\"", false),
    ] {
        fs::write(folder.join("signers"), format!("# Keys.\n\nadmin {options} {key}")).unwrap();
        assert_eq!(
            (sh(folder, OPENSSH_VERIFIES), sxn_verifies(folder, POLICY)),
            (allowed, allowed),
            "{options}"
        );
    }
}
