use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::HttpConnector;
use tokio::time::{Instant, timeout_at};
use tower_service::Service;

use super::{TunnelStream, connect, line::Line};
use crate::{
    BoxError, Class, Credentials, Error, Party, Verdict,
    util::host::is_plain_uri,
    util::time::later,
    util::{BoxFuture, opaque_debug},
};

/// A hyper connector that reaches every target through the gateway, under one identity.
///
/// For `https://` it opens a CONNECT tunnel, over which your TLS connector runs. For `http://` it
/// connects to the gateway and has hyper send requests in absolute form.
#[derive(Clone, Debug)]
pub struct Tunnel<C = HttpConnector> {
    dialer: C,
    credentials: Credentials,
    timeout: Duration,
    line: Arc<Line>,
}

impl Tunnel {
    pub(super) fn new(credentials: Credentials, timeout: Duration, line: Arc<Line>) -> Self {
        let mut dialer = HttpConnector::new();
        dialer.set_nodelay(true);
        Self {
            dialer,
            credentials,
            timeout,
            line,
        }
    }
}

impl<C> Tunnel<C> {
    /// Reaches the gateway with a connector of your own: one with another resolver or other socket
    /// options, or a TLS connector for an `https://` gateway.
    pub fn over<D>(self, dialer: D) -> Tunnel<D> {
        Tunnel {
            dialer,
            credentials: self.credentials,
            timeout: self.timeout,
            line: self.line,
        }
    }

    /// The identity's credentials, for a client that speaks to proxies by itself.
    pub fn credentials(&self) -> &Credentials {
        self.line.consulted();
        &self.credentials
    }
}

impl<C> Service<Uri> for Tunnel<C>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    C::Response: Read + Write + Unpin + Send,
{
    type Response = TunnelStream<C::Response>;
    type Error = Error;
    type Future = Connecting<C::Response>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let Self {
            mut dialer,
            credentials,
            timeout,
            line,
        } = self.clone();
        Connecting(Box::pin(async move {
            let (gateway, deadline) = (credentials.gateway(), later(Instant::now(), timeout));
            let dial = async {
                let _dialing = line.dialing();
                poll_fn(|cx| dialer.poll_ready(cx))
                    .await
                    .map_err(Into::into)?;
                dialer
                    .call(gateway.clone())
                    .await
                    .map_err(Into::<BoxError>::into)
            };
            let dialed = timeout_at(deadline, dial)
                .await
                .unwrap_or_else(|elapsed| Err(elapsed.into()));
            let io = dialed.map_err(|cause| unreachable_gateway(gateway, cause))?;
            let forwards = is_plain_uri(&target);
            let mut stream = TunnelStream::new(io, line, forwards);
            if !forwards {
                let opening =
                    connect::connect(stream.io(), &target, credentials.proxy_authorization());
                let late = |_| {
                    connect::failed(format!(
                        "the gateway did not reply to CONNECT within {timeout:?}"
                    ))
                };
                stream.io().unread = timeout_at(deadline, opening).await.map_err(late)??;
            }
            Ok(stream)
        }))
    }
}

fn unreachable_gateway(gateway: &Uri, cause: BoxError) -> Error {
    let mut error = Error::new(cause);
    let verdict = &mut error.0.verdict;
    let why = format!(
        "cannot connect to the gateway at {gateway}: {}",
        verdict.rule
    );
    if verdict.class == Class::Terminal {
        let hint = "for an https:// gateway, give `Tunnel::over` a TLS connector that trusts it";
        return Error::config(format!("{why}; {hint}"));
    }
    if verdict.party != Party::Local {
        *verdict = Verdict::unreachable(why);
    }
    error
}

/// The future of [`Tunnel`].
pub struct Connecting<T>(BoxFuture<Result<TunnelStream<T>, Error>>);

opaque_debug!(Connecting<T>);

impl<T> Future for Connecting<T> {
    type Output = Result<TunnelStream<T>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}
