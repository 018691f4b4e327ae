//! Signed policies.

use super::subject::*;
use crate::harness::prelude::*;
use crate::harness::sxnd::SIGNERS;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject: only_what_a_listed_key_has_signed_is_loaded]
}

fn only_what_a_listed_key_has_signed_is_loaded() {
    let text = |call| format!("scope.programs = ['{SUBJECT}']\ncalls.deny = ['{call}']\n");
    fs::write("rules.toml", text("mkdir")).unwrap();
    must(&format!(
        "for key in listed other; do ssh-keygen -q -t ed25519 -N '' -f $key; done
         sxnctl policy remove ballast
         echo \"admin $(cat listed.pub)\" > {SIGNERS}"
    ));
    sxnctl("policy load rules.toml").exits(2).says("no signature");
    sxnctl("policy sign rules.toml --key other").exits(0);
    sxnctl("policy load rules.toml").exits(2).says("not in allowed_signers");
    assert_eq!(run("libc:mkdir:first"), "ok");

    must("rm rules.toml.sig; ssh-keygen -Y sign -n sxn -f listed rules.toml");
    sxnctl("policy load rules.toml").exits(0);
    refused("libc:mkdir:harm", "EPERM", "number");

    // Whoever can write the directory cannot change the rules, now or at the next start.
    fs::write(format!("{}/rules.toml", sxnd::POLICIES), text("rmdir")).unwrap();
    sxnctl("policy reload").exits(2).says("changed since it was signed");
    sxnd::restart();
    sxnctl("status").exits(4).says("changed since it was signed");
    refused("libc:mkdir:harm", "EPERM", "number");

    must(
        "sxnctl policy sign rules.toml --key listed; sxnctl policy load rules.toml; sxnctl status",
    );
    must(&format!("echo \"admin $(cat other.pub)\" > {SIGNERS}"));
    sxnctl("status").exits(4).says("not in allowed_signers");
    assert!(!exists("harm"));
}
