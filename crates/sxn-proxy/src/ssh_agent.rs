//! Lends the user's ssh-agent to a sandbox, for signatures only.
//!
//! The agent's protocol can also remove keys, lock the agent, and make it load a library.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;

const FAILURE: u8 = 5;
const REQUEST_IDENTITIES: u8 = 11;
const SIGN_REQUEST: u8 = 13;
/// The extension by which ssh tells the agent whom it talks to, after its type and length.
const SESSION_BIND: &[u8] = b"\x1b\0\0\0\x18session-bind@openssh.com";
/// As many as OpenSSH's agent takes.
const MESSAGE_BYTES: u32 = 256 << 10;

fn receive(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    if length > MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length as usize];
    stream.read_exact(&mut message)?;
    Ok(message)
}

fn send(stream: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u32).to_be_bytes(), message].concat())
}

fn is_allowed(message: &[u8]) -> bool {
    matches!(message, [REQUEST_IDENTITIES | SIGN_REQUEST, ..]) || message.starts_with(SESSION_BIND)
}

/// Ends with an error when either side has gone.
fn relay(mut program: UnixStream, agent: &Path) -> io::Result<()> {
    let mut agent = UnixStream::connect(agent)?;
    loop {
        let request = receive(&mut program)?;
        if is_allowed(&request) {
            send(&mut agent, &request)?;
            send(&mut program, &receive(&mut agent)?)?;
        } else {
            send(&mut program, &[FAILURE])?;
        }
    }
}

/// Serves in threads of its own, until the process ends.
pub fn start(listener: UnixListener, agent: PathBuf) -> io::Result<()> {
    thread::Builder::new().spawn(move || {
        for program in listener.incoming().map_while(Result::ok) {
            let agent = agent.clone();
            // Without a thread the connection closes, which tells the program.
            _ = thread::Builder::new().spawn(move || relay(program, &agent));
        }
    })?;
    Ok(())
}
