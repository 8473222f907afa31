//! Opens one connection: to the gateway, and for `https://` on through it.

use std::{future::poll_fn, sync::Arc, time::Duration};

use http::Uri;
use hyper::rt::{Read, Write};
use tokio::time::{Instant, timeout_at};
use tower_service::Service;

use super::{
    caller,
    connect::{self, ConnectReply, reach},
    stream::{Link, Liveness, Payer, TunnelStream},
};
use crate::{
    BoxError, Class, Credentials, Error, Party, Verdict,
    attempt::{Observers, Phase},
    gateway::{account::Seat, pass::Pass},
    util::{host::is_plain_uri, time::later},
};

/// All that one dial needs.
#[derive(Clone)]
pub(super) struct Dial {
    pub(super) credentials: Credentials,
    pub(super) target: Uri,
    /// For reaching the gateway, and its reply to CONNECT.
    pub(super) timeout: Duration,
    pub(super) pass: Pass,
    pub(super) seat: Arc<Seat>,
    pub(super) observers: Observers,
}

pub(super) async fn open<C>(mut dialer: C, dial: Dial) -> Result<TunnelStream<C::Response>, Error>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Send + 'static,
    C::Response: Read + Write + Unpin + Send,
{
    let Dial { timeout, pass, .. } = dial;
    let forwards = is_plain_uri(&dial.target);
    let deadline = later(Instant::now(), timeout);
    let gateway = dial.credentials.gateway();
    let dialing = timeout_at(deadline, reach(&mut dialer, gateway.clone()));
    let io = match caller::in_phase(Phase::Connecting, dialing).await {
        Ok(Ok(io)) => io,
        Ok(Err(cause)) => return Err(unreachable_gateway(gateway, cause, &pass)),
        Err(elapsed) => return Err(unreachable_gateway(gateway, elapsed.into(), &pass)),
    };
    let link = Link {
        client: None,
        seat: dial.seat,
        payer: Payer::new(dial.observers),
        liveness: Liveness::new(dialer, gateway.clone()),
        forwards,
        reply: None,
    };
    let mut stream = TunnelStream::new(io, link);
    if forwards {
        return Ok(stream);
    }

    let authorization = dial.credentials.proxy_authorization();
    let opening = connect::connect(stream.io(), &dial.target, authorization);
    let Ok(opened) = caller::in_phase(Phase::Tunneling, timeout_at(deadline, opening)).await else {
        // A timeout can mean that one exit has hung, or that the whole gateway has.
        if pass.account().has_worked() {
            let check = poll_fn(|cx| stream.io().poll_liveness(cx));
            let checked = caller::in_phase(Phase::Tunneling, check).await;
            checked.map_err(Error::new)?;
        }
        let why = format!("the gateway did not reply to CONNECT within {timeout:?}");
        return Err(connect::failed(why));
    };
    let (reply, unread) = opened?;
    pass.served();
    dial.credentials.check_exit(&reply)?;
    stream.io().link.reply = Some(ConnectReply(Arc::new(reply)));
    stream.io().unread = unread;
    Ok(stream)
}

fn unreachable_gateway(gateway: &Uri, cause: BoxError, pass: &Pass) -> Error {
    let error = Error::new(cause);
    let verdict = error.verdict();
    let why = format!(
        "cannot connect to the gateway at {gateway}: {}",
        verdict.rule
    );
    // Once the gateway has worked, the configuration is known to be right, so the fault may be
    // temporary.
    if verdict.class == Class::Terminal && verdict.is_attempt() && !pass.account().has_worked() {
        let hint = if verdict.has_bad_certificate() {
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
