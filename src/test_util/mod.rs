//! Sites, a gateway and ready-made failures, for testing a crawler without a network.
//!
//! A site is a function from a [`Hit`], the request as the site saw it, to a [`Reply`]. [`Mock`]
//! serves it in memory, in place of the transport, so it works on tokio's paused clock.
//! [`TestGateway`] serves it behind a real proxy on a loopback port. Neither makes outbound
//! connections.
//!
//! ```
//! use bytes::Bytes;
//! use http_body_util::{BodyExt, Full};
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{
//!     ClassifyLayer, GatewayAuthLayer, IdentityRetryLayer, Lease,
//!     test_util::{PAGE, Reply, TestGateway, script},
//! };
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let server = TestGateway::start(script([Reply::challenge(), Reply::page()]))?;
//! let client = ServiceBuilder::new()
//!     .layer(IdentityRetryLayer::new())
//!     .layer(ClassifyLayer::new())
//!     .layer(GatewayAuthLayer::new(server.login()?))
//!     .service(server.transport());
//!
//! let request = http::Request::get("https://shop.test/")
//!     .extension(Lease::sticky("job-42"))
//!     .body(Full::<Bytes>::default())?;
//! let page = client.oneshot(request).await?.collect().await?.to_bytes();
//! assert_eq!(page, PAGE);
//!
//! // The challenge was retried from another exit.
//! let hits = server.hits();
//! assert_ne!(hits[0].exit(), hits[1].exit());
//! # Ok(()) }
//! ```
//!
//! To test code that only handles results, [`verdict`], [`error`], [`exhausted`] and
//! [`Reply::into_body`] build those directly.

mod gateway;
mod mock;
mod outcomes;
mod site;
mod tls;

pub use self::{
    gateway::TestGateway,
    mock::Mock,
    outcomes::{error, exhausted, verdict},
    site::{CHALLENGE, Fault, Hit, PAGE, Reply, ReplyBody, script},
    tls::TestCertificate,
};

#[cfg(test)]
#[allow(clippy::unwrap_used)]
mod tests {
    use std::{io, time::Duration};

    use http::Request;
    use http_body_util::BodyExt;
    use tokio::time::Instant;
    use tower::{Layer, ServiceExt};

    use super::*;
    use crate::{Class, ClassifyLayer, ErrorKind, GatewayAuthLayer, Reason, Verdict};

    fn get(url: &str) -> Request<String> {
        Request::get(url).body(String::new()).unwrap()
    }

    #[test]
    fn verdicts_and_errors_are_what_was_asked_for() {
        use {Class as C, ErrorKind as K};

        for class in [C::Ok, C::Transient, C::Rate, C::Identity, C::Terminal] {
            assert_eq!(verdict(class).class(), class);
        }
        assert_eq!(verdict(C::Rate).wait(), Some(Duration::from_secs(1)));
        for kind in [
            K::Terminal,
            K::Gateway,
            K::Exhausted,
            K::RouteUnavailable,
            K::Overloaded,
            K::SessionRetired,
            K::Transport,
            K::Config,
            K::Storage,
        ] {
            assert_eq!(error(kind).kind(), kind);
        }
        assert_eq!(exhausted(Reason::Budget).reason(), Some(Reason::Budget));
    }

    #[tokio::test(start_paused = true)]
    async fn ready_made_replies_are_classified_as_named() {
        for (reply, expected) in [
            (Reply::page(), Class::Ok),
            (Reply::dripping(0.1), Class::Ok),
            (Reply::challenge(), Class::Identity),
            (Reply::rate("1"), Class::Rate),
            (Reply::reset(), Class::Transient),
            (Reply::cut(), Class::Transient),
            (Reply::stalled(), Class::Transient),
        ] {
            let client = ClassifyLayer::new().layer(Mock::always(reply.clone()));
            let class = match client.oneshot(get("https://shop.test/")).await {
                Ok(response) => response.extensions().get::<Verdict>().unwrap().class(),
                Err(error) => error.verdict().class(),
            };
            assert_eq!(class, expected, "{reply:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_dripping_body_waits_before_each_byte() {
        let start = Instant::now();
        let body = Reply::dripping(1.0).into_body().collect().await.unwrap();
        assert_eq!(body.to_bytes(), PAGE);
        assert_eq!(start.elapsed().as_secs(), PAGE.len() as u64);
    }

    #[tokio::test]
    async fn invalid_input_is_an_error() {
        for reply in [
            Reply::status(7),
            Reply::page().header("a b", "c"),
            Reply::page().trailer("a", "\n").after(f64::NAN).drip(-1.0),
        ] {
            let error = Mock::always(reply).oneshot(get("/")).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        }
        assert!(TestCertificate::new(["b\u{fc}cher.test"]).is_err());
    }

    #[test]
    fn a_gateway_outside_a_runtime_is_an_error() {
        assert!(TestGateway::start(script([])).is_err());
    }

    #[tokio::test]
    async fn a_gateway_serves_the_hosts_of_its_certificate() {
        let certificate = TestCertificate::new(["books.test"]).unwrap();
        let server = TestGateway::start(script([]))
            .unwrap()
            .with_certificate(certificate);
        let client = GatewayAuthLayer::new(server.login().unwrap()).layer(server.transport());
        assert!(
            client
                .clone()
                .oneshot(get("https://books.test/"))
                .await
                .is_ok()
        );
        assert!(client.oneshot(get("https://shop.test/")).await.is_err());
    }
}
