//! The connections of one identity to one origin.
//!
//! hyper-util's pool serves any number of origins, and can say which connection a request got only
//! through a channel. That costs more than a small response does.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Weak},
    task::Poll,
    time::Duration,
};

use http::{Request, Response, Uri};
use http_body::Body;
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use super::{connection::Connection, connector::Connector};
use crate::{
    BoxError, Error,
    client::dial::Errand,
    util::{BoxFuture, time::later},
    verdict::failure::NotConnected,
};

pub(super) struct Pool<B> {
    connector: Arc<Connector>,
    state: Mutex<State<B>>,
}

struct State<B> {
    idle_timeout: Duration,
    /// The connections that no request has to itself, the most recently used last.
    entries: Vec<Entry<B>>,
    /// The requests that are dialling, and would take a connection that becomes free first.
    waiters: VecDeque<oneshot::Sender<Connection<B>>>,
}

struct Entry<B> {
    connection: Connection<B>,
    /// When it has been idle for too long.
    expires: Instant,
}

/// Where a request's connection came from.
#[derive(PartialEq, Eq)]
enum Source {
    Pool,
    OwnDial,
}

impl<B> Pool<B> {
    pub(super) fn new(connector: Connector) -> Arc<Self> {
        let state = State {
            idle_timeout: connector.owner.idle_timeout,
            entries: Vec::new(),
            waiters: VecDeque::new(),
        };
        Arc::new(Self {
            connector: Arc::new(connector),
            state: Mutex::new(state),
        })
    }

    fn put(&self, connection: Connection<B>) {
        let now = Instant::now();
        let mut state = self.state.lock();
        state.add(connection, now);
        state.serve_waiters(now);
    }

    fn serve_waiters(&self) {
        let mut state = self.state.lock();
        if !state.waiters.is_empty() {
            state.serve_waiters(Instant::now());
        }
    }
}

impl<B> Pool<B>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    pub(super) async fn send(
        self: Arc<Self>,
        mut request: Request<B>,
    ) -> Result<Response<Incoming>, Error> {
        loop {
            let free = self.state.lock().take(Instant::now());
            let (mut connection, source) = match free {
                Some(connection) => (connection, Source::Pool),
                None => self.obtain(request.uri()).await?,
            };
            let connections = &self.connector.owner.connections;
            connections.set_http2(connection.is_http2());
            Errand::with(|errand| errand.take_over(&connection.payer));
            let failure = match connection.send(request).await {
                Ok(response) => {
                    if !connection.is_http2() {
                        self.put(connection);
                    }
                    return Ok(response);
                }
                Err(failure) => failure,
            };
            match failure.unsent {
                Some(unsent) if source == Source::Pool => request = *unsent,
                _ => return Err(failure.error),
            }
            tracing::trace!(target: "tower_egress", "a connection had closed, so another is tried");
        }
    }

    /// Boxed, since a dial's state is many times the size of a request's.
    #[cold]
    fn obtain(self: &Arc<Self>, target: &Uri) -> BoxFuture<Result<(Connection<B>, Source), Error>> {
        Box::pin(self.clone().dial_or_wait(target.clone()))
    }

    /// Returns a new connection, or one that becomes free sooner. In that case the dial goes on in
    /// the background, since it has been paid for.
    async fn dial_or_wait(self: Arc<Self>, target: Uri) -> Result<(Connection<B>, Source), Error> {
        let (waiter, mut freed) = oneshot::channel();
        self.state.lock().enqueue(waiter, Instant::now());
        if let Ok(connection) = freed.try_recv() {
            return Ok((connection, Source::Pool));
        }

        let pool = Arc::downgrade(&self);
        let mut dial = Box::pin(dial(self.connector.clone(), target, pool.clone()));
        let mut has_dialled = false;
        let first = poll_fn(|cx| {
            // A waiter is dropped only with the pool, or once this has stopped waiting.
            if let Poll::Ready(Ok(connection)) = Pin::new(&mut freed).poll(cx) {
                return Poll::Ready(Ok((connection, Source::Pool)));
            }
            has_dialled = true;
            (dial.as_mut().poll(cx)).map_ok(|connection| (connection, Source::OwnDial))
        });
        let (connection, source) = first.await?;
        drop(freed);
        if source == Source::OwnDial {
            if let Some(shared) = connection.share() {
                self.put(shared);
            }
        } else if has_dialled {
            tokio::spawn(async move {
                if let (Ok(connection), Some(pool)) = (dial.await, pool.upgrade()) {
                    pool.put(connection);
                }
            });
        }
        Ok((connection, source))
    }
}

async fn dial<B>(
    connector: Arc<Connector>,
    target: Uri,
    pool: Weak<Pool<B>>,
) -> Result<Connection<B>, Error>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let opened = connector.connect(target).await;
    let stream = opened.map_err(|cause| Error::new(NotConnected(cause)))?;
    let on_progress = move || {
        if let Some(pool) = pool.upgrade() {
            pool.serve_waiters();
        }
    };
    let started = Connection::handshake(stream, on_progress).await;
    started.map_err(Error::new)
}

impl<B> State<B> {
    fn add(&mut self, connection: Connection<B>, now: Instant) {
        if connection.is_http2() {
            // One is enough. The older one closes when its requests have ended.
            self.entries.retain(|entry| !entry.connection.is_http2());
        }
        let expires = later(now, self.idle_timeout);
        self.entries.push(Entry {
            connection,
            expires,
        });
    }

    /// Returns the most recently used connection that can take a request.
    fn take(&mut self, now: Instant) -> Option<Connection<B>> {
        (self.entries).retain(|entry| now <= entry.expires && !entry.connection.is_closed());
        let mut entries = self.entries.iter_mut().enumerate();
        let (index, entry) = entries.rfind(|(_, entry)| entry.connection.is_ready())?;
        let Some(shared) = entry.connection.share() else {
            return Some(self.entries.remove(index).connection);
        };
        entry.expires = later(now, self.idle_timeout);
        Some(shared)
    }

    fn enqueue(&mut self, waiter: oneshot::Sender<Connection<B>>, now: Instant) {
        self.waiters.retain(|waiter| !waiter.is_closed());
        self.waiters.push_back(waiter);
        self.serve_waiters(now);
    }

    fn serve_waiters(&mut self, now: Instant) {
        while let Some(waiter) = self.waiters.pop_front() {
            if waiter.is_closed() {
                continue;
            }
            let Some(connection) = self.take(now) else {
                self.waiters.push_front(waiter);
                return;
            };
            if let Err(connection) = waiter.send(connection) {
                self.add(connection, now);
            }
        }
    }
}
