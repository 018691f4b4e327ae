"""The web for the tests of `sxnctl run`: server.py DIRECTORY TOKEN MIRROR

Port 80 is HTTP and a proxy, 443 has DIRECTORY/site.pem and 8443 DIRECTORY/stranger.pem. Each
request is a line of JSON in DIRECTORY/log. The host private.test answers only to TOKEN.
"""

import base64
import gzip
import json
import os
import select
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

DIRECTORY, TOKEN, MIRROR = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
MEGABYTE = bytes(range(256)) * 4096


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def note(self, body: bytes) -> None:
        entry = {
            "method": self.command,
            "target": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "body": body[:65536].decode(errors="replace"),
            "length": len(body),
            "port": self.client_address[1],
        }
        with open(DIRECTORY / "log", "a") as log:
            log.write(json.dumps(entry) + "\n")

    def reply(self, status: int, body: bytes = b"", **headers: str) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self) -> bytes:
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def credential(self) -> str:
        scheme, _, value = self.headers.get("Authorization", "").rpartition(" ")
        return base64.b64decode(value).decode().partition(":")[2] if scheme == "Basic" else value

    def echo(self) -> None:
        body = f"{self.headers}{self.credential()}\n".encode()
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            return self.reply(200, gzip.compress(body), Content_Encoding="gzip")
        self.reply(200, body, X_Echo=self.credential())

    def websocket(self) -> None:
        """Sends the credential in one frame, and then repeats the bytes that come."""
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.end_headers()
        text = self.credential().encode()
        self.wfile.write(bytes([0x81, len(text)]) + text)
        self.wfile.write(self.rfile.readline())
        self.close_connection = True

    def download(self, megabytes: int) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(megabytes * len(MEGABYTE)))
        self.end_headers()
        for _ in range(megabytes):
            self.wfile.write(MEGABYTE)

    def git(self, path: str, query: str, body: bytes) -> None:
        variables = {
            "GIT_PROJECT_ROOT": str(DIRECTORY),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "user",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        run = subprocess.run(["git", "http-backend"], input=body, env=os.environ | variables, capture_output=True)
        head, _, answer = run.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.reply(int(headers.pop("Status", "200")[:3]), answer, **headers)

    def mirror(self, host: str, path: str) -> None:
        file = MIRROR / path.lstrip("/")
        if path == "/cargo/config.json":
            index = {"dl": f"https://{host}/cargo/dl/{{crate}}-{{version}}.crate"}
            return self.reply(200, json.dumps(index | {"auth-required": host == "private.test"}).encode())
        if file.is_dir():
            links = "".join(f'<a href="{one.name}">{one.name}</a>\n' for one in file.iterdir())
            return self.reply(200, links.encode(), Content_Type="text/html")
        if not file.exists():
            return self.reply(404)
        body = file.read_bytes()
        if body.startswith(b"{"):
            body = body.replace(b"registry.test", host.encode())
        self.reply(200, body)

    def do_CONNECT(self) -> None:
        self.note(b"")
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as server:
            self.send_response(200)
            self.end_headers()
            while True:
                ready = select.select([self.connection, server], [], [])[0][0]
                if not (data := ready.recv(65536)):
                    break
                (self.connection if ready is server else server).sendall(data)
        self.close_connection = True

    def do_GET(self) -> None:
        body = self.read_body()
        self.note(body)
        host = self.headers.get("Host", "")
        target = urlsplit(self.path)
        path = unquote(target.path)
        if host == "private.test" and self.credential() != TOKEN:
            self.reply(401, WWW_Authenticate='Basic realm="test"')
        elif path.endswith("/echo"):
            self.echo()
        elif path.endswith("/redirect"):
            self.reply(307, Location=target.query)
        elif path.endswith("/websocket"):
            self.websocket()
        elif path.endswith("/download"):
            self.download(int(target.query))
        elif ".git/" in path:
            self.git(path, target.query, body)
        elif path.startswith(("/cargo/", "/go/", "/npm/", "/pypi/")):
            self.mirror(host, path)
        else:
            self.reply(200, f"{host}\n".encode())

    do_HEAD = do_POST = do_PUT = do_GET


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def server_bind(self) -> None:
        """Without the lookup of this machine's name."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def handle_error(self, *_: object) -> None:
        """Clients that are refused go away in the middle of a handshake."""


for port, certificate in [(80, None), (443, "site.pem"), (8443, "stranger.pem")]:
    server = Server(("127.0.0.1", port), Handler)
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(DIRECTORY / certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever).start()
(DIRECTORY / "ready").touch()
threading.Event().wait()
