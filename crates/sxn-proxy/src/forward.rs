//! Serves HTTP to the program, and makes each allowed request of the server.

use std::io;
use std::sync::Arc;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::server::conn::http1 as server;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use sxn_policy::sandbox::Endpoint;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::head::{Copying, Head};
use crate::scrub::{Scrubbed, Scrubber};
use crate::ticket::{Site, Ticket};
use crate::vault::Origin;
use crate::{Refusal, Shared, request, upstream};

/// These are about one connection, and so are not passed on.
const HOP_HEADERS: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "te",
    "upgrade",
    "http2-settings",
    "expect",
    "alt-svc",
];

type Reply = Response<Either<Scrubbed, Full<Bytes>>>;

/// The connection to the server.
struct Link {
    site: Site,
    sender: SendRequest<Incoming>,
    /// Set if it leads to a company's proxy, which takes whole URLs.
    proxy: Option<Intercept>,
}

pub struct Forwarder {
    shared: Arc<Shared>,
    ticket: Ticket,
    /// Set if the program speaks TLS.
    server_name: Option<Site>,
    head: Head,
    early: Mutex<Option<TcpStream>>,
    link: Mutex<Option<Link>>,
}

/// An answer of sxn's own, after which the connection ends.
fn complaint(status: StatusCode, message: &str) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(format!("sxn: {message}\n"))));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    reply
}

