//! Reports reqwest's dials to the attempt that waits for them.
//!
//! A request whose dial hangs then counts as never sent, and the host's rate and pause are checked
//! once its connection is ready.

use std::{
    sync::Weak,
    task::{Context, Poll},
    time::Duration,
};

use hyper_util::client::legacy::connect::Connection;
use tokio::time::{Instant, timeout_at};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    BoxError, Error,
    attempt::Phase,
    client::{
        caller::{self, Caller},
        connect,
        state::ClientState,
    },
    util::{BoxFuture, time::later},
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
