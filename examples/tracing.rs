//! The layers by hand, with tower-http's tracing and redirects.
//!
//! Each retry, retirement, pause and breaker change is an event inside the request's span.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! tracing = "0.1"
//! tracing-subscriber = "0.3"
//! zstd = "0.14"
//! ```

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::Empty;
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::{
    BoxError, Breaker, CircuitBreakerLayer, ClassifyLayer, DecodeLayer, GatewayAuthLayer,
    HostLimitLayer, IdentityRetryLayer, Lease, Retries, Rules, Verdict, redirect,
    test_util::{PAGE, Reply, TestGateway, script},
    trace::Spans,
};
use tracing::Level;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt()
        .with_max_level(Level::INFO)
        .without_time()
        .with_target(false)
        .init();
    let server = TestGateway::start(script([
        Reply::rate("1"),
        Reply::status(302).header("location", "https://www.shop.test/"),
        Reply::ok("<html>Are you a person?</html>"),
        Reply::ok(zstd::encode_all(PAGE.as_bytes(), 0)?).header("content-encoding", "zstd"),
    ]))?;

    // This breaker opens on one failure, only to show its events.
    let breaker = Breaker::new()
        .failures_in_a_row(1)
        .probes(1)
        .cooldown(Duration::from_secs(1));
    let retries = Retries::new().wait_when_open(Duration::from_secs(5));
    let client = ServiceBuilder::new()
        .layer(Spans::new().into_layer())
        .layer(redirect::layer())
        .layer(IdentityRetryLayer::new().defaults(retries))
        .layer(HostLimitLayer::new())
        .layer(CircuitBreakerLayer::new().defaults(breaker))
        .layer(ClassifyLayer::new().defaults(Rules::new().require("<article")))
        .layer(DecodeLayer::new())
        .layer(GatewayAuthLayer::new(server.login()?))
        .service(server.transport());

    let request = Request::get("https://shop.test/")
        .extension(Lease::sticky("job-42").country("de"))
        .body(Empty::<Bytes>::new())?;
    let response = client.oneshot(request).await?;
    let verdict: &Verdict = response.extensions().get().ok_or("no verdict")?;
    println!(
        "{verdict} on attempt {}, under {:?}",
        verdict.attempt(),
        verdict.session()
    );
    Ok(())
}