fn replace_hop_headers(headers: &mut HeaderMap, is_websocket: bool) {
    for name in HOP_HEADERS {
        headers.remove(name);
    }
    if is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// Whether a token in the reply would not be seen.
fn is_compressed(headers: &HeaderMap) -> bool {
    let has_other = |name, plain: &str| {
        let mut values = headers.get_all(name).into_iter();
        values.any(|value| {
            !value.is_empty() && !value.as_bytes().eq_ignore_ascii_case(plain.as_bytes())
        })
    };
    has_other(header::CONTENT_ENCODING, "identity")
        || has_other(header::TRANSFER_ENCODING, "chunked")
        || headers.contains_key(header::SEC_WEBSOCKET_EXTENSIONS)
}

async fn start_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<SendRequest<Incoming>> {
    let handshake =
        client::Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// A server's frames are not masked, so they are scrubbed as a body is.
async fn relay_websocket(
    program: OnUpgrade,
    server: OnUpgrade,
    mut scrubber: Scrubber,
) -> io::Result<()> {
    let (program, server) = tokio::try_join!(program, server).map_err(io::Error::other)?;
    let (mut from_program, mut to_program) = tokio::io::split(TokioIo::new(program));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let outward = async {
        tokio::io::copy(&mut from_program, &mut to_server).await?;
        to_server.shutdown().await
    };
    let inward = async {
        let mut piece = vec![0; 16 << 10];
        while let length @ 1.. = from_server.read(&mut piece).await? {
            to_program.write_all(&scrubber.feed(Bytes::copy_from_slice(&piece[..length]))).await?;
            to_program.flush().await?;
        }
        to_program.write_all(&scrubber.finish()).await?;
        to_program.shutdown().await
    };
    tokio::try_join!(outward, inward).map(drop)
}

impl Forwarder {
    pub fn new(
        shared: Arc<Shared>,
        ticket: Ticket,
        server_name: Option<Site>,
        early: Option<TcpStream>,
    ) -> Self {
        let early = Mutex::new(early);
        Self { shared, ticket, server_name, head: Head::default(), early, link: Mutex::default() }
    }

    fn refuse(&self, refusal: Refusal) -> Reply {
        let reply = match &refusal {
            Refusal::Malformed(cause) => complaint(StatusCode::BAD_REQUEST, cause),
            Refusal::NotAllowed(need) => {
                let message =
                    format!("the sandbox does not allow {}", Endpoint::Inet(*need.clone()));
                complaint(StatusCode::FORBIDDEN, &message)
            }
        };
        (self.shared.witness)(refusal, self.ticket.thread);
        reply
    }

    async fn connect(&self, origin: &Origin) -> io::Result<Link> {
        // A token goes to its own server, whichever address the program has asked for.
        let target = if self.shared.vault.has_secret_for(origin) {
            origin.site.clone()
        } else {
            self.ticket.target(&origin.site)
        };
        let is_named = matches!(&target, Site::Name(name) if self.ticket.names.contains(name));
        let early = self.early.lock().await.take();
        let upstream = &self.shared.upstream;
        let (stream, proxy) = match early {
            Some(early) if is_named || target == self.ticket.asked() => (early, None),
            _ if origin.is_tls => (upstream.tunnel(&target, origin.port).await?, None),
            _ => upstream.plain(&target, origin.port).await?,
        };
        let sender = if origin.is_tls {
            start_http(upstream::secure(&origin.site, stream).await?).await?
        } else {
            start_http(stream).await?
        };
        Ok(Link { site: origin.site.clone(), sender, proxy })
    }

    /// The last request's link, if it is still open and leads to the same site.
    async fn link_to(&self, origin: &Origin) -> io::Result<Link> {
        let last = self.link.lock().await.take();
        if let Some(mut link) = last
            && link.site == origin.site
            && link.sender.ready().await.is_ok()
        {
            return Ok(link);
        }
        self.connect(origin).await
    }

    fn check(&self, head: &mut Parts) -> Result<Origin, Refusal> {
        let is_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
        if is_chunked && self.head.has_length(head.method.as_str()) {
            return Err(Refusal::Malformed("a request gives its length in two ways"));
        }
        let vault = &self.shared.vault;
        let origin = request::judge(head, &self.ticket, self.server_name.as_ref(), vault)?;
        request::put_in_tokens(head, &origin, vault)?;
        let is_websocket = request::wants_websocket(head);
        replace_hop_headers(&mut head.headers, is_websocket);
        if vault.has_secret_for(&origin) {
            head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            // A token that comes compressed, or in pieces, would not be seen.
            for name in [header::SEC_WEBSOCKET_EXTENSIONS, header::RANGE, header::IF_RANGE] {
                head.headers.remove(name);
            }
        }
        Ok(origin)
    }

    fn pass_back(
        &self,
        mut reply: Response<Incoming>,
        origin: &Origin,
        program: Option<OnUpgrade>,
    ) -> Reply {
        let scrubber = self.shared.vault.scrubber(origin);
        if !scrubber.is_idle() && is_compressed(reply.headers()) {
            let message = "the server has compressed its reply, which may repeat a secret";
            return complaint(StatusCode::BAD_GATEWAY, message);
        }
        let is_upgraded = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgraded {
            let Some(program) = program else {
                return complaint(StatusCode::BAD_GATEWAY, "the server has changed its protocol");
            };
            let server = hyper::upgrade::on(&mut reply);
            tokio::spawn(relay_websocket(program, server, self.shared.vault.scrubber(origin)));
        }
        replace_hop_headers(reply.headers_mut(), is_upgraded);
        if !scrubber.is_idle() {
            reply.headers_mut().remove(header::ACCEPT_RANGES);
            reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
            for value in reply.headers_mut().values_mut() {
                let scrubbed = HeaderValue::from_bytes(&scrubber.whole(value.as_bytes()));
                *value = scrubbed.unwrap_or(HeaderValue::from_static(""));
            }
        }
        reply.map(|body| Either::Left(Scrubbed::new(body, scrubber)))
    }

    /// An error ends the program's connection, as the server has ended its own.
    async fn forward(&self, request: Request<Incoming>) -> io::Result<Reply> {
        let (mut head, body) = request.into_parts();
        let origin = match self.check(&mut head) {
            Ok(origin) => origin,
            Err(refusal) => return Ok(self.refuse(refusal)),
        };
        let upgrade =
            head.extensions.remove::<OnUpgrade>().filter(|_| request::wants_websocket(&head));
        let mut link = match self.link_to(&origin).await {
            Ok(link) => link,
            Err(error) => {
                let message = format!("cannot reach {}: {error}", origin.site.in_url());
                return Ok(complaint(StatusCode::BAD_GATEWAY, &message));
            }
        };
        let mut target = head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned();
        if let Some(proxy) = &link.proxy {
            target = format!("http://{}:{}{target}", origin.site.in_url(), origin.port);
            if let Some(credentials) = proxy.basic_auth() {
                head.headers.insert(header::PROXY_AUTHORIZATION, credentials.clone());
            }
        }
        head.uri = target.parse().map_err(io::Error::other)?;
        let reply = link.sender.send_request(Request::from_parts(head, body)).await;
        let reply = reply.map_err(io::Error::other)?;
        *self.link.lock().await = Some(link);
        self.head.clear();
        Ok(self.pass_back(reply, &origin, upgrade))
    }

    pub async fn serve(
        self,
        program: impl AsyncRead + AsyncWrite + Send + 'static,
    ) -> io::Result<()> {
        let (reader, writer) = tokio::io::split(program);
        let program = tokio::io::join(Copying { reader, head: self.head.clone() }, writer);
        let service = hyper::service::service_fn(|request| self.forward(request));
        let mut builder = server::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false).half_close(true);
        let served = builder.serve_connection(TokioIo::new(program), service).with_upgrades().await;
        if served.as_ref().is_err_and(hyper::Error::is_parse) {
            (self.shared.witness)(Refusal::Malformed("it is not HTTP/1"), self.ticket.thread);
        }
        served.map_err(io::Error::other)
    }
}
