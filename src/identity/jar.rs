//! A bounded store for the cookies that one exit has received, after RFC 6265bis.

use std::{cmp::Reverse, time::SystemTime};

use cookie_store::{Cookie, CookieDomain, CookieExpiration, CookieStore};
use encoding_rs::Encoding;
use http::{HeaderMap, Uri, header::SET_COOKIE};
use parking_lot::Mutex;
use url::Url;

use super::cookie_date;

/// The longest `Set-Cookie` that is kept. RFC 6265 asks for this much, and browsers allow no more.
const MAX_COOKIE_SIZE: usize = 4096;
/// Browsers keep this many cookies for a site. Servers refuse a head that is much larger than this.
const SITE_BOUND: Bound = Bound {
    cookies: 180,
    bytes: 32 << 10,
};
/// RFC 6265 asks for this many cookies in all.
const JAR_BOUND: Bound = Bound {
    cookies: 3000,
    bytes: 1 << 20,
};
/// A cookie is bytes in any charset, and the store takes text. This maps between them without loss.
const BYTES_AS_TEXT: &Encoding = encoding_rs::X_USER_DEFINED;

/// It has no `Debug`, so that no cookie can reach a log.
#[derive(Default)]
pub(crate) struct Jar(Mutex<Option<Box<Contents>>>);

struct Bound {
    cookies: usize,
    bytes: usize,
}

#[derive(Default)]
struct Contents {
    store: CookieStore,
    /// What the store holds.
    entries: Vec<Entry>,
    /// Counts the times that cookies have been set or sent.
    clock: u64,
}

struct Entry {
    key: Key,
    /// The registrable domain.
    site: String,
    size: usize,
    is_secure: bool,
    is_http_only: bool,
    used: u64,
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

    /// The `Cookie` line to send to `uri`, with longer paths first. It is empty if there are none.
    pub(crate) fn cookies_for(&self, uri: &Uri) -> Vec<u8> {
        let mut contents = self.0.lock();
        let (Some(contents), Some(url)) = (contents.as_mut(), to_url(uri)) else {
            return Vec::new();
        };
        let mut cookies = contents.store.matches(&url);
        cookies.sort_by_key(|cookie| (Reverse(cookie.path.len()), cookie.name()));

        contents.clock += 1;
        let sent: Vec<_> = cookies.iter().copied().map(Key::of).collect();
        for entry in contents
            .entries
            .iter_mut()
            .filter(|it| sent.contains(&it.key))
        {
            entry.used = contents.clock;
        }
        let pair = |cookie: &Cookie<'_>| format!("{}={}", cookie.name(), cookie.value());
        let pairs: Vec<_> = cookies.into_iter().map(pair).collect();
        BYTES_AS_TEXT.encode(&pairs.join("; ")).0.into_owned()
    }
}

impl Key {
    fn of(cookie: &Cookie<'_>) -> Self {
        Self {
            domain: String::from(&cookie.domain),
            path: String::from(&cookie.path),
            name: cookie.name().to_owned(),
        }
    }

    /// Whether a cookie with this key would replace or hide the one with the key `other`.
    fn shadows(&self, other: &Self) -> bool {
        let is_within =
            |inner: &str, outer: &str| inner == outer || inner.ends_with(&format!(".{outer}"));
        let shares_hosts =
            is_within(&self.domain, &other.domain) || is_within(&other.domain, &self.domain);
        self.name == other.name && shares_hosts && self.path.starts_with(&other.path)
    }
}

impl Contents {
    fn insert(&mut self, cookie: Cookie<'static>, size: usize, url: &Url) {
        let key = Key::of(&cookie);
        let is_protected = |entry: &Entry| entry.is_secure && key.shadows(&entry.key);
        if url.scheme() != "https" && self.entries.iter().any(is_protected) {
            return;
        }
        self.clock += 1;
        let site = psl::domain_str(&key.domain)
            .unwrap_or(&key.domain)
            .to_owned();
        let entry = Entry {
            site: site.clone(),
            key,
            size,
            is_secure: cookie.secure() == Some(true),
            is_http_only: cookie.http_only() == Some(true),
            used: self.clock,
        };
        let is_deletion = cookie.is_expired();
        if self.store.insert(cookie, url).is_err() {
            return;
        }
        self.entries.retain(|other| other.key != entry.key);
        if is_deletion {
            return self.remove(&entry.key);
        }
        self.entries.push(entry);
        self.evict(&SITE_BOUND, |entry| entry.site == site);
        self.evict(&JAR_BOUND, |_| true);
    }

    /// Keeps the entries of a group within `bound`. The least recently used go first, and those that
    /// may be a login last.
    fn evict(&mut self, bound: &Bound, is_in_group: impl Fn(&Entry) -> bool) {
        loop {
            let group = || {
                self.entries
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| is_in_group(it))
            };
            let bytes: usize = group().map(|(_, entry)| entry.size).sum();
            let is_full = group().count() > bound.cookies || bytes > bound.bytes;
            let worth = |entry: &Entry| (entry.is_secure || entry.is_http_only, entry.used);
            let least = group().min_by_key(|(_, entry)| worth(entry));
            let Some((at, _)) = least.filter(|_| is_full) else {
                return;
            };
            let evicted = self.entries.remove(at);
            self.remove(&evicted.key);
        }
    }

    fn remove(&mut self, key: &Key) {
        self.store.remove(&key.domain, &key.path, &key.name);
    }
}

