//! The account's state, told from evidence, with a transport of the user's own.

use std::sync::Arc;

use parking_lot::Mutex;
use tower_egress::auth::{GatewayState, Meaning};

use crate::{fake_gateway::*, prelude::*};

fn state(layer: &EgressLayer) -> GatewayState {
    layer.snapshot().gateway().unwrap().state()
}

/// The state that each `gateway_changed` event reports.
fn changes(events: &Events) -> Vec<String> {
    let state = |line: &String| {
        let (_, rest) = line.split_once(" state=").unwrap();
        rest.split(' ').next().unwrap().to_owned()
    };
    events.named("gateway_changed").iter().map(state).collect()
}

fn down(from: f64, to: f64) -> Fake {
    Fake::new(move |dial| match (from..to).contains(&dial.at) {
        true => Unreachable,
        false => QUICK,
    })
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_waited_out_at_no_cost_to_any_host() {
    for (hosts, count) in [(1, 5), (2, 200), (50, 1000)] {
        let events = Events::capture();
        let (fake, start) = (down(0.9, 40.0), Instant::now());
        let layer = unforgiving(gateway());
        let client = layer.layer(fake.transport.clone());
        crawl(&client, 1, 1).await;
        sleep(secs(0.5)).await;

        assert_eq!(pages(&crawl(&client, hosts, count).await), count);
        let work = (count as f64 / hosts as f64 / 8.0).ceil() * 0.5;
        assert_within(since(start), 40.0, 43.0 + work);
        assert_eq!(changes(&events), ["down", "up"]);
        assert!(events.named("route_changed").is_empty());
        let snapshot = layer.snapshot();
        assert_eq!(snapshot.hosts()[0].total().success_rate(), Some(1.0));

        // Once the outage is known, one probe goes every two seconds.
        let probes = fake
            .dials()
            .into_iter()
            .filter(|it| (10.0..40.0).contains(&it.at));
        assert_within(probes.count() as f64, 14.0, 16.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_parks_the_work_until_a_probe_passes() {
    let (fake, queue) = (down(0.4, 100.0), DeadLetterQueue::memory());
    let layer = unforgiving(gateway().wait_for_gateway(secs(20.0)))
        .dead_letter(DeadLetterLayer::new(&queue));
    let client = layer.layer(fake.transport.clone());
    let start = Instant::now();
    let results = crawl(&client, 1, 108).await;
    assert_within(since(start), 20.5, 21.0);
    assert_eq!(failed(&results, ErrorKind::Gateway), 100);
    assert_eq!(queue.len().await.unwrap(), 100);
    assert_eq!(state(&layer), GatewayState::Down);
    let message = results[107].as_ref().unwrap_err().to_string();
    assert!(
        message.contains("unavailable for 20s") && message.contains("connection refused"),
        "{message}"
    );

    sleep(secs(80.0)).await;
    assert_eq!(pages(&crawl(&client, 1, 1).await), 1);
    assert_eq!(pages(&crawl(&client, 1, 50).await), 50);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_for_the_gateway_keeps_its_deadline_and_has_no_timeout() {
    for (deadline, served) in [(10.0, 8), (60.0, 30)] {
        let retries = Retries::new().deadline(secs(deadline)).max_attempts(1);
        let client = EgressLayer::new(gateway())
            .retry(IdentityRetryLayer::new().defaults(retries))
            .classify(ClassifyLayer::new().defaults(Rules::new().timeout(secs(1.0))))
            .layer(down(0.4, 30.0).transport);
        let start = Instant::now();
        let results = crawl(&client, 1, 30).await;
        assert_eq!(pages(&results), served);
        assert!(since(start) <= deadline);
        for error in results.into_iter().filter_map(Result::err) {
            assert_eq!(error.reason(), Some(Reason::Deadline), "{error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_gateway_that_never_worked_is_not_waited_for_and_spends_no_budget() {
    let retries = Retries::new().reserve(0).transient_budget(0.0);
    let layer = EgressLayer::new(gateway()).retry(IdentityRetryLayer::new().defaults(retries));
    let start = Instant::now();
    for result in crawl(&layer.layer(down(0.0, 1e9).transport), 1, 20).await {
        assert_eq!(result.unwrap_err().reason(), Some(Reason::Attempts));
    }
    assert!(since(start) < 8.0);
    assert_eq!(state(&layer), GatewayState::Down);
}

#[tokio::test(start_paused = true)]
async fn dials_that_time_out_are_an_outage_too() {
    let fake = Fake::new(|dial| match (0.4..50.0).contains(&dial.at) {
        true => Silent,
        false => QUICK,
    });
    let events = Events::capture();
    let rules = Rules::new().timeout(secs(5.0));
    let layer = EgressLayer::new(gateway()).classify(ClassifyLayer::new().defaults(rules));
    let results = crawl(&layer.layer(fake.transport.clone()), 2, 200).await;
    assert_eq!(pages(&results), 200);
    assert_eq!(changes(&events), ["down", "up"]);
    assert!(fake.failures() < 50, "{}", fake.failures());
}

fn capped(limit: usize, refusal: Answer, page: Answer) -> Fake {
    Fake::new(move |dial| if dial.open >= limit { refusal } else { page })
}

#[tokio::test(start_paused = true)]
async fn the_connection_limit_is_found_whatever_the_gateway_says() {
    let refusals = [429, 503, 407, 453].map(Refuse);
    for refusal in refusals.into_iter().chain([Unreachable, OutOfSockets]) {
        for (limit, hosts) in [(3, 2), (30, 20)] {
            // Until a login has worked, silence is taken for a wrong address.
            if refusal == Unreachable && limit < 8 {
                continue;
            }
            let events = Events::capture();
            let (fake, start) = (capped(limit, refusal, QUICK), Instant::now());
            let layer = EgressLayer::new(gateway());
            let count = 40 * limit;
            let results = crawl(&layer.layer(fake.transport.clone()), hosts, count).await;

            let case = format!("{limit}, {refusal:?}");
            assert_eq!(pages(&results), count, "{case}");
            assert!(since(start) < 24.0, "{case}: {}", since(start));
            assert!(
                fake.failures() < 8 * hosts + 100,
                "{case}: {}",
                fake.failures()
            );
            assert!(events.named("route_changed").is_empty(), "{case}");
            assert_eq!(changes(&events).last().unwrap(), "full", "{case}");
            let learned = layer.snapshot().gateway().unwrap().connection_limit();
            assert_within(learned.unwrap() as f64, 0.9 * limit as f64, limit as f64);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_filled_by_long_requests_does_not_stop_the_job() {
    for status in [429, 503, 407] {
        let rules = Rules::new().timeout(secs(600.0));
        let client = EgressLayer::new(gateway())
            .classify(ClassifyLayer::new().defaults(rules))
            .layer(capped(10, Refuse(status), Page(200.0)).transport);
        assert_eq!(pages(&crawl(&client, 4, 40).await), 40, "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_is_followed_down_and_up_again() {
    let events = Events::capture();
    let fake = Fake::new(
        |dial| match (2.0..20.0).contains(&dial.at) && dial.open >= 20 {
            true => Refuse(429),
            false => QUICK,
        },
    );
    let client = unforgiving(gateway()).layer(fake.transport.clone());
    assert_eq!(pages(&crawl(&client, 10, 4500).await), 4500);
    let most_open = |span: std::ops::Range<f64>| {
        let dials = fake.dials().into_iter();
        dials
            .filter(|it| span.contains(&it.at))
            .map(|it| it.open + 1)
            .max()
    };
    assert_eq!(most_open(38.0..43.0), Some(80));
    assert!(fake.failures() < 250, "{}", fake.failures());
    sleep(secs(60.0)).await;
    crawl(&client, 1, 1).await;
    assert_eq!(changes(&events), ["full", "up"]);
}

#[tokio::test(start_paused = true)]
async fn refusals_at_random_do_not_throttle_the_crawl() {
    for status in [503, 429, 407] {
        let dice = Mutex::new(fastrand::Rng::with_seed(13));
        let fake = Fake::new(move |_| match dice.lock().u32(..100) {
            ..7 => Refuse(status),
            _ => QUICK,
        });
        let start = Instant::now();
        let client = EgressLayer::new(gateway()).layer(fake.transport);
        let results = crawl(&client, 20, 3200).await;
        assert!(pages(&results) >= 3195, "{status}: {}", pages(&results));
        assert!(since(start) < 10.0 + 6.0, "{status}: {}", since(start));
    }
}

#[tokio::test(start_paused = true)]
async fn hosts_share_max_connections_fairly_however_slow_their_pages() {
    let fake = Fake::new(|dial| Page(if dial.host == "h0.test" { 10.0 } else { 0.1 }));
    let client = GatewayAuthLayer::new(gateway().max_connections(6)).layer(fake.transport.clone());
    assert_eq!(pages(&crawl(&client, 2, 1200).await), 1200);
    assert_eq!(fake.peak(), 6);
    // With three connections, the quick host takes 20 s.
    let mut dials = fake.dials().into_iter();
    assert_within(
        dials.rfind(|it| it.host == "h1.test").unwrap().at,
        15.0,
        25.0,
    );
}

#[tokio::test(start_paused = true)]
async fn a_paused_host_leaves_the_connections_to_others() {
    let site = Mock::script([Reply::rate("60").after(1.0)]);
    let auth = GatewayAuthLayer::new(gateway().max_connections(1));
    let client = HostLimitLayer::new().layer(auth.layer(site.clone()));
    let other = async {
        sleep(secs(2.0)).await;
        let start = Instant::now();
        fetch(&client, get("https://other.test/")).await.unwrap();
        since(start)
    };
    let (results, waited) = tokio::join!(crawl(&client, 1, 4), other);
    assert_eq!((pages(&results), waited), (4, 0.0));
    assert_within(site.gaps()[1], 58.9, 61.0);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_frees_its_connection_and_its_place() {
    let fake = Fake::new(|_| Page(10.0));
    let client = GatewayAuthLayer::new(gateway().max_connections(2)).layer(fake.transport);
    let doomed = (0..50).map(|_| timeout(secs(1.0), fetch(&client, get(URL))));
    assert!(join_all(doomed).await.iter().all(Result::is_err));
    let both_at_once = timeout(secs(11.0), crawl(&client, 1, 2)).await;
    assert_eq!(pages(&both_at_once.unwrap()), 2);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_password_draws_eight_refusals_however_many_requests_there_are() {
    let fake = Fake::new(|_| Refuse(407));
    let client = EgressLayer::new(gateway()).layer(fake.transport.clone());
    let start = Instant::now();
    let results = crawl(&client, 500, 1000).await;
    assert_eq!(failed(&results, ErrorKind::Gateway), 1000);
    assert_eq!(fake.failures(), 8);
    assert!(since(start) < 0.1);
}

#[tokio::test(start_paused = true)]
async fn slow_first_dials_hold_the_others_back_for_two_seconds_only() {
    let fake = Fake::new(|_| Page(20.0));
    crawl(&auth().layer(fake.transport.clone()), 1, 10).await;
    let times: Vec<_> = fake.dials().iter().map(|dial| dial.at).collect();
    assert_eq!(times[7..], [0.0, 2.0, 2.0]);
}

#[tokio::test(start_paused = true)]
async fn a_passing_refusal_costs_nothing() {
    for status in [407, 402, 403, 466, 429] {
        // One dial is refused, or all of them for two seconds.
        for burst in [0.0, 2.0] {
            let fake = Fake::new(move |dial| {
                let refuses = dial.number == 30 || (3.0..3.0 + burst).contains(&dial.at);
                if refuses { Refuse(status) } else { QUICK }
            });
            let client = unforgiving(gateway()).layer(fake.transport);
            assert_eq!(
                pages(&crawl(&client, 1, 100).await),
                100,
                "{status} {burst}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_account_that_is_refused_in_mid_run_draws_only_the_dials_under_way_and_probes() {
    const MAX_PROBES: usize = 25;
    for (status, tasks) in [(407, 1000), (402, 1000), (403, 100), (466, 100), (509, 100)] {
        for hosts in [1, 10, 50_000] {
            let events = Events::capture();
            let fake = Fake::new(move |dial| match (2.0..100.0).contains(&dial.at) {
                true => Refuse(status),
                false => QUICK,
            });
            let layer = EgressLayer::new(gateway());
            let client = layer.layer(fake.transport.clone());
            let start = Instant::now();
            let carry_on = async |task: usize, client: Egress<_>| {
                let mut last = None;
                for round in 0.. {
                    let url = format!("https://h{}.test/", (round * tasks + task) % hosts);
                    let error = fetch(&client, get(&url)).await.err();
                    let rest = if error.is_some() { 5.0 } else { 0.5 };
                    last = error.or(last);
                    if since(start) > 30.0 {
                        break;
                    }
                    sleep(secs(rest)).await;
                }
                last.unwrap()
            };
            let errors = join_all((0..tasks).map(|task| carry_on(task, client.clone()))).await;

            let case = format!("{status}, {hosts} hosts");
            for error in errors {
                assert_eq!(error.kind(), ErrorKind::Gateway, "{case}: {error}");
                assert!(error.to_string().contains("Not Today"), "{error}");
            }
            // These began before the first refusal had come back.
            let dials = fake.dials();
            let mut refused = dials.iter().filter(|dial| dial.at >= 2.0).peekable();
            let first = refused.peek().unwrap().at;
            let under_way = refused.filter(|dial| dial.at <= first + 0.0101).count();
            assert!(
                fake.failures() <= under_way + MAX_PROBES,
                "{case}: {}",
                fake.failures()
            );
            assert_eq!(changes(&events).last().unwrap(), "refused", "{case}");

            sleep(secs(70.0)).await;
            assert_eq!(pages(&crawl(&client, 1, 1).await), 1);
            assert_eq!(state(&layer), GatewayState::Up);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_password_ends_a_refusal_at_once() {
    let current = Arc::new(Mutex::new("old"));
    let source = current.clone();
    let password =
        Password::from_fn(move || std::future::ready(Ok::<_, BoxError>(source.lock().to_string())));
    let fake = Fake::new(|dial| {
        if dial.password == "new" {
            QUICK
        } else {
            Refuse(407)
        }
    });
    let gateway = Gateway::new("http://127.0.0.1:1", ACCOUNT, password).unwrap();
    let client = EgressLayer::new(gateway).layer(fake.transport.clone());
    for _ in 0..2 {
        assert_eq!(failed(&crawl(&client, 1, 1).await, ErrorKind::Gateway), 1);
    }
    *current.lock() = "new";
    assert_eq!(pages(&crawl(&client, 1, 20).await), 20);
    assert_eq!(fake.failures(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_barred_host_is_parked_while_the_others_are_served() {
    for status in [403, 402, 464] {
        // Its requests come among the others, or after all of them.
        for delay in [0.0, 60.0] {
            let events = Events::capture();
            let fake = Fake::new(move |dial| match &*dial.host {
                "bank.test" => Refuse(status),
                _ => QUICK,
            });
            let queue = DeadLetterQueue::memory();
            let layer = EgressLayer::new(gateway()).dead_letter(DeadLetterLayer::new(&queue));
            let client = layer.layer(fake.transport.clone());
            let bank = async {
                sleep(secs(delay)).await;
                let page = |n| fetch(&client, get(&format!("https://bank.test/{n}")));
                join_all((0..300).map(page)).await
            };
            let (others, bank) = tokio::join!(crawl(&client, 2, 400), bank);

            assert_eq!(pages(&others), 400, "{status} {delay}");
            for error in bank.into_iter().map(Result::unwrap_err) {
                let judged = (error.kind(), error.reason(), error.is_parked());
                let barred = (ErrorKind::Exhausted, Some(Reason::Barred), true);
                assert_eq!(judged, barred, "{status} {delay}: {error}");
            }
            assert!(
                fake.failures() < 100,
                "{status} {delay}: {}",
                fake.failures()
            );
            assert_eq!(events.named("gateway_barred").len(), 1);
            assert!(events.named("route_changed").is_empty());
            assert_eq!(layer.snapshot().gateway().unwrap().barred(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_barred_hosts_at_the_end_of_a_crawl_do_not_stop_it() {
    let fake = Fake::new(|dial| {
        let number: usize = dial.host[1..].trim_end_matches(".test").parse().unwrap();
        if number.is_multiple_of(3) {
            Refuse(403)
        } else {
            Page(0.05)
        }
    });
    let client = EgressLayer::new(gateway()).layer(fake.transport);
    let results = crawl(&client, 150, 150).await;
    assert_eq!(
        (pages(&results), failed(&results, ErrorKind::Exhausted)),
        (100, 50)
    );
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_refused_is_barred_on_every_host_and_stops_no_other() {
    let fake = Fake::new(|dial| match dial.username.contains("country-kp") {
        true => Refuse(407),
        false => QUICK,
    });
    let client = EgressLayer::new(gateway()).layer(fake.transport);
    let refused = async {
        sleep(secs(1.0)).await;
        let lease = Lease::rotating().country("kp");
        let page = |n| {
            fetch(
                &client,
                leased(&format!("https://h{n}.test/"), lease.clone()),
            )
        };
        join_all((0..50).map(page)).await
    };
    let (others, refused) = tokio::join!(crawl(&client, 2, 400), refused);
    assert_eq!(pages(&others), 400);
    for result in refused {
        assert_eq!(result.unwrap_err().reason(), Some(Reason::Barred));
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_loses_no_letter_to_a_gateway_that_refuses() {
    for status in [403, 400, 404, 466] {
        let queue = DeadLetterQueue::memory();
        let stack = |fake: Fake| {
            let layer = EgressLayer::new(gateway()).dead_letter(DeadLetterLayer::new(&queue));
            layer.layer(fake.transport)
        };
        crawl(&stack(down(0.0, 1e9)), 5, 50).await;

        let client = stack(Fake::new(move |_| Refuse(status)));
        let mut replay = queue.replay().include_early(true);
        let mut replayed = 0;
        while let Some(letter) = replay.next().await.unwrap() {
            let error = fetch(&client, letter.request::<Full<Bytes>>())
                .await
                .unwrap_err();
            if error.kind() == ErrorKind::Terminal {
                queue.ack(&letter).await.unwrap();
            }
            replayed += 1;
        }
        assert_eq!((replayed, queue.len().await.unwrap()), (50, 50), "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shortage_of_exits_is_reported_and_counts_against_the_route() {
    for status in [502, 503] {
        let events = Events::capture();
        let fake = Fake::new(move |dial| if dial.at < 1.0 { QUICK } else { Refuse(status) });
        let layer = EgressLayer::new(gateway());
        let results = crawl(&layer.layer(fake.transport), 4, 400).await;
        assert_eq!(failed(&results, ErrorKind::Gateway), 0);
        assert!(failed(&results, ErrorKind::RouteUnavailable) > 0);
        assert_eq!(changes(&events), ["no_exits"], "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_that_the_gateway_cannot_reach_slows_no_other() {
    let fake = Fake::new(|dial| {
        if dial.host == "h0.test" {
            Refuse(503)
        } else {
            QUICK
        }
    });
    let client = EgressLayer::new(gateway()).layer(fake.transport.clone());
    assert_eq!(pages(&crawl(&client, 5, 2000).await), 1600);
    let mut dials = fake.dials().into_iter();
    assert_within(
        dials.rfind(|it| it.host != "h0.test").unwrap().at,
        24.0,
        29.0,
    );
}

#[tokio::test(start_paused = true)]
async fn a_stated_meaning_needs_no_evidence() {
    for (meaning, kind, reason, scope, dials) in [
        (
            Meaning::Account,
            ErrorKind::Gateway,
            None,
            Scope::Gateway,
            1,
        ),
        (
            Meaning::Barred,
            ErrorKind::Exhausted,
            Some(Reason::Barred),
            Scope::Gateway,
            1,
        ),
        (
            Meaning::NoExit,
            ErrorKind::Exhausted,
            Some(Reason::Attempts),
            Scope::Exit,
            4,
        ),
    ] {
        for status in [407, 502] {
            let fake = Fake::new(move |_| Refuse(status));
            let gateway = gateway().status(status.try_into().unwrap(), meaning);
            let client = EgressLayer::new(gateway).layer(fake.transport.clone());
            let error = fetch(&client, get(URL)).await.unwrap_err();
            assert_eq!((error.kind(), error.reason()), (kind, reason));
            assert_eq!((error.verdict().scope(), fake.failures()), (scope, dials));
        }
    }

    // Another process has all of the plan's connections for a while.
    let fake = Fake::new(|dial| if dial.at < 30.0 { Refuse(407) } else { QUICK });
    let gateway = gateway().status(StatusCode::PROXY_AUTHENTICATION_REQUIRED, Meaning::Full);
    let client = unforgiving(gateway).layer(fake.transport);
    assert_eq!(pages(&crawl(&client, 2, 50).await), 50);
}

#[tokio::test(start_paused = true)]
async fn the_state_is_kept_with_no_other_layer() {
    let fake = Fake::new(|dial| if dial.number == 0 { QUICK } else { Refuse(402) });
    let client = auth().layer(fake.transport.clone());
    let mut kinds = Vec::new();
    for _ in 0..100 {
        kinds.push(fetch(&client, get(URL)).await.err().map(|it| it.kind()));
    }
    kinds.dedup();
    assert_eq!(
        kinds,
        [None, Some(ErrorKind::Transport), Some(ErrorKind::Gateway)]
    );
    assert_eq!(fake.failures(), 8);
}

#[tokio::test(start_paused = true)]
async fn the_state_shows_in_the_snapshot_and_the_metrics() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let layer = EgressLayer::new(gateway());
    crawl(
        &layer.layer(capped(12, Refuse(429), QUICK).transport),
        4,
        100,
    )
    .await;

    let snapshot = layer.snapshot();
    let limit = snapshot.gateway().unwrap().connection_limit().unwrap();
    let line = format!("\ngateway: full; at most {limit} connections");
    assert!(snapshot.to_string().contains(&line), "{snapshot}");
    let text = recorder.handle().render();
    for line in [
        r#"egress_gateway_state{gateway="127.0.0.1:1"} 2"#.to_owned(),
        format!(r#"egress_gateway_connection_limit{{gateway="127.0.0.1:1"}} {limit}"#),
    ] {
        assert!(text.contains(&line), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_cannot_work_is_an_error_that_names_it() {
    for (gateway, name) in [
        (gateway().max_connections(0), "`max_connections`"),
        (
            gateway().price_per_gigabyte(f64::NAN),
            "`price_per_gigabyte`",
        ),
    ] {
        let client = GatewayAuthLayer::new(gateway).layer(Mock::script([]));
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(name), "{error}");
    }
}
