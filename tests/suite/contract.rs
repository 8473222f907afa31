//! Layers and transports of a user's own, written with the public API alone.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    mpsc,
};

use futures_util::{FutureExt, future::BoxFuture};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use parking_lot::Mutex;
use tokio::{io::AsyncReadExt, net::TcpListener};
use tower::{service_fn, util::BoxCloneSyncService};
use tower_egress::{
    attempt::{Exit, Observer, Pace, Phase},
    canary::{Canary, Diagnosis},
};

use crate::prelude::*;

type Boxed<B> = BoxCloneSyncService<Req, Response<B>, Error>;

fn quick_retries() -> IdentityRetryLayer {
    IdentityRetryLayer::new().defaults(Retries::new().backoff(Duration::ZERO))
}

fn one_a_second() -> HostLimitLayer {
    HostLimitLayer::new().defaults(Limit::new().rate(1.0).adaptive(false))
}

async fn crowd<S, B>(client: &S, count: usize) -> Vec<Result<Response<Bytes>, Error>>
where
    S: Service<Req, Response = Response<B>, Error = Error> + Clone,
    B: http_body::Body<Error: Into<BoxError>>,
{
    join_all((0..count).map(|n| fetch(client, get(&format!("{URL}{n}"))))).await
}

/// The first answer pauses the host for a minute, and the others must be a second apart.
#[track_caller]
fn assert_paused_then_spaced(site: &Mock) {
    let gaps = site.gaps();
    assert_eq!(gaps.len(), 7);
    assert!(gaps[0] >= 60.0, "{gaps:?}");
    assert!(gaps.iter().all(|gap| *gap >= 0.997), "{gaps:?}");
    assert!(gaps[1..].iter().all(|gap| *gap <= 1.003), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn the_rate_and_a_pause_hold_above_a_busy_concurrency_limit() {
    let site = Mock::script([Reply::rate("60").after(20.0)]);
    let client = one_a_second().layer(tower::limit::ConcurrencyLimit::new(site.clone(), 1));
    crowd(&client, 8).await;
    assert_paused_then_spaced(&site);
}

#[tokio::test(start_paused = true)]
async fn the_rate_and_a_pause_hold_after_a_slow_password_and_are_no_timeout() {
    let password = Password::from_fn(async || {
        sleep(secs(5.0)).await;
        Ok::<_, BoxError>(PASSWORD.to_owned())
    });
    let gateway = Gateway::new("http://127.0.0.1:1", ACCOUNT, password).unwrap();
    let site = Mock::script([Reply::rate("60")]);
    let client = ServiceBuilder::new()
        .layer(one_a_second())
        .layer(ClassifyLayer::new())
        .layer(GatewayAuthLayer::new(gateway))
        .service(site.clone());
    let results = crowd(&client, 8).await;
    assert!(results.iter().all(Result::is_ok));
    assert_paused_then_spaced(&site);
}

/// A transport whose dials all end at the same moment.
fn dialing_until(moment: Instant, site: Mock) -> Boxed<ReplyBody> {
    Boxed::new(service_fn(move |mut request: Req| {
        let site = site.clone();
        async move {
            let attempt = Attempt::of(&mut request);
            attempt.set_phase(Phase::Connecting);
            tokio::time::sleep_until(moment).await;
            attempt.ready_to_send().await?;
            attempt.set_phase(Phase::Sent);
            site.oneshot(request).await.map_err(Error::new)
        }
    }))
}

#[tokio::test(start_paused = true)]
async fn the_rate_and_a_pause_hold_after_the_dials_of_a_custom_transport() {
    let site = Mock::script([Reply::rate("60")]);
    let transport = dialing_until(Instant::now() + secs(10.0), site.clone());
    let client = one_a_second().layer(auth().layer(transport));
    crowd(&client, 8).await;
    assert_paused_then_spaced(&site);
}

#[tokio::test(start_paused = true)]
async fn checking_a_request_at_several_places_costs_none_of_the_rate() {
    let site = Mock::script([]);
    let transport = dialing_until(Instant::now(), site.clone());
    let client = one_a_second().layer(auth().layer(transport));
    crowd(&client, 50).await;
    assert_eq!(site.gaps(), [1.0; 49]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_was_admitted_is_refused_once_its_host_asks_for_a_long_pause() {
    let site = Mock::script([Reply::rate("3600")]);
    let transport = dialing_until(Instant::now() + secs(10.0), site.clone());
    let results = crowd(&one_a_second().layer(transport), 5).await;
    let errors = results.iter().filter_map(|result| result.as_ref().err());
    let kinds: Vec<_> = errors.map(Error::kind).collect();
    assert_eq!((site.count(), kinds), (1, vec![ErrorKind::Overloaded; 4]));
}

/// Forwards connections to `gateway`, but holds them all back until `count` have come.
async fn in_a_bunch(gateway: &TestGateway, count: usize) -> Gateway {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let address = gateway.url().replace("http://", "");
    tokio::spawn(async move {
        let mut clients = Vec::new();
        for _ in 0..count {
            clients.push(listener.accept().await.unwrap().0);
        }
        let relay = async |mut client: tokio::net::TcpStream| {
            let mut gateway = tokio::net::TcpStream::connect(&address).await.unwrap();
            client.set_nodelay(true).unwrap();
            gateway.set_nodelay(true).unwrap();
            tokio::io::copy_bidirectional(&mut client, &mut gateway).await
        };
        join_all(clients.into_iter().map(relay)).await
    });
    Gateway::new(&url, ACCOUNT, PASSWORD).unwrap()
}

#[tokio::test]
async fn the_rate_holds_after_the_dials_of_gateway_client() {
    let own = GatewayClient::from_fn(|tunnel| {
        Client::builder(TokioExecutor::new()).build::<_, Full<Bytes>>(tls::over(tunnel))
    });
    let ready_made = GatewayClient::rustls_with(tls::client());
    for transport in [Boxed::new(own), Boxed::new(ready_made)] {
        let server = TestGateway::start(script([]));
        let start = Instant::now();
        let client = ServiceBuilder::new()
            .layer(HostLimitLayer::new().defaults(Limit::new().rate(10.0)))
            .layer(GatewayAuthLayer::new(in_a_bunch(&server, 5).await))
            .service(transport);
        assert!(crowd(&client, 5).await.iter().all(Result::is_ok));
        // The last dial starts after 0.4 s, and the requests are then spaced again.
        assert!(server.hits()[4].at - start >= secs(0.79));
    }
}

#[tokio::test]
async fn a_post_whose_connect_hangs_was_never_sent_and_is_retried() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move { socket.read_to_end(&mut Vec::new()).await });
        }
    });
    let client = EgressLayer::new(Gateway::new(&url, ACCOUNT, PASSWORD).unwrap())
        .retry(quick_retries())
        .classify(ClassifyLayer::new().defaults(Rules::new().timeout(secs(0.2))))
        .layer(GatewayClient::rustls_with(tls::client()));
    for lease in [Lease::rotating(), Lease::sticky("s")] {
        let mut request = post(URL, "order=1");
        request.extensions_mut().insert(lease);
        let error = fetch(&client, request).await.unwrap_err();
        assert_eq!(error.reason(), Some(Reason::Attempts), "{error}");
        assert_eq!(error.attempts().len(), 4);
        assert!(!error.verdict().may_have_been_sent());
    }
}

