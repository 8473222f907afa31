//! Reports reqwest's dials to the attempt that waits for them, and why a CONNECT was refused.

use std::{
    sync::Weak,
    task::{Context, Poll},
    time::Duration,
};

use http::{StatusCode, Uri};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use tokio::time::{Instant, timeout_at};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    BoxError, Credentials, Error,
    attempt::Phase,
    client::{
        caller::{self, Caller},
        connect::{self, connect, reach},
        state::ClientState,
    },
    util::{BoxFuture, time::later},
    verdict::failure,
};

#[derive(Clone)]
pub(super) struct DialLayer {
    timeout: Duration,
    client: Weak<ClientState>,
}

impl DialLayer {
    pub(super) fn new(timeout: Duration, client: Weak<ClientState>) -> Self {
        Self { timeout, client }
    }
}

impl<S> Layer<S> for DialLayer {
    type Service = Reporting<S>;

    fn layer(&self, inner: S) -> Reporting<S> {
        Reporting {
            inner,
            layer: self.clone(),
        }
    }
}

#[derive(Clone)]
pub(super) struct Reporting<S> {
    inner: S,
    layer: DialLayer,
}

impl<S, Target> Service<Target> for Reporting<S>
where
    S: Service<Target, Error = BoxError, Response: Connection + Send, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, target: Target) -> Self::Future {
        let DialLayer { timeout, client } = self.layer.clone();
        let dialling = timeout_at(later(Instant::now(), timeout), self.inner.call(target));
        Box::pin(async move {
            // reqwest does not say when the gateway has accepted the connection, so the whole dial
            // is one phase.
            let Ok(dialled) = caller::in_phase(Phase::Tunneling, dialling).await else {
                let why = format!("the gateway opened no connection within {timeout:?}");
                return Err(connect::failed(why).into());
            };
            let connection = dialled?;
            wait_for_turn().await?;
            if let Some(client) = client.upgrade() {
                client.on_connected(connection.connected().is_negotiated_h2());
            }
            Ok(connection)
        })
    }
}

async fn wait_for_turn() -> Result<(), Error> {
    let Some(attempt) = Caller::with(|caller| caller.attempt.clone()) else {
        return Ok(());
    };
    let turn = async {
        attempt.set_phase(Phase::Tunneling);
        attempt.ready_to_send().await
    };
    caller::while_needed(turn).await?;
    Caller::with(Caller::on_tunnel);
    Ok(())
}

/// Whether the gateway refused a CONNECT with a status that reqwest has dropped.
pub(super) fn is_unexplained(error: &reqwest::Error) -> bool {
    failure::chain(error).any(|cause| cause.to_string() == "tunnel error: unsuccessful")
}

/// Sends the same CONNECT again, and returns the refusal if there is one. A tunnel that opens is
/// closed unused. An `https://` gateway is not asked, since its TLS settings are reqwest's.
pub(super) async fn repeat_connect(
    credentials: &Credentials,
    target: &Uri,
    timeout: Duration,
) -> Option<Error> {
    let asking = async {
        let gateway = credentials.gateway().clone();
        let mut stream = reach(&mut HttpConnector::new(), gateway).await.ok()?;
        let authorization = credentials.login_header();
        connect(stream.inner_mut(), target, authorization)
            .await
            .err()
    };
    let deadline = later(Instant::now(), timeout);
    let refusal = timeout_at(deadline, asking).await.ok()??;
    let status = refusal.status()?;
    tracing::debug!(target: "tower_egress", status = status.as_u16(), "a refused CONNECT was repeated");
    // reqwest would have reported a 407, so this is not the answer that it got.
    (status != StatusCode::PROXY_AUTHENTICATION_REQUIRED).then_some(refusal)
}
