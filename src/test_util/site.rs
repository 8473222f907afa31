//! A site, the requests that it sees, and what it answers.

use std::{
    collections::VecDeque,
    io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version,
    header::{CONTENT_LENGTH, HOST},
};
use http_body::{Body, Frame};
use tokio::time::{Instant, Sleep, sleep};

use crate::util::time;

/// One request, as a site saw it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Hit {
    /// When it arrived, on tokio's clock.
    pub at: Instant,
    /// How many requests came before it, to any host.
    pub number: usize,
    /// How many other requests were open when it arrived.
    pub others_open: usize,
    /// Its method.
    pub method: Method,
    /// Its HTTP version.
    pub version: Version,
    /// The host of its URL, or else its `Host` header.
    pub host: String,
    /// Its path and query.
    pub path: String,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its whole body.
    pub body: Bytes,
    /// The proxy username that it was sent under. Empty if it had no credentials.
    pub username: String,
    /// Which gateway connection carried it, from 0. At a [`Mock`](super::Mock), each request
    /// counts as a new connection.
    pub connection: usize,
    /// Whether its connection resumed an earlier TLS session.
    pub resumed_tls: bool,
}

impl Hit {
    /// Returns the value of a flag in the username: `de` for `country` in
    /// `customer-acme-country-de`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.username
            .split('-')
            .skip_while(|word| *word != name)
            .nth(1)
    }

    /// Returns a name for the exit that the request came from.
    ///
    /// A session, the username's `sid` flag, keeps its exit. Without one, each connection has its
    /// own.
    pub fn exit(&self) -> String {
        match self.flag("sid") {
            Some(session) => session.to_owned(),
            None => format!("#{}", self.connection),
        }
    }
}

/// Returns a site that sends these replies in order, and [`Reply::page`] after them.
pub fn script(
    replies: impl IntoIterator<Item = Reply>,
) -> impl FnMut(&Hit) -> Reply + Send + 'static {
    let mut replies: VecDeque<_> = replies.into_iter().collect();
    move |_| replies.pop_front().unwrap_or_else(Reply::page)
}

/// How a request reached the site. The fields are those of [`Hit`].
#[derive(Clone, Default)]
pub(super) struct Peer {
    pub(super) username: String,
    pub(super) connection: Option<usize>,
    pub(super) resumed_tls: bool,
}

/// A function that answers for all hosts, and the log of what it saw.
pub(super) struct Site {
    answer: Box<dyn FnMut(&Hit) -> Reply + Send>,
    pub(super) hits: Vec<Hit>,
    pub(super) count: usize,
    pub(super) keeps_log: bool,
    /// Each open request holds a clone.
    open: Arc<()>,
}

impl Site {
    pub(super) fn new(answer: impl FnMut(&Hit) -> Reply + Send + 'static) -> Self {
        Self {
            answer: Box::new(answer),
            hits: Vec::new(),
            count: 0,
            keeps_log: true,
            open: Arc::default(),
        }
    }

    /// Counts the requests whose response bodies have not been dropped yet.
    pub(super) fn open(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }

    /// Records a request and chooses its reply. The future does not borrow the site.
    pub(super) fn serve(
        &mut self,
        request: Request<Bytes>,
        peer: Peer,
    ) -> impl Future<Output = io::Result<Response<ReplyBody>>> + use<> {
        let (head, body) = request.into_parts();
        let host_header = head.headers.get(HOST).and_then(|host| host.to_str().ok());
        let host = head.uri.host().or(host_header).unwrap_or_default();
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let hit = Hit {
            at: Instant::now(),
            number: self.count,
            others_open: self.open(),
            host: host.to_owned(),
            path: path.to_owned(),
            method: head.method,
            version: head.version,
            headers: head.headers,
            body,
            username: peer.username,
            connection: peer.connection.unwrap_or(self.count),
            resumed_tls: peer.resumed_tls,
        };
        let reply = (self.answer)(&hit);
        self.count += 1;
        if self.keeps_log {
            self.hits.push(hit);
        }
        reply.send(self.open.clone())
    }
}

