//! The layers as tower middleware: around any service, in any subset.

use std::task::Poll;

use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{buffer::Buffer, limit::ConcurrencyLimit};
use tower_http::trace::TraceLayer;

use crate::prelude::*;

/// Expands `$body` once for each layer, and once for all of them together.
macro_rules! for_each_layer {
    ($layer:ident => $body:expr) => {{
        let letters = DeadLetterQueue::memory();
        let changing = Password::from_fn(async || Ok::<_, BoxError>("x".to_owned()));
        let changing = Gateway::new("http://127.0.0.1:1", ACCOUNT, changing).unwrap();
        for_each_layer!($layer => $body;
            IdentityRetryLayer::new(), HostLimitLayer::new(), CircuitBreakerLayer::new(), ClassifyLayer::new(),
            auth(), GatewayAuthLayer::new(changing), StatsLayer::new(), DeadLetterLayer::new(&letters),
            EgressLayer::new(gateway()));
    }};
    ($layer:ident => $body:expr; $($each:expr),*) => { $({ let $layer = $each; $body; })* };
}

/// Panics if it is called without having been made ready, and is ready only when asked twice.
struct Strict(Mock, u8);

impl Clone for Strict {
    fn clone(&self) -> Self {
        Self(self.0.clone(), 0)
    }
}

impl Service<Req> for Strict {
    type Response = Response<ReplyBody>;
    type Error = std::io::Error;
    type Future = <Mock as Service<Req>>::Future;

    fn poll_ready(&mut self, cx: &mut std::task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.1 += 1;
        cx.waker().wake_by_ref();
        if self.1 >= 2 {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    fn call(&mut self, request: Req) -> Self::Future {
        assert!(
            std::mem::take(&mut self.1) >= 2,
            "called without being ready"
        );
        self.0.call(request)
    }
}

async fn assert_serves<S, B>(mut client: S)
where
    S: Service<Req, Response = Response<B>, Error = Error> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    let work = async {
        // One instance used over and over, and then many clones at once.
        for _ in 0..4 {
            client.ready().await.unwrap().call(get(URL)).await.unwrap();
        }
        join_all((0..12).map(|_| fetch(&client, get(URL)))).await
    };
    assert!(
        timeout(secs(60.0), work)
            .await
            .expect("it hung")
            .iter()
            .all(Result::is_ok)
    );
}

#[tokio::test(start_paused = true)]
async fn every_layer_keeps_to_the_readiness_contract() {
    let flaky = || {
        Mock::new(|hit| {
            if [0, 1, 7].contains(&hit.number) {
                Reply::status(503)
            } else {
                Reply::page()
            }
            .after(0.1)
        })
    };
    for_each_layer!(layer => {
        assert_serves(layer.layer(Strict(flaky(), 0))).await;
        assert_serves(layer.layer(ConcurrencyLimit::new(flaky(), 1))).await;
        assert_serves(layer.layer(Buffer::new(flaky(), 1))).await;
    });
}

#[tokio::test(start_paused = true)]
async fn an_inner_error_is_the_source_and_a_failed_service_is_not_called() {
    for_each_layer!(layer => {
        let (inner, _) = tower_test::mock::pair::<Req, Response<Full<Bytes>>>();
        let error = fetch(&layer.layer(inner), get(URL)).await.unwrap_err();
        assert!(std::error::Error::source(&error).is_some(), "{error}");
        assert!(!error.verdict().may_have_been_sent());
    });
}

#[tokio::test]
async fn a_stock_hyper_client_fits_each_policy_layer_and_all_four_under_tracing() {
    let site = Mock::script(std::iter::repeat_n(Reply::page(), 4).chain([Reply::status(503)]));
    let url = format!("http://{}/", site.listen(false).await);
    let stock: Client<_, Full<Bytes>> = Client::builder(TokioExecutor::new()).build_http();

    for_each_layer!(layer => {
        let (client, request) = (layer.layer(stock.clone()), get(&url));
        let page = tokio::spawn(async move { client.oneshot(request).await.unwrap().collect().await.unwrap() });
        assert_eq!(page.await.unwrap().to_bytes(), PAGE);
    }; IdentityRetryLayer::default(), HostLimitLayer::default(), CircuitBreakerLayer::default(), ClassifyLayer::default());

    let client = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO)))
        .layer(HostLimitLayer::new())
        .layer(CircuitBreakerLayer::new())
        .layer(ClassifyLayer::new())
        .service(stock);
    let result = tokio::spawn(async move { client.oneshot(get(&url)).await })
        .await
        .unwrap();
    assert_eq!(verdict(&result).attempt(), 2);
}

