//! robots.txt.

use tower_egress::robots::RobotsLayer;

use crate::prelude::*;

const RULES: &str = "User-agent: *\nDisallow: /\n\nUser-agent: kettle\nDisallow: /private";

/// Gives these answers for robots.txt in turn, and the last from then on.
fn site(answers: Vec<Reply>) -> Mock {
    let mut asked = 0;
    Mock::new(move |hit| match &*hit.path {
        "/robots.txt" => {
            asked += 1;
            answers[asked.min(answers.len()) - 1].clone().after(0.1)
        }
        "/old" => Reply::status(302).header("location", "/private/new"),
        "/elsewhere.txt" => Reply::ok(RULES),
        _ => Reply::page(),
    })
}

fn layer() -> EgressLayer {
    let toml = "[defaults]\nrobots = true\nrequire = \"<article\"\nheaders = { user-agent = \"Kettle/2\" }\n\
        [hosts.\"own.test\"]\nrobots = false";
    EgressLayer::new(gateway()).config(&Config::from_toml(toml).unwrap())
}

async fn outcome(client: &Egress<Mock>, path: &str) -> Option<ErrorKind> {
    let result = fetch(client, get(&format!("{URL}{path}"))).await;
    result.err().map(|error| error.kind())
}

fn fetches(site: &Mock) -> usize {
    site.hits()
        .iter()
        .filter(|hit| hit.path == "/robots.txt")
        .count()
}

#[tokio::test(start_paused = true)]
async fn each_hop_is_checked_against_one_fetch_for_its_origin() {
    let site = site(vec![Reply::ok(RULES)]);
    let client = layer().layer(site.clone());
    let outcomes = join_all(
        ["a", "private/a", "old"]
            .repeat(50)
            .into_iter()
            .map(|it| outcome(&client, it)),
    )
    .await;
    let barred = Some(ErrorKind::Disallowed);
    assert_eq!(
        (outcomes, fetches(&site)),
        ([None, barred, barred].repeat(50), 1)
    );
    assert!(
        !site
            .hits()
            .iter()
            .any(|hit| hit.path.starts_with("/private"))
    );

    let error = fetch(&client, get("http://shop.test/private"))
        .await
        .unwrap_err();
    assert!(error.is_permanent());
    assert_eq!(
        error.to_string(),
        "robots.txt disallows /private for Kettle"
    );
    fetch(&client, get("https://own.test/private"))
        .await
        .unwrap();
    assert_eq!(fetches(&site), 2);
}

