//! Which failures become letters, and what a letter needs to be replayed.

use http::HeaderValue;

use crate::{
    dead_letter::{due, park},
    prelude::*,
};

fn client(queue: &DeadLetterQueue, site: &Mock) -> Egress<Mock> {
    let layer = EgressLayer::new(gateway()).dead_letter(DeadLetterLayer::new(queue));
    layer.layer(site.clone())
}

fn with_key(mut request: Req, key: &'static str) -> Req {
    let key = HeaderValue::from_static(key);
    request.headers_mut().insert("x-api-key", key);
    request
}

fn with_rules(mut request: Req, rules: Rules) -> Req {
    request.extensions_mut().insert(rules);
    request
}

#[tokio::test(start_paused = true)]
async fn only_a_url_that_is_dead_is_dropped() {
    let unreadable = Reply::ok("?").header("content-encoding", "compress");
    let statuses = [
        (400, true),
        (404, true),
        (410, true),
        (401, false),
        (402, false),
        (418, false),
    ];
    let replies = statuses.map(|(status, is_dead)| (Reply::status(status), is_dead));
    for (reply, is_dead) in replies.into_iter().chain([(unreadable, false)]) {
        let client = client(&DeadLetterQueue::memory(), &Mock::always(reply));
        let error = fetch(&client, get(URL)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Terminal);
        assert_eq!(error.is_parked(), !is_dead, "{error}");
        assert_eq!(error.is_permanent(), is_dead, "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_differ_in_a_credential_or_a_rule_are_different_letters() {
    let queue = DeadLetterQueue::memory();
    park(&queue, with_key(get(URL), "ann")).await;
    park(&queue, with_key(get(URL), "ann")).await;
    park(&queue, with_key(get(URL), "bob")).await;
    park(&queue, get(URL)).await;
    park(&queue, with_rules(get(URL), Rules::new().require("a"))).await;
    assert_eq!(queue.len().await.unwrap(), 4);
}

#[tokio::test]
async fn a_replay_is_not_sent_until_it_has_the_credential_that_its_letter_lacks() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("dead");
    park(
        &DeadLetterQueue::file(&file).await.unwrap(),
        with_key(get(URL), "s3cret"),
    )
    .await;
    assert!(!std::fs::read_to_string(&file).unwrap().contains("s3cret"));

    let queue = DeadLetterQueue::file(&file).await.unwrap();
    let letter = due(&queue).await.remove(0);
    let site = Mock::script([]);
    let client = client(&queue, &site);
    let error = fetch(&client, letter.request::<Full<Bytes>>())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("x-api-key"), "{error}");
    assert!(!error.is_permanent());
    assert_eq!(letter.omitted_headers(), ["x-api-key"]);
    assert_eq!((site.count(), queue.len().await.unwrap()), (0, 1));

    fetch(&client, with_key(letter.request(), "s3cret"))
        .await
        .unwrap();
    assert_eq!(site.hits()[0].headers["x-api-key"], "s3cret");
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_judged_by_the_rules_of_its_request() {
    let queue = DeadLetterQueue::memory();
    park(&queue, with_rules(get(URL), Rules::new().require("absent"))).await;
    let request: Req = due(&queue).await[0].request();
    let result = fetch(&client(&queue, &Mock::script([])), request).await;
    assert_eq!(verdict(&result).class(), Class::Identity);
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_not_sent_without_the_validator_of_its_request() {
    let rules = Rules::new().validate(|_, _| Ok(()));
    let queue = DeadLetterQueue::memory();
    park(&queue, with_rules(get(URL), rules.clone())).await;
    let letter = due(&queue).await.remove(0);
    let client = client(&queue, &Mock::script([]));
    let error = fetch(&client, letter.request::<Full<Bytes>>())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("validator"), "{error}");
    fetch(&client, with_rules(letter.request(), rules))
        .await
        .unwrap();
}
