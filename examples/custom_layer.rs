//! A layer of your own among the built-in ones. It refuses some requests, and overrules the verdict
//! on a sign-in wall, which the retry layer then treats as any other block.
//!
//! ```toml
//! [dependencies]
//! futures-util = "0.3"
//! http = "1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_egress::{
    Attempt, BoxError, Class, Error, ErrorKind, Gateway, GatewayAuthLayer, HostLimitLayer,
    IdentityRetryLayer, Lease, Party, Verdict,
    test_util::{Mock, Reply},
};

#[derive(Clone)]
struct HouseRules<S> {
    inner: S,
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for HouseRules<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error = Error>,
    S::Future: Send + 'static,
{
    type Response = Response<ResBody>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        // A refusal does not count as an attempt. It is not retried, and counts against no host or
        // exit.
        if request.uri().path().starts_with("/private") {
            let error = Error::refused(ErrorKind::Terminal, "robots.txt forbids /private");
            return Box::pin(async { Err(error) });
        }

        let attempt = Attempt::of(&mut request);
        let response = self.inner.call(request);
        Box::pin(async move {
            let mut response = response.await?;
            let session = attempt.exit().and_then(|exit| exit.session());
            println!("attempt {} was sent by {session:?}", attempt.number());
            if response.headers().contains_key("x-sign-in") {
                let verdict = Verdict::new(Class::Identity, Party::Site, "sign-in wall");
                let verdict = verdict.with_status(response.status());
                response.extensions_mut().insert(verdict);
            }
            Ok(response)
        })
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let site = Mock::script([Reply::page().header("x-sign-in", "required")]);
    // The mock stands in for the transport, so nothing dials this address.
    let gateway = Gateway::new("http://127.0.0.1:1", "account", "password")?;
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .layer_fn(|inner| HouseRules { inner })
        .layer(GatewayAuthLayer::new(gateway))
        .service(site);

    for path in ["/catalog", "/private/orders"] {
        let request = Request::get(format!("https://shop.test{path}"))
            .extension(Lease::sticky("job-42"))
            .body(String::new())?;
        match client.clone().oneshot(request).await {
            Ok(response) => println!("{path}: {}", response.status()),
            Err(error) => println!("{path}: {error}"),
        }
    }
    Ok(())
}
