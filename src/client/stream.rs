//! A connection to the gateway, with its bytes counted.
//!
//! A gateway that is down, an exit and a site can all close a connection without sending anything.
//! So the gateway is then sent a request that it answers itself, on a new connection.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::timeout,
};
use tower_service::Service;

use super::{
    connect::{ConnectReply, reach},
    state::ClientState,
};
use crate::{
    BoxError, Error, Verdict,
    attempt::{Observer, Observers},
    gateway::account::Seat,
    util::{BoxFuture, opaque_debug},
    verdict::failure,
};

/// The most that is read from an idle connection to see whether it has ended. Session tickets and
/// HTTP/2 settings take far less.
const MAX_READ_AHEAD: usize = 16 * 1024;
const READ_AHEAD_STEP: usize = 1024;
/// A connection through the gateway, made by [`Tunnel`](super::Tunnel).
pub struct TunnelStream<T> {
    // hyper's read buffer cannot say how much was read without `unsafe`. tokio's can.
    io: TokioIo<Counted<T>>,
}

opaque_debug!(TunnelStream<T>);

pub(super) struct Counted<T> {
    // Declared first, so that the socket is closed before its seat is freed.
    io: TokioIo<T>,
    pub(super) link: Link,
    /// Bytes that have been read and paid for, and not yet passed on.
    pub(super) unread: Bytes,
    has_written: bool,
    /// A write has found the connection closed. The peer may have answered before it closed, as
    /// nginx does after a GOAWAY, so the error is held back until those bytes have been read.
    broken: Option<io::ErrorKind>,
}

/// What ties a connection to its client and its account.
pub(super) struct Link {
    /// There is none until a client has taken the connection.
    pub(super) client: Option<Arc<ClientState>>,
    pub(super) seat: Arc<Seat>,
    pub(super) payer: Payer,
    pub(super) liveness: Liveness,
    /// Whether the gateway forwards each request, rather than tunnelling.
    pub(super) forwards: bool,
    pub(super) reply: Option<ConnectReply>,
}

impl Link {
    pub(super) fn join(&mut self, client: &Arc<ClientState>) {
        client.on_open();
        self.client = Some(client.clone());
    }
}

/// The observers of the latest request on one connection. Its bytes are reported to them.
#[derive(Clone)]
pub(super) struct Payer(Arc<Mutex<Observers>>);

impl Payer {
    pub(super) fn new(observers: Observers) -> Self {
        Self(Arc::new(Mutex::new(observers)))
    }

    pub(super) fn set(&self, observers: Observers) {
        *self.0.lock() = observers;
    }

    fn charge(&self, count: usize) {
        let observers = self.0.lock().clone();
        observers.on_bytes(count as u64);
    }
}

impl<T> TunnelStream<T> {
    pub(super) fn new(io: T, link: Link) -> Self {
        Self {
            io: TokioIo::new(Counted {
                io: TokioIo::new(io),
                link,
                unread: Bytes::new(),
                has_written: false,
                broken: None,
            }),
        }
    }

    pub(super) fn io(&mut self) -> &mut Counted<T> {
        self.io.inner_mut()
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        if let Some(client) = &self.link.client {
            client.on_close();
        }
    }
}

impl<T> Connection for TunnelStream<T> {
    fn connected(&self) -> Connected {
        let link = &self.io.inner().link;
        let mut connected = Connected::new().proxy(link.forwards);
        if let Some(reply) = &link.reply {
            connected = connected.extra(reply.clone());
        }
        connected.extra(link.payer.clone())
    }
}

impl<T> Counted<T> {
    /// Fails if the gateway has sent nothing on this connection, and turns out to be down.
    pub(super) fn poll_liveness(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let sent = self.link.forwards && self.has_written;
        self.link.liveness.poll_check(sent, cx)
    }

    fn check_spend(&self) -> io::Result<()> {
        let spend = &self.link.seat.account().spend;
        spend.check_under_way().map_err(io::Error::other)
    }

    /// Counts a write of up to `offered` bytes. If the connection is closed, they are discarded.
    fn poll_written(
        &mut self,
        result: io::Result<usize>,
        offered: usize,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};

        match &result {
            Ok(count) => {
                self.has_written = true;
                self.link.payer.charge(*count);
            }
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                self.broken.get_or_insert(error.kind());
                return Poll::Ready(Ok(offered));
            }
            Err(_) => ready!(self.poll_liveness(cx))?,
        }
        Poll::Ready(result)
    }
}

