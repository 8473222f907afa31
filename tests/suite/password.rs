use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use crate::prelude::*;

async fn try_login(server: &TestGateway, gateway: Gateway) -> Result<Response<Bytes>, Error> {
    fetch(
        &GatewayAuthLayer::new(gateway).layer(server.transport()),
        get("http://shop.test/"),
    )
    .await
}

fn from_file(server: &TestGateway, path: impl Into<std::path::PathBuf>) -> Gateway {
    Gateway::new(&server.url(), ACCOUNT, Password::file(path)).unwrap()
}

#[tokio::test]
async fn a_password_arrives_byte_for_byte_from_a_field_a_url_or_a_file() {
    let (server, file) = (
        TestGateway::start(script([])),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, format!("\u{feff}{PASSWORD}\r\n\r\n")).unwrap();
    let escaped = Gateway::from_url(&format!(
        "http://acme:p%40s%3As%23%2F%2541@{}/",
        server.address
    ));
    for gateway in [
        server.login(),
        escaped.unwrap(),
        from_file(&server, file.path()),
    ] {
        assert_eq!(try_login(&server, gateway).await.unwrap().body(), PAGE);
    }
}

#[tokio::test]
async fn an_unusable_file_stops_the_job_and_says_why() {
    let (server, file) = (
        TestGateway::start(script([])),
        tempfile::NamedTempFile::new().unwrap(),
    );
    for (content, why) in [
        (&b"\n"[..], "empty"),
        (b"a\nb", "second line"),
        (b"a\0b\0", "not UTF-8"),
        (b"\xe9", "line 1"),
    ] {
        std::fs::write(&file, content).unwrap();
        let error = try_login(&server, from_file(&server, file.path()))
            .await
            .unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Gateway);
        assert!(
            message.contains(why) && message.contains(file.path().to_str().unwrap()),
            "{message}"
        );
    }
    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn a_password_can_come_from_the_environment() {
    let server = TestGateway::start(script([]));
    let with = |name| Gateway::new(&server.url(), ACCOUNT, Password::env(name)).unwrap();
    server.set_password(env!("CARGO_PKG_NAME"));
    try_login(&server, with("CARGO_PKG_NAME")).await.unwrap();
    assert!(
        try_login(&server, with("NOT_SET_HERE"))
            .await
            .unwrap_err()
            .to_string()
            .contains("NOT_SET_HERE")
    );
}

#[cfg(unix)]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_request_fails_when_a_mounted_secret_is_swapped_under_load() {
    let folder = tempfile::tempdir().unwrap();
    let mount = |version: &str, password: &str| {
        let at = |name: &str| folder.path().join(name);
        std::fs::create_dir(at(version)).unwrap();
        std::fs::write(at(version).join("password"), password).unwrap();
        std::os::unix::fs::symlink(version, at("..next")).unwrap();
        std::fs::rename(at("..next"), at("..data")).unwrap();
    };
    mount("v1", PASSWORD);
    std::os::unix::fs::symlink("..data/password", folder.path().join("password")).unwrap();
    let server = TestGateway::start(|_| Reply::page().after(0.02));
    // More requests are under way than the retry budget could pay for.
    let limit = HostLimitLayer::new().defaults(Limit::new().concurrency(64));
    let retry = IdentityRetryLayer::new().defaults(Retries::new().reserve(0).transient_budget(0.0));
    let layer = EgressLayer::new(from_file(&server, folder.path().join("password")))
        .limit(limit)
        .retry(retry);
    let client = layer.layer(server.transport());

    let requests =
        (0..600).map(|_| tokio::spawn(fetch(&client, post("http://shop.test/", "once"))));
    let requests: Vec<_> = requests.collect();
    eventually("the load has begun", || server.count() > 100).await;
    mount("v2", "the new one");
    server.set_password("the new one");
    let results: Vec<_> = join_all(requests)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert!(results.iter().all(Result::is_ok));
    assert!(results.iter().any(|result| verdict(result).attempt() == 2));
    assert_eq!(server.count(), 600);
}

