//! The commands that need neither root nor a daemon.

use std::fs;
use std::process::Command;

use serde_json::Value;

/// Runs in a directory with `good.toml` and `bad.toml`. Gives the exit code and all output.
fn sxnctl(arguments: &str) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("good.toml"), "[scope]\nusers = ['no-such-user']\n[races]")
        .unwrap();
    fs::write(directory.path().join("bad.toml"), "[races]\nswp = 'deny'").unwrap();
    let secrets =
        "[secrets]\npaths = ['/srv']\nnotify = ['/no/mail']\ntrusted_programs = ['/no/ssh']";
    fs::write(directory.path().join("keep.toml"), secrets).unwrap();
    fs::write(directory.path().join("web.conf"), "[races]").unwrap();
    fs::write(directory.path().join("sxnd.toml"), "[events]\nargv = true").unwrap();
    fs::write(directory.path().join("ostia"), "path-allow read /usr/*").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_sxnctl"));
    let output = command
        .current_dir(&directory)
        .env("SXN_RUN_DIR", ".")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn exit_codes_and_messages() {
    for (arguments, code, text) in [
        ("policy check good.toml", 0, "there is no user \"no-such-user\""),
        ("policy check good.toml --name web", 0, "valid, as policy web"),
        ("policy check good.toml --name ../web", 2, "cannot be a policy's name"),
        ("policy check good.toml bad.toml", 2, "bad.toml:2:1: unknown key `swp`"),
        ("policy check keep.toml", 0, "there is no program /no/mail"),
        ("policy check keep.toml", 0, "there is no program /no/ssh"),
        ("policy check ostia", 2, "Ostia's language"),
        ("policy check sxnd.toml", 0, "valid, and sets enforce mode"),
        ("policy load sxnd.toml", 2, "the daemon's configuration"),
        ("config check sxnd.toml", 0, "valid, and sets enforce mode"),
        ("config check sxnd.toml --json", 0, r#""valid":true"#),
        ("config check bad.toml", 2, "bad.toml:1:2: unknown key `races`"),
        ("config check good.toml", 2, "this is a policy"),
        ("config check missing.toml", 2, "cannot open the file"),
        ("policy check web.conf", 0, "does not end in .toml"),
        ("policy check missing.toml", 2, "cannot open the file"),
        ("policy check /dev/zero", 2, "larger than the limit"),
        ("policy load bad.toml", 2, "did you mean `swap`?"),
        ("policy load good.toml", 3, "sxnd is not running"),
        ("tail", 3, "sxnd is not running"),
        ("tail --since whenever", 2, "give a time ago"),
        ("tail --rule symlnk", 2, "symlink"),
        ("mode audit --for 5", 2, "a number and a unit"),
    ] {
        let (found, output) = sxnctl(arguments);
        assert!(found == code && output.contains(text), "{arguments}: {found}, {output}");
    }
}

#[test]
fn json_output() {
    let checked: Value = serde_json::from_str(&sxnctl("policy check bad.toml --json").1).unwrap();
    assert!(checked["valid"] == false && checked["error"]["line"] == 2);
    let schema: Value = serde_json::from_str(&sxnctl("policy schema").1).unwrap();
    assert!(schema["properties"]["races"]["properties"]["swap"].is_object());
}
