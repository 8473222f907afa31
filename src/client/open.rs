//! Opens one connection: to the gateway, and for `https://` on through it.

use std::{future::poll_fn, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Uri, uri::Scheme};
use hyper::rt::{Read, Write};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, timeout_at},
};
use tower_service::Service;

use super::{
    caller,
    connect::{self, ConnectReply, reach},
    direct, socks,
    stream::{Link, Liveness, Payer, TunnelStream},
};
use crate::{
    BoxError, Class, Credentials, Error, Party, Verdict,
    attempt::{Observers, Phase},
    gateway::{account::Seat, endpoints::Protocol, pass::Pass},
    util::{host::is_plain_uri, time::later},
};

/// All that one dial needs.
#[derive(Clone)]
pub(super) struct Dial {
    pub(super) credentials: Credentials,
    pub(super) target: Uri,
    pub(super) is_rival: bool,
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
    let endpoint = dial.credentials.endpoint();
    let protocol = endpoint.protocol;
    let forwards = protocol == Protocol::Http && is_plain_uri(&dial.target);
    let deadline = later(Instant::now(), timeout);
    let gateway = if dial.is_rival {
        &endpoint.rival_address
    } else {
        &endpoint.address
    };
    let io = if let Protocol::Direct { allow_private } = protocol {
        let dialing = timeout_at(
            deadline,
            direct::connect(&mut dialer, &dial.target, allow_private),
        );
        caller::in_phase(Phase::Tunneling, dialing)
            .await
            .map_err(direct::unreachable)??
    } else {
        let dialing = timeout_at(
            deadline,
            reach(&mut dialer, for_connector(gateway, protocol)),
        );
        match caller::in_phase(Phase::Connecting, dialing).await {
            Ok(Ok(io)) => io,
            Ok(Err(cause)) => return Err(unreachable_gateway(gateway, cause, &pass)),
            Err(elapsed) => return Err(unreachable_gateway(gateway, elapsed.into(), &pass)),
        }
    };
    let link = Link {
        client: None,
        seat: dial.seat,
        payer: Payer::new(dial.observers),
        liveness: match protocol {
            Protocol::Http => Liveness::new(dialer, gateway.clone()),
            _ => Liveness::Up,
        },
        forwards,
        reply: None,
    };
    let mut stream = TunnelStream::new(io, link);
    if forwards {
        return Ok(stream);
    }

    let has_worked = pass.account().has_worked();
    let opening = handshake(stream.io(), &dial.target, &dial.credentials, has_worked);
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
    let opened = opened?;
    pass.served();
    let Some((reply, unread)) = opened else {
        return Ok(stream);
    };
    dial.credentials.check_exit(&reply)?;
    stream.io().link.reply = Some(ConnectReply(Arc::new(reply)));
    stream.io().unread = unread;
    Ok(stream)
}

/// Asks for the tunnel. Only an HTTP gateway's reply has headers, and can have bytes after it.
async fn handshake<T>(
    io: &mut T,
    target: &Uri,
    credentials: &Credentials,
    has_worked: bool,
) -> Result<Option<(HeaderMap, Bytes)>, Error>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    match credentials.endpoint().protocol {
        Protocol::Http => connect::connect(io, target, credentials.login_header())
            .await
            .map(Some),
        Protocol::Socks5 if has_worked => {
            socks::connect(io, target, credentials).await.map(|()| None)
        }
        Protocol::Socks5 => socks::connect_first(io, target, credentials)
            .await
            .map(|()| None),
        Protocol::Direct { .. } => Ok(None),
    }
}

/// A connector makes a plain TCP connection for `http://`, and knows no SOCKS5.
fn for_connector(gateway: &Uri, protocol: Protocol) -> Uri {
    let mut parts = gateway.clone().into_parts();
    if protocol == Protocol::Socks5 {
        parts.scheme = Some(Scheme::HTTP);
    }
    Uri::from_parts(parts).unwrap_or_default()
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
