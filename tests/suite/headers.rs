//! The headers of hosts and identities.

use http::{
    HeaderMap,
    header::{ACCEPT_ENCODING, USER_AGENT},
};

use crate::prelude::*;

fn values(site: &Mock, name: &str) -> Vec<String> {
    let value = |hit: &Hit| match hit.headers.get(name) {
        Some(value) => value.to_str().unwrap().to_owned(),
        None => "-".to_owned(),
    };
    site.hits().iter().map(value).collect()
}

#[tokio::test(start_paused = true)]
async fn a_hosts_headers_add_what_a_request_lacks_and_stay_with_that_host() {
    let config = Config::from_toml(
        r#"
        [defaults]
        headers = { User-Agent = "ours" }
        [hosts."shop.test"]
        headers = { x-api-key = "key" }
        "#,
    );
    let site = Mock::script([Reply::status(302).header("location", "https://other.test/")]);
    let layer = EgressLayer::new(gateway()).config(&config.unwrap());
    let client = layer.layer(site.clone());
    fetch(&client, get(URL)).await.unwrap();
    let mut request = get(URL);
    let own = "own".parse().unwrap();
    request.headers_mut().insert(USER_AGENT, own);
    fetch(&client, request).await.unwrap();

    assert_eq!(values(&site, "user-agent"), ["ours", "ours", "own"]);
    assert_eq!(values(&site, "x-api-key"), ["key", "-", "key"]);
}

#[tokio::test(start_paused = true)]
async fn no_user_agent_is_invented() {
    let site = Mock::always(Reply::page());
    let client = EgressLayer::new(gateway()).layer(site.clone());
    fetch(&client, get(URL)).await.unwrap();
    assert_eq!(values(&site, "user-agent"), ["-"]);
}

#[tokio::test(start_paused = true)]
async fn an_identitys_headers_are_made_once_and_come_before_the_hosts() {
    let made = std::sync::atomic::AtomicU32::new(0);
    let auth = auth()
        .defaults(Profile::new().header(USER_AGENT, "host".parse().unwrap()))
        .identity_headers(move |lease, _| {
            let number = made.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            let name = lease.get_country().map(|_| (USER_AGENT, number.into()));
            HeaderMap::from_iter(name)
        });
    let site = Mock::script([Reply::page(), Reply::status(403)]);
    let client = EgressLayer::with_auth(auth).layer(site.clone());
    let sticky = Lease::sticky("s").country("de");
    for lease in [sticky.clone(), sticky.clone(), sticky, Lease::rotating()] {
        fetch(&client, leased(URL, lease)).await.unwrap();
    }
    assert_eq!(values(&site, "user-agent"), ["0", "0", "1", "1", "host"]);
}

#[test]
fn a_header_that_cannot_work_is_an_error_that_hides_its_value() {
    for (headers, cause) in [
        (r#"{ "user agent" = "secret" }"#, "not a header's name"),
        (r#"{ a = "sec\nret" }"#, "line break"),
        (r#"{ Host = "secret" }"#, "cannot set `host`"),
        (r#""user-agent: x""#, "expected names and values"),
    ] {
        let error = Config::from_toml(&format!("[defaults]\nheaders = {headers}")).unwrap_err();
        let error = error.to_string();
        assert!(
            error.contains(cause) && !error.contains("secret"),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hosts_accept_encoding_replaces_the_decoders_but_not_the_requests() {
    let plain = Profile::new().header(ACCEPT_ENCODING, "identity".parse().unwrap());
    let site = Mock::always(Reply::page());
    let client = EgressLayer::with_auth(auth().defaults(plain)).layer(site.clone());
    fetch(&client, get(URL)).await.unwrap();
    let mut request = get(URL);
    let own = "gzip".parse().unwrap();
    request.headers_mut().insert(ACCEPT_ENCODING, own);
    fetch(&client, request).await.unwrap();
    assert_eq!(values(&site, "accept-encoding"), ["identity", "gzip"]);
}
