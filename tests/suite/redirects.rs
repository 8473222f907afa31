//! What a request keeps, and what it leaves behind, as it follows redirects.

use http::Method;

use crate::prelude::*;

const REQUIRE: &str = "[hosts.'shop.test']\nrequire = ['price']";

fn redirect(to: &str) -> Reply {
    Reply::status(302).header("location", to)
}

fn client(toml: &str, site: &Mock) -> Egress<Mock> {
    let config = Config::from_toml(toml).unwrap();
    let layer = EgressLayer::new(gateway()).config(&config);
    layer.layer(site.clone())
}

/// Redirects `/` to `location`, and answers any other path with `last`.
fn site_with(location: &'static str, last: Reply) -> Mock {
    Mock::new(move |hit| match &*hit.path {
        "/" => redirect(location),
        _ => last.clone(),
    })
}

#[tokio::test(start_paused = true)]
async fn a_last_hop_with_no_rules_is_judged_by_those_of_the_first() {
    for location in ["https://www.shop.test/a", "/captcha", "https://id.test/in"] {
        let site = site_with(location, Reply::ok("Please sign in"));
        let error = fetch(&client(REQUIRE, &site), get(URL)).await.unwrap_err();
        assert_eq!(error.verdict().class(), Class::Identity, "{location}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_hop_with_rules_of_its_own_is_judged_by_those_alone() {
    let toml = format!("{REQUIRE}\n[hosts.'cdn.test']\nrequire = ['PDF']");
    let site = site_with("https://cdn.test/a", Reply::ok("%PDF"));
    let response = fetch(&client(&toml, &site), get(URL)).await.unwrap();
    assert_eq!(response.body(), "%PDF");
}

#[tokio::test(start_paused = true)]
async fn a_configs_credentials_stay_with_their_origin() {
    let toml = "[defaults]\nheaders = { authorization = 'a', cookie = 'b=1' }\n\
                [hosts.'shop.test']\nheaders = { x-api-key = 'c' }";
    for location in ["https://other.test/a", "http://shop.test/a"] {
        let site = site_with(location, Reply::page());
        fetch(&client(toml, &site), get(URL)).await.unwrap();
        for name in ["authorization", "cookie", "x-api-key"] {
            let hits = site.hits();
            let sent = [0, 1].map(|hop| hits[hop].headers.contains_key(name));
            assert_eq!(sent, [true, false], "{name} to {location}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_location_is_resolved_as_in_a_browser() {
    for (location, host, path) in [
        ("///other.test/b", "other.test", "/b"),
        ("/\\other.test\\b", "other.test", "/b"),
        ("https:b", "shop.test", "/b"),
        ("/a/../b c#top", "shop.test", "/b%20c"),
    ] {
        let site = site_with(location, Reply::page());
        fetch(&client("", &site), get(URL)).await.unwrap();
        let last = site.hits().pop().unwrap();
        assert_eq!((&*last.host, &*last.path), (host, path), "{location}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_redirect_that_cannot_be_followed_is_an_error_unless_none_is_to_be() {
    for (reply, why) in [
        (Reply::status(302), "has no `Location`"),
        (redirect("ftp://shop.test/a"), "its scheme is ftp"),
        (redirect("https://["), "is unusable"),
        (Reply::status(300), "no redirect that can be followed"),
    ] {
        let site = Mock::always(reply);
        let error = fetch(&client("", &site), get(URL)).await.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");

        let not_following = client("[redirect]\nmax_hops = 0", &site);
        let response = fetch(&not_following, get(URL)).await.unwrap();
        assert!(response.status().is_redirection());
    }
}

#[tokio::test(start_paused = true)]
async fn one_deadline_covers_all_hops() {
    let site = Mock::new(|hit| redirect(&format!("/{}", hit.number)).after(2.0));
    let start = Instant::now();
    let client = client("[defaults]\ndeadline = '5s'", &site);
    let error = fetch(&client, get(URL)).await.unwrap_err();
    assert_eq!(error.reason(), Some(Reason::Deadline), "{error}");
    assert_within(since(start), 5.0, 5.1);
}

/// One URL of a random chain. The path is its index.
#[derive(Clone, Debug)]
struct Hop {
    scheme: &'static str,
    host: &'static str,
    status: u16,
    closes: bool,
    cookie: Option<Cookie>,
}

#[derive(Clone, Copy, Debug)]
struct Cookie {
    is_for_domain: bool,
    is_secure: bool,
}

fn domain_of(host: &str) -> &str {
    host.rmatch_indices('.')
        .nth(1)
        .map_or(host, |(at, _)| &host[at + 1..])
}

impl Hop {
    fn random(dice: &mut fastrand::Rng) -> Self {
        let hosts = ["shop.test", "www.shop.test", "a.sites.test", "b.sites.test"];
        let scheme = dice.choice(["http", "https"]).unwrap();
        let cookie = Cookie {
            is_for_domain: dice.bool(),
            is_secure: scheme == "https" && dice.bool(),
        };
        Self {
            scheme,
            host: dice.choice(hosts).unwrap(),
            status: dice.choice([301, 302, 303, 307, 308]).unwrap(),
            closes: dice.bool(),
            cookie: dice.bool().then_some(cookie),
        }
    }

    fn url(&self, index: usize) -> String {
        format!("{}://{}/{index}", self.scheme, self.host)
    }

    /// Whether a browser sends this hop's cookie to `other`.
    fn has_cookie_for(&self, other: &Self) -> bool {
        self.cookie.is_some_and(|cookie| {
            let is_sibling = cookie.is_for_domain && domain_of(self.host) == domain_of(other.host);
            (self.host == other.host || is_sibling)
                && (!cookie.is_secure || other.scheme == "https")
        })
    }

    fn may_share_credentials_with(&self, other: &Self) -> bool {
        self.host == other.host && (self.scheme == other.scheme || other.scheme == "https")
    }
}

fn index_of(hit: &Hit) -> usize {
    hit.path[1..].parse().unwrap()
}

/// Each cookie's value is the exit that it was given to.
fn site_of(hops: Vec<Hop>, last_page: &'static str) -> TestGateway {
    TestGateway::start(move |hit| {
        let index = index_of(hit);
        let (hop, Some(next)) = (&hops[index], hops.get(index + 1)) else {
            return Reply::ok(last_page);
        };
        let mut reply = Reply::status(hop.status).header("location", next.url(index + 1));
        if hop.closes {
            reply = reply.header("connection", "close");
        }
        if let Some(cookie) = hop.cookie {
            let mut line = format!("c{index}={}", hit.exit());
            if cookie.is_for_domain {
                line += &format!("; Domain={}", domain_of(hop.host));
            }
            if cookie.is_secure {
                line += "; Secure";
            }
            reply = reply.header("set-cookie", line);
        }
        reply
    })
}

fn check_hit(hit: &Hit, hops: &[Hop], case: &str) {
    let index = index_of(hit);
    let hop = &hops[index];
    for name in ["authorization", "x-api-key"] {
        let is_allowed = hops[0].may_share_credentials_with(hop);
        assert_eq!(hit.headers.contains_key(name), is_allowed, "{name}, {case}");
    }
    let header = hit.headers.get("cookie");
    let header = header.map_or("", |value| value.to_str().unwrap());
    for (setter_index, setter) in hops.iter().enumerate() {
        let name = format!("c{setter_index}=");
        let value = header.split("; ").find_map(|it| it.strip_prefix(&name));
        let case = format!("{name} at hop {index}, {case}");
        if !setter.has_cookie_for(hop) {
            assert_eq!(value, None, "{case}");
        } else if setter_index < index || value.is_some() {
            assert_eq!(value, Some(&*hit.exit()), "{case}");
        }
    }
}

#[tokio::test]
async fn over_any_chain_no_credential_leaks_no_cookie_is_lost_and_the_last_page_is_judged() {
    for seed in 0..200 {
        let mut dice = fastrand::Rng::with_seed(seed);
        let hops: Vec<_> = (0..dice.usize(2..7))
            .map(|_| Hop::random(&mut dice))
            .collect();
        let leases = [Lease::rotating(), Lease::sticky("s"), Lease::pooled("p")];
        let lease = dice.choice(leases).filter(|_| dice.u8(..4) > 0);
        let method = dice.choice([Method::GET, Method::POST]).unwrap();
        let has_jar = dice.bool();
        let is_blocked = dice.u8(..4) == 0;
        let case = format!("seed {seed}: {method}, {lease:?}, jar {has_jar}, {hops:?}");

        let site = site_of(hops.clone(), if is_blocked { "wall" } else { "price" });
        let first_host = hops[0].host;
        let toml = format!(
            "[defaults]\nbackoff = '1ms'\ncookies = {has_jar}\n\
             [hosts.'{first_host}']\nrequire = ['price']"
        );
        let layer = EgressLayer::new(site.login()).config(&Config::from_toml(&toml).unwrap());
        let client = layer.layer(site.transport());
        let mut request = Request::builder()
            .method(&method)
            .uri(hops[0].url(0))
            .header("authorization", "Bearer a")
            .header("x-api-key", "b")
            .body(Full::default())
            .unwrap();
        if let Some(lease) = lease {
            request.extensions_mut().insert(lease);
        }

        let result = fetch(&client, request).await;
        match result {
            Ok(_) => assert!(!is_blocked, "{case}"),
            Err(error) => {
                let class = error.attempts().first().map(Verdict::class);
                assert!(
                    is_blocked && class == Some(Class::Identity),
                    "{error}, {case}"
                );
            }
        }
        let hits = site.hits();
        hits.iter().for_each(|hit| check_hit(hit, &hops, &case));
        let firsts = hits.iter().filter(|hit| index_of(hit) == 0).count();
        assert!(method == Method::GET || firsts == 1, "repeated: {case}");
    }
}