#[tokio::test(start_paused = true)]
async fn one_exits_answer_is_never_read_as_no_rules() {
    let moved = Reply::status(301).header("location", "https://cdn.test/elsewhere.txt");
    for first in [
        Reply::status(403),
        Reply::status(401),
        Reply::challenge(),
        Reply::ok("<html>Go away"),
        Reply::ok("Access denied"),
        Reply::status(404),
        Reply::status(302).header("location", "/captcha"),
        moved,
    ] {
        let client = layer().layer(site(vec![first, Reply::ok(RULES)]));
        assert_eq!(
            outcome(&client, "private").await,
            Some(ErrorKind::Disallowed)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn what_every_exit_is_told_decides() {
    let endless = Reply::status(302).header("location", "/robots.txt");
    for (answer, expected) in [
        (Reply::status(404), None),
        (Reply::status(403), None),
        (Reply::status(401), None),
        (Reply::ok("<html>Our shop"), None),
        (endless, None),
        (Reply::status(500), Some(ErrorKind::RouteUnavailable)),
        (Reply::rate("1"), Some(ErrorKind::RouteUnavailable)),
        (Reply::challenge(), Some(ErrorKind::RouteUnavailable)),
        (Reply::reset(), Some(ErrorKind::RouteUnavailable)),
    ] {
        let client = layer().layer(site(vec![answer.clone()]));
        assert_eq!(outcome(&client, "private").await, expected, "{answer:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn work_is_parked_without_the_file_and_an_old_one_outlasts_an_outage() {
    let down = || vec![Reply::status(500); 4];
    let site = site([down(), vec![Reply::ok(RULES)], down()].concat());
    let queue = DeadLetterQueue::memory();
    let client = layer()
        .dead_letter(DeadLetterLayer::new(&queue))
        .layer(site.clone());
    assert!(fetch(&client, get(URL)).await.unwrap_err().is_parked());
    for (wait, fetched) in [(61.0, 5), (86_400.0, 9)] {
        sleep(secs(wait)).await;
        assert_eq!(
            outcome(&client, "private").await,
            Some(ErrorKind::Disallowed)
        );
        assert_eq!(fetches(&site), fetched);
    }
    assert_eq!(queue.len().await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_endless_file_is_read_up_to_its_bound() {
    let endless = Reply::ok(RULES)
        .chunk("\n# more".repeat(1000))
        .fault(Fault::Endless);
    let client = layer().layer(site(vec![endless]));
    assert_eq!(
        outcome(&client, "private").await,
        Some(ErrorKind::Disallowed)
    );
}

#[tokio::test(start_paused = true)]
async fn a_crawl_delay_spaces_requests_with_the_limiter_or_alone() {
    let sites = [(); 2].map(|()| site(vec![Reply::ok("User-agent: *\nCrawl-delay: 2")]));
    let whole = layer().layer(sites[0].clone());
    let alone = RobotsLayer::new().layer(sites[1].clone());
    join_all((0..10).map(|_| fetch(&whole, get(URL)))).await;
    join_all((0..10).map(|_| fetch(&alone, get(URL)))).await;
    for site in sites {
        let gaps = site.gaps();
        assert!(
            gaps[0] < 0.2 && gaps[1..].iter().all(|gap| (1.99..2.1).contains(gap)),
            "{gaps:?}"
        );
        assert_eq!(gaps.len(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crawl_delay_that_is_too_long_parks_the_work() {
    let site = site(vec![Reply::ok("User-agent: *\nCrawl-delay: 3600")]);
    let client = layer()
        .dead_letter(DeadLetterLayer::new(&DeadLetterQueue::memory()))
        .layer(site);
    fetch(&client, get(URL)).await.unwrap();
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert!(
        error.is_parked() && error.to_string().contains("Crawl-delay of 3600s"),
        "{error}"
    );
    assert_eq!(error.retry_after(), Some(secs(3600.0)));
}

#[tokio::test]
async fn it_works_alone_around_a_hyper_client() {
    let site = site(vec![Reply::ok(
        "User-agent: tower-egress\nDisallow: /private",
    )]);
    let address = site.listen(false).await;
    let hyper = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let client = RobotsLayer::new().layer(hyper.build_http());
    fetch(&client, get(&format!("http://{address}/a")))
        .await
        .unwrap();
    let error = fetch(&client, get(&format!("http://{address}/private")))
        .await
        .unwrap_err();
    assert_eq!((error.kind(), site.count()), (ErrorKind::Disallowed, 2));
}

#[tokio::test(start_paused = true)]
async fn a_file_on_another_origin_gets_no_credential() {
    let moved = Reply::status(301).header("location", "https://cdn.test/elsewhere.txt");
    let site = site(vec![moved]);
    let toml = "[defaults]\nrobots = true\nheaders = { x-api-key = \"secret\" }";
    let layer = EgressLayer::new(gateway()).config(&Config::from_toml(toml).unwrap());
    outcome(&layer.layer(site.clone()), "").await;
    let has_key = |hit: &Hit| hit.headers.contains_key("x-api-key");
    assert_eq!(
        site.hits().iter().map(has_key).collect::<Vec<_>>(),
        [true, false]
    );
}

#[tokio::test(start_paused = true)]
async fn a_path_is_matched_as_the_site_resolves_it() {
    let client = layer().layer(site(vec![Reply::ok(
        "User-agent: *\nDisallow: /?\nDisallow: /private",
    )]));
    for url in ["https://shop.test?x=1", "https://shop.test/a/../private"] {
        let error = fetch(&client, get(url)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Disallowed, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_expires_behind_a_backlog_holds_up_no_login() {
    let site = Mock::new(|hit| match &*hit.path {
        "/robots.txt" => Reply::ok("User-agent: *\nDisallow: /private"),
        _ => Reply::page().after(20.0),
    });
    let settings = Site::new()
        .robots(true)
        .lease(Lease::pooled("p").max_uses(3))
        .limit(Limit::new().concurrency(1))
        .set_up(|client: EgressClient| async move {
            client.get(format!("{URL}login")).await?;
            Ok(())
        });
    let layer = EgressLayer::new(gateway()).defaults(settings);
    let client = EgressClient::from_service(layer.layer(site.clone()));
    let pages = join_all((0..2000).map(|n| tokio::spawn(client.get(format!("{URL}{n}")))));
    let pages = timeout(secs(200_000.0), pages).await.unwrap();
    assert!(pages.into_iter().all(|page| page.unwrap().is_ok()));
    assert!(fetches(&site) > 1);
}
