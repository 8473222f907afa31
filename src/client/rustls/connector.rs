//! Opens TLS connections over tunnels. One counts as ready once its handshake is done.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::{ClientConfig, client::Resumption};
use tower_service::Service;

use crate::{
    BoxError, Error,
    attempt::Phase,
    client::{
        dial,
        obtain::{Openers, Owner},
        open::open,
        opener::{Dial, Opened, Opener},
        stream::{Link, TunnelStream},
    },
    gateway::account::Slot,
    util::{BoxFuture, required},
};

pub(super) type ToGateway = HttpsConnector<HttpConnector>;
type Plain = TunnelStream<<ToGateway as Service<Uri>>::Response>;
pub(super) type Stream = MaybeHttpsStream<Plain>;

/// Opens one client's connections.
pub(super) struct Connector {
    pub(super) owner: Owner,
    pub(super) openers: Openers,
}

impl Connector {
    pub(super) async fn connect(&self, target: Uri) -> Result<Stream, BoxError> {
        self.owner.connect(&self.openers, target).await
    }
}

/// Opens a tunnel, and for `https://` completes the TLS handshake with the site.
pub(super) fn opener(to_gateway: ToGateway, config: Arc<ClientConfig>) -> Opener {
    Opener::new(move |dial: Dial, slot| {
        let target = dial.target.clone();
        let tunnel = OneTunnel(Some((to_gateway.clone(), dial, slot)));
        let opening = HttpsConnector::from((tunnel, config.clone())).call(target);
        dial::in_phase(Phase::Tunneling, opening)
    })
}

/// Reaches an `http://` gateway over TCP, and an `https://` one over TLS.
pub(super) fn gateway_connector(mut config: ClientConfig) -> ToGateway {
    // CONNECT is sent in HTTP/1.1. No site sees these sessions, so all identities share them.
    config.alpn_protocols.clear();
    config.resumption = Resumption::default();
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    HttpsConnector::from((tcp, config))
}

/// Carries out one dial, as the connector that hyper-rustls needs below it.
struct OneTunnel(Option<(ToGateway, Dial, Arc<Slot>)>);

impl Service<Uri> for OneTunnel {
    type Response = Plain;
    type Error = Error;
    type Future = BoxFuture<Result<Plain, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let parts = self.0.take();
        Box::pin(async move {
            let (to_gateway, dial, slot) = required(parts)?;
            open(to_gateway, dial, slot).await
        })
    }
}

impl Opened for Stream {
    fn link(&mut self) -> &mut Link {
        match self {
            Self::Http(tunnel) => tunnel.link(),
            Self::Https(tls) => tls.inner_mut().get_mut().0.inner_mut().link(),
        }
    }

    fn is_closed(&mut self) -> bool {
        match self {
            Self::Http(tunnel) => tunnel.is_closed(),
            Self::Https(tls) => tls.inner_mut().get_mut().0.inner_mut().io().read_ahead(),
        }
    }
}
