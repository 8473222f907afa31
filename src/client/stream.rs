//! A connection to the gateway, with its bytes counted.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::legacy::connect::{Connected, Connection},
    rt::TokioIo,
};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{connect::ConnectReply, liveness::Liveness, state::ClientState};
use crate::{
    attempt::{Observer, Observers},
    gateway::account::Seat,
    util::opaque_debug,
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
