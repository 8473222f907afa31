//! A site, and the requests that it sees.

use std::{collections::VecDeque, io, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, Version, header::HOST};
use tokio::time::Instant;

use super::reply::{Reply, ReplyBody};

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
