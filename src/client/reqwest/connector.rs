//! Reports reqwest's dials to the attempt that waits for them.
//!
//! A request whose dial hangs then counts as never sent, and the host's rate and pause are checked
//! once its connection is ready.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Instant, timeout_at};
use tower_layer::Layer;
use tower_service::Service;

use crate::{
    BoxError, Error,
    attempt::Phase,
    client::{
        connect,
        dial::{self, Errand},
    },
    util::{BoxFuture, time::later},
};

#[derive(Clone)]
pub(super) struct DialLayer {
    timeout: Duration,
}

impl DialLayer {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout }
    }
}

impl<S> Layer<S> for DialLayer {
    type Service = Dialer<S>;

    fn layer(&self, inner: S) -> Dialer<S> {
        Dialer {
            inner,
            timeout: self.timeout,
        }
    }
}

#[derive(Clone)]
pub(super) struct Dialer<S> {
    inner: S,
    timeout: Duration,
}

impl<S, Target> Service<Target> for Dialer<S>
where
    S: Service<Target, Error = BoxError, Response: Send, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, target: Target) -> Self::Future {
        let timeout = self.timeout;
        let dialling = timeout_at(later(Instant::now(), timeout), self.inner.call(target));
        Box::pin(async move {
            // reqwest does not say when the gateway has accepted the connection, so the whole dial
            // is one phase.
            let Ok(dialled) = dial::in_phase(Phase::Tunneling, dialling).await else {
                let why = format!("the gateway opened no connection within {timeout:?}");
                return Err(connect::failed(why).into());
            };
            let connection = dialled?;
            wait_for_turn().await?;
            Ok(connection)
        })
    }
}

async fn wait_for_turn() -> Result<(), Error> {
    let Some(attempt) = Errand::with(|errand| errand.attempt.clone()) else {
        return Ok(());
    };
    let turn = async {
        attempt.set_phase(Phase::Tunneling);
        attempt.ready_to_send().await
    };
    dial::queue(turn).await?;
    attempt.set_phase(Phase::Sent);
    attempt.mark_sent();
    Ok(())
}
