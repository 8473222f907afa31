//! A bounded store for the cookies that one exit has received.

use std::{cmp::Reverse, collections::VecDeque};

use cookie_store::{Cookie, CookieDomain, CookieStore};
use encoding_rs::Encoding;
use http::{HeaderMap, Uri, header::SET_COOKIE};
use parking_lot::Mutex;
use url::Url;

/// The longest `Set-Cookie` that is kept. RFC 6265 asks for this much, and browsers allow no more.
const MAX_COOKIE_SIZE: usize = 4096;
/// RFC 6265 asks for 50 cookies for a site, and a session may visit a few sites.
const MAX_COOKIES: usize = 128;
/// Servers refuse a request whose head is much larger than this.
const MAX_TOTAL_SIZE: usize = 32 * 1024;
/// A cookie is bytes in any charset, and the store takes text. This maps between them without loss.
const BYTES_AS_TEXT: &Encoding = encoding_rs::X_USER_DEFINED;

/// It has no `Debug`, so that no cookie can reach a log.
#[derive(Default)]
pub(crate) struct Jar(Mutex<Option<Box<Contents>>>);

#[derive(Default)]
struct Contents {
    store: CookieStore,
    /// What the store holds, the least recently set first.
    entries: VecDeque<Entry>,
}

struct Entry {
    key: Key,
    size: usize,
}

#[derive(PartialEq)]
struct Key {
    domain: String,
    path: String,
    name: String,
}

impl Jar {
    /// Keeps the cookies that a response for `uri` sets.
    pub(crate) fn store(&self, uri: &Uri, headers: &HeaderMap) {
        if !headers.contains_key(SET_COOKIE) {
            return;
        }
        let Some(url) = to_url(uri) else { return };
        let mut contents = self.0.lock();
        let contents = contents.get_or_insert_default();
        for value in headers.get_all(SET_COOKIE) {
            if let Some(cookie) = parse(value.as_bytes(), &url) {
                contents.insert(cookie, value.len(), &url);
            }
        }
    }

    /// The names and values to send to `uri`, those with longer paths first.
    pub(crate) fn cookies_for(&self, uri: &Uri) -> Vec<(Vec<u8>, Vec<u8>)> {
        let contents = self.0.lock();
        let found = contents.as_ref().and_then(|it| Some((it, to_url(uri)?)));
        let Some((contents, url)) = found else {
            return Vec::new();
        };
        let mut cookies = contents.store.matches(&url);
        cookies.sort_by_key(|cookie| (Reverse(cookie.path.len()), cookie.name()));
        let bytes = |text: &str| BYTES_AS_TEXT.encode(text).0.into_owned();
        let pair = |cookie: &Cookie<'_>| (bytes(cookie.name()), bytes(cookie.value()));
        cookies.into_iter().map(pair).collect()
    }
}

impl Contents {
    fn insert(&mut self, cookie: Cookie<'static>, size: usize, url: &Url) {
        let key = Key {
            domain: String::from(&cookie.domain),
            path: String::from(&cookie.path),
            name: cookie.name().to_owned(),
        };
        let is_deletion = cookie.is_expired();
        if self.store.insert(cookie, url).is_err() {
            return;
        }
        self.entries.retain(|entry| entry.key != key);
        if is_deletion {
            return self.remove(&key);
        }
        self.entries.push_back(Entry { key, size });
        while self.is_overfull()
            && let Some(oldest) = self.entries.pop_front()
        {
            self.remove(&oldest.key);
        }
    }

    fn is_overfull(&self) -> bool {
        let total: usize = self.entries.iter().map(|entry| entry.size).sum();
        self.entries.len() > MAX_COOKIES || total > MAX_TOTAL_SIZE
    }

    fn remove(&mut self, key: &Key) {
        self.store.remove(&key.domain, &key.path, &key.name);
    }
}

