//! Changing the config of running services.

use crate::prelude::*;

fn config(defaults: &str) -> Config {
    Config::from_toml(&format!("[defaults]\n{defaults}")).unwrap()
}

#[tokio::test(start_paused = true)]
async fn rules_and_retries_are_replaced_and_a_removed_key_returns_to_its_value_in_code() {
    let events = Events::capture();
    let egress = EgressLayer::new(gateway())
        .retry(IdentityRetryLayer::new().defaults(Retries::new().max_attempts(2)))
        .classify(ClassifyLayer::new().defaults(Rules::new().reject("sold out")))
        .config(&config("max_attempts = 1\nrequire = ['old']"));
    let client = egress.layer(Mock::new(|hit| Reply::ok(hit.path.replace('-', " "))));
    let attempts = async |path: &str| {
        let result = fetch(&client, get(&format!("{URL}{path}"))).await;
        result.err().map(|error| error.attempts().len())
    };
    assert_eq!(attempts("new").await, Some(1));

    egress
        .reload(&config("max_attempts = 3\nrequire = ['new']"))
        .unwrap();
    assert_eq!(attempts("new").await, None);
    assert_eq!(attempts("old").await, Some(3));

    egress.reload(&Config::default()).unwrap();
    assert_eq!(attempts("other").await, None);
    assert_eq!(attempts("sold-out").await, Some(2));
    assert_eq!(events.named("config_reloaded").len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_removed_host_table_frees_the_requests_that_are_queued() {
    let slow = Config::from_toml("[hosts.'shop.test']\nrate = 0.01").unwrap();
    let limit = slow.limit_layer().defaults(Limit::new().concurrency(2));
    let site = Mock::always(Reply::page().after(1.0));
    let client = limit.layer(site.clone());
    let start = Instant::now();
    let reload = async {
        sleep(secs(5.0)).await;
        limit.reload(&Config::default()).unwrap();
    };
    tokio::join!(join_all((0..5).map(|_| fetch(&client, get(URL)))), reload);
    assert_within(since(start), 7.0, 7.1);
    assert_eq!(site.peak(), 2);
}

#[tokio::test(start_paused = true)]
async fn single_layers_reload_and_keep_their_budgets() {
    let settings = "reserve = 1\nreserve_refill = 0\nidentity_budget = 0\ninner_rotates = true";
    let retry = config(settings).retry_layer();
    let classify = ClassifyLayer::new();
    let site = Mock::script([]);
    let client = retry.layer(classify.layer(site.clone()));
    classify.reload(&config("require = ['absent']")).unwrap();
    for hits in [2, 3] {
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert_eq!((error.reason(), site.count()), (Some(Reason::Budget), hits));
        retry.reload(&config(settings)).unwrap();
    }
    retry.reload(&Config::default()).unwrap();
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.reason(), Some(Reason::FixedIdentity));
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_one_layer_refuses_changes_none() {
    let egress = EgressLayer::new(gateway())
        .limit(HostLimitLayer::new().defaults(Limit::new().concurrency(0)))
        .config(&config("concurrency = 1"));
    let client = egress.layer(Mock::script([]));
    let error = egress.reload(&config("require = ['absent']")).unwrap_err();
    assert!(error.to_string().contains("`concurrency`"), "{error}");
    fetch(&client, get(URL)).await.unwrap();
}
