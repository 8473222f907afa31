use std::io::Write;

use Class::{Identity, Rate, Terminal, Transient};
use tower_http::decompression::DecompressionLayer;

use crate::prelude::*;

pub async fn judge_with(layer: ClassifyLayer, request: Req, reply: Reply) -> Verdict {
    verdict(&layer.layer(Mock::always(reply)).oneshot(request).await).clone()
}

pub async fn judge(rules: Rules, reply: Reply) -> Verdict {
    judge_with(ClassifyLayer::new().defaults(rules), get(URL), reply).await
}

fn article() -> Rules {
    Rules::new().require("<article")
}

#[tokio::test]
async fn each_status_has_its_class() {
    for (class, statuses) in [
        (Class::Ok, &[101, 200, 204, 301, 302, 304][..]),
        (Transient, &[408, 421, 425, 500, 502, 503, 504, 520]),
        (Rate, &[429]),
        (Identity, &[403, 999]),
        (Terminal, &[400, 401, 404, 405, 407, 413, 451, 501, 505]),
    ] {
        for status in statuses {
            assert_eq!(
                judge(Rules::new(), Reply::status(*status)).await.class(),
                class,
                "{status}"
            );
        }
    }
    for (status, class) in [(403, Rate), (413, Rate), (503, Rate), (502, Transient)] {
        let verdict = judge(
            Rules::new(),
            Reply::status(status).header("retry-after", "9"),
        )
        .await;
        assert_eq!(
            (verdict.class(), verdict.wait()),
            (class, Some(secs(9.0))),
            "{status}"
        );
    }
}

#[tokio::test]
async fn retry_after_is_read_in_every_form() {
    // The server's clock is decades from ours.
    let wait = async |text| {
        judge(
            Rules::new(),
            Reply::rate(text).header("date", "Sun, 06 Nov 1994 08:49:07 GMT"),
        )
        .await
        .wait()
    };
    for (text, seconds) in [
        ("0.25", 0.25),
        ("+5", 5.0),
        ("3, 4", 4.0),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 30.0),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 30.0),
        ("Sun Nov  6 08:49:37 1994", 30.0),
        ("Sun, 06 Nov 1994 08:49:37 UTC", 30.0),
    ] {
        assert_eq!(wait(text).await, Some(secs(seconds)), "{text}");
    }
    for text in [
        "0",
        "-1",
        "NaN",
        "inf",
        "soon",
        "",
        "Sun, 06 Nov 1994 07:49:37 GMT",
        "Sun, 99 Nov",
    ] {
        assert_eq!(wait(text).await, None, "{text}");
    }
    for text in ["1e30", "1e999", "999999999999999999999999999999"] {
        assert!(wait(text).await.unwrap() > secs(1e8), "{text}");
    }
}

