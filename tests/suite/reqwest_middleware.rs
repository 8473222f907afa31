//! `EgressMiddleware`, on real sockets.

use std::io;

use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;
use reqwest_middleware::ClientWithMiddleware;
use tower_egress::middleware::{EgressMiddleware, egress_error};

use crate::{
    prelude::*,
    reqwest_client::{egress, transport},
};

fn client(layer: &EgressLayer) -> ClientWithMiddleware {
    EgressMiddleware::new(layer.layer(transport()))
        .into_client()
        .unwrap()
}

fn streamed(chunks: Vec<io::Result<&'static str>>) -> reqwest::Body {
    let frames = chunks
        .into_iter()
        .map(|it| it.map(Bytes::from).map(Frame::data));
    reqwest::Body::wrap(StreamBody::new(stream::iter(frames)))
}

#[tokio::test]
async fn a_response_has_its_final_url_and_its_verdict_and_the_lease_is_kept() {
    let redirect = Reply::status(302).header("location", "https://www.shop.test/end?page=2");
    let server = TestGateway::start(script([Reply::challenge(), redirect]));
    let request = client(&egress(server.login()))
        .get(URL)
        .header("x-job", "7");
    let request = request.with_extension(Lease::sticky("job").country("de"));
    let response = request.send().await.unwrap();

    assert_eq!(response.url().as_str(), "https://www.shop.test/end?page=2");
    let verdict = response.extensions().get::<Verdict>().unwrap();
    assert_eq!(verdict.class(), Class::Ok);
    assert_eq!(response.text().await.unwrap(), PAGE);
    assert_eq!(server.count(), 3);
    for hit in server.hits() {
        assert_eq!(hit.flag("country"), Some("de"));
        assert_eq!(hit.headers["x-job"], "7");
    }
}

#[tokio::test]
async fn nothing_is_sent_past_the_stack_and_any_stack_will_do() {
    let site = Mock::always(Reply::page());
    let url = format!("http://{}/page", site.listen(false).await);
    let server = TestGateway::start(script([]));
    let stack = GatewayAuthLayer::new(server.login()).layer(server.transport());
    let client = EgressMiddleware::new(stack).into_client().unwrap();
    let response = client.get(&url).send().await.unwrap();
    assert_eq!(response.url().as_str(), url);
    assert_eq!((server.count(), site.hits().len()), (1, 0));
}

#[tokio::test]
async fn our_error_can_be_matched() {
    let server = TestGateway::start(|_| Reply::status(404));
    let client = client(&egress(server.login()));
    for request in [client.get(URL), client.get(URL).timeout(secs(60.0))] {
        let error = request.send().await.unwrap_err();
        let ours = egress_error(&error).unwrap();
        assert_eq!(ours.kind(), ErrorKind::Terminal);
        assert_eq!(ours.status(), Some(StatusCode::NOT_FOUND));
        assert_eq!(error.to_string(), ours.to_string());
        assert!(!error.is_timeout());
    }
    let error = client.get("no URL").send().await.unwrap_err();
    assert!(egress_error(&error).is_none());
}

#[tokio::test]
async fn a_404_can_stay_a_response() {
    let server = TestGateway::start(|_| Reply::status(404));
    let retry = IdentityRetryLayer::new().defaults(Retries::new().terminal_as_response(true));
    let client = client(&egress(server.login()).retry(retry));
    assert_eq!(client.get(URL).send().await.unwrap().status(), 404);
}

#[tokio::test]
async fn the_timeout_covers_all_hops_and_the_request_is_parked() {
    let hop = Reply::status(302).header("location", "/next").after(0.4);
    let server = TestGateway::start(move |_| hop.clone());
    let queue = DeadLetterQueue::memory();
    let client = client(&egress(server.login()).dead_letter(DeadLetterLayer::new(&queue)));
    let error = client.get(URL).timeout(secs(1.0)).send().await.unwrap_err();
    assert!(error.is_timeout(), "{error:?}");
    let ours = egress_error(&error).unwrap();
    assert_eq!(ours.reason(), Some(Reason::Deadline), "{ours:?}");
    assert!(ours.is_parked(), "{ours:?}");
    assert!(server.count() <= 3);
}

#[tokio::test(start_paused = true)]
async fn the_timeout_holds_with_no_retry_layer() {
    let client = EgressMiddleware::new(Mock::always(Reply::page().after(60.0)))
        .into_client()
        .unwrap();
    let start = Instant::now();
    let error = client.get(URL).timeout(secs(5.0)).send().await.unwrap_err();
    assert!(error.is_timeout(), "{error:?}");
    assert_within(since(start), 5.0, 5.1);
}

#[tokio::test(start_paused = true)]
async fn the_timeout_covers_the_body() {
    let client = EgressMiddleware::new(Mock::always(Reply::dripping(1.0)))
        .into_client()
        .unwrap();
    let start = Instant::now();
    let response = client.get(URL).timeout(secs(5.0)).send().await.unwrap();
    let error = response.bytes().await.unwrap_err();
    assert!(error.is_timeout(), "{error:?}");
    assert!(egress_error(&error.into()).is_some());
    assert_within(since(start), 5.0, 5.1);
}

#[tokio::test]
async fn a_body_is_sent_again_after_a_307_and_after_a_block() {
    for body in ["q=tea".into(), streamed(vec![Ok("q="), Ok("tea")])] {
        let moved = Reply::status(307).header("location", "/search");
        let server = TestGateway::start(script([moved, Reply::challenge()]));
        let request = client(&egress(server.login())).post(URL).body(body);
        request
            .with_extension(Repeatable::new())
            .send()
            .await
            .unwrap();
        let bodies: Vec<_> = server.hits().into_iter().map(|hit| hit.body).collect();
        assert_eq!(bodies, ["q=tea"; 3]);
    }
}

#[tokio::test]
async fn a_stream_that_fails_or_is_too_long_is_not_sent() {
    let server = TestGateway::start(script([]));
    let stack = egress(server.login()).layer(transport());
    let client = EgressMiddleware::new(stack)
        .max_streamed_body(4)
        .into_client()
        .unwrap();
    let failing = vec![Ok("q="), Err(io::Error::other("the disk is gone"))];
    for (chunks, cause) in [
        (vec![Ok("q="), Ok("tea")], "max_streamed_body"),
        (failing, "the disk is gone"),
    ] {
        let result = client.post(URL).body(streamed(chunks)).send().await;
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(server.connections(), 0);

    client.post(URL).body("q=tea").send().await.unwrap();
    assert_eq!(server.hits()[0].body, "q=tea");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_is_a_timeout() {
    let retry = IdentityRetryLayer::new().defaults(Retries::new().deadline(secs(5.0)));
    let stack = retry.layer(Mock::always(Reply::page().after(60.0)));
    let client = EgressMiddleware::new(stack).into_client().unwrap();
    let error = client.get(URL).send().await.unwrap_err();
    assert!(error.is_timeout(), "{error:?}");
}
