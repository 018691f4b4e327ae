//! Real programs give the same output inside as outside.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::{Signal, kill};

use super::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![once: make_and_gcc, git, python_with_threads, a_go_program];
    trials.extend(in_both_engines![nginx]);
    trials.extend(trials![once: slow_pip_installs_from_one_registry]);
    trials
}

/// Runs a script in an empty directory, outside and in each engine.
#[track_caller]
fn is_the_same(flags: &str, script: &str, shown: &str) {
    let script = |directory: &str| format!("mkdir {directory}; cd {directory}\n{script}");
    let expected = outside(&script("outside"));
    assert!(expected.contains(shown), "{expected}");
    for engine in [Engine("view"), Engine::DELEGATE] {
        assert_eq!(engine.must(flags, &script(engine.0)), expected, "{}", engine.0);
    }
}

/// Copies a shipped policy to the stage, and gives the flag for it.
fn example(text: &str) -> String {
    fs::write("../example.toml", text).unwrap();
    outside("mkdir .git");
    "--policy ../example.toml".into()
}

fn make_and_gcc() {
    let script = r#"echo 'int answer(void) { return 42; }' > a.c
        echo 'int answer(void), printf(const char *, ...); int main() { printf("%d;", answer()); }' > main.c
        echo 'main: main.o a.o' > Makefile; make -s -j4 CC=gcc; ./main; cksum main"#;
    is_the_same(
        &example(include_str!("../../../policies/examples/sandbox-build.toml")),
        script,
        "42;",
    );
}

fn git() {
    let script = "export GIT_AUTHOR_DATE='1000000000 +0000' GIT_COMMITTER_DATE='1000000000 +0000'
        git init -qb main; echo one > file; git add .; git -c user.name=a -c user.email=a@b commit -qm first
        echo two >> file; git status --short; git log --format=%H%s";
    is_the_same("--write .", script, " M file");
}

fn python_with_threads() {
    let script = r#"python3 -SI -c '
import os, threading, _socket as socket
def work(n):
    for turn in range(10):
        with open(f"{n}.new", "w") as file: file.write(str(n * turn))
        os.rename(f"{n}.new", str(n))
    one.sendmsg([b"x"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, os.open(str(n), 0).to_bytes(4, "little"))])
one, other = socket.socketpair()
for n in range(8): threading.Thread(target=work, args=[n]).start()
passed = [int.from_bytes(other.recvmsg(1, 24)[1][0][2], "little") for n in range(8)]
print(sum(int(os.read(file, 9)) for file in passed), sorted(os.listdir()), os.write(os.memfd_create("m"), b"x"))'"#;
    is_the_same("--write .", script, "252 ['0', '1'");
}

fn a_go_program() {
    is_the_same(
        "--write .",
        "age-keygen -o key 2>/dev/null; echo plain | age -e -i key -o sealed; age -d -i key sealed",
        "plain",
    );
}

fn nginx(engine: Engine) {
    outside("mkdir site state; echo page > site/index.html; echo key > key; ln -s ../key site/key");
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path state/{kind};"))
        .concat();
    let config = format!(
        "daemon off; worker_processes 2; pid state/pid; events {{}}
         http {{ access_log state/log; sendfile on; {temporary} server {{ listen 127.0.0.1:8080; root site; }} }}"
    );
    fs::write("nginx.conf", config).unwrap();
    let get = |path: &str| {
        let mut stream = TcpStream::connect("127.0.0.1:8080").ok()?;
        let mut reply = String::new();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut reply))
            .ok()?;
        Some(reply.split_once("\r\n\r\n")?.1.to_owned())
    };
    let serve = |command: &mut Command| {
        let mut server = command
            .args(["-p", &full("."), "-c", "nginx.conf", "-e", "state/errors"])
            .spawn()
            .unwrap();
        eventually("nginx answers", || get("/").is_some() || server.try_wait().unwrap().is_some());
        let pages = ["/", "/key"].map(|path| get(path).unwrap());
        kill(nix::unistd::Pid::from_raw(server.id() as i32), Signal::SIGTERM).unwrap();
        assert!(server.wait().unwrap().success());
        pages
    };
    assert_eq!(serve(&mut as_user("nginx")), ["page\n", "key\n"]);
    let policy = example(include_str!("../../../policies/examples/sandbox-web-server.toml"));
    let [page, key] = serve(&mut engine.command(&policy, &["nginx"]));
    assert!(page == "page\n" && key.contains("404"), "{page}{key}");
    assert!(!fs::read_to_string("state/errors").unwrap().contains("[alert]"));
}

fn slow_pip_installs_from_one_registry() {
    let policy = include_str!("../../../policies/examples/sandbox-pip.toml");
    let policy = example(&policy.replace("https://index.example", "tcp://registry.test:7600"));
    must(
        "echo 127.0.0.1 registry.test > ../hosts; mount --bind ../hosts /etc/hosts; mkdir ../registry; cp /usr/share/python-wheels/setuptools-* ../registry",
    );
    let mut registry = command("python3")
        .args(["-m", "http.server", "-b", "127.0.0.1", "-d", "../registry", "7600"])
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    eventually("the registry is up", || TcpStream::connect("127.0.0.1:7600").is_ok());
    let script = "python3 $(echo /usr/share/python-wheels/pip-*)/pip install -q --no-compile --no-index --no-cache-dir --disable-pip-version-check \
        --trusted-host registry.test --find-links http://registry.test:7600/ --target packages setuptools; ls packages";
    is_the_same(&policy, script, "setuptools");
    registry.kill().and_then(|()| registry.wait()).unwrap();
    must("umount /etc/hosts");
}