#[tokio::test]
async fn a_spent_quota_makes_a_403_a_rate_limit() {
    let date = "Sun, 09 Sep 2001 01:46:40 GMT"; // 1,000,000,000
    for headers in [
        &[("ratelimit", r#""day";r=9;t=999, "minute";r=0;t=30"#)][..],
        &[("ratelimit", r#""default";a=0;w=30"#)],
        &[("ratelimit", "limit=10, remaining=0, reset=30")],
        &[("ratelimit-remaining", "0"), ("ratelimit-reset", "30")],
        &[
            ("x-ratelimit-remaining", "0.0"),
            ("x-ratelimit-reset", "1000000030"),
            ("date", date),
        ],
        &[
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", "1000000030000"),
            ("date", date),
        ],
        &[
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", "99"),
            ("retry-after", "30"),
        ],
    ] {
        let reply = headers
            .iter()
            .fold(Reply::status(403), |reply, (name, value)| {
                reply.header(name, value)
            });
        let verdict = judge(Rules::new(), reply).await;
        assert_eq!(
            (verdict.class(), verdict.wait()),
            (Rate, Some(secs(30.0))),
            "{headers:?}"
        );
    }
    for left in ["7", "-1"] {
        let reply = Reply::status(403).header("x-ratelimit-remaining", left);
        assert_eq!(judge(Rules::new(), reply).await.class(), Identity);
    }
}

#[tokio::test]
async fn a_wait_is_read_in_the_spellings_that_apis_use() {
    let date = ("date", "Sun, 09 Sep 2001 01:46:40 GMT");
    let spent = ("x-ratelimit-remaining", "0");
    for headers in [
        &[spent, date, ("x-ratelimit-reset", "2001-09-09T01:52:40Z")][..],
        &[
            spent,
            date,
            ("x-ratelimit-reset", "2001-09-09T03:52:40.000+02:00"),
        ],
        &[
            spent,
            ("x-ratelimit-reset-after", "360.0"),
            ("x-ratelimit-reset", "1"),
        ],
        &[
            ("x-ratelimit-remaining-requests", "0"),
            ("x-ratelimit-reset-requests", "6m0s"),
            ("x-ratelimit-remaining-tokens", "9000"),
            ("x-ratelimit-reset-tokens", "20ms"),
        ],
        &[("x-ratelimit-reset-requests", "6m0s")],
        &[("x-ratelimit-reset", "360")],
        &[("x-ratelimit-reset-after", "360")],
        &[("retry-after-ms", "360000")],
    ] {
        let add = |reply: Reply, (name, value): &(&str, &str)| reply.header(name, value);
        let verdict = judge(Rules::new(), headers.iter().fold(Reply::status(429), add)).await;
        assert_eq!(verdict.wait(), Some(secs(360.0)), "{headers:?}");
    }
}

#[tokio::test]
async fn other_statuses_for_too_many_requests_are_rate() {
    for status in [420, 430, 529] {
        assert_eq!(
            judge(Rules::new(), Reply::status(status)).await.class(),
            Rate
        );
    }
}

#[tokio::test]
async fn each_rule_names_itself() {
    let many = ["aaaa", "bbbb", "real", "dddd"]
        .into_iter()
        .fold(Rules::new(), Rules::reject);
    let to_login = Reply::status(302).header("location", "/login?next=1");
    for (rules, reply, class, rule) in [
        (article(), Reply::page(), Class::Ok, "status"),
        (
            article().require("price"),
            Reply::page(),
            Identity,
            r#"require "price""#,
        ),
        (
            Rules::new().reject("real"),
            Reply::page(),
            Identity,
            r#"reject "real""#,
        ),
        (many, Reply::page(), Identity, r#"reject "real""#),
        (
            Rules::new().min_length(99),
            Reply::page(),
            Identity,
            "min_length 99",
        ),
        (
            Rules::new().block_redirect("/login"),
            to_login,
            Identity,
            r#"block_redirect "/login""#,
        ),
        (
            Rules::new().status(StatusCode::NOT_FOUND, Identity),
            Reply::status(404),
            Identity,
            "status rule",
        ),
        (
            article(),
            Reply::status(200),
            Identity,
            r#"require "<article""#,
        ),
    ] {
        let verdict = judge(rules, reply).await;
        assert_eq!((verdict.class(), verdict.rule()), (class, rule));
    }
}

#[tokio::test]
async fn a_validator_can_say_blocked_retry_or_terminal() {
    let rules = Rules::new().validate(|_, body| {
        let reply: serde_json::Value = serde_json::from_slice(body).map_err(Rejection::retry)?;
        let results = reply["results"]
            .as_array()
            .ok_or(Rejection::terminal("no list"))?;
        if results.is_empty() {
            Err(Rejection::blocked("empty"))
        } else {
            Ok(())
        }
    });
    for (body, class) in [
        (r#"{"results":[1]}"#, Class::Ok),
        (r#"{"results":[]}"#, Identity),
        ("{", Transient),
        ("{}", Terminal),
    ] {
        assert_eq!(
            judge(rules.clone(), Reply::ok(body)).await.class(),
            class,
            "{body}"
        );
    }
}

#[tokio::test]
async fn body_rules_leave_other_responses_alone() {
    for status in [204, 302, 304] {
        assert_eq!(
            judge(article(), Reply::status(status)).await.class(),
            Class::Ok,
            "{status}"
        );
    }
    let head = Request::head(URL).body(Full::default()).unwrap();
    assert_eq!(
        judge_with(
            ClassifyLayer::new().defaults(article()),
            head,
            Reply::status(200)
        )
        .await
        .class(),
        Class::Ok
    );
    assert_eq!(judge(article(), Reply::status(404)).await.class(), Terminal);
}

#[tokio::test]
async fn rules_see_split_markers_and_bodies_that_are_not_utf8() {
    let reply = Reply::ok(&b"\xff<art"[..])
        .chunk(&b"icle>Gr\xfc"[..])
        .chunk(&b"\xdfe"[..]);
    assert_eq!(judge(article(), reply.clone()).await.class(), Class::Ok);
    assert_eq!(
        judge(article().reject(b"Gr\xfc\xdfe"), reply).await.class(),
        Identity
    );
}

#[tokio::test(start_paused = true)]
async fn a_requests_rules_replace_its_hosts_and_keep_its_timeout() {
    let layer = ClassifyLayer::new()
        .defaults(Rules::new().timeout(secs(1.0)))
        .host("SHOP.test", Rules::new().require("price"));
    let mut own = get(URL);
    own.extensions_mut().insert(article());
    assert_eq!(
        judge_with(layer.clone(), get(URL), Reply::page())
            .await
            .class(),
        Identity
    );
    assert_eq!(
        judge_with(layer.clone(), get("https://other.test/"), Reply::page())
            .await
            .class(),
        Class::Ok
    );
    assert_eq!(
        judge_with(layer.clone(), own.clone(), Reply::page())
            .await
            .class(),
        Class::Ok
    );
    assert_eq!(
        judge_with(layer, own, Reply::page().after(2.0))
            .await
            .rule(),
        "timed out after 1s"
    );
}

#[tokio::test]
async fn the_body_is_handed_on_unchanged_and_a_long_one_is_judged_on_its_start() {
    for (limit, partial) in [(1000, false), (10, true)] {
        let site = Mock::always(
            Reply::ok("<article>")
                .chunk("one ")
                .chunk("two")
                .trailer("x-sum", "7"),
        );
        let client = ClassifyLayer::new()
            .defaults(article().body_limit(limit))
            .layer(site);
        let result = client.oneshot(get(URL)).await;
        assert_eq!(
            (verdict(&result).class(), verdict(&result).is_partial()),
            (Class::Ok, partial)
        );
        let body = result.unwrap().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["x-sum"], "7");
        assert_eq!(body.to_bytes(), "<article>one two");
    }
}

#[tokio::test(start_paused = true)]
async fn streams_are_judged_by_the_head_and_fail_when_they_stall() {
    let stalling = Reply::ok("data: 1\n\n").fault(Fault::Stall);
    let events = stalling
        .clone()
        .header("content-type", "Text/Event-Stream; charset=utf-8");
    for (rules, reply) in [(article(), events), (article().head_only(true), stalling)] {
        let start = Instant::now();
        let result = ClassifyLayer::new()
            .defaults(rules)
            .layer(Mock::always(reply))
            .oneshot(get(URL))
            .await;
        assert_eq!((verdict(&result).class(), since(start)), (Class::Ok, 0.0));
        let error = result.unwrap().collect().await.unwrap_err();
        assert_eq!(
            (error.to_string(), since(start)),
            ("the body stalled for 30s".into(), 30.0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_timeout_covers_head_and_body_and_a_refusal_outlives_its_body() {
    let start = Instant::now();
    let dripping = Reply::ok("x").drip(1.0).fault(Fault::Endless).after(20.0);
    assert_eq!(
        (judge(Rules::new(), dripping).await.class(), since(start)),
        (Transient, 30.0)
    );
    assert_eq!(
        judge(
            Rules::new(),
            Reply::status(403).chunk("x").fault(Fault::Cut)
        )
        .await
        .class(),
        Identity
    );
    let start = Instant::now();
    assert_eq!(
        (
            judge(Rules::new(), Reply::rate("5").fault(Fault::Stall))
                .await
                .class(),
            since(start)
        ),
        (Rate, 0.0)
    );
}

#[tokio::test]
async fn a_cut_download_is_retried_and_never_spliced() {
    for cut in [
        Reply::ok(vec![b'x'; 10_000]),
        Reply::ok(gzip(&[b'x'; 10_000])).header("content-encoding", "gzip"),
    ] {
        let server = TestGateway::start(script([cut.fault(Fault::Cut)]));
        let retry = IdentityRetryLayer::new().defaults(Retries::new().backoff(secs(0.01)));
        let result = fetch(
            &EgressLayer::new(server.login())
                .retry(retry)
                .layer(server.transport()),
            get(URL),
        )
        .await;
        assert_eq!(verdict(&result).attempt(), 2);
        assert_eq!(result.unwrap().body(), PAGE);
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_block_page_has_the_same_class_in_every_encoding() {
    const WALL: &[u8] = b"<html>Are you a person?</html>";
    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    deflate.write_all(WALL).unwrap();
    let mut br = Vec::new();
    brotli::CompressorWriter::new(&mut br, 4096, 5, 20)
        .write_all(WALL)
        .unwrap();
    for (encoding, body) in [
        ("identity", WALL.to_vec()),
        ("gzip", gzip(WALL)),
        ("GZIP", gzip(WALL)),
        ("x-gzip", gzip(WALL)),
        ("deflate", deflate.finish().unwrap()),
        ("br", br),
        ("zstd", zstd::encode_all(WALL, 0).unwrap()),
    ] {
        let server = TestGateway::start(script([
            Reply::ok(body).header("content-encoding", encoding)
        ]));
        let client = ServiceBuilder::new()
            .layer(ClassifyLayer::new().defaults(Rules::new().reject("a person")))
            .layer(DecompressionLayer::new())
            .layer(GatewayAuthLayer::new(server.login()))
            .service(server.transport());
        let result = fetch(&client, get("http://shop.test/")).await;
        assert_eq!(
            (verdict(&result).class(), verdict(&result).rule()),
            (Identity, r#"reject "a person""#),
            "{encoding}"
        );
    }
}

#[tokio::test]
async fn an_empty_body_that_claims_an_encoding_is_no_failure() {
    for status in [200, 302] {
        let site = Mock::always(Reply::status(status).header("content-encoding", "gzip"));
        let client = ClassifyLayer::new().layer(DecompressionLayer::new().layer(site));
        assert_eq!(verdict(&fetch(&client, get(URL)).await).class(), Class::Ok);
    }
}

#[tokio::test]
async fn a_body_that_inflates_to_a_gigabyte_is_buffered_only_to_the_cap() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    (0..1024).for_each(|_| encoder.write_all(&[b' '; 1 << 20]).unwrap());
    let site =
        Mock::always(Reply::ok(encoder.finish().unwrap()).header("content-encoding", "zstd"));
    let client = ClassifyLayer::new()
        .defaults(article())
        .layer(DecompressionLayer::new().layer(site));
    let result = client.oneshot(get(URL)).await;
    assert_eq!(
        (verdict(&result).class(), verdict(&result).is_partial()),
        (Class::Ok, true)
    );
    let buffered = result
        .unwrap()
        .frame()
        .await
        .unwrap()
        .unwrap()
        .into_data()
        .unwrap();
    assert_within(buffered.len() as f64 / f64::from(1 << 20), 4.0, 4.1);
}

#[tokio::test]
async fn a_body_that_is_still_compressed_fails_with_rules_and_warns_once_without() {
    let (events, site) = (
        Events::capture(),
        Mock::always(Reply::ok(gzip(b"x")).header("content-encoding", "gzip")),
    );
    let error = fetch(
        &ClassifyLayer::new().defaults(article()).layer(site.clone()),
        get(URL),
    )
    .await
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(
        error.to_string().contains("gzip") && error.to_string().contains("DecompressionLayer"),
        "{error}"
    );

    let client = ClassifyLayer::new().layer(site);
    assert!(
        join_all([fetch(&client, get(URL)), fetch(&client, get(URL))])
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!(events.named("body_encoded").len(), 1);
}

#[tokio::test]
async fn a_rule_that_fails_ten_identities_in_a_row_warns_once() {
    let events = Events::capture();
    let stack = |site| {
        ClassifyLayer::new()
            .defaults(article())
            .layer(auth().layer(site))
    };
    let often_wrong = stack(Mock::new(|hit| {
        if hit.number % 10 == 0 {
            Reply::page()
        } else {
            Reply::ok("x")
        }
    }));
    let never_right = stack(Mock::always(Reply::ok("x").after(0.01)));
    for _ in 0..30 {
        fetch(&often_wrong, get(URL)).await.unwrap();
    }
    join_all((0..30).map(|_| fetch(&never_right, leased(URL, Lease::sticky("one"))))).await;
    assert_eq!(events.named("rule_never_passes").len(), 0);
    join_all((0..30).map(|_| fetch(&never_right, get(URL)))).await;
    assert_eq!(events.named("rule_never_passes").len(), 1);
}

#[tokio::test]
async fn a_request_keeps_its_hosts_rules_unless_it_brings_its_own() {
    let layer = ClassifyLayer::new().defaults(Rules::new().require("price"));
    for (rules, class) in [
        (Rules::new().timeout(secs(90.0)), Identity),
        (Rules::none(), Class::Ok),
    ] {
        let mut request = get(URL);
        request.extensions_mut().insert(rules);
        assert_eq!(
            judge_with(layer.clone(), request, Reply::page())
                .await
                .class(),
            class
        );
    }
}

#[tokio::test]
async fn a_requests_own_rules_replace_only_the_keys_that_they_set() {
    for (own, class) in [
        (Rules::new().require("x"), Class::Ok),
        (Rules::none(), Class::Ok),
        (Rules::new().reject("y"), Identity),
        (Rules::new().block_redirect("/wall"), Identity),
        (Rules::new().min_length(1), Identity),
        (Rules::new().status(StatusCode::GONE, Identity), Identity),
        (Rules::new().validate(|_, _| Ok(())), Identity),
    ] {
        let layer = ClassifyLayer::new().defaults(article());
        let mut request = get(URL);
        request.extensions_mut().insert(own.clone());
        let verdict = judge_with(layer, request, Reply::ok("x")).await;
        assert_eq!(verdict.class(), class, "{own:?}");
    }
}

#[tokio::test]
async fn a_host_with_no_rules_inherits_none() {
    let defaults = article()
        .reject("x")
        .min_length(100)
        .status(StatusCode::OK, Identity)
        .block_redirect("/wall")
        .validate(|_, _| Err(classify::Rejection::blocked("never")));
    let layer = ClassifyLayer::new()
        .defaults(defaults)
        .host("shop.test", Rules::none());
    let to_wall = Reply::status(302).header("location", "/wall");
    for reply in [Reply::ok("x"), to_wall] {
        let verdict = judge_with(layer.clone(), get(URL), reply).await;
        assert_eq!(verdict.class(), Class::Ok, "{verdict}");
    }
}

#[tokio::test]
async fn a_body_limit_of_zero_is_an_error_that_names_it() {
    let layer = ClassifyLayer::new().defaults(Rules::new().body_limit(0));
    let error = fetch(&layer.layer(Mock::script([])), get(URL)).await;
    assert!(error.unwrap_err().to_string().contains("`body_limit`"));
}