/// The body of [`Reply::page`]. It passes `Rules::new().require("<article")`.
pub const PAGE: &str = "<html><article>A real page.</article></html>";

/// The body of [`Reply::challenge`]. It matches the built-in `cloudflare-challenge` signature.
pub const CHALLENGE: &str = "<html><script>window._cf_chl_opt={}</script>One moment</html>";

/// The shortest pause in a body. It lets a server flush what came before a cut.
const MIN_PAUSE: Duration = Duration::from_millis(2);

/// A body that is cut declares this many times the length that it sends.
const CUT_LENGTH_FACTOR: usize = 10;

/// A way for a [`Reply`] to go wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// The connection is reset before the head is sent.
    Reset,
    /// The connection closes after the chunks, short of the declared length.
    Cut,
    /// Nothing follows the chunks, and the body never ends.
    Stall,
    /// The last chunk repeats forever.
    Endless,
}

/// A site's response, with its timing and faults.
///
/// ```
/// use tower_egress::test_util::Reply;
///
/// let slow_redirect = Reply::status(302).header("location", "/login").after(1.5);
/// ```
///
/// As with `http`'s builders, an invalid status or header is reported late: sending the reply
/// logs an error, and fails with [`io::ErrorKind::InvalidInput`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    chunks: VecDeque<Bytes>,
    trailers: Option<HeaderMap>,
    head_delay: Duration,
    chunk_delay: Duration,
    fault: Option<Fault>,
    /// Why the reply cannot be sent, if a builder method was given invalid input.
    invalid: Option<String>,
}

impl Reply {
    /// A reply with this status and an empty body.
    pub fn status(status: u16) -> Self {
        let mut reply = Self {
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            chunks: VecDeque::new(),
            trailers: None,
            head_delay: Duration::ZERO,
            chunk_delay: Duration::ZERO,
            fault: None,
            invalid: None,
        };
        match StatusCode::from_u16(status) {
            Ok(status) => reply.status = status,
            Err(_) => reply.invalid = Some(format!("{status} is not a valid status")),
        }
        reply
    }

    /// A 200 with this body.
    pub fn ok(body: impl Into<Bytes>) -> Self {
        Self::status(200).chunk(body)
    }

    /// A 200 with a real page, [`PAGE`].
    pub fn page() -> Self {
        Self::ok(PAGE)
    }

    /// A 200 with a challenge page, [`CHALLENGE`].
    pub fn challenge() -> Self {
        Self::ok(CHALLENGE)
    }

    /// A 429 with this `Retry-After` value.
    pub fn rate(retry_after: &str) -> Self {
        Self::status(429).header("retry-after", retry_after)
    }

    /// A connection that is reset before the head is sent.
    pub fn reset() -> Self {
        Self::status(200).fault(Fault::Reset)
    }

    /// A 200 whose connection closes halfway through [`PAGE`].
    pub fn cut() -> Self {
        Self::half_page().fault(Fault::Cut)
    }

    /// A 200 that sends half of [`PAGE`], and then nothing.
    pub fn stalled() -> Self {
        Self::half_page().fault(Fault::Stall)
    }

    /// A 200 that sends [`PAGE`] one byte at a time, waiting this many seconds before each.
    pub fn dripping(seconds: f64) -> Self {
        let mut reply = Self::status(200).drip(seconds);
        reply.chunks = PAGE.as_bytes().chunks(1).map(Bytes::from_static).collect();
        reply
    }

    fn half_page() -> Self {
        Self::ok(&PAGE[..PAGE.len() / 2])
    }

    /// Appends a chunk to the body.
    pub fn chunk(mut self, chunk: impl Into<Bytes>) -> Self {
        self.chunks.push_back(chunk.into());
        self
    }

