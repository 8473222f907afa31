use tower_egress::classify::Signature;

use crate::{
    classify::{judge, judge_with},
    prelude::*,
};

fn html(status: u16, body: &str) -> Reply {
    let page =
        format!("<!DOCTYPE html><html><head></head><body>{body}<p>One moment.</p></body></html>");
    Reply::status(status)
        .chunk(page)
        .header("content-type", "text/html")
}

const BODIES: [(&str, u16, &str); 11] = [
    (
        "cloudflare-challenge",
        503,
        "<script>window._cf_chl_opt={}</script>",
    ),
    (
        "cloudflare-challenge",
        200,
        r#"<div class="cf-browser-verification"></div>"#,
    ),
    (
        "cloudflare-challenge",
        200,
        r#"<form action="/?__cf_chl_rt_tk=1"></form>"#,
    ),
    (
        "cloudflare-block",
        403,
        r#"<div id="cf-error-details"></div>"#,
    ),
    (
        "datadome",
        401,
        r#"<script src="https://ct.captcha-delivery.com/c.js"></script>"#,
    ),
    ("perimeterx", 403, r#"<div id="px-captcha"></div>"#),
    ("akamai", 200, r#"<div id="sec-if-cpt-container"></div>"#),
    (
        "imperva",
        200,
        "<iframe>Request unsuccessful. Incapsula incident ID: 1-2</iframe>",
    ),
    ("imperva", 200, "<title>Pardon Our Interruption</title>"),
    (
        "amazon",
        200,
        r#"<form action="/errors/validateCaptcha"></form>"#,
    ),
    (
        "anubis",
        200,
        r#"<script id="anubis_challenge" type="application/json">{}</script>"#,
    ),
];

#[tokio::test]
async fn each_vendors_challenge_is_a_block_that_carries_its_name() {
    let by_head = [
        (
            "cloudflare-challenge",
            Reply::status(503).header("cf-mitigated", "challenge"),
        ),
        (
            "aws-waf",
            Reply::status(202).header("x-amzn-waf-action", "challenge"),
        ),
        (
            "aws-waf",
            Reply::status(405).header("x-amzn-waf-action", "captcha"),
        ),
        (
            "vercel",
            Reply::status(403).header("x-vercel-mitigated", "challenge"),
        ),
        (
            "google",
            Reply::status(302).header("location", "https://search.test/sorry/index?q=1"),
        ),
        ("linkedin", Reply::status(999)),
        (
            "akamai",
            Reply::ok("<html><meta content=\"5; URL='/?bm-ve").chunk("rify=AA'\">"),
        ),
    ];
    for (name, reply) in BODIES
        .map(|(name, status, body)| (name, html(status, body)))
        .into_iter()
        .chain(by_head)
    {
        let verdict = judge(Rules::new(), reply).await;
        assert_eq!((verdict.class(), verdict.rule()), (Class::Identity, name));
    }
}

#[tokio::test]
async fn a_challenge_with_no_words_or_with_only_weak_marks_is_known_by_all_of_its_page() {
    let page = |body: &'static str| Reply::ok(body);
    let to = |location| Reply::status(302).header("location", location);
    for (name, reply) in [
        (
            "fastly",
            page("<title>Client Challenge</title><p>Wait<script>load('/_fs-ch-x/a.js')</script>"),
        ),
        (
            "fastly",
            page("<!doctype html><script src=/_fs-ch-x/a.js></script>"),
        ),
        (
            "f5",
            page("<title>Request Rejected</title><body>The requested URL was rejected. Ask."),
        ),
        (
            "imperva",
            page(
                "<html>\n<meta name=robots>\n<script src='/_Incapsula_Resource?a'></script><body>",
            ),
        ),
        (
            "radware",
            page("<title>Radware Bot Manager Captcha</title><p>Solve this"),
        ),
        ("radware", to("https://validate.perfdrive.com/?ssa=1")),
        (
            "siteground",
            Reply::status(202).header("sg-captcha", "challenge"),
        ),
        (
            "siteground",
            html(
                202,
                "<meta http-equiv=refresh content='0;/.well-known/sgcaptcha/'>",
            ),
        ),
        (
            "sucuri",
            html(307, "<script>var sucuri_cloudproxy_js='';</script>"),
        ),
        (
            "datadome",
            html(
                200,
                "<script>var dd={host:'geo.captcha-delivery.com'}</script>",
            ),
        ),
        (
            "datadome",
            html(
                200,
                "<iframe src='https://geo.captcha-delivery.com/captcha/?a'>",
            ),
        ),
        (
            "datadome",
            html(403, "<script>go('geo.captcha-delivery.com')</script>"),
        ),
        ("perimeterx", html(200, "<div id=px-captcha></div>")),
        ("perimeterx", html(403, "<div id=px-captcha hidden></div>")),
        (
            "akamai",
            html(
                200,
                "<div id=sec-if-cpt-container style='display: none'></div>",
            ),
        ),
    ] {
        let verdict = judge(Rules::new(), reply).await;
        assert_eq!((verdict.class(), verdict.rule()), (Class::Identity, name));
    }
    let queue = judge(Rules::new(), to("https://shop.queue-it.net/?c=shop&e=sale")).await;
    assert_eq!((queue.class(), queue.rule()), (Class::Rate, "queue-it"));
}

#[tokio::test]
async fn hidden_text_does_not_make_a_challenge_a_real_page() {
    for length in [3000, 100_000] {
        let filler = "x".repeat(length);
        for (opening, class) in [
            ("<div hidden>", Class::Identity),
            ("<style>#a{display:none}</style><div id=a>", Class::Identity),
            ("<style>#b{display:none}</style><div id=a>", Class::Ok),
            ("<div id=a>", Class::Ok),
        ] {
            let body = format!("{}{opening}<b>{filler}</b></div>", BODIES[1].2);
            assert_eq!(judge(Rules::new(), html(200, &body)).await.class(), class);
        }
    }
}

#[tokio::test]
async fn an_app_that_is_only_ready_for_a_challenge_is_ok() {
    for shell in [
        "<script>allow(['geo.captcha-delivery.com'])</script><div id=app></div>",
        "<div id=app></div><div id=px-captcha style='display:none'></div>",
        "<div hidden><div id=px-captcha></div></div><script>show('px-captcha')</script>",
        "<style>#px-captcha { display: none }</style><div id=px-captcha></div>",
        "<div id=app></div><script src='/_Incapsula_Resource?a'></script>",
        "<title>Shop</title><script src='/_fs-ch-x/challenge.js'></script>",
        "<title>Client Challenge</title><p>How we helped a bakery.",
        "<title>Request Rejected</title><p>Your leave was not approved.",
    ] {
        let verdict = judge(Rules::new(), Reply::ok(shell)).await;
        assert_eq!(verdict.class(), Class::Ok, "{shell}: {verdict}");
    }
    let own_page = Reply::status(302).header("location", "/sorry/index.html?from=cart");
    assert_eq!(judge(Rules::new(), own_page).await.class(), Class::Ok);
}

#[tokio::test]
async fn a_challenge_with_a_rate_limit_is_waited_out() {
    let vercel = Reply::status(429).header("x-vercel-mitigated", "challenge");
    for reply in [
        vercel,
        html(429, BODIES[0].2),
        html(503, BODIES[0].2).header("retry-after", "5"),
    ] {
        assert_eq!(judge(Rules::new(), reply).await.class(), Class::Rate);
    }
}

#[tokio::test]
async fn ordinary_pages_that_look_suspicious_are_ok() {
    let markup = BODIES.map(|(_, _, body)| body).concat();
    let escaped = markup
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace("Incapsula incident ID", "");
    let prose = "<p>A long piece on how sites tell programs from people.</p>".repeat(60);
    let json = serde_json::json!({"markers": markup.replace("</script>", "")});
    for (what, reply) in [
        (
            "a form with a widget",
            html(
                200,
                r#"<form><div class="g-recaptcha"></div>captcha, enable javascript</form>"#,
            ),
        ),
        (
            "vendors' everyday scripts",
            html(
                200,
                r#"<script src="/cdn-cgi/challenge-platform/a.js"></script><script src="/_Incapsula_Resource"></script>"#,
            ),
        ),
        (
            "an article that embeds the markers",
            html(200, &format!("{markup}{prose}")),
        ),
        (
            "a short note that quotes them",
            html(200, &format!("<code>{escaped}</code>")),
        ),
        (
            "an app whose data quotes them",
            html(
                200,
                &format!(r#"<script type="application/json">{json}</script>"#),
            ),
        ),
        (
            "a comment, a style and a link",
            html(
                200,
                r#"<!-- px-captcha --><style>#px-captcha{}</style><a href="/?bm-verify=1">x</a>"#,
            ),
        ),
        (
            "a page behind a solved challenge",
            html(200, r#"<link rel="canonical" href="/?__cf_chl_tk=1">"#),
        ),
        ("JSON", Reply::ok(json.to_string())),
        (
            "XML",
            Reply::ok(r#"<feed id="px-captcha"/>"#).header("content-type", "application/xml"),
        ),
        (
            "a short JSON reply",
            Reply::ok("{}")
                .header("server", "cloudflare")
                .header("x-datadome", "protected"),
        ),
        ("no content", Reply::status(204)),
        (
            "a redirect",
            Reply::status(302).header("location", "/sorry"),
        ),
    ] {
        let verdict = judge(Rules::new(), reply).await;
        assert_eq!(verdict.class(), Class::Ok, "{what}: {verdict}");
    }
}

#[tokio::test]
async fn a_cdns_ordinary_error_page_is_transient() {
    for status in [500, 502, 503, 522] {
        assert_eq!(
            judge(Rules::new(), html(status, BODIES[3].2)).await.class(),
            Class::Transient
        );
    }
}

#[tokio::test]
async fn signatures_can_be_added_and_turned_off() {
    let (anubis, ours) = (
        html(200, BODIES[10].2),
        html(200, "<h1>Prove yourself</h1>"),
    );
    let layer = ClassifyLayer::new()
        .without_signature("anubis")
        .signature(Signature::new("ours").text("Prove yourself"));
    assert_eq!(
        judge_with(layer.clone(), get(URL), anubis.clone())
            .await
            .class(),
        Class::Ok
    );
    assert_eq!(
        judge_with(layer, get(URL), ours.clone()).await.rule(),
        "ours"
    );
    assert_eq!(
        judge(Rules::new().signatures(false), anubis).await.class(),
        Class::Ok
    );
    for wrong in [
        ClassifyLayer::new().without_signature("anubiss"),
        ClassifyLayer::new().signature(Signature::new("anubiss")),
    ] {
        assert!(
            judge_with(wrong, get(URL), ours.clone())
                .await
                .rule()
                .contains("anubiss")
        );
    }
}

#[tokio::test]
async fn a_security_policy_that_names_a_vendor_is_no_challenge() {
    let shell = r#"<html><meta http-equiv="Content-Security-Policy" content="frame-src *.captcha-delivery.com"><div id="app">"#;
    assert_eq!(
        judge(Rules::new(), Reply::ok(shell)).await.class(),
        Class::Ok
    );
}

#[tokio::test]
async fn required_text_counts_wherever_it_is_in_a_long_page() {
    let layer = ClassifyLayer::new().defaults(Rules::new().require("<article"));
    for after in [0, 1020, 50_000] {
        let page = format!(
            "{}<article{}",
            " ".repeat(50_000 - after),
            " ".repeat(after)
        );
        let result = fetch(&layer.layer(Mock::always(Reply::ok(page))), get(URL)).await;
        assert_eq!(verdict(&result).class(), Class::Ok);
    }
}

#[tokio::test]
async fn a_title_is_a_mark_only_if_it_is_the_whole_title() {
    for (title, class) in [
        ("Pardon Our Interruption", Class::Identity),
        ("Pardon Our Interruption: a novel", Class::Ok),
    ] {
        let page = html(200, &format!("<title>{title}</title>"));
        assert_eq!(judge(Rules::new(), page).await.class(), class, "{title}");
    }
}
