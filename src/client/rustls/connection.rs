//! One HTTP/1 or HTTP/2 connection, from its handshake on.

use std::{future::poll_fn, time::Duration};

use http::{HeaderValue, Method, Request, Response, Uri, Version, header::HOST, uri::Authority};
use http_body::Body;
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::{
    client::legacy::connect::Connection as _,
    rt::{TokioExecutor, TokioTimer},
};

use super::connector::Stream;
use crate::{
    BoxError, Error, ErrorKind,
    client::{heads::MAX_HEADER_LINES, opener::Opened, reply::ConnectReply, stream::Payer},
    util::host::default_port,
};

/// curl and Chrome accept about 300 KB. The rest is room for HTTP/2, which counts 32 extra bytes
/// per line.
const MAX_HEAD_SIZE: u32 = 400 << 10;
/// An HTTP/2 connection with open requests is pinged after this much silence...
const PING_AFTER: Duration = Duration::from_secs(5);
/// ...and closed if it stays silent for this long. A slow exit answers within a few seconds.
const PING_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Connection<B> {
    sender: Sender<B>,
    pub(super) payer: Payer,
    reply: Option<ConnectReply>,
    /// Whether the gateway forwards each request, rather than tunnelling.
    forwards: bool,
}

enum Sender<B> {
    Http1(http1::SendRequest<B>),
    Http2(http2::SendRequest<B>),
}

/// Why a request got no response.
pub(super) struct Failure<B> {
    pub(super) error: Error,
    /// The request, if the connection had closed before any of it was written.
    pub(super) unsent: Option<Box<Request<B>>>,
}

impl<B> Connection<B> {
    pub(super) fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    pub(super) fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    /// Whether it can take a request now. An HTTP/1 connection cannot while a body is being read.
    pub(super) fn is_ready(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender) => sender.is_ready(),
        }
    }

    /// Returns another handle to it, if it can carry several requests at once.
    pub(super) fn share(&self) -> Option<Self> {
        let Sender::Http2(sender) = &self.sender else {
            return None;
        };
        Some(Self {
            sender: Sender::Http2(sender.clone()),
            payer: self.payer.clone(),
            reply: self.reply.clone(),
            forwards: self.forwards,
        })
    }
}

impl<B> Connection<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    /// Starts the protocol that TLS has negotiated, on a task of its own. `on_progress` is called
    /// whenever an HTTP/1 connection may have become ready.
    pub(super) async fn handshake(
        mut stream: Stream,
        on_progress: impl Fn() + Send + 'static,
    ) -> hyper::Result<Self> {
        let link = stream.link();
        let payer = link.payer.clone();
        let reply = link.reply.clone();
        let forwards = link.forwards;
        let sender = if stream.connected().is_negotiated_h2() {
            Sender::Http2(start_http2(stream).await?)
        } else {
            Sender::Http1(start_http1(stream, on_progress).await?)
        };
        Ok(Self {
            sender,
            payer,
            reply,
            forwards,
        })
    }

    /// Sends a request whose URI is absolute.
    pub(super) async fn send(
        &mut self,
        mut request: Request<B>,
    ) -> Result<Response<Incoming>, Failure<B>> {
        let result = match &mut self.sender {
            Sender::Http1(sender) => {
                let target = address_in_http1(&mut request, self.forwards)?;
                let result = sender.try_send_request(request).await;
                result.map_err(|error| Failure::from(error).with_target(target))
            }
            Sender::Http2(sender) => (sender.try_send_request(request).await).map_err(Into::into),
        };
        let mut response = result?;
        if let Some(reply) = &self.reply {
            response.extensions_mut().insert(reply.clone());
        }
        Ok(response)
    }
}

/// As browsers do, the connection skips malformed header lines, and joins folded ones.
async fn start_http1<B>(
    stream: Stream,
    on_progress: impl Fn() + Send + 'static,
) -> hyper::Result<http1::SendRequest<B>>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let (sender, driver) = http1::Builder::new()
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_HEADER_LINES)
        .max_buf_size(MAX_HEAD_SIZE as usize)
        .handshake(stream)
        .await?;
    let mut driver = Box::pin(driver.with_upgrades());
    tokio::spawn(poll_fn(move |cx| {
        let polled = driver.as_mut().poll(cx);
        on_progress();
        polled
    }));
    // A new connection takes its first request before it is ready.
    Ok(sender)
}

async fn start_http2<B>(stream: Stream) -> hyper::Result<http2::SendRequest<B>>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let (sender, driver) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_header_list_size(MAX_HEAD_SIZE)
        .handshake(stream)
        .await?;
    tokio::spawn(driver);
    Ok(sender)
}

/// Adds `Host`, and gives the URI its form for the request line. Returns the URI that it had.
fn address_in_http1<B>(request: &mut Request<B>, forwards: bool) -> Result<Uri, Error> {
    if request.version() == Version::HTTP_2 {
        return Err(bad_request(
            "it asks for HTTP/2, but the site speaks HTTP/1",
        ));
    }
    let uri = request.uri();
    let line = if request.method() == Method::CONNECT {
        uri.authority().cloned().map(Uri::from)
    } else if forwards {
        Some(uri.clone())
    } else {
        // An empty path reads as "/" here, but would be written as nothing. The default is "/".
        let path = uri.path_and_query().filter(|path| path.as_str() != "/");
        path.cloned().map(Uri::from)
    };
    let target = std::mem::replace(request.uri_mut(), line.unwrap_or_default());
    let host = request.headers_mut().try_entry(HOST).map_err(bad_request)?;
    if let http::header::Entry::Vacant(entry) = host {
        entry.try_insert(host_of(&target)?).map_err(bad_request)?;
    }
    Ok(target)
}

fn host_of(uri: &Uri) -> Result<HeaderValue, Error> {
    let authority = uri.authority().map_or("", Authority::as_str);
    if memchr::memchr2(b':', b'@', authority.as_bytes()).is_none() {
        return authority.try_into().map_err(bad_request);
    }
    let name = uri.host().unwrap_or_default();
    let value = match uri.port_u16() {
        Some(port) if port != default_port(uri) => format!("{name}:{port}").try_into(),
        _ => name.try_into(),
    };
    value.map_err(bad_request)
}

pub(super) fn bad_request(why: impl std::fmt::Display) -> Error {
    Error::local(ErrorKind::Terminal, format!("bad request: {why}"))
}

impl<B> Failure<B> {
    fn with_target(mut self, target: Uri) -> Self {
        if let Some(request) = &mut self.unsent {
            *request.uri_mut() = target;
        }
        self
    }
}

impl<B> From<Error> for Failure<B> {
    fn from(error: Error) -> Self {
        Self {
            error,
            unsent: None,
        }
    }
}

impl<B> From<TrySendError<Request<B>>> for Failure<B> {
    fn from(mut error: TrySendError<Request<B>>) -> Self {
        Self {
            unsent: error.take_message().map(Box::new),
            error: Error::new(error.into_error()),
        }
    }
}