/// Returns `None` for a cookie that is malformed or too large, or that `url` may not set.
fn parse(line: &[u8], url: &Url) -> Option<Cookie<'static>> {
    if line.len() > MAX_COOKIE_SIZE {
        return None;
    }
    let (line, _) = BYTES_AS_TEXT.decode_without_bom_handling(line);
    let mut cookie = Cookie::parse(&*line, url).ok()?;
    if !keeps_its_promises(&cookie, url) {
        return None;
    }
    if cookie.max_age().is_none()
        && let Some(expires) = cookie_date::expires(&line)
    {
        let left = expires
            .duration_since(SystemTime::now())
            .unwrap_or_default();
        cookie.expires = CookieExpiration::from(left.as_secs());
    }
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

/// Whether the cookie is what its `Secure` attribute and its name's prefix say.
fn keeps_its_promises(cookie: &Cookie<'_>, url: &Url) -> bool {
    let is_secure = cookie.secure() == Some(true);
    if is_secure && url.scheme() != "https" {
        return false;
    }
    let name = cookie.name().to_ascii_lowercase();
    if name.starts_with("__host-") {
        return is_secure && cookie.domain().is_none() && cookie.path() == Some("/");
    }
    is_secure || !name.starts_with("__secure-")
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
        let line = String::from_utf8(jar.cookies_for(&url.parse().unwrap())).unwrap();
        let name = |pair: &str| pair.split('=').next().unwrap().to_owned();
        line.split_terminator("; ").map(name).collect()
    }

    #[test]
    fn a_cookie_is_sent_back_byte_for_byte_in_any_charset() {
        let uri = "https://shop.test/".parse().unwrap();
        for value in [&b"th\xe9\xa0"[..], "voilà".as_bytes()] {
            let jar = Jar::default();
            let line = [b"a=", value].concat().try_into().unwrap();
            jar.store(&uri, &HeaderMap::from_iter([(SET_COOKIE, line)]));
            assert_eq!(jar.cookies_for(&uri), [b"a=", value].concat());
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
        for (size, kept) in [(1, SITE_BOUND.cookies), (4000, 8), (MAX_COOKIE_SIZE, 0)] {
            let jar = Jar::default();
            let line = |n: usize| format!("c{n:03}={}", "x".repeat(size));
            set(&jar, url, (0..500).map(line));
            let latest: Vec<_> = (500 - kept..500).map(|n| format!("c{n}")).collect();
            assert_eq!(names(&jar, url), latest);
        }
    }

    const SHOP: &str = "https://shop.test/";

    #[test]
    fn a_date_in_any_form_that_browsers_read_deletes_a_cookie() {
        for date in [
            "Mon, 03 Feb 2003 04:05:06 UTC",
            "Mon, 03 Feb 2003 04:05:06 -0000",
            "Mon, 3 Feb 2003 04:05:06 GMT",
            "Monday, 03-Feb-99 4:5:6",
            "Mon Feb  3 04:05:06 2003",
        ] {
            let jar = Jar::default();
            set(
                &jar,
                SHOP,
                ["a=1".to_owned(), format!("a=; Expires={date}")],
            );
            assert!(names(&jar, SHOP).is_empty(), "{date}");
        }
    }

    #[test]
    fn a_cookie_stays_unless_its_date_has_passed() {
        for attribute in [
            "expires=Sat, 1 Jan 69 00:00:00 UTC",
            "expires=Sat, 31 Feb 2003 00:00:00 UTC",
            "expires=never",
            "expires=Mon, 3 Feb 2003 04:05:06 UTC; Max-Age=60",
        ] {
            let jar = Jar::default();
            set(&jar, SHOP, [format!("a=1; {attribute}")]);
            assert_eq!(names(&jar, SHOP), ["a"], "{attribute}");
        }
    }

    #[test]
    fn a_full_jar_keeps_the_login() {
        let flood = || (0..400).map(|n| format!("t{n}=1"));
        for (login, flooder) in [
            ("login=1", "https://ads.test/"),
            ("login=1; HttpOnly", SHOP),
        ] {
            let jar = Jar::default();
            set(&jar, SHOP, [login]);
            set(&jar, flooder, flood());
            assert!(names(&jar, SHOP).contains(&"login".to_owned()), "{login}");
        }
    }

    #[test]
    fn a_jar_is_bounded_over_many_sites() {
        let jar = Jar::default();
        for site in 0..40 {
            let lines = (0..8).map(|n| format!("c{n}={}", "x".repeat(4000)));
            set(&jar, &format!("https://site{site}.test/"), lines);
        }
        assert!(names(&jar, "https://site0.test/").is_empty());
        assert_eq!(names(&jar, "https://site39.test/").len(), 8);
    }

    #[test]
    fn plain_http_cannot_set_or_replace_a_secure_cookie() {
        let jar = Jar::default();
        set(&jar, SHOP, ["login=real; Secure"]);
        let forged = [
            "login=forged",
            "login=forged; Domain=shop.test",
            "login=; Max-Age=0",
            "other=1; Secure",
            "__Host-id=1; Path=/",
        ];
        set(&jar, "http://shop.test/", forged);
        assert_eq!(jar.cookies_for(&SHOP.parse().unwrap()), b"login=real");
    }
}