#[tokio::test(start_paused = true)]
async fn a_custom_transport_is_judged_by_the_phase_that_it_hangs_in() {
    for (phase, scope, attempts) in [
        (Some(Phase::Connecting), Scope::Gateway, 2),
        (Some(Phase::Tunneling), Scope::Exit, 2),
        (Some(Phase::Sent), Scope::Exit, 1),
        (None, Scope::Exit, 1),
    ] {
        let transport = service_fn(move |mut request: Req| async move {
            Credentials::take(&mut request).unwrap();
            if let Some(phase) = phase {
                Attempt::of(&mut request).set_phase(phase);
            }
            std::future::pending::<Result<Response<String>, Error>>().await
        });
        let retry = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(2));
        let ours = retry.layer(ClassifyLayer::new().layer(auth().layer(transport)));
        let towers = retry.layer(tower::timeout::Timeout::new(
            auth().layer(transport),
            secs(9.0),
        ));
        for error in [
            fetch(&ours, post(URL, "order=1")).await.unwrap_err(),
            fetch(&towers, post(URL, "order=1")).await.unwrap_err(),
        ] {
            let judged = (error.verdict().scope(), error.attempts().len());
            assert_eq!(judged, (scope, attempts), "{phase:?}: {error}");
        }
    }
}

async fn robots_txt(_: Req) -> Result<Response<String>, Error> {
    Err(Error::refused(ErrorKind::Terminal, "robots.txt says no"))
}

