//! A blocking client of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;

use crate::methods::Method;
use crate::varlink::{INTERFACE, MethodCall, Refusal, Reply, frame};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("sxnd is not running: nothing listens at {0}")]
    NotRunning(PathBuf),
    #[error("sxnd does not answer")]
    NoAnswer,
    #[error("sxnd has stopped")]
    Stopped,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot talk to sxnd: {0}")]
    Io(io::Error),
    #[error("cannot understand sxnd's reply: {0}")]
    Malformed(#[from] serde_json::Error),
}

impl Error {
    /// Whether there is no daemon to work with.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::NotRunning(_) | Self::NoAnswer | Self::Stopped)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::NoAnswer,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Stopped,
            _ => Self::Io(error),
        }
    }
}

pub struct Client(BufReader<UnixStream>);

impl Client {
    /// `timeout` is how long to wait for each reply; `None` is for good.
    pub fn connect(run_dir: &Path, timeout: Option<Duration>) -> Result<Self, Error> {
        let path = run_dir.join(crate::SOCKET);
        let stream = UnixStream::connect(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotRunning(path),
            _ => error.into(),
        })?;
        stream.set_read_timeout(timeout)?;
        stream.set_write_timeout(timeout)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn daemon_pid(&self) -> Result<u32, Error> {
        let peer =
            rustix::net::sockopt::socket_peercred(self.0.get_ref()).map_err(io::Error::from)?;
        Ok(peer.pid.as_raw_pid() as u32)
    }

    pub fn call<M: Method>(&mut self, method: &M) -> Result<M::Reply, Error> {
        self.send(method, false)?;
        Ok(self.receive::<M>()?.0)
    }

    /// Calls a method that replies several times.
    pub fn stream<M: Method>(
        mut self,
        method: &M,
    ) -> Result<impl Iterator<Item = Result<M::Reply, Error>> + use<M>, Error> {
        self.send(method, true)?;
        let mut more = true;
        Ok(std::iter::from_fn(move || {
            let received = std::mem::take(&mut more).then(|| self.receive::<M>())?;
            Some(received.map(|(reply, continues)| {
                more = continues;
                reply
            }))
        }))
    }

    fn send<M: Method>(&mut self, method: &M, more: bool) -> Result<(), Error> {
        let parameters = json!(method);
        let method = format!("{INTERFACE}.{}", M::NAME);
        match self.0.get_mut().write_all(&frame(&MethodCall {
            method,
            parameters,
            more,
            oneway: false,
        })) {
            // A daemon that refuses a client says why before it hangs up.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            sent => Ok(sent?),
        }
    }

    fn receive<M: Method>(&mut self) -> Result<(M::Reply, bool), Error> {
        let mut bytes = Vec::new();
        self.0.read_until(0, &mut bytes)?;
        let reply: Reply = serde_json::from_slice(bytes.strip_suffix(&[0]).ok_or(Error::Stopped)?)?;
        let continues = reply.continues;
        Ok((serde_json::from_value(reply.into_result()?)?, continues))
    }
}
