//! The layers by hand, with tower-http's tracing, redirects and decompression.
//!
//! Each retry, retirement, pause and breaker change is an event inside the request's span.

#[path = "../tests/support/mod.rs"]
mod support;

use support::{PAGE, Reply, TestGateway, leased, script};
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::*;
use tower_http::decompression::DecompressionLayer;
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
    ]));

    // A breaker this nervous is only for show.
    let breaker = Breaker::new()
        .failures_in_a_row(1)
        .probes(1)
        .cooldown(support::secs(1.0));
    let client = ServiceBuilder::new()
        .layer(trace::layer())
        .layer(redirect::layer())
        .layer(
            IdentityRetryLayer::new().defaults(Retries::new().wait_when_open(support::secs(5.0))),
        )
        .layer(HostLimitLayer::new())
        .layer(CircuitBreakerLayer::new().defaults(breaker))
        .layer(ClassifyLayer::new().defaults(Rules::new().require("<article")))
        .layer(DecompressionLayer::new())
        .layer(GatewayAuthLayer::new(server.login()))
        .service(server.transport());

    let response = client
        .oneshot(leased(
            "https://shop.test/",
            Lease::sticky("job-42").country("de"),
        ))
        .await?;
    let verdict: &Verdict = response.extensions().get().ok_or("no verdict")?;
    println!(
        "{verdict} on attempt {}, under {:?}",
        verdict.attempt(),
        verdict.session()
    );
    Ok(())
}
