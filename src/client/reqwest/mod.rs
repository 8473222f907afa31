//! reqwest as the client of each identity.

mod builder;
mod connector;

use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response, Version, uri::Scheme};
use http_body::Body;
use reqwest::ClientBuilder;
use tower_service::Service;

use self::connector::DialLayer;
use super::{
    caller::{self, Caller},
    service::{GatewayClient, ResponseFuture},
    transport::Recipe,
};
use crate::{
    BoxError, Credentials, Error,
    attempt::Phase,
    util::{framing, host::is_plain, opaque_debug},
};

/// The client that [`GatewayClient::reqwest`] builds for each connection.
#[derive(Clone)]
pub struct ReqwestClient(Arc<Inner>);

opaque_debug!(ReqwestClient);

struct Inner {
    /// The client, or why it could not be built.
    client: Result<reqwest::Client, String>,
    credentials: Credentials,
    connect_timeout: Duration,
}

impl GatewayClient<ReqwestClient> {
    /// Sends requests with reqwest, as `configure` sets it up.
    ///
    /// Each connection has a client of its own, so `configure` runs for every rotating request.
    /// reqwest takes milliseconds to load the system's root certificates each time, which
    /// `reqwest_with_tls` or `tls_certs_only` avoids.
    ///
    /// Whatever `configure` or the environment says, the gateway is the only proxy and no host is
    /// exempt from it. reqwest's redirects, retries and decompression are off, since the layers
    /// above do those.
    ///
    /// ```no_run
    /// use tower::Layer;
    /// use tower_egress::{EgressLayer, Gateway, GatewayClient};
    ///
    /// let transport = GatewayClient::reqwest(|builder| builder.user_agent("acme-crawler/1.0"))?;
    /// let client = EgressLayer::new(Gateway::from_env()?).layer(transport);
    /// # Ok::<(), tower_egress::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if reqwest rejects the settings, or if they
    /// have a Unix socket, for which reqwest ignores proxies, a cookie store, or a default header
    /// that holds a credential.
    ///
    /// # Panics
    ///
    /// reqwest panics if it has the feature `rustls-no-provider`, and no provider is installed.
    pub fn reqwest(
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        builder::check(configure(builder::start())).map_err(Error::config)?;
        let build = move |tunnel: super::Tunnel| {
            let credentials = tunnel.credentials().clone();
            let connect_timeout = tunnel.dialer.timeout;
            let dials = DialLayer::new(connect_timeout, Arc::downgrade(&tunnel.dialer.client));
            let mut configured = configure(builder::start());
            if tunnel.requires_http1() {
                configured = configured.http1_only();
            }
            ReqwestClient(Arc::new(Inner {
                client: builder::finish(configured, &credentials, dials),
                credentials,
                connect_timeout,
            }))
        };
        Ok(Self::from_recipe(Recipe {
            build: Box::new(build),
            adds_headers: true,
        }))
    }

    /// As [`reqwest`](Self::reqwest), with TLS settings that are prepared once.
    ///
    /// No TLS session is resumed across identities, since that would tell a site that two exits are
    /// one client. If `tls` names no ALPN protocols, only HTTP/1.1 is spoken.
    ///
    /// # Errors
    ///
    /// As [`reqwest`](Self::reqwest).
    #[cfg(feature = "reqwest-rustls")]
    pub fn reqwest_with_tls(
        mut tls: rustls::ClientConfig,
        configure: impl Fn(ClientBuilder) -> ClientBuilder + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        tls.resumption = rustls::client::Resumption::disabled();
        Self::reqwest(move |builder| configure(builder).tls_backend_preconfigured(tls.clone()))
    }
}

impl<B> Service<Request<B>> for ReqwestClient
where
    B: Body<Data: Into<Bytes>, Error: Into<BoxError>> + Send + Sync + 'static,
{
    type Response = Response<reqwest::Body>;
    type Error = Error;
    type Future = ResponseFuture<reqwest::Body>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        framing::declare_empty_body(&mut request);
        let request = request.map(reqwest::Body::wrap);
        let inner = self.0.clone();
        ResponseFuture(Box::pin(async move { inner.send(request).await }))
    }
}

impl Inner {
    async fn send(
        &self,
        request: Request<reqwest::Body>,
    ) -> Result<Response<reqwest::Body>, Error> {
        let client = self.client.clone().map_err(Error::config)?;
        self.check(&request)?;
        let is_tunnelled = !is_plain(&request);
        let target = request.uri().clone();
        let request = request.try_into().map_err(|error: reqwest::Error| {
            Error::config("reqwest cannot parse the URL").caused_by(error.without_url())
        })?;

        let error = match self.follow(client.execute(request), is_tunnelled).await {
            Ok(response) => return Ok(response.into()),
            // The URL may have a secret in its query.
            Err(error) => error.without_url(),
        };
        if connector::is_unexplained(&error) {
            let asking =
                connector::repeat_connect(&self.credentials, &target, self.connect_timeout);
            if let Some(refusal) = caller::in_phase(Phase::Tunneling, asking).await {
                return Err(refusal.caused_by(error));
            }
        }
        Err(Error::new(error))
    }

    /// Runs reqwest's response future, and notes when the request gets its connection.
    async fn follow(
        &self,
        response: impl Future<Output = reqwest::Result<reqwest::Response>>,
        is_tunnelled: bool,
    ) -> reqwest::Result<reqwest::Response> {
        let mut response = pin!(response);
        let mut last_phase = None;
        let result = poll_fn(|cx| {
            let polled = response.as_mut().poll(cx);
            if polled.is_pending() {
                // A dial that is under way has reported an earlier phase.
                let phase = Caller::with(|caller| caller.attempt.phase());
                if phase == Some(Phase::Sent) && phase != last_phase {
                    Self::on_connected(is_tunnelled);
                }
                last_phase = phase;
            }
            polled
        });
        let result = result.await;
        // reqwest's own `timeout` ends a request without polling its dial again.
        if let Some(phase) = last_phase
            && result.as_ref().is_err_and(reqwest::Error::is_timeout)
        {
            caller::report(phase);
        }
        result
    }

    /// Refuses a request that reqwest would send past the gateway, or in the clear.
    fn check<B>(&self, request: &Request<B>) -> Result<(), Error> {
        if request.version() == Version::HTTP_3 {
            return Err(Error::config("HTTP/3 cannot be sent through the gateway"));
        }
        let gateway = self.credentials.gateway();
        let needs_tls = !is_plain(request) || gateway.scheme() == Some(&Scheme::HTTPS);
        if needs_tls && !builder::has_tls() {
            return Err(Error::config(
                "reqwest was compiled without TLS: turn on its feature `rustls` or `native-tls`",
            ));
        }
        Ok(())
    }

    /// Releases the requests that were waiting for this one's connection.
    fn on_connected(is_tunnelled: bool) {
        Caller::with(|caller| {
            caller.lead(None);
            if is_tunnelled {
                caller.pass.accepted();
            }
        });
    }
}
