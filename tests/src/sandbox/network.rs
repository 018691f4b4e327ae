//! The rules about addresses, against listeners of the test's own.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};

use super::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = in_both_engines![
        outgoing_rules_hold,
        incoming_rules_hold,
        only_accepted_peers_get_in,
        a_host_name_allows_its_addresses,
    ];
    trials.extend(trials![once: ostias_rules_hold, an_address_shows_no_path_in_a_view]);
    trials
}

fn unix_listener(path: &str) -> UnixListener {
    let listener = UnixListener::bind(path).unwrap();
    must(&format!("chmod 666 {path}"));
    listener
}

fn outgoing_rules_hold(engine: Engine) {
    let _tcp = ["[::]:7100", "[::]:7101", "[::]:7102"].map(|at| TcpListener::bind(at).unwrap());
    let udp =
        ["127.0.0.1:7100", "127.0.0.1:7101", "[::1]:7100"].map(|at| UdpSocket::bind(at).unwrap());
    let _named = ["ok.sock", "no.sock"].map(unix_listener);
    let _abstract = ["ok", "no"].map(|name| {
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap()
    });
    let script = steps(&[
        ("in_mask", "nc -z 127.0.1.9 7101"),
        ("off_mask", "nc -z 127.0.2.9 7101"),
        ("off_port", "nc -z 127.0.1.9 7102"),
        ("mapped", "nc -z ::ffff:127.0.1.9 7100"),
        ("six", "nc -z ::1 7102"),
        ("six_off_port", "nc -z ::1 7100"),
        ("unix", "nc -zU ok.sock"),
        ("other_unix", "nc -zU no.sock"),
        ("abstract", "nc -zU @ok"),
        ("other_abstract", "nc -zU @no"),
        (
            "udp",
            "bash -c 'echo > /dev/udp/127.0.0.1/7100; echo > /dev/udp/::1/7100; echo > /dev/udp/127.0.0.1/7101; :'",
        ),
    ]);
    let arrived = || {
        udp.each_ref()
            .map(|socket| socket.set_nonblocking(true).and_then(|()| socket.recv(&mut [0])).is_ok())
    };
    assert_eq!(outside(&script).split_whitespace().count(), 11);
    assert_eq!(arrived(), [true; 3]);
    let rules = "tcp://127.0.1.0/24:7100-7101 tcp://[::1]:7102 udp://127.0.0.1:7100 udp://[::1]:7100 unix://./ok.sock unix://@ok";
    let flags = format!("--write . --connect {}", rules.replace(' ', " --connect "));
    assert_eq!(engine.must(&flags, &script), "in_mask mapped six unix abstract udp ");
    assert_eq!(arrived(), [true, false, true]);
}

fn an_address_shows_no_path_in_a_view() {
    outside("mkdir directory; echo > directory/file");
    let script = "for path in directory/file directory/file/x directory/file/../x none; do nc -zU $path 2>&1 | sed 's/.*: //'; done | uniq";
    assert!(outside(script).lines().count() > 1);
    assert_eq!(Engine("view").must("", script), "No such file or directory\n");
}

fn incoming_rules_hold(engine: Engine) {
    // Each server says the first thing that it is told, and ends.
    let script = "for at in '127.0.0.1 7201' '0.0.0.0 7200' '-u 127.0.0.1 7201' '-U no.sock'; do ! nc -l $at || exit 1; done 2>&1 | grep -c denied
        nc -l 127.0.0.1 7200; nc -l :: 7202; nc -W1 -ul 127.0.0.1 7200; nc -lU $PWD/run/ok.sock";
    outside("mkdir run");
    let flags = "--write . --listen tcp://127.0.0.1:7200 --listen tcp://[::]:7202 --listen udp://127.0.0.1:7200 --listen unix://./run --connect udp://127.0.0.1:*";
    let server = engine
        .command(flags, &["sh", "-ec", script])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let tell =
        |at: &str| TcpStream::connect(at).and_then(|mut stream| write!(stream, "{at} ")).is_ok();
    eventually("it listens", || tell("127.0.0.1:7200"));
    eventually("it listens at [::]", || {
        assert!(!tell("127.0.0.1:7202"), "an IPv6 rule has let IPv4 in");
        tell("[::1]:7202")
    });
    eventually("it takes a datagram, and goes on", || {
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"udp ", "127.0.0.1:7200").unwrap();
        UnixStream::connect("run/ok.sock").and_then(|mut stream| write!(stream, "unix")).is_ok()
    });
    assert_eq!(
        Run::from(server.wait_with_output().unwrap()).exits(0).out,
        "4\n127.0.0.1:7200 [::1]:7202 udp unix"
    );
}

