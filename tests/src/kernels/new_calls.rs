//! Call rules, sandboxes and transactions meet the calls that only the newest kernel has.

use std::os::fd::AsRawFd;
use std::process::Stdio;

use nix::libc::SYS_fcntl;

use crate::calls::subject::watch;
use crate::harness::prelude::*;
use crate::harness::sys;
use crate::harness::sys::Argument::{Number, Words};

pub fn trials() -> Vec<Trial> {
    trials![
        a_sandbox_refuses_them,
        file_setattr_conflicts_with_a_transaction,
        a_delegation_cannot_stall_a_commit,
        call_rules_hold_for_them,
    ]
}

/// Python, with `call` to make a call and print `ok` or its error.
fn python(calls: &str) -> String {
    format!(
        r#"/usr/bin/python3 -ISc 'import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
def call(*arguments):
    result = libc.syscall(*arguments)
    print("ok" if result >= 0 else errno.errorcode[ctypes.get_errno()], end=" ", flush=True)
{calls}'"#
    )
}

const FCHROOT: &str = r#"call(472, os.open("/", os.O_PATH), 0)"#;
/// Lists the namespaces.
const LISTNS: &str = "call(470, (ctypes.c_uint64 * 4)(32), (ctypes.c_uint64 * 8)(), 8, 0)";
/// Opens this process by its handle, which takes no capability.
const BY_HANDLE: &str = r#"handle, own = (ctypes.c_uint32 * 34)(128), os.pidfd_open(os.getpid())
libc.name_to_handle_at(own, b"", handle, (ctypes.c_int * 1)(), 0x1000)
call(304, own, handle, 0)"#;

fn a_sandbox_refuses_them() {
    // With no right to change its root, a process may still give it up.
    let script = python(&format!("libc.prctl(38, 1, 0, 0, 0)\n{LISTNS}\ncall(472, -10004, 0)"));
    assert_eq!(must_as(MALLORY, &script), "ok ok ");
    for engine in ["view", "delegate"] {
        let confined = format!(
            "sxnctl sandbox run --engine {engine} --exec /usr --read /etc --read . -- {script}"
        );
        assert_eq!(must_as(MALLORY, &confined), "ENOSYS EPERM ");
    }
}

fn file_setattr_conflicts_with_a_transaction() {
    must("sxnctl tx begin t; sxnctl tx exec t -- sh -c 'test -r etc/config; touch etc/new'");
    sys::file_setattr(c"etc/config").unwrap();
    sxnctl("tx commit t").exits(75).says(&full("etc/config"));
}

fn a_delegation_cannot_stall_a_commit() {
    const F_SETDELEG: i32 = 1040;
    let commit = || sxnctl("tx run -- touch home/new");
    let hold = |pause: &dyn Fn()| {
        let home = File::open("home")?;
        sys::call(SYS_fcntl, &[Number(home.as_raw_fd()), Number(F_SETDELEG), Words(&[0])]).unwrap();
        pause();
        Ok(())
    };
    assert!(race(MALLORY, hold, || _ = commit().exits(75).says("home is delegated to process")));
    let begin = || must("sxnctl tx begin t; sxnctl tx exec t -- touch home/new");
    begin();
    assert!(race(MALLORY, hold, || _ = sxnctl("tx prepare t").exits(75).says("is delegated")));
    assert!(!exists("home/new"));

    // After the promise, a new delegation waits for the commit.
    begin();
    sxnctl("tx prepare t").exits(0);
    let late = python(
        r#"home = os.open("home", os.O_RDONLY)
os.mkdir("tmp/asking")
call(72, home, 1040, (ctypes.c_uint64 * 1)())
print(os.path.exists("home/new"))"#,
    );
    let mut asker = command_as(MALLORY, "sh");
    let asker = asker.args(["-c", &late]).stdout(Stdio::piped()).spawn().unwrap();
    eventually("it asks", || exists("tmp/asking"));
    sxnctl("tx commit t").exits(0);
    assert_eq!(asker.wait_with_output().unwrap().stdout, b"ok True\n");
}

fn call_rules_hold_for_them() {
    let script = python(&[FCHROOT, BY_HANDLE, "call(500)", "print(1)"].join("\n"));
    assert_eq!(must(&script), "ok ok ENOSYS 1\n");
    let program = fs::canonicalize("/usr/bin/python3").unwrap();
    sxnd::load(
        "python",
        &format!("scope.programs = [{program:?}]\ncalls.deny = ['chroot', 304, 500]"),
    );
    let (output, events) = watch(|| shell(ROOT, &script));
    assert!(
        output.stdout.starts_with(b"EPERM EPERM ") && !output.stdout.ends_with(b"1\n"),
        "{output:?}"
    );
    let names: Vec<_> =
        events.iter().map(|event| event.call.as_ref().unwrap().name.as_str()).collect();
    assert_eq!(names, ["fchroot", "open_by_handle_at", "syscall_0x1f4"]);
}
