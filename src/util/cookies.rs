//! The `Cookie` header.

use http::{HeaderMap, HeaderValue, header::COOKIE};

const SEPARATOR: &[u8] = b"; ";

/// Adds the cookies in the line `extra` after those that `headers` has, which keep their values.
pub(crate) fn add_missing(headers: &mut HeaderMap, extra: &[u8]) {
    let lines = headers.get_all(COOKIE).iter();
    let own: Vec<_> = lines.flat_map(|line| pairs(line.as_bytes())).collect();
    let is_new = |pair: &&[u8]| own.iter().all(|it| name(it) != name(pair));
    let added: Vec<_> = pairs(extra).filter(is_new).collect();
    if added.is_empty() {
        return;
    }
    if let Ok(mut line) = HeaderValue::try_from([own, added].concat().join(SEPARATOR)) {
        line.set_sensitive(true);
        headers.try_insert(COOKIE, line).ok();
    }
}

fn pairs(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let pairs = line.split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
    pairs.filter(|pair| !pair.is_empty())
}

fn name(pair: &[u8]) -> Option<&[u8]> {
    pair.split(|byte| *byte == b'=').next()
}