    /// Appends a header. `Content-Length` is set automatically.
    pub fn header(mut self, name: &str, value: impl AsRef<str>) -> Self {
        if let Err(why) = append(&mut self.headers, name, value.as_ref()) {
            self.invalid = Some(why);
        }
        self
    }

    /// Appends a trailer.
    pub fn trailer(mut self, name: &str, value: impl AsRef<str>) -> Self {
        if let Err(why) = append(self.trailers.get_or_insert_default(), name, value.as_ref()) {
            self.invalid = Some(why);
        }
        self
    }

    /// Waits this many seconds before the head. A negative number or NaN counts as zero.
    pub fn after(mut self, seconds: f64) -> Self {
        self.head_delay = time::seconds(seconds);
        self
    }

    /// Waits this many seconds, and at least 2 ms, before each chunk. Zero, a negative number or
    /// NaN turns the wait off.
    pub fn drip(mut self, seconds: f64) -> Self {
        self.chunk_delay = time::seconds(seconds);
        self
    }

    /// Makes the reply go wrong in this way.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.fault = Some(fault);
        self
    }

    /// Returns the body alone, with its timing and fault, for testing code that reads bodies.
    pub fn into_body(self) -> ReplyBody {
        ReplyBody {
            reply: self,
            pause: None,
            _open: Arc::default(),
        }
    }

    /// Produces the response. `open` is held until the response's body is dropped.
    pub(super) async fn send(mut self, open: Arc<()>) -> io::Result<Response<ReplyBody>> {
        if let Some(why) = self.invalid {
            tracing::error!(target: "tower_egress", why, "a test reply is invalid");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        if !self.head_delay.is_zero() {
            sleep(self.head_delay).await;
        }

        let length: usize = self.chunks.iter().map(Bytes::len).sum();
        let declared = match self.fault {
            Some(Fault::Reset) => return Err(io::ErrorKind::ConnectionReset.into()),
            Some(Fault::Cut) => Some(length.max(1).saturating_mul(CUT_LENGTH_FACTOR)),
            None if self.trailers.is_none() => Some(length),
            _ => None,
        };
        let status = self.status;
        let mut headers = mem::take(&mut self.headers);
        if let Some(declared) = declared {
            headers
                .try_insert(CONTENT_LENGTH, declared.into())
                .map_err(io::Error::other)?;
        }

        let mut response = Response::new(ReplyBody {
            reply: self,
            pause: None,
            _open: open,
        });
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

fn append(headers: &mut HeaderMap, name: &str, value: &str) -> Result<(), String> {
    let try_append = |headers: &mut HeaderMap| -> http::Result<bool> {
        Ok(headers.try_append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?)?)
    };
    match try_append(headers) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("header {name:?}: {error}")),
    }
}

/// The body of a [`Reply`].
#[derive(Debug)]
pub struct ReplyBody {
    reply: Reply,
    pause: Option<Pin<Box<Sleep>>>,
    /// Counts the request as open at its site.
    _open: Arc<()>,
}

impl ReplyBody {
    fn pauses_before_next_frame(&self) -> bool {
        if self.reply.chunks.is_empty() {
            self.reply.fault == Some(Fault::Cut)
        } else {
            !self.reply.chunk_delay.is_zero()
        }
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        if this.pauses_before_next_frame() {
            let wait = this.reply.chunk_delay.max(MIN_PAUSE);
            let pause = this.pause.get_or_insert_with(|| Box::pin(sleep(wait)));
            ready!(pause.as_mut().poll(cx));
            this.pause = None;
        }

        let reply = &mut this.reply;
        if let Some(chunk) = reply.chunks.pop_front() {
            if reply.fault == Some(Fault::Endless) && reply.chunks.is_empty() {
                reply.chunks.push_back(chunk.clone());
            }
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        match reply.fault {
            Some(Fault::Stall) => Poll::Pending,
            Some(_) => Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into()))),
            None => Poll::Ready(reply.trailers.take().map(Frame::trailers).map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.reply.chunks.is_empty() && self.reply.trailers.is_none() && self.reply.fault.is_none()
    }
}
