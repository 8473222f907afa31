//! Long bodies that break, or that take long.

use crate::prelude::*;

/// `Reply::cut` declares ten times what it sends.
const LENGTH: usize = 10_000;
const CUT: usize = 1000;

fn file(version: u64) -> Vec<u8> {
    let mut dice = fastrand::Rng::with_seed(version);
    (0..LENGTH).map(|_| dice.alphabetic() as u8).collect()
}

fn cut() -> Reply {
    Reply::ok(file(1)[..CUT].to_vec()).fault(Fault::Cut)
}

fn rest(version: u64, etag: &str) -> Reply {
    let range = format!("bytes {CUT}-{}/{LENGTH}", LENGTH - 1);
    let rest = Reply::status(206).chunk(file(version)[CUT..].to_vec());
    rest.header("content-range", range).header("etag", etag)
}

async fn download(toml: &str, site: &Mock) -> (Result<Response<Bytes>, Error>, EgressLayer) {
    let config = Config::from_toml(&format!("[defaults]\n{toml}")).unwrap();
    let layer = EgressLayer::new(gateway()).config(&config);
    (fetch(&layer.layer(site.clone()), get(URL)).await, layer)
}

#[tokio::test(start_paused = true)]
async fn a_file_with_an_etag_goes_on_with_a_range() {
    let site = Mock::script([cut().header("etag", "\"1\""), rest(1, "\"1\"")]);
    let (result, layer) = download("body_limit = 100", &site).await;
    assert_eq!(*result.unwrap().body(), file(1));
    let headers = &site.hits()[1].headers;
    assert_eq!(
        [&headers["range"], &headers["if-range"]],
        ["bytes=1000-", "\"1\""]
    );
    assert_eq!(layer.snapshot().hosts()[0].total().requests_ok(), 1);
}

#[tokio::test(start_paused = true)]
async fn any_other_is_fetched_again() {
    for (rule, etag) in [("", "W/\"1\""), ("reject = \"never\"", "\"1\"")] {
        let site = Mock::script([cut().header("etag", etag), Reply::ok(file(1))]);
        let (result, _) = download(&format!("body_limit = 100\n{rule}"), &site).await;
        assert_eq!(*result.unwrap().body(), file(1));
        assert!(!site.hits()[1].headers.contains_key("range"));
    }
}

#[tokio::test(start_paused = true)]
async fn two_versions_are_never_joined() {
    for second in [
        rest(2, "\"2\""),
        Reply::ok(file(2)),
        Reply::ok(file(1)[..500].to_vec()),
    ] {
        let site = Mock::script([cut().header("etag", "\"1\""), second]);
        let error = download("body_limit = 100", &site).await.0.unwrap_err();
        assert!(
            error.to_string().contains("no longer sends the same file"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_always_breaks_in_one_place_is_given_up() {
    let site = Mock::always(cut());
    let error = download("body_limit = 100", &site).await.0.unwrap_err();
    assert_eq!((error.kind(), site.count()), (ErrorKind::Transport, 3));
}

#[tokio::test(start_paused = true)]
async fn a_steady_download_may_take_longer_than_the_timeout() {
    let slow = |chunk: usize| (0..300).fold(Reply::status(200), |it, _| it.chunk(vec![0; chunk]));
    let site = Mock::always(slow(10_000).drip(1.0));
    assert_eq!(download("", &site).await.0.unwrap().body().len(), 3_000_000);

    let trickle = Mock::always(slow(100).drip(1.0));
    assert!(download("max_attempts = 1", &trickle).await.0.is_err());
}