/// Returns `None` for a cookie that is malformed or too large, or that is for a public suffix.
fn parse(line: &[u8], url: &Url) -> Option<Cookie<'static>> {
    if line.len() > MAX_COOKIE_SIZE {
        return None;
    }
    let (line, _) = BYTES_AS_TEXT.decode_without_bom_handling(line);
    let mut cookie = Cookie::parse(line, url).ok()?;
    if let CookieDomain::Suffix(domain) = &cookie.domain
        && psl::domain_str(domain).is_none()
    {
        // A host that is a public suffix may still set cookies for itself.
        if !cookie.domain.host_is_identical(url) {
            return None;
        }
        cookie.domain = CookieDomain::host_only(url).ok()?;
    }
    Some(cookie.into_owned())
}

fn to_url(uri: &Uri) -> Option<Url> {
    uri.to_string().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(jar: &Jar, url: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) {
        let header = |line: &str| (SET_COOKIE, line.parse().unwrap());
        let headers = lines.into_iter().map(|line| header(line.as_ref()));
        jar.store(&url.parse().unwrap(), &headers.collect());
    }

    fn names(jar: &Jar, url: &str) -> Vec<String> {
        let cookies = jar.cookies_for(&url.parse().unwrap());
        let name = |(name, _)| String::from_utf8(name).unwrap();
        cookies.into_iter().map(name).collect()
    }

    #[test]
    fn a_cookie_is_sent_back_byte_for_byte_in_any_charset() {
        let uri = "https://shop.test/".parse().unwrap();
        for value in [&b"th\xe9\xa0"[..], "voilà".as_bytes()] {
            let jar = Jar::default();
            let line = [b"a=", value].concat().try_into().unwrap();
            jar.store(&uri, &HeaderMap::from_iter([(SET_COOKIE, line)]));
            assert_eq!(jar.cookies_for(&uri), [(b"a".to_vec(), value.to_vec())]);
        }
    }

    #[test]
    fn a_cookie_goes_only_where_its_attributes_allow() {
        let jar = Jar::default();
        let lines = [
            "host=1",
            "site=1; Domain=shop.test",
            "secure=1; Secure",
            "deep=1; Path=/a",
            "foreign=1; Domain=other.test",
            "lasting=1; Max-Age=99999999999999999999",
        ];
        set(&jar, "https://www.shop.test/", lines);
        let all = ["deep", "host", "lasting", "secure", "site"];
        assert_eq!(names(&jar, "https://www.shop.test/a/b"), all);
        assert_eq!(names(&jar, "http://api.shop.test/a"), ["site"]);
        assert!(names(&jar, "https://other.test/").is_empty());

        set(&jar, "https://www.shop.test/", ["host=; Max-Age=0"]);
        assert_eq!(names(&jar, "http://www.shop.test/"), ["lasting", "site"]);
    }

    #[test]
    fn no_site_sets_a_cookie_for_a_public_suffix() {
        for suffix in ["com", "co.uk", "github.io", "CO.UK", "test"] {
            let jar = Jar::default();
            let line = [format!("a=1; Domain=.{suffix}")];
            set(&jar, &format!("https://one.{suffix}/"), &line);
            set(&jar, &format!("https://{suffix}/"), &line);
            assert!(names(&jar, &format!("https://two.{suffix}/")).is_empty());
            assert_eq!(names(&jar, &format!("https://{suffix}/")), ["a"]);
        }
    }

    #[test]
    fn the_oldest_cookies_make_room() {
        let url = "https://shop.test/";
        for (size, kept) in [(1, MAX_COOKIES), (4000, 8), (MAX_COOKIE_SIZE, 0)] {
            let jar = Jar::default();
            let line = |n: usize| format!("c{n:03}={}", "x".repeat(size));
            set(&jar, url, (0..500).map(line));
            let latest: Vec<_> = (500 - kept..500).map(|n| format!("c{n}")).collect();
            assert_eq!(names(&jar, url), latest);
        }
    }
}