#[tokio::test(start_paused = true)]
async fn the_source_is_read_once_and_then_at_most_once_a_second() {
    let reads = Arc::new(AtomicUsize::new(0));
    let counter = reads.clone();
    let password = Password::from_fn(move || {
        counter.fetch_add(1, SeqCst);
        async { Ok::<_, BoxError>("the same".to_owned()) }
    });
    let site = Mock::new(|hit| {
        if hit.number < 100 {
            Reply::page()
        } else {
            Reply::status(407)
        }
    });
    let client =
        GatewayAuthLayer::new(Gateway::new("http://127.0.0.1:1", ACCOUNT, password).unwrap())
            .layer(site.clone());
    let wave = || join_all((0..100).map(|_| fetch(&client, get("http://shop.test/"))));
    assert!(wave().await.iter().all(Result::is_ok));
    assert_eq!(reads.load(SeqCst), 1);

    let start = Instant::now();
    let mut waves = 0;
    while since(start) < 10.0 {
        assert!(wave().await.iter().all(Result::is_err));
        waves += 1;
    }
    assert!(waves > 3);
    assert_within(reads.load(SeqCst) as f64, 4.0, 1.0 + since(start));
    for result in wave().await {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Gateway);
    }
    assert_within(site.count() as f64, 200.0, 210.0);
}

#[tokio::test(start_paused = true)]
async fn a_value_that_cannot_be_sent_is_not_kept() {
    let reads = Arc::new(AtomicUsize::new(0));
    let password = Password::from_fn(move || {
        let value = if reads.fetch_add(1, SeqCst) == 0 {
            "half\nwritten"
        } else {
            "whole"
        };
        async move { Ok::<_, BoxError>(value.to_owned()) }
    });
    let gateway = Gateway::new("http://127.0.0.1:1", ACCOUNT, password).unwrap();
    let client = GatewayAuthLayer::new(gateway).layer(Mock::script([]));
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert!(error.to_string().contains("line break"), "{error}");
    sleep(secs(1.0)).await;
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
}

#[tokio::test(start_paused = true)]
async fn a_slow_source_is_held_against_no_route() {
    let never = Password::from_fn(std::future::pending::<Result<String, BoxError>>);
    let client = EgressLayer::new(Gateway::new("http://127.0.0.1:1", ACCOUNT, never).unwrap())
        .breaker(CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1)))
        .layer(Mock::script([]));
    let error = fetch(&client, post(URL, "")).await.unwrap_err();
    assert_eq!(
        (error.reason(), error.verdict().may_have_been_sent()),
        (Some(Reason::Attempts), false)
    );
}

#[tokio::test]
async fn a_sticky_session_takes_up_a_new_password() {
    let server = TestGateway::start(script([]));
    let file = tempfile::NamedTempFile::new().unwrap();
    let client = EgressLayer::new(from_file(&server, file.path())).layer(server.transport());
    for password in ["old", "old", "old", "new"] {
        std::fs::write(&file, password).unwrap();
        server.set_password(password);
        let page = fetch(&client, leased("http://shop.test/", Lease::sticky("s"))).await;
        assert_eq!(page.unwrap().body(), PAGE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_hangs_after_a_refusal_is_held_against_no_exit() {
    let reads = AtomicUsize::new(0);
    let password = Password::from_fn(move || {
        let hangs = reads.fetch_add(1, SeqCst) > 0;
        async move {
            if hangs {
                std::future::pending::<()>().await;
            }
            Ok::<_, BoxError>("old".to_owned())
        }
    });
    let site = Mock::always(Reply::status(407));
    let client = EgressLayer::new(Gateway::new("http://127.0.0.1:1", ACCOUNT, password).unwrap())
        .breaker(CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1)))
        .layer(site.clone());
    let mut request = post("http://shop.test/", "");
    request.extensions_mut().insert(Lease::sticky("s"));
    let error = fetch(&client, request).await.unwrap_err();
    assert_eq!(
        (
            error.reason(),
            error.verdict().may_have_been_sent(),
            exits(&site.hits())
        ),
        (Some(Reason::Attempts), false, vec![0; 4])
    );
    assert!(
        error.to_string().contains("waiting for credentials"),
        "{error}"
    );
}
