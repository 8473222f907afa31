//! Helpers for tests and benches: `test_util` without its `Result`s, servers, events and usage.
#![allow(dead_code, unused_imports, reason = "each user takes a part")]

pub mod dokuwiki;
pub mod events;
pub mod exits;
mod loopback;
pub mod pages;
pub mod raw;
pub mod servers;
pub mod usage;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tower::{Service, ServiceExt};
pub use tower_egress::test_util::{CHALLENGE, Fault, Hit, Mock, PAGE, Reply, ReplyBody, script};
use tower_egress::{Error, Lease, Verdict};

pub use self::loopback::{ACCOUNT, Listen, PASSWORD, TestGateway, tls};

pub type Req = Request<Full<Bytes>>;

pub fn get(url: &str) -> Req {
    Request::get(url).body(Full::default()).unwrap()
}

pub fn leased(url: &str, lease: Lease) -> Req {
    Request::get(url)
        .extension(lease)
        .body(Full::default())
        .unwrap()
}

pub fn post(url: &str, body: &'static str) -> Req {
    Request::post(url).body(Full::from(body)).unwrap()
}

/// Sends a request through a clone of `client`, and reads the whole body.
pub fn fetch<S, ReqBody, B>(
    client: &S,
    request: Request<ReqBody>,
) -> impl Future<Output = Result<Response<Bytes>, Error>> + use<S, ReqBody, B>
where
    S: Service<Request<ReqBody>, Response = Response<B>, Error = Error> + Clone,
    B: Body<Error: Into<tower::BoxError>>,
{
    let response = client.clone().oneshot(request);
    async {
        let (head, body) = response.await?.into_parts();
        Ok(Response::from_parts(
            head,
            body.collect().await.map_err(Error::new)?.to_bytes(),
        ))
    }
}

pub fn verdict<B>(result: &Result<Response<B>, Error>) -> &Verdict {
    match result {
        Ok(response) => response.extensions().get().unwrap(),
        Err(error) => error.verdict(),
    }
}

pub fn secs(seconds: f64) -> std::time::Duration {
    std::time::Duration::from_secs_f64(seconds)
}

/// Waits for something that real sockets or servers bring about in their own time.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..3000 {
        if holds() {
            return;
        }
        tokio::time::sleep(secs(0.01)).await;
    }
    panic!("this never happened: {what}");
}
