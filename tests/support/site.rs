//! What a site sees, and what it answers.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Response, Version, header::CONTENT_LENGTH};
use http_body::{Body, Frame};
use tokio::time::{Instant, Sleep, sleep};

pub const PAGE: &str = "<html><article>A real page.</article></html>";

/// One request, as a site saw it.
#[derive(Clone, Debug)]
pub struct Hit {
    pub at: Instant,
    /// How many came before it, and how many others were open when it came.
    pub number: usize,
    pub beside: usize,
    pub method: Method,
    pub version: Version,
    pub host: String,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub username: String,
    pub connection: usize,
    pub resumed_tls: bool,
}

impl Hit {
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.username
            .split('-')
            .skip_while(|word| *word != name)
            .nth(1)
    }

    /// A session keeps its exit. Without one, each connection has its own.
    pub fn exit(&self) -> String {
        self.flag("sid")
            .map_or_else(|| format!("#{}", self.connection), str::to_owned)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The connection drops before the head.
    Reset,
    /// It drops after the chunks, short of the promised length.
    Cut,
    /// Nothing follows the chunks.
    Stall,
    /// The last chunk repeats for ever.
    Endless,
}

#[derive(Clone, Debug)]
pub struct Reply {
    status: u16,
    headers: HeaderMap,
    chunks: VecDeque<Bytes>,
    trailers: Option<HeaderMap>,
    delay: Duration,
    drip: Duration,
    fault: Option<Fault>,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        let (headers, chunks, trailers, delay, drip, fault) = Default::default();
        Self {
            status,
            headers,
            chunks,
            trailers,
            delay,
            drip,
            fault,
        }
    }

    pub fn page() -> Self {
        Self::ok(PAGE)
    }

    pub fn ok(body: impl Into<Bytes>) -> Self {
        Self::status(200).chunk(body)
    }

    pub fn reset() -> Self {
        Self::status(200).fault(Fault::Reset)
    }

    pub fn rate(retry_after: &str) -> Self {
        Self::status(429).header("retry-after", retry_after)
    }

    pub fn chunk(mut self, chunk: impl Into<Bytes>) -> Self {
        self.chunks.push_back(chunk.into());
        self
    }

    pub fn header(mut self, name: &'static str, value: impl AsRef<str>) -> Self {
        self.headers.append(
            HeaderName::from_static(name),
            value.as_ref().parse().unwrap(),
        );
        self
    }

    pub fn trailer(mut self, name: &'static str, value: &str) -> Self {
        self.trailers
            .get_or_insert_default()
            .append(name, value.parse().unwrap());
        self
    }

    /// Seconds before the head.
    pub fn after(self, seconds: f64) -> Self {
        Self {
            delay: super::secs(seconds),
            ..self
        }
    }

    /// Seconds before each chunk.
    pub fn drip(self, seconds: f64) -> Self {
        Self {
            drip: super::secs(seconds),
            ..self
        }
    }

    pub fn fault(self, fault: Fault) -> Self {
        Self {
            fault: Some(fault),
            ..self
        }
    }

    pub(super) async fn send(mut self, open: Arc<()>) -> io::Result<Response<ReplyBody>> {
        if !self.delay.is_zero() {
            sleep(self.delay).await;
        }
        let length: usize = self.chunks.iter().map(Bytes::len).sum();
        match self.fault {
            Some(Fault::Reset) => return Err(io::ErrorKind::ConnectionReset.into()),
            Some(Fault::Cut) => drop(self.headers.insert(CONTENT_LENGTH, (length * 10).into())),
            None if self.trailers.is_none() => {
                drop(self.headers.insert(CONTENT_LENGTH, length.into()))
            }
            _ => {}
        }
        let (status, headers) = (self.status, std::mem::take(&mut self.headers));
        let mut response = Response::new(ReplyBody {
            reply: self,
            pause: None,
            _open: open,
        });
        (*response.status_mut(), *response.headers_mut()) = (status.try_into().unwrap(), headers);
        Ok(response)
    }
}

/// A site that gives these replies in turn, and real pages after them.
pub fn script(
    replies: impl IntoIterator<Item = Reply>,
) -> impl FnMut(&Hit) -> Reply + Send + 'static {
    let mut replies: VecDeque<_> = replies.into_iter().collect();
    move |_| replies.pop_front().unwrap_or_else(Reply::page)
}

#[derive(Debug)]
pub struct ReplyBody {
    reply: Reply,
    pause: Option<Pin<Box<Sleep>>>,
    _open: Arc<()>,
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { reply, pause, .. } = self.get_mut();
        // A cut waits a moment, so that what came before it is flushed.
        let cut = reply.chunks.is_empty() && reply.fault == Some(Fault::Cut);
        if cut || (!reply.drip.is_zero() && !reply.chunks.is_empty()) {
            let wait = reply.drip.max(Duration::from_millis(2));
            ready!(
                pause
                    .get_or_insert_with(|| Box::pin(sleep(wait)))
                    .as_mut()
                    .poll(cx)
            );
            *pause = None;
        }
        Poll::Ready(match (reply.chunks.pop_front(), reply.fault) {
            (Some(chunk), fault) => {
                if fault == Some(Fault::Endless) && reply.chunks.is_empty() {
                    reply.chunks.push_back(chunk.clone());
                }
                Some(Ok(Frame::data(chunk)))
            }
            (None, Some(Fault::Stall)) => return Poll::Pending,
            (None, Some(_)) => Some(Err(io::ErrorKind::UnexpectedEof.into())),
            (None, None) => reply
                .trailers
                .take()
                .map(|trailers| Ok(Frame::trailers(trailers))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.reply.chunks.is_empty() && self.reply.trailers.is_none() && self.reply.fault.is_none()
    }
}

type Answer = dyn FnMut(&Hit) -> Reply + Send;

/// A function that answers for all hosts, and the log of what it saw.
pub(super) struct Site {
    answer: Box<Answer>,
    pub(super) hits: Vec<Hit>,
    pub(super) count: usize,
    pub(super) keeps_log: bool,
    open: Arc<()>,
}

impl Site {
    pub(super) fn new(answer: impl FnMut(&Hit) -> Reply + Send + 'static) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            answer: Box::new(answer),
            hits: vec![],
            count: 0,
            keeps_log: true,
            open: Arc::default(),
        }))
    }

    /// Requests whose bodies have not yet been dropped.
    pub(super) fn open(&self) -> usize {
        Arc::strong_count(&self.open) - 1
    }

    pub(super) fn serve(
        &mut self,
        (head, body): (http::request::Parts, Bytes),
        (username, connection, resumed_tls): (String, Option<usize>, bool),
    ) -> impl Future<Output = io::Result<Response<ReplyBody>>> + use<> {
        let from_header = || head.headers.get("host").and_then(|host| host.to_str().ok());
        let hit = Hit {
            at: Instant::now(),
            number: self.count,
            beside: self.open(),
            host: head
                .uri
                .host()
                .or_else(from_header)
                .unwrap_or_default()
                .to_owned(),
            path: head
                .uri
                .path_and_query()
                .map_or("/", |path| path.as_str())
                .to_owned(),
            method: head.method,
            version: head.version,
            headers: head.headers,
            body,
            username,
            connection: connection.unwrap_or(self.count),
            resumed_tls,
        };
        let reply = (self.answer)(&hit);
        self.count += 1;
        self.hits.extend(self.keeps_log.then_some(hit));
        reply.send(self.open.clone())
    }
}
