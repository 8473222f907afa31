//! Crawls a real nginx, whose limits refuse with a bare 503, and which ends HTTP/2 connections.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tempfile::TempDir;

use crate::{
    prelude::*,
    support::{
        exits::{Exit, Exits},
        servers::{Process, free_port},
    },
};

struct Nginx {
    port: u16,
    _process: Process,
    folder: TempDir,
}

impl Nginx {
    /// Starts one with these directives and `listen` options, before a site that takes `latency`.
    async fn start(http: &str, listen: &str, location: &str, latency: f64) -> Self {
        let origin = Mock::always(Reply::page().after(latency));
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
                {temp_paths} access_log {at}/access.log; {http}
                ssl_certificate {at}/site.pem; ssl_certificate_key {at}/site.key;
                server {{
                    listen 127.0.0.1:{port} {listen};
                    location / {{ {location} proxy_pass http://{origin}; }}
                }}
            }}"
        );
        let (certificate, key) = tls::pem();
        fs::write(folder.path().join("site.pem"), certificate).unwrap();
        fs::write(folder.path().join("site.key"), key).unwrap();
        fs::write(folder.path().join("nginx.conf"), config).unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let mut command = Command::new("nginx");
        command.args(["-e", "stderr", "-c", &format!("{at}/nginx.conf")]);
        Self {
            port,
            _process: Process::serve(&mut command, port),
            folder,
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("access.log")).unwrap()
    }
}

/// Crawls `pages` URLs from behind an nginx with these directives, with no setting but the defaults.
/// Returns how many requests that took, and what the limiter concluded.
async fn crawl(zone: &str, limit: &str, pages: usize) -> (usize, attempt::LearnedLimit) {
    let nginx = Nginx::start(zone, "", limit, 0.1).await;
    let port = nginx.port;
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
    let log = nginx.log();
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

/// Posts `pages` times over HTTP/2 on one session, 32 at once, with one attempt each.
/// Returns how many tunnels that took.
async fn post_over_http2(directive: &str, pages: usize) -> usize {
    let nginx = Nginx::start(directive, "ssl http2", "", 0.005).await;
    let exits = Exits::before_port(nginx.port, |_| Exit::after(0.02).round_trip(0.02));
    let config = Config::from_toml("[defaults]\nconcurrency = 32\nmax_attempts = 1").unwrap();
    let layer = EgressLayer::new(exits.listen().await).config(&config);
    let client = layer.layer(GatewayClient::rustls_with(tls::client()));
    let send = |n| {
        let mut request = post(&format!("{URL}{n}"), "order");
        request.extensions_mut().insert(Lease::sticky("s"));
        fetch(&client, request)
    };
    for result in join_all((0..pages).map(send)).await {
        assert_eq!(verdict(&result).session(), Some(SessionId::new("s", 0)));
        assert_eq!(result.unwrap().version(), http::Version::HTTP_2);
    }
    let served = || nginx.log().matches(" 200 ").count();
    eventually("nginx has logged each page once", || served() == pages).await;
    assert_eq!(layer.snapshot().hosts()[0].total().attempts(), pages as u64);
    exits.dials()
}

#[tokio::test]
#[ignore = "needs nginx, which .ci/test installs"]
async fn a_goaway_costs_no_page_no_exit_and_one_tunnel() {
    assert_eq!(post_over_http2("keepalive_requests 50;", 590).await, 12);
}

#[tokio::test]
#[ignore = "needs nginx, which .ci/test installs"]
async fn streams_that_are_refused_before_the_settings_arrive_are_sent_again() {
    let directive = "http2_max_concurrent_streams 1;";
    assert_eq!(post_over_http2(directive, 40).await, 1);
}