#[tokio::test(start_paused = true)]
async fn a_custom_layers_refusal_is_no_attempt_and_keeps_its_message() {
    let inside_the_client = GatewayClient::from_fn(|tunnel| {
        let _ = tunnel.credentials();
        service_fn(robots_txt)
    });
    let below_auth = service_fn(robots_txt);
    for transport in [
        Boxed::new(below_auth),
        Boxed::new(inside_the_client.map_response(|it: Response<_>| it.map(|_| String::new()))),
    ] {
        let layer = EgressLayer::new(gateway());
        let client = layer.layer(transport);
        for result in crowd(&client, 30).await {
            let error = result.unwrap_err();
            assert_eq!(error.to_string(), "robots.txt says no");
            assert_eq!(
                (error.kind(), error.attempts().len()),
                (ErrorKind::Terminal, 0)
            );
        }
        let total = layer.snapshot().hosts()[0].total().clone();
        assert_eq!((total.attempts(), total.requests_failed()), (0, 30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_of_any_kind_ends_the_request() {
    let calls = Arc::new(AtomicU64::new(0));
    let counted = calls.clone();
    let client = quick_retries().layer(service_fn(move |_: Req| {
        assert_eq!(counted.fetch_add(1, SeqCst), 0);
        std::future::ready(Err::<Response<String>, _>(Error::refused(
            ErrorKind::Transport,
            "no",
        )))
    }));
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(
        (error.kind(), calls.load(SeqCst)),
        (ErrorKind::Transport, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_custom_transport_can_blame_the_gateway() {
    let events = Events::capture();
    let transport = service_fn(async |_: Req| {
        let refused = std::io::Error::from(std::io::ErrorKind::ConnectionRefused);
        Err::<Response<String>, _>(Error::gateway_unreachable(refused))
    });
    let client = EgressLayer::new(gateway())
        .retry(quick_retries())
        .layer(transport);
    for n in 0..15 {
        let request = leased(&format!("{URL}{n}"), Lease::sticky("s"));
        let error = fetch(&client, request).await.unwrap_err();
        assert_eq!(error.verdict().scope(), Scope::Gateway, "{error}");
    }
    assert!(events.named("route_changed").is_empty());
    assert!(events.named("session_retired").is_empty());

    let canary = Canary::new(client.clone(), client);
    let report = canary.check(Request::get(URL).body(()).unwrap()).await;
    assert_eq!(report.unwrap().diagnosis(), Diagnosis::GatewayDown);
}

/// Sends each request under the sessions `a` and `b`, and returns the second answer.
fn twice<S, B>(inner: S, forks: bool) -> Boxed<B>
where
    S: Service<Req, Response = Response<B>, Error = Error, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: Send + 'static,
{
    Boxed::new(service_fn(
        move |mut request: Req| -> BoxFuture<'static, _> {
            let attempt = Attempt::of(&mut request);
            let mut copy = request.clone();
            request.extensions_mut().insert(Lease::sticky("a"));
            copy.extensions_mut().insert(Lease::sticky("b"));
            if forks {
                attempt.fork(&mut copy);
            }
            let first = inner.clone().oneshot(request);
            let second = inner.clone().oneshot(copy);
            async move {
                attempt.conclude(&mut first.await);
                second.await
            }
            .boxed()
        },
    ))
}

#[tokio::test(start_paused = true)]
async fn each_copy_of_a_request_that_is_sent_twice_has_its_own_exit() {
    let id = |name, generation| SessionId::new(name, generation).to_string();
    for (forks, blocked) in [(true, "a"), (true, "b"), (false, "a"), (false, "b")] {
        let site = Mock::new(move |hit| {
            if hit.exit() == id(blocked, 0) {
                Reply::status(403)
            } else {
                Reply::page()
            }
        });
        let retry = IdentityRetryLayer::new().defaults(Retries::new().max_attempts(1));
        let classify = ClassifyLayer::new();
        let above_classify = retry.layer(twice(classify.layer(auth().layer(site.clone())), forks));
        let below_classify = retry.layer(classify.layer(twice(auth().layer(site.clone()), forks)));
        crowd(&above_classify, 1).await;
        crowd(&above_classify, 1).await;
        crowd(&below_classify, 1).await;
        let last = crowd(&below_classify, 1).await.remove(0);

        let now = |name| id(name, u64::from(name == blocked));
        let expected = [id("a", 0), id("b", 0), now("a"), now("b")];
        let seen: Vec<_> = site.hits().iter().map(Hit::exit).collect();
        assert_eq!(
            seen,
            [expected.clone(), expected].concat(),
            "{forks} {blocked}"
        );
        assert_eq!(verdict(&last).session().unwrap().to_string(), now("b"));
    }
}

#[tokio::test(start_paused = true)]
async fn both_copies_of_a_request_obey_the_rate_above_them() {
    let site = Mock::script([]);
    let client = one_a_second().layer(twice(auth().layer(site.clone()), true));
    crowd(&client, 4).await;
    assert_eq!(site.gaps(), [1.0; 7]);
}

#[tokio::test(start_paused = true)]
async fn a_custom_verdict_is_acted_on_like_a_built_in_one() {
    let site = Mock::script([Reply::page().header("x-wall", "1")]);
    let judge = |mut response: Response<_>| {
        if response.headers().contains_key("x-wall") {
            let verdict = Verdict::new(Class::Identity, Party::Site, "wall");
            response.extensions_mut().insert(verdict);
        }
        response
    };
    let client = ServiceBuilder::new()
        .layer(quick_retries())
        .map_response(judge)
        .layer(ClassifyLayer::new())
        .layer(auth())
        .service(site);
    let response = fetch(&client, leased(URL, Lease::sticky("s"))).await;
    assert_eq!(verdict(&response).attempt(), 2);
    let response = response.unwrap();
    let exit: &Exit = response.extensions().get().unwrap();
    assert_eq!(exit.generation(), Some(1));
    assert_eq!(exit.session(), Some(SessionId::new("s", 1)));
}

#[tokio::test(start_paused = true)]
async fn a_failure_counts_against_its_exit_once_however_often_it_is_concluded() {
    let client = auth().layer(Mock::always(Reply::reset()));
    let mut generations = Vec::new();
    for _ in 0..4 {
        let mut request = leased(URL, Lease::sticky("s"));
        let attempt = Attempt::of(&mut request);
        let mut result = client.clone().oneshot(request).await;
        for _ in 0..5 {
            attempt.conclude(&mut result);
        }
        generations.extend(attempt.exit().unwrap().generation());
    }
    assert_eq!(generations, [0, 0, 0, 1]);
}

#[derive(Default)]
struct Heard(Mutex<Vec<String>>);

impl Observer for Heard {
    fn on_bytes(&self, count: u64) {
        self.0.lock().push(format!("{count} bytes"));
    }

    fn on_pace(&self, pace: &Pace) {
        self.0.lock().push(format!("{:?} a second", pace.rate()));
    }

    fn on_route_state(&self, state: RouteState) {
        self.0.lock().push(state.to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn an_observer_hears_what_the_stats_layer_hears() {
    let transport = service_fn(async |mut request: Req| {
        Credentials::take(&mut request).unwrap();
        Attempt::of(&mut request).record_bytes(700);
        Ok::<_, Error>(Response::new(String::from(PAGE)))
    });
    let layer = EgressLayer::new(gateway()).limit(one_a_second());
    let heard = Arc::new(Heard::default());
    let mut request = get(URL);
    Attempt::of(&mut request).observe(heard.clone());
    fetch(&layer.layer(transport), request).await.unwrap();
    assert_eq!(
        *heard.0.lock(),
        ["700 bytes", "Some(1.0) a second", "healthy"]
    );
    assert_eq!(layer.snapshot().hosts()[0].total().bytes(), 700);
}

#[tokio::test(start_paused = true)]
async fn a_config_never_separates_a_shared_layer() {
    for keys in [
        "timeout = \"9s\"\n[hosts.\"shop.test\"]\nmin_length = 1",
        "rate = 10\nconcurrency = 8",
        "concurrency = 7",
    ] {
        let config = Config::from_toml(&format!("[defaults]\n{keys}")).unwrap();
        let shared = HostLimitLayer::new().defaults(Limit::new().rate(10.0));
        let stack = || {
            let layer = EgressLayer::new(gateway()).limit(shared.clone());
            layer.config(&config).layer(Mock::script([]))
        };
        let start = Instant::now();
        join_all([stack(), stack()].iter().map(|client| crowd(client, 50))).await;
        assert_within(since(start), 9.9, 9.91);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_max_wait_applies_to_requests_that_are_already_queued() {
    for (before, after, refused, seconds) in [
        (Duration::MAX, secs(5.0), 30, 5.0),
        (secs(5.0), Duration::MAX, 0, 310.0),
    ] {
        let limit = Limit::new().concurrency(1).max_wait(before);
        let layer = HostLimitLayer::new().defaults(limit);
        let client = layer.layer(Mock::always(Reply::page().after(10.0)));
        let start = Instant::now();
        let requests: Vec<_> = (0..31)
            .map(|_| tokio::spawn(fetch(&client, get(URL))))
            .collect();
        sleep(secs(1.0)).await;
        layer.update_defaults(Limit::new().max_wait(after)).unwrap();
        let results = join_all(requests.into_iter().skip(1)).await;
        let errors = results
            .into_iter()
            .filter_map(|result| result.unwrap().err());
        assert_eq!((errors.count(), since(start)), (refused, seconds));
    }
}

/// Holds up the publishing of one healthy result, until it is told to go on.
struct Slow {
    holding: mpsc::Sender<()>,
    resume: Mutex<mpsc::Receiver<()>>,
    held: AtomicBool,
}

impl Observer for Slow {
    fn on_route_state(&self, _: RouteState) {
        if !self.held.swap(true, SeqCst) {
            self.holding.send(()).unwrap();
            self.resume.lock().recv().unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_route_that_opens_while_another_result_is_published_shows_as_open() {
    let stats = StatsLayer::new();
    let breaker = CircuitBreakerLayer::new().defaults(Breaker::new().failures_in_a_row(1));
    let client = breaker.layer(stats.layer(Mock::script([Reply::page(), Reply::status(503)])));
    let (holding, is_holding) = mpsc::channel();
    let (resume, resumed) = mpsc::channel();
    let mut request = get(URL);
    Attempt::of(&mut request).observe(Arc::new(Slow {
        holding,
        resume: Mutex::new(resumed),
        held: AtomicBool::new(false),
    }));

    let healthy = tokio::spawn(fetch(&client, request));
    is_holding.recv().unwrap();
    fetch(&client, get(URL)).await.unwrap();
    resume.send(()).unwrap();
    healthy.await.unwrap().unwrap();
    assert_eq!(stats.snapshot().hosts()[0].state(), Some(RouteState::Open));
}
