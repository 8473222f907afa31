//! Distinguishes a gateway that is down from an exit or a site that closed the connection.
//!
//! Both can close a connection without sending anything. So the gateway is then sent a request that
//! it answers itself, on a new connection.

use std::{
    io,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};
use tower_service::Service;

use super::connect::reach;
use crate::{BoxError, Error, Verdict, util::BoxFuture, verdict::failure};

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