impl<T: Read + Unpin> Counted<T> {
    /// Moves whatever has arrived to `unread`. Returns whether the connection has ended.
    pub(super) fn read_ahead(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        let mut space = [0; READ_AHEAD_STEP];
        while self.unread.len() < MAX_READ_AHEAD {
            let mut buf = ReadBuf::new(&mut space);
            match Pin::new(&mut self.io).poll_read(&mut cx, &mut buf) {
                Poll::Pending => return false,
                Poll::Ready(Ok(())) if !buf.filled().is_empty() => {
                    self.link.payer.charge(buf.filled().len());
                    self.unread = [&self.unread, buf.filled()].concat().into();
                }
                Poll::Ready(_) => return true,
            }
        }
        false
    }
}

impl<T: Read + Unpin> AsyncRead for Counted<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let count = self.unread.len().min(buf.remaining());
            buf.put_slice(&self.unread.split_to(count));
            return Poll::Ready(Ok(()));
        }
        self.check_spend()?;
        let before = buf.filled().len();
        let result = ready!(Pin::new(&mut self.io).poll_read(cx, buf));
        let count = buf.filled().len() - before;
        if count > 0 {
            self.link.liveness = Liveness::Up;
            self.link.payer.charge(count);
            return Poll::Ready(result);
        }
        // A connection that has ended stays so, so it can be read again after this wait.
        ready!(self.poll_liveness(cx))?;
        Poll::Ready(self.broken.map_or(result, |kind| Err(kind.into())))
    }
}

impl<T: Write + Unpin> AsyncWrite for Counted<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check_spend()?;
        let result = ready!(Pin::new(&mut self.io).poll_write(cx, buf));
        self.poll_written(result, buf.len(), cx)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check_spend()?;
        let result = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, bufs));
        let offered = bufs.iter().map(|buf| buf.len()).sum();
        self.poll_written(result, offered, cx)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

impl<T: Read + Unpin> Read for TunnelStream<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: Write + Unpin> Write for TunnelStream<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

/// No exit is involved, so a gateway that is up answers well within this.
const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum Liveness {
    /// The check does not start until it is polled. The lock is there only to make this `Sync`.
    Unknown(Mutex<BoxFuture<bool>>),
    Up,
    Down,
}

impl Liveness {
    pub(super) fn new<C>(mut dialer: C, gateway: Uri) -> Self
    where
        C: Service<Uri, Error: Into<BoxError>, Future: Send> + Send + 'static,
        C::Response: Read + Write + Unpin + Send,
    {
        let check = async move {
            let is_up = match timeout(TIMEOUT, ask(&mut dialer, gateway)).await {
                Ok(Ok(())) => true,
                // That says nothing about the gateway.
                Ok(Err(error)) => failure::chain(&*error).any(failure::is_out_of_sockets),
                Err(_elapsed) => false,
            };
            tracing::debug!(target: "tower_egress", is_up, "checked on a silent gateway");
            is_up
        };
        Self::Unknown(Mutex::new(Box::pin(check)))
    }

    /// Fails if the gateway is down. `sent` says whether it may have passed a request on first.
    pub(super) fn poll_check(&mut self, sent: bool, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Self::Unknown(check) = self {
            let is_up = ready!(check.get_mut().as_mut().poll(cx));
            *self = if is_up { Self::Up } else { Self::Down };
        }
        if matches!(self, Self::Up) {
            return Poll::Ready(Ok(()));
        }
        let why = "the gateway accepts connections, but does not answer on them";
        let verdict = Verdict {
            sent,
            ..Verdict::unreachable(why.to_owned())
        };
        Poll::Ready(Err(io::Error::other(Error::judged(verdict))))
    }
}

/// Sends a request with no login and no target, and waits for the first byte of any answer.
async fn ask<C>(dialer: &mut C, gateway: Uri) -> Result<(), BoxError>
where
    C: Service<Uri, Error: Into<BoxError>>,
    C::Response: Read + Write + Unpin,
{
    let host = gateway.authority().map_or("", |it| it.as_str());
    let request = format!("OPTIONS * HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    let mut io = TokioIo::new(reach(dialer, gateway).await?);
    io.write_all(request.as_bytes()).await?;
    io.flush().await?;
    io.read_u8().await?;
    Ok(())
}
