//! `EgressClient`, a host's settings as one `Site`, and a user's layers inside the stack.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tower::util::{MapRequestLayer, MapResponseLayer};

use crate::prelude::*;

fn client(layer: &EgressLayer, site: &Mock) -> EgressClient {
    EgressClient::from_service(layer.layer(site.clone()))
}

#[tokio::test]
async fn a_page_is_one_call_and_the_client_is_still_a_service() {
    let latin = Reply::ok(&b"caf\xe9"[..]).header("content-type", "text/plain; charset=latin1");
    let site = Mock::script([latin]);
    let client = client(&EgressLayer::new(gateway()), &site);
    assert_eq!(
        client.text("https://shop.test/thé vert#top").await.unwrap(),
        "café"
    );
    assert_eq!(client.bytes(URL).await.unwrap(), PAGE);
    assert_eq!(fetch(&client, get(URL)).await.unwrap().body(), PAGE);
    client.post_form(URL, &[("q", "a&b c")]).await.unwrap();
    let hits = site.hits();
    assert_eq!(
        (&*hits[0].path, &hits[3].body[..]),
        ("/th%C3%A9%20vert", &b"q=a%26b+c"[..])
    );

    let error = client.get("shop.test").await.unwrap_err();
    assert!(
        error.is_permanent() && error.to_string().starts_with("bad URL"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_site_sets_every_layer_and_outlasts_a_part_that_is_set_later() {
    let shop = Site::new()
        .lease(Lease::pooled("p").country("de"))
        .rules(Rules::new().require("<article"))
        .limit(Limit::new().rate(1.0));
    let layer = EgressLayer::new(gateway())
        .config(&Config::from_toml("[hosts.\"shop.test\"]\nrate = 0.5").unwrap())
        .defaults(Site::new().user_agent("kettle/1"))
        .host("shop.test", shop)
        .classify(ClassifyLayer::new());
    let site = Mock::script([Reply::ok("a wall")]);
    assert_eq!(client(&layer, &site).text(URL).await.unwrap(), PAGE);
    let hit = &site.hits()[1];
    assert_eq!(
        (hit.flag("country"), &hit.headers["user-agent"]),
        (Some("de"), &"kettle/1".parse().unwrap())
    );
    assert_within(site.gaps()[0], 1.99, 2.1);
}

#[tokio::test]
async fn a_user_agent_that_no_header_can_hold_is_an_error() {
    let layer = EgressLayer::new(gateway()).defaults(Site::new().user_agent("a\nb"));
    let error = client(&layer, &Mock::script([]))
        .get(URL)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn a_users_layers_see_each_hop_and_each_attempt() {
    let hops = Arc::<AtomicUsize>::default();
    let counted = hops.clone();
    let count = MapRequestLayer::new(move |request: Req| {
        counted.fetch_add(1, Relaxed);
        request
    });
    let overrule = MapResponseLayer::new(|mut response: Response<_>| {
        if response.headers().contains_key("x-wall") {
            response
                .extensions_mut()
                .insert(Verdict::new(Class::Identity, Party::Site, "wall"));
        }
        response
    });
    let site = Mock::script([
        Reply::status(302).header("location", "/b"),
        Reply::status(503),
        Reply::page().header("x-wall", "1"),
    ]);
    let layer = EgressLayer::new(gateway())
        .around_hops(count)
        .around_attempts(overrule);
    let client = EgressClient::from_service(layer.layer(site.clone()));
    assert_eq!(client.text(URL).await.unwrap(), PAGE);
    // The block on the second hop starts the request again.
    assert_eq!((hops.load(Relaxed), site.count()), (3, 4));
}