#[tokio::test]
async fn a_stock_clients_errors_are_judged() {
    let client = ClassifyLayer::new().layer(Client::builder(TokioExecutor::new()).build_http());
    let closed = format!("http://127.0.0.1:{}/", servers::free_port());
    for (url, class) in [
        (&*closed, Class::Transient),
        ("/relative", Class::Terminal),
        ("ftp://127.0.0.1/", Class::Terminal),
    ] {
        let error = fetch(&client, get(url)).await.unwrap_err();
        assert_eq!(
            (
                error.verdict().class(),
                error.verdict().may_have_been_sent()
            ),
            (class, false),
            "{url}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn layers_over_box_errors_run_inside_spawn() {
    let inner = tower::timeout::Timeout::new(Mock::script([Reply::page().after(9.0)]), secs(1.0));
    let client = IdentityRetryLayer::new()
        .layer(HostLimitLayer::new().layer(CircuitBreakerLayer::new().layer(inner)));
    let result = tokio::spawn(async move { client.oneshot(get(URL)).await })
        .await
        .unwrap();
    assert_eq!(verdict(&result).attempt(), 2);
}

#[test]
fn the_stack_has_a_name_and_can_be_shared() {
    fn shareable<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    fn sendable<T: Send + Sync + 'static>() {}
    shareable::<Egress<GatewayClient<client::RustlsClient<Full<Bytes>>>>>();
    shareable::<(
        EgressLayer,
        Lease,
        Verdict,
        Rules,
        Config,
        DeadLetterQueue,
        Redis,
    )>();
    sendable::<(Error, dead_letter::Letter, stack::ResponseBody)>();
}

#[test]
fn handles_and_reports_can_cross_threads() {
    fn shareable<T: Clone + Send + Sync + std::fmt::Debug + 'static>() {}
    fn sendable<T: Send + Sync + std::fmt::Debug + 'static>() {}
    fn spawnable(_: impl Future + Send) {}

    shareable::<(Attempt, Bill, attempt::Exit, attempt::Pace)>();
    shareable::<(attempt::DialReport, auth::GatewayStatus, Profile)>();
    shareable::<(DecodeLayer, ShutdownLayer, stats::RequestStatsLayer)>();
    shareable::<(client::ConnectReply, trace::Spans)>();
    shareable::<GatewayClient<client::ReqwestClient>>();
    shareable::<middleware::EgressMiddleware<Egress<Mock>>>();
    shareable::<(Mock, Reply, Hit, test_util::TestCertificate)>();
    sendable::<(Backlog<u64>, StartedJob, test_util::TestGateway)>();
    sendable::<decode::ResponseBody<ReplyBody>>();
    sendable::<shutdown::ResponseBody<ReplyBody>>();

    spawnable(Attempt::of(&mut get(URL)).ready_to_send());
    spawnable(ShutdownLayer::new().begun());
    spawnable(text::read(Response::new(Reply::page().into_body())));
}

#[tokio::test(start_paused = true)]
async fn a_bad_setting_is_an_error_that_names_it() {
    let egress = || EgressLayer::new(gateway());
    let limit = |pattern, limit| egress().limit(HostLimitLayer::new().host(pattern, limit));
    for (layer, named) in [
        (
            limit("a.test", Limit::new().concurrency(0)),
            "`concurrency` must be at least 1, for a.test",
        ),
        (
            limit("*.test", Limit::new().rate(f64::NAN)),
            "`rate` must be above zero, for *.test",
        ),
        (limit("https://a.test", Limit::new()), "host pattern"),
        (limit("a*.test", Limit::new()), "host pattern"),
        (limit("a.test:port", Limit::new()), "host pattern"),
        (
            egress().retry(IdentityRetryLayer::new().defaults(Retries::new().max_attempts(0))),
            "max_attempts",
        ),
        (
            egress().breaker(CircuitBreakerLayer::new().defaults(Breaker::new().health_window(0))),
            "window",
        ),
        (
            egress().classify(ClassifyLayer::new().defaults(Rules::new().reject(""))),
            "reject",
        ),
    ] {
        let error = fetch(&layer.layer(Mock::script([])), get(URL))
            .await
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.to_string().contains(named)),
            (ErrorKind::Config, true),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_settings_do_not_panic() {
    let long = Duration::MAX;
    let limit = Limit::new()
        .concurrency(usize::MAX)
        .rate(f64::MAX)
        .burst(u32::MAX)
        .max_pause(long)
        .grace(long)
        .max_wait(long / 2);
    let retries = Retries::new()
        .max_attempts(u32::MAX)
        .backoff(long)
        .max_backoff(secs(1.0))
        .max_retry_after(long);
    let retries = retries
        .deadline(long / 2)
        .wait_when_open(long)
        .reserve(u32::MAX)
        .transient_budget(f64::MAX);
    let breaker = Breaker::new()
        .health_window(128)
        .cooldown(long)
        .rate_patience(long)
        .probe_timeout(long)
        .open_min_results(u32::MAX);
    let layer = EgressLayer::new(gateway())
        .limit(HostLimitLayer::new().defaults(limit))
        .retry(IdentityRetryLayer::new().defaults(retries))
        .breaker(CircuitBreakerLayer::new().defaults(breaker))
        .stats(StatsLayer::new().window(long).max_routes(0))
        .classify(ClassifyLayer::new().defaults(Rules::new().timeout(long).body_limit(usize::MAX)));
    let site = Mock::script([
        Reply::status(503),
        Reply::rate("9"),
        Reply::status(403).after(1.0),
    ]);
    let result = fetch(
        &layer.layer(site),
        leased(URL, Lease::sticky("s").ttl(long)),
    )
    .await;
    assert_eq!(verdict(&result).attempt(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_sent_elsewhere_between_layers_gets_that_hosts_rules() {
    let client = ServiceBuilder::new()
        .layer(HostLimitLayer::new())
        .map_request(|mut request: Req| {
            *request.uri_mut() = http::Uri::from_static("https://mirror.test/");
            request
        })
        .layer(ClassifyLayer::new().host("mirror.test", Rules::new().reject("real page")))
        .service(Mock::script([]));
    assert_eq!(
        verdict(&fetch(&client, get(URL)).await).class(),
        Class::Identity
    );
}

#[tokio::test(start_paused = true)]
async fn a_header_that_ends_in_ms_counts_in_milliseconds() {
    for name in [
        "x-rate-limit-time-reset-ms",
        "x-ratelimit-reset-ms",
        "retry-after-ms",
    ] {
        let site = Mock::script([Reply::status(429).header(name, "15000")]);
        let client = EgressLayer::new(gateway()).layer(site.clone());
        fetch(&client, get(URL)).await.unwrap();
        assert_within(site.gaps()[0], 15.0, 17.0);
    }
}
