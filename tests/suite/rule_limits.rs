//! Rules that are limited by path and content type.

use Class::{Identity, Ok, Terminal};

use crate::{classify::judge_with, prelude::*};

async fn class(rules: &Rules, path: &str, reply: Reply) -> Class {
    let layer = ClassifyLayer::new().defaults(rules.clone());
    judge_with(layer, get(&format!("https://shop.test{path}")), reply)
        .await
        .class()
}

#[tokio::test]
async fn rules_apply_only_on_their_paths_and_signatures_everywhere() {
    let rules = Rules::new()
        .require("<article")
        .status(StatusCode::NOT_FOUND, Identity)
        .path("/p/*")
        .path("/thé")
        .except_path("*.jpg");
    for (path, is_covered) in [
        ("/p/1?as=.jpg", true),
        ("/th%C3%A9", true),
        ("/p/1.jpg?w=9", false),
        ("/robots.txt", false),
    ] {
        let expected = if is_covered {
            [Identity; 2]
        } else {
            [Ok, Terminal]
        };
        let other = class(&rules, path, Reply::ok("x")).await;
        assert_eq!(
            [other, class(&rules, path, Reply::status(404)).await],
            expected,
            "{path}"
        );
        assert_eq!(class(&rules, path, Reply::challenge()).await, Identity);
    }
}

#[tokio::test]
async fn a_redirect_rule_applies_only_to_redirects_on_its_paths() {
    let rules = Rules::new().block_redirect("/wall").path("/p/*");
    for (path, status, expected) in [("/p/1", 302, Identity), ("/p/1", 201, Ok), ("/", 302, Ok)] {
        let reply = Reply::status(status).header("location", "/wall");
        assert_eq!(
            class(&rules, path, reply).await,
            expected,
            "{path} {status}"
        );
    }
}

#[tokio::test]
async fn an_empty_list_in_a_file_overrides_the_default() {
    let page: fn() -> Reply = || Reply::ok("x").header("content-type", "text/html");
    let wall: fn() -> Reply = || Reply::status(302).header("location", "/wall");
    let cases = [
        ("require = ['y']", "require = []", page, Ok),
        ("reject = ['x']", "reject = []", page, Ok),
        (
            "block_redirect = ['/wall']",
            "block_redirect = []",
            wall,
            Ok,
        ),
        ("status = { 200 = 'identity' }", "status = {}", page, Ok),
        ("min_length = 9\npath = ['/a']", "path = []", page, Identity),
        (
            "min_length = 9\nexcept_path = ['/']",
            "except_path = []",
            page,
            Identity,
        ),
        (
            "min_length = 9\ncontent_type = ['a/b']",
            "content_type = []",
            page,
            Identity,
        ),
    ];
    for (default, empty, reply, expected) in cases {
        let text = format!("[defaults]\n{default}\n[hosts.'shop.test']\n{empty}");
        let layer = Config::from_toml(&text).unwrap().classify_layer();
        let judge = |url| judge_with(layer.clone(), get(url), reply());
        assert_eq!(judge(URL).await.class(), expected, "{empty}");
        assert_ne!(
            judge("https://other.test/").await.class(),
            expected,
            "{default}"
        );
    }
}

#[tokio::test]
async fn body_rules_apply_to_their_content_types_and_to_a_response_with_none() {
    let rules = Rules::new()
        .min_length(99)
        .content_type("Text/HTML")
        .content_type("*+xml");
    for (content_type, expected) in [
        ("TEXT/html ; charset=utf-8", Identity),
        ("application/xhtml+xml", Identity),
        ("", Identity),
        ("image/png", Ok),
    ] {
        let reply = Reply::ok("x").header("content-type", content_type);
        assert_eq!(class(&rules, "/", reply).await, expected, "{content_type}");
    }
    assert_eq!(class(&rules, "/", Reply::ok("x")).await, Identity);
}

#[tokio::test]
async fn a_requests_own_rules_are_not_limited_by_its_hosts_paths() {
    let layer = ClassifyLayer::new().defaults(Rules::new().require("a").path("/p/*"));
    for (own, expected) in [
        (Rules::new().require("a"), Identity),
        (Rules::new().timeout(secs(9.0)), Ok),
    ] {
        let mut request = get(URL);
        request.extensions_mut().insert(own);
        assert_eq!(
            judge_with(layer.clone(), request, Reply::ok("x"))
                .await
                .class(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn limits_from_a_file_hold_for_a_replayed_letter() {
    let config = Config::from_toml(
        r#"[hosts."shop.test"]
        require = "<article"
        except_path = ["/robots.txt"]
        content_type = ["text/*"]
        max_attempts = 1
        replay_after = "0s""#,
    );
    let queue = DeadLetterQueue::memory();
    let site = Mock::new(|hit| match &*hit.path {
        _ if hit.number < 2 => Reply::status(500),
        "/logo" => Reply::ok("x").header("content-type", "image/png"),
        _ => Reply::ok("x").header("content-type", "text/plain"),
    });
    let egress = EgressLayer::new(gateway()).dead_letter(DeadLetterLayer::new(&queue));
    let client = egress.config(&config.unwrap()).layer(site);
    for path in ["robots.txt", "logo"] {
        assert!(
            fetch(&client, get(&format!("{URL}{path}")))
                .await
                .unwrap_err()
                .is_parked()
        );
    }
    let mut replay = queue.replay();
    for _ in 0..2 {
        let letter = replay.next().await.unwrap().unwrap();
        assert_eq!(
            fetch(&client, letter.request::<Full<Bytes>>())
                .await
                .unwrap()
                .body(),
            "x"
        );
    }
    assert_eq!(
        fetch(&client, get(URL))
            .await
            .unwrap_err()
            .verdict()
            .class(),
        Identity
    );
}

#[test]
fn a_pattern_that_could_never_match_is_an_error() {
    for (key, value) in [
        ("path", "products"),
        ("except_path", "/a?b=*"),
        ("content_type", "html"),
    ] {
        let error = Config::from_toml(&format!("[defaults]\n{key} = {value:?}")).unwrap_err();
        assert!(
            error
                .to_string()
                .contains(&format!("`{key}` {value:?} must")),
            "{error}"
        );
    }
}
