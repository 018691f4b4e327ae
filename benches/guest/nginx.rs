//! nginx with one worker, and one connection to it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};

use crate::machine::sh;

pub const PAGE_BYTES: usize = 4096;
const CONFIGURATION: &str = "
    user www-data; worker_processes 1; pid /run/nginx.pid; error_log /run/nginx.log;
    events {}
    http { access_log /srv/bench/access.log; sendfile on; keepalive_requests 1000000;
           server { listen 127.0.0.1:8080; root /srv/bench; location /private { root /srv; } } }";

pub struct Server {
    stream: TcpStream,
    reply: [u8; 2 * PAGE_BYTES],
}

impl Server {
    pub fn start() -> Result<Self> {
        fs::write("/srv/bench/page", [b'x'; PAGE_BYTES])?;
        fs::write("/srv/bench/nginx.conf", CONFIGURATION)?;
        sh("nginx -c /srv/bench/nginx.conf")?;
        Self::connect()
    }

    /// To one that is running.
    pub fn connect() -> Result<Self> {
        Ok(Self { stream: TcpStream::connect("127.0.0.1:8080")?, reply: [0; 2 * PAGE_BYTES] })
    }

    pub fn get_page(&mut self) -> Result<()> {
        self.get(b"GET /page HTTP/1.1\r\nHost: localhost\r\n\r\n", b'x')
    }

    /// The answer must be a page of `filler`.
    pub fn get(&mut self, request: &[u8], filler: u8) -> Result<()> {
        self.stream.write_all(request)?;
        let reply = &mut self.reply;
        let mut length = 0;
        while length <= PAGE_BYTES || !reply[..length - PAGE_BYTES].ends_with(b"\r\n\r\n") {
            let read = self.stream.read(&mut reply[length..])?;
            ensure!(
                read != 0 && reply.starts_with(b"HTTP/1.1 200"),
                "nginx does not serve the page"
            );
            length += read;
        }
        ensure!(reply[length - 1] == filler, "nginx serves another page");
        Ok(())
    }

    pub fn stop(self) -> Result<()> {
        sh(
            "nginx -c /srv/bench/nginx.conf -s stop 2> /dev/null; while [ -e /run/nginx.pid ]; do sleep 0.1; done",
        )
    }
}
