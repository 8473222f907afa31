//! Pages that say what they are: gone, a rate limit or a wall. And how the user sees them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::prelude::*;

fn stack(toml: &str) -> EgressLayer {
    EgressLayer::new(gateway()).config(&Config::from_toml(&format!("[defaults]\n{toml}")).unwrap())
}

async fn judge(toml: &str, path: &str, reply: Reply) -> (Class, String) {
    let config = Config::from_toml(&format!("[defaults]\n{toml}")).unwrap();
    let client = config.classify_layer().layer(Mock::always(reply));
    let result = fetch(&client, get(&format!("{URL}{path}"))).await;
    (verdict(&result).class(), verdict(&result).rule().to_owned())
}

fn json(status: u16, body: &'static str) -> Reply {
    Reply::status(status)
        .chunk(body)
        .header("content-type", "application/json")
}

#[tokio::test(start_paused = true)]
async fn a_page_that_is_gone_fails_at_once_and_for_good() {
    for status in [200, 403] {
        let site = Mock::always(Reply::status(status).chunk("It is no longer sold."));
        let client = stack("require = \"price\"\ngone = \"no longer sold\"").layer(site.clone());
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert!(error.is_permanent(), "{error}");
        assert_eq!(
            (site.count(), error.verdict().rule()),
            (1, "gone \"no longer sold\"")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_under_another_status_is_waited_out_on_the_same_exit() {
    let waiting = |reply: Reply| reply.header("retry-after", "3");
    for (toml, refusal, wait) in [
        (
            "",
            waiting(Reply::ok("{}").header("mediawiki-api-error", "maxlag")),
            3.0,
        ),
        (
            "",
            waiting(json(200, r#"{"error": {"code": "busy"}}"#)),
            3.0,
        ),
        (
            "",
            json(
                200,
                r#"{"data": null, "errors": [{"type": "RATE_LIMITED"}]}"#,
            ),
            0.0,
        ),
        (
            "",
            json(
                403,
                r#"{"message": "You have exceeded a secondary rate limit"}"#,
            ),
            0.0,
        ),
        ("require = \"<article\"", waiting(Reply::ok("Busy")), 3.0),
        (
            "limited = \"slow down\"",
            Reply::status(403).chunk("Please slow down"),
            0.0,
        ),
    ] {
        let site = Mock::script([refusal]);
        let client = stack(toml).layer(site.clone());
        fetch(&client, leased(URL, Lease::sticky("s")))
            .await
            .unwrap();
        assert_eq!(exits(&site.hits()), [0, 0], "{toml}");
        assert!(site.gaps()[0] >= wait);
    }
}

#[tokio::test]
async fn data_that_only_speaks_of_a_rate_limit_is_a_page() {
    for body in [
        r#"{"rateLimit": {"remaining": 4}}"#,
        r#"{"error": null, "rate_limit": 60}"#,
        r#"{"errors": [], "title": "Too many requests"}"#,
        r#"{"data": {"error": "throttled"}}"#,
    ] {
        assert_eq!(judge("", "", json(200, body)).await.0, Class::Ok, "{body}");
    }
}

#[tokio::test]
async fn a_validator_can_name_a_rate_limit() {
    let rules = Rules::new().validate(|_, _| Err(Rejection::rate("busy")));
    let client = ClassifyLayer::new().defaults(rules).layer(Mock::script([]));
    assert_eq!(
        verdict(&fetch(&client, get(URL)).await).class(),
        Class::Rate
    );
}

#[tokio::test]
async fn the_newer_walls_are_named() {
    let script = "<script src=\"/.within.website/x/main.mjs\"></script>";
    let link = "<a href=\"https://git.gammaspectra.live/git/go-away\">go-away</a>";
    let checkpoint = Reply::status(429).header("x-vercel-mitigated", "challenge");
    for (reply, class, name) in [
        (
            Reply::ok(format!("{script}{}", "ก".repeat(1400))),
            Class::Identity,
            "anubis",
        ),
        (
            Reply::ok(format!("{script}<details>{}", "x".repeat(3000))),
            Class::Identity,
            "anubis",
        ),
        (
            Reply::ok("<form id=\"wsidchk-form\" hidden></form>"),
            Class::Identity,
            "imunify360",
        ),
        (Reply::status(418).chunk(link), Class::Identity, "go-away"),
        (Reply::ok(link), Class::Ok, "status"),
        (checkpoint, Class::Rate, "vercel"),
        (
            Reply::status(429).chunk(CHALLENGE),
            Class::Rate,
            "cloudflare-challenge",
        ),
    ] {
        assert_eq!(judge("", "", reply).await, (class, name.to_owned()));
    }
}

#[tokio::test]
async fn each_set_of_rules_applies_to_its_own_paths() {
    let toml = "path = \"/products/*\"\nrequire = \"price\"\n\
        [[defaults.also]]\npath = \"/api/*\"\nrequire = \"results\"\n\
        [[defaults.also]]\nreject = \"denied\"";
    for (path, body, rule) in [
        ("products/1", "results", "require \"price\""),
        ("api/1", "price", "require \"results\""),
        ("api/1", "results", "status"),
        ("about", "", "status"),
        ("products/1", "price denied", "reject \"denied\""),
    ] {
        assert_eq!(judge(toml, path, Reply::ok(body)).await.1, rule, "{path}");
    }
    let error = Config::from_toml("[[defaults.also]]\ntimeout = \"1s\"").unwrap_err();
    assert!(
        error.to_string().contains("unknown key `timeout`"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn the_hook_and_the_error_have_the_whole_page() {
    let page = format!("{}The reason", "x".repeat(100_000));
    let seen = Arc::<Mutex<Vec<_>>>::default();
    let log = seen.clone();
    let retry = IdentityRetryLayer::new().on_refused(move |it| {
        let session = it.exit().and_then(|exit| exit.session());
        log.lock().push((
            it.uri().clone(),
            it.body().len(),
            it.verdict().class(),
            session,
        ));
    });
    let site = Mock::always(Reply::status(403).chunk(page.clone()));
    let client = retry.layer(ClassifyLayer::new().layer(auth().layer(site)));
    let error = fetch(&client, leased(URL, Lease::sticky("s")))
        .await
        .unwrap_err();
    assert_eq!(
        (error.body(), error.uri().unwrap()),
        (page.as_bytes(), &URL.parse().unwrap())
    );
    let expected = |n| {
        (
            URL.parse().unwrap(),
            page.len(),
            Class::Identity,
            Some(SessionId::new("s", n)),
        )
    };
    assert_eq!(*seen.lock(), [0, 1, 2, 3].map(expected));
}

#[cfg(unix)]
#[tokio::test]
async fn crawl_saves_a_few_refused_pages_without_their_secrets() {
    let crawl = crate::crawl::Crawl::new(|hit| {
        let echo = format!(
            "Denied: {} {:?}",
            hit.path,
            hit.headers["authorization"]
                .as_bytes()
                .escape_ascii()
                .to_string()
        );
        Reply::status(403)
            .chunk(echo)
            .header("set-cookie", "id=cookie-secret; Path=/")
    });
    let job = |n| {
        format!(
            r#"{{"url": "{URL}{n}?key=query-secret", "headers": {{"authorization": "Bearer header-secret"}}}}"#
        )
    };
    crawl
        .run(
            format!("{}\n{}", job(1), job(2)).as_bytes(),
            "--jobs jobs --refused refused",
        )
        .await;
    let files: Vec<_> = std::fs::read_dir(crawl.folder.path().join("refused"))
        .unwrap()
        .collect();
    assert_eq!(files.len(), 3);
    for file in files {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        assert!(
            text.contains("Denied") && text.contains("url: https://shop.test/"),
            "{text}"
        );
        assert!(!text.contains("secret"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_sample_has_no_proxy_login_relative_token_or_quoted_cookie() {
    let saved = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let log = saved.clone();
    let retry = IdentityRetryLayer::new().on_refused(move |it| log.lock().extend(it.redacted()));
    let login = "Y3VzdG9tZXItYWNtZTpsb25nLXBhc3N3b3Jk";
    let page = format!("Denied: Basic {login} long-password cookie-secret");
    let reply = Reply::status(403).header("location", "/check?token=token-secret");
    let gateway = Gateway::new("http://127.0.0.1:1", "acme", "long-password").unwrap();
    let client = EgressLayer::new(gateway)
        .retry(retry)
        .layer(Mock::always(reply.chunk(page)));
    let mut request = get("http://shop.test/");
    request
        .headers_mut()
        .insert("cookie", "id=\"cookie-secret\"".parse().unwrap());
    fetch(&client, request).await.unwrap_err();
    let saved = String::from_utf8(saved.lock().clone()).unwrap();
    assert!(saved.contains("Denied"));
    for secret in [login, "long-password", "cookie-secret", "token-secret"] {
        assert!(!saved.contains(secret), "{saved}");
    }
}
