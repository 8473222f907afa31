//! Bodies that are long, cut short, or not what their head says.

use tower::util::MapResponse;

use crate::{classify::gzip, prelude::*};

const MIB: usize = 1 << 20;

type Transport = MapResponse<Mock, fn(Response<ReplyBody>) -> Response<ReplyBody>>;

/// A body has no `Content-Length`, unless its reply has `x-length`.
fn client(rules: Rules, site: &Mock) -> Egress<Transport> {
    let transport: Transport = MapResponse::new(site.clone(), |mut response| {
        let headers = response.headers_mut();
        match headers.remove("x-length") {
            Some(length) => headers.insert("content-length", length),
            None => headers.remove("content-length"),
        };
        response
    });
    let classify = ClassifyLayer::new().defaults(rules);
    EgressLayer::new(gateway())
        .classify(classify)
        .layer(transport)
}

/// A body of `count` MiB, and then `end`, in two parts so that it spans chunks.
fn long(count: usize, end: &'static str) -> Reply {
    let chunk = Bytes::from(vec![b'a'; MIB]);
    let filled = (0..count).fold(Reply::status(200), |reply, _| reply.chunk(chunk.clone()));
    let (left, right) = end.split_at(end.len() / 2);
    filled.chunk(left).chunk(right)
}

#[tokio::test(start_paused = true)]
async fn rules_see_all_of_a_long_body() {
    for (rules, failed_rule) in [
        (Rules::new().require("</html>"), None),
        (Rules::new().min_length(5 * MIB), None),
        (Rules::new().require("absent"), Some("require")),
        (Rules::new().reject("</html>"), Some("reject")),
        (Rules::new().min_length(6 * MIB), Some("min_length")),
        (Rules::new().validate(|_, _| Ok(())), Some("body_limit")),
    ] {
        let site = Mock::always(long(5, "</html>"));
        let result = fetch(&client(rules, &site), get(URL)).await;
        match (result.map(|response| response.body().len()), failed_rule) {
            (Ok(length), None) => assert_eq!((length, site.count()), (5 * MIB + 7, 1)),
            (Err(error), Some(rule)) => assert!(error.to_string().contains(rule), "{error}"),
            unexpected => panic!("{unexpected:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_plain_page_that_ends_in_the_middle_is_fetched_again() {
    for (content_type, cut, whole) in [
        ("text/html", "<html><p>one", "<html><p>one<p>two</html>"),
        ("application/json", r#"{"a":["]}"#, r#"{"a":["]}"]}"#),
        // This is how the site sends it.
        ("text/html", "<html><p>one", "<html><p>one"),
    ] {
        let reply = |body| Reply::ok(body).header("content-type", content_type);
        let site = Mock::script([cut, whole].map(reply));
        let client = client(Rules::new(), &site);
        let response = fetch(&client, get("http://shop.test/")).await.unwrap();
        assert_eq!((&response.body()[..], site.count()), (whole.as_bytes(), 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_not_the_whole_page_is_an_error_that_says_why() {
    let part = || Reply::ok("half");
    for (reply, why) in [
        (part().header("x-length", "8"), "4 of its 8 bytes"),
        (
            part().header("content-range", "bytes 0-3/8"),
            "a part of the page",
        ),
        (Reply::status(206).chunk("half"), "206"),
        (part().header("content-encoding", "compress"), "compress"),
    ] {
        let result = fetch(&client(Rules::new(), &Mock::always(reply)), get(URL)).await;
        let error = result.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_range_that_was_asked_for_is_a_page() {
    let part = Reply::status(206).header("content-range", "bytes 0-3/8");
    let client = client(
        Rules::new().require("absent"),
        &Mock::always(part.chunk("half")),
    );
    let request = Request::get(URL).header("range", "bytes=0-3");
    let response = fetch(&client, request.body(Full::<Bytes>::default()).unwrap()).await;
    assert_eq!(response.unwrap().body(), "half");
}

#[tokio::test(start_paused = true)]
async fn a_body_has_a_bound_by_default() {
    let client = client(Rules::new(), &Mock::always(long(257, "")));
    let mut body = client.oneshot(get(URL)).await.unwrap().into_body();
    let error = loop {
        if let Err(error) = body.frame().await.expect("the body ended") {
            break error;
        }
    };
    assert!(error.to_string().contains("`max_response`"), "{error}");
    assert!(error.billed_bytes() >= 256 << 20, "{error:?}");
}

#[tokio::test(start_paused = true)]
async fn text_has_a_bound_with_no_layer() {
    let response = Response::new(long(257, "").into_body());
    let error = text::read(response).await.map(|it| it.len()).unwrap_err();
    assert!(error.to_string().contains("256 MiB"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_body_that_drips_ends_after_an_hour() {
    let site = Mock::always(
        (0..1000)
            .fold(Reply::status(200), |reply, _| reply.chunk("a"))
            .drip(5.0),
    );
    let client = ClassifyLayer::new()
        .defaults(Rules::new().head_only(true))
        .layer(site);
    let start = Instant::now();
    let result = timeout(secs(7200.0), fetch(&client, get(URL))).await;
    let error = result.unwrap().unwrap_err();
    assert!(error.to_string().contains("body_timeout"), "{error}");
    assert_within(since(start), 3600.0, 3606.0);
}

#[test]
fn a_config_that_is_too_long_is_refused() {
    let error = Config::from_toml(&"\n".repeat(17 * MIB)).unwrap_err();
    assert!(error.to_string().contains("16 MiB"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_compressed_body_with_no_length_is_billed_as_it_came() {
    let head = Reply::status(200).header("content-encoding", "gzip");
    let site = Mock::always(head.chunk(gzip(&vec![b'a'; MIB])));
    let response = fetch(&client(Rules::new(), &site), get(URL)).await.unwrap();
    assert_eq!(response.body().len(), MIB);
    let billed = response.extensions().get::<Bill>().unwrap().bytes();
    assert_within(billed as f64, 1000.0, 20_000.0);
}
