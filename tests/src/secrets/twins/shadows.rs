//! What a twin reads: `secret shadow`, and a policy's own scrubbers.

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![with_twins: the_command_prints_the_shadow, a_policy_names_a_scrubber]
}

fn prints(path: &str, shadow: &str) -> bool {
    fs::write("wanted", shadow).unwrap();
    can(ROOT, &format!("sxnctl secret shadow {path} > shadow; cmp shadow wanted"))
}

fn the_command_prints_the_shadow() {
    settings();
    file("vault/broken.json", "{\"a\": 1", ROOT, 0o644);
    assert!(can(ROOT, "cp vault/app.env copy.env"));
    assert!(prints("vault/app.env", SCRUBBED) && !prints("vault/app.env", SETTINGS));
    assert!(prints("vault/broken.json", "xxxxxxx"));
    assert!(prints("copy.env", &"x".repeat(SETTINGS.len())), "its very form derives from a secret");
    assert_eq!(arrives(ROOT, "sxnctl secret shadow vault/app.env | SEND"), SCRUBBED.as_bytes());
    sxnctl("secret shadow vault").exits(1).says("it is not a file");
}

fn a_policy_names_a_scrubber() {
    let scrubbed_by = |script: &str| {
        keep_with_twins(&format!(
            "on_leak = 'scrub'\nscrubbers = [{{ paths = ['**/key'], command = ['/bin/sh', '-c', '{script}'] }}]"
        ));
        String::from_utf8(arrives(ROOT, "SEND < vault/key")).unwrap()
    };
    assert_eq!(scrubbed_by("tr a-z -"), "--- ------\n");
    assert!(prints("vault/key", "--- ------\n"));
    assert_eq!(scrubbed_by("echo $(id -u)$(id -G)"), "6553365533\n");
    // A kernel with that driver built in gives every namespace a sit0.
    assert_eq!(scrubbed_by("printf %-11s $(ip -br link | cut -c-4 | grep -v sit0)"), "lo         ");
    for failure in ["cat; exit 1", "head -c 5", "yes"] {
        assert_eq!(scrubbed_by(failure), "x".repeat(SECRET.len()), "{failure}");
    }
}
