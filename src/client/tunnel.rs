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

use super::{
    connect,
    connections::Connections,
    dial::{self, reach},
    liveness::Liveness,
    stream::{Link, Payer, TunnelStream},
};
use crate::{
    BoxError, Class, Credentials, Error, Party, Verdict,
    attempt::Phase,
    gateway::pass::Pass,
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
    connections: Arc<Connections>,
    /// Whether a new connection waits here for its request's turn.
    waits_for_turn: bool,
}

impl Tunnel {
    pub(super) fn new(
        credentials: Credentials,
        timeout: Duration,
        connections: Arc<Connections>,
    ) -> Self {
        let mut dialer = HttpConnector::new();
        dialer.set_nodelay(true);
        Self {
            dialer,
            credentials,
            timeout,
            connections,
            waits_for_turn: true,
        }
    }

    /// Leaves the wait for the request's turn to a connector that is around this one.
    #[cfg(feature = "rustls")]
    pub(super) fn without_waiting(mut self) -> Self {
        self.waits_for_turn = false;
        self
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
            connections: self.connections,
            waits_for_turn: self.waits_for_turn,
        }
    }

    /// The identity's credentials, for a client that speaks to proxies by itself.
    pub fn credentials(&self) -> &Credentials {
        self.connections.mark_credentials_read();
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
        let tunnel = self.clone();
        if !tunnel.waits_for_turn {
            return Connecting(Box::pin(tunnel.open(target)));
        }
        let open = move || tunnel.clone().open(target.clone());
        Connecting(Box::pin(dial::until_ready_to_send(open)))
    }
}

impl<C> Tunnel<C>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    C::Response: Read + Write + Unpin + Send,
{
    async fn open(mut self, target: Uri) -> Result<TunnelStream<C::Response>, Error> {
        let forwards = is_plain_uri(&target);
        let request = dial::current_request();
        let (pass, observers) = request.unwrap_or_else(|| self.connections.latest_request());
        let slot = dial::queue(pass.slot(forwards)).await?;

        let timeout = self.timeout;
        let deadline = later(Instant::now(), timeout);
        let gateway = self.credentials.gateway();
        let dialing = timeout_at(deadline, reach(&mut self.dialer, gateway.clone()));
        let io = match dial::in_phase(Phase::Connecting, dialing).await {
            Ok(Ok(io)) => io,
            Ok(Err(cause)) => return Err(unreachable_gateway(gateway, cause, &pass)),
            Err(elapsed) => return Err(unreachable_gateway(gateway, elapsed.into(), &pass)),
        };
        let link = Link {
            connections: self.connections,
            slot,
            payer: Payer::new(observers),
            liveness: Liveness::new(self.dialer, gateway.clone()),
            forwards,
        };
        let mut stream = TunnelStream::new(io, link);
        if forwards {
            return Ok(stream);
        }

        let authorization = self.credentials.proxy_authorization();
        let opening = connect::connect(stream.io(), &target, authorization);
        let Ok(opened) = dial::in_phase(Phase::Tunneling, timeout_at(deadline, opening)).await
        else {
            // One exit can hang, and so can the whole gateway.
            if pass.account().has_worked() {
                let check = poll_fn(|cx| stream.io().poll_liveness(cx));
                let checked = dial::in_phase(Phase::Tunneling, check).await;
                checked.map_err(Error::new)?;
            }
            let why = format!("the gateway did not reply to CONNECT within {timeout:?}");
            return Err(connect::failed(why));
        };
        stream.io().unread = opened?;
        pass.served();
        Ok(stream)
    }
}

fn unreachable_gateway(gateway: &Uri, cause: BoxError, pass: &Pass) -> Error {
    let error = Error::new(cause);
    let verdict = error.verdict();
    let why = format!(
        "cannot connect to the gateway at {gateway}: {}",
        verdict.rule
    );
    // Once the gateway has worked, the set-up is right, and the fault may pass.
    if verdict.class == Class::Terminal && !verdict.refused && !pass.account().has_worked() {
        let hint = if verdict.bad_certificate {
            "the transport's root certificates must include the gateway's"
        } else {
            "for an https:// gateway, give `Tunnel::over` a TLS connector that trusts it"
        };
        return Error::config(format!("{why}; {hint}"));
    }
    if verdict.party == Party::Local {
        return error;
    }
    error.rejudged(Verdict::unreachable(why))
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