fn only_accepted_peers_get_in(engine: Engine) {
    let flags = "--listen tcp://127.0.0.1:7300 --accept 127.0.0.8/29 --refusals always";
    let mut server = engine.command(flags, &["nc", "-l", "127.0.0.1", "7300"]);
    let server = server.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually("a stranger is turned away", || {
        TcpStream::connect("127.0.0.1:7300")
            .is_ok_and(|mut stream| matches!(stream.read(&mut [0]), Ok(0)))
    });
    must("echo friend | nc -N -s 127.0.0.9 127.0.0.1 7300");
    let run =
        Run::from(server.wait_with_output().unwrap()).exits(0).says("accept = [\"127.0.0.1\"]");
    assert_eq!(run.out, "friend\n");
}

/// Gives 127.0.3.N for a name whose first label has N letters, and logs the questions.
fn name_server(socket: &UdpSocket) -> io::Result<()> {
    let mut query = [0; 512];
    let mut log = File::create("../questions")?;
    loop {
        let (_, from) = socket.recv_from(&mut query)?;
        let end = 12 + query[12..].iter().position(|byte| *byte == 0).unwrap() + 5;
        let mut answer = query[..end].to_vec();
        let is_four = query[end - 3] == 1;
        log.write_all(&query[12..end])?;
        answer[2..12].copy_from_slice(&[0x81, 0x80, 0, 1, 0, is_four.into(), 0, 0, 0, 0]);
        answer.extend(
            [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 127, 0, 3, query[12]]
                .iter()
                .filter(|_| is_four),
        );
        socket.send_to(&answer, from)?;
    }
}

fn a_host_name_allows_its_addresses(engine: Engine) {
    let _listener = TcpListener::bind("0.0.0.0:7400").unwrap();
    let socket = UdpSocket::bind("127.0.0.53:53").unwrap();
    must(
        "umount -q /etc/resolv.conf || true; rm -f /etc/resolv.conf; echo nameserver 127.0.0.53 > /etc/resolv.conf",
    );
    let server = spawn(ROOT, || name_server(&socket));
    let script = steps(&[
        ("before", "nc -z 127.0.3.8 7400"),
        ("name", "nc -z packages.test 7400"),
        ("wildcard", "nc -z cdn.files.test 7400"),
        ("other", "nc -z stolen.test 7400"),
        ("address", "nc -z 127.0.3.6 7400"),
    ]);
    let flags =
        "--connect tcp://packages.test:7400 --connect tcp://*.files.test:7400 --refusals always";
    let run = engine.sh(flags, &script).exits(0).says("tcp://stolen.test:*");
    let questions = fs::read("../questions").unwrap().escape_ascii().to_string();
    assert_eq!(outside(&script), "before name wildcard other address ");
    kill(server.0, Signal::SIGKILL).unwrap();
    server.status();
    assert_eq!(run.out, "name wildcard ");
    assert!(questions.contains("packages") && !questions.contains("stolen"), "{questions}");
}

fn ostias_rules_hold() {
    let _listeners = ["127.0.0.1:7500", "198.51.100.1:80", "198.51.100.1:81"].map(|at| {
        must("ip address replace 198.51.100.1/32 dev lo");
        TcpListener::bind(at).unwrap()
    });
    outside("mkdir -p var/deep; echo | tee foo bar var/deep/file");
    let home = full("var").replace("/var", "");
    let start = format!(
        "starting_dir {home}\npath-allow read exec /usr/*\npath-allow read /etc/* {home}/foo {home}/var/*\n"
    );
    let script = steps(&[
        ("foo", "cat foo"),
        ("bar", "cat bar"),
        ("deep", "cat var/deep/file"),
        ("write", "echo >> foo"),
        ("80", "nc -z 198.51.100.1 80"),
        ("81", "nc -z 198.51.100.1 81"),
        ("local", "nc -z 127.0.0.1 7500"),
        ("bind", "nc -lU $PWD/var/s & until nc -zU var/s; do kill -0 $! || exit 1; done"),
    ]);
    for engine in ["view", "delegate"] {
        for (rules, expected) in [
            ("net-allow outgoing tcp 198.51.100.1 80".to_owned(), "foo deep 80 "),
            (
                format!(
                    "net-allow outgoing tcp MYHOST_ADDR 0/0\nnet-allow incoming unix-domain {home}/var/*\nnet-allow outgoing unix-domain {home}/var/*"
                ),
                "foo deep 80 81 local bind ",
            ),
        ] {
            fs::write("../policy", format!("{start}{rules}")).unwrap();
            let run = finish(&mut sandbox(
                &format!("run --engine {engine} --policy ../policy -- sh -c"),
                &[&script],
            ));
            assert_eq!(run.exits(0).out, expected, "{engine}");
            _ = fs::remove_file("var/s");
        }
    }
    must("ip address delete 198.51.100.1/32 dev lo");
}
