//! What the benchmarks share: interleaved rounds, and the stack in memory.
#![allow(dead_code, reason = "each benchmark takes a part")]

use std::{
    convert::Infallible,
    future::{Ready, ready},
    hint::black_box,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full};
use tokio::runtime::Runtime;
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_egress::{
    CircuitBreakerLayer, ClassifyLayer, Credentials, Gateway, GatewayAuthLayer, HostLimitLayer,
    IdentityRetryLayer, auth::GatewayAuth, breaker::CircuitBreaker, classify::Classify,
    limit::HostLimit, retry::IdentityRetry,
};

pub type Req = Request<Full<Bytes>>;
pub type Res = Response<Full<Bytes>>;

/// Runs each contender once a round, in turns, so that noise falls on all alike. Each gives its
/// time. The result holds every round's times, after one round of warming up.
pub fn interleave<const N: usize>(
    rounds: usize,
    contenders: [&mut dyn FnMut() -> f64; N],
) -> Rounds<N> {
    let round = |number: usize| {
        let mut times = [0.0; N];
        (0..N)
            .map(|turn| (turn + number) % N)
            .for_each(|at| times[at] = contenders[at]());
        times
    };
    Rounds((0..=rounds).map(round).collect::<Vec<_>>().split_off(1))
}

pub struct Rounds<const N: usize>(Vec<[f64; N]>);

impl<const N: usize> Rounds<N> {
    pub fn median(&self, at: usize) -> f64 {
        self.median_of(|times| times[at])
    }

    /// The median, over the rounds, of one contender's time divided by another's.
    pub fn ratio(&self, one: usize, other: usize) -> f64 {
        self.median_of(|times| times[one] / times[other])
    }

    fn median_of(&self, figure: impl Fn(&[f64; N]) -> f64) -> f64 {
        let mut figures: Vec<_> = self.0.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    }
}

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

/// A transport that answers at once.
#[derive(Clone)]
pub struct Instant200(pub &'static [u8]);

impl Service<Req> for Instant200 {
    type Response = Res;
    type Error = Infallible;
    type Future = Ready<Result<Res, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Req) -> Self::Future {
        black_box((Credentials::take(&mut request), request));
        ready(Ok(Response::new(Full::from(self.0))))
    }
}

pub const OK: Instant200 = Instant200(b"ok");

pub type FiveLayers<S> = IdentityRetry<HostLimit<CircuitBreaker<Classify<GatewayAuth<S>>>>>;

/// A login that nothing dials.
pub fn gateway() -> Gateway {
    Gateway::new("http://127.0.0.1:1", "acme", "secret").unwrap()
}

pub fn five_layers<S>(transport: S) -> FiveLayers<S> {
    ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .layer(CircuitBreakerLayer::new())
        .layer(ClassifyLayer::new())
        .layer(GatewayAuthLayer::new(gateway()))
        .service(transport)
}

pub fn urls(hosts: usize) -> Vec<Uri> {
    (0..hosts)
        .map(|n| {
            format!("https://www.shop{n}.example/items/42")
                .parse()
                .unwrap()
        })
        .collect()
}

/// A GET with three headers.
pub fn request(url: Uri) -> Req {
    let mut request = Request::new(Full::default());
    *request.uri_mut() = url;
    for (name, value) in [
        (header::ACCEPT, "text/html"),
        (header::ACCEPT_LANGUAGE, "en"),
        (header::USER_AGENT, "bench"),
    ] {
        request
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    request
}

/// Sends `count` requests one after another and reads their bodies. Gives seconds a request.
pub async fn drive<S, B>(client: &mut S, urls: &[Uri], count: usize) -> f64
where
    S: Service<Req, Response = Response<B>, Error: std::fmt::Debug>,
    B: http_body::Body + Unpin,
{
    let start = Instant::now();
    for url in urls.iter().cycle().take(count) {
        let mut response = client
            .ready()
            .await
            .unwrap()
            .call(request(url.clone()))
            .await
            .unwrap();
        assert!(response.status().is_success());
        while let Some(frame) = response.body_mut().frame().await {
            assert!(black_box(frame).is_ok());
        }
    }
    start.elapsed().as_secs_f64() / count as f64
}
