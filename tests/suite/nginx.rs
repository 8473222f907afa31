//! Crawls a real nginx, whose limits refuse with a bare 503.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::{
    prelude::*,
    support::servers::{Process, free_port},
};

/// Crawls `pages` URLs from behind an nginx with these directives, with no setting but the defaults.
/// Returns how many requests that took, and what the limiter concluded.
async fn crawl(zone: &str, limit: &str, pages: usize) -> (usize, attempt::LearnedLimit) {
    let origin = Mock::always(Reply::page().after(0.1));
    let origin = origin.serve_http().await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let at = folder.path().display();
    let port = free_port();
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path {at}/{name};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid {at}/pid; error_log {at}/error.log;
        events {{}}
        http {{
            {temp_paths} access_log {at}/access.log; {zone}
            server {{
                listen 127.0.0.1:{port};
                location / {{ {limit} proxy_pass http://{origin}; }}
            }}
        }}"
    );
    fs::write(folder.path().join("nginx.conf"), config).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    let mut command = Command::new("nginx");
    command.args(["-e", "stderr", "-c", &format!("{at}/nginx.conf")]);
    let _nginx = Process::serve(&mut command, port);

    let stats = StatsLayer::new();
    let client = ServiceBuilder::new()
        .layer(IdentityRetryLayer::new())
        .layer(HostLimitLayer::new())
        .layer(CircuitBreakerLayer::new())
        .layer(&stats)
        .layer(ClassifyLayer::new())
        .service(Client::builder(TokioExecutor::new()).build_http());
    let send = |n| tokio::spawn(fetch(&client, get(&format!("http://127.0.0.1:{port}/{n}"))));
    for result in join_all((0..pages).map(send).collect::<Vec<_>>()).await {
        assert_eq!(result.unwrap().unwrap().body(), PAGE);
    }
    let log = fs::read_to_string(folder.path().join("access.log")).unwrap();
    assert!(log.contains(" 503 "));
    let learned = stats.snapshot().hosts()[0].learned_limit();
    (log.lines().count(), learned.unwrap())
}

#[tokio::test]
#[ignore = "needs nginx, which .ci/test installs"]
async fn the_rate_of_limit_req_is_found_and_no_page_is_lost() {
    let zone = "limit_req_zone $host zone=all:1m rate=15r/s;";
    let (requests, limit) = crawl(zone, "limit_req zone=all burst=10 nodelay;", 250).await;
    assert!(requests <= 300, "{requests}");
    assert_within(limit.rate().unwrap(), 7.0, 20.0);
    assert!(limit.to_string().ends_with("refuses with 503"));
}

#[tokio::test]
#[ignore = "needs nginx, which .ci/test installs"]
async fn the_concurrency_of_limit_conn_is_found_and_no_page_is_lost() {
    let zone = "limit_conn_zone $host zone=all:1m;";
    let (requests, limit) = crawl(zone, "limit_conn all 2;", 250).await;
    assert!(requests <= 300, "{requests}");
    // With an even latency, two at once and 20 a second are the same limit.
    let rate = limit.rate().unwrap_or(f64::INFINITY);
    assert!(limit.concurrency() == Some(2) || rate <= 22.0, "{limit}");
}
