//! What makes two requests the same to the cache. A key is a hash, so no URL or login is stored.

use http::{
    HeaderMap, HeaderName, Uri,
    header::{ACCEPT, ACCEPT_ENCODING, ACCEPT_LANGUAGE, HOST, VARY},
};
use tower_egress::auth::{Preview, is_credential};

pub(super) type Key = [u8; 32];

/// Sites vary by these without saying so.
const ALWAYS_VARIED: [HeaderName; 4] = [ACCEPT, ACCEPT_ENCODING, ACCEPT_LANGUAGE, HOST];

/// Hashes a list of fields, so that no two lists are the same.
#[derive(Default)]
struct Fields(blake3::Hasher);

impl Fields {
    fn add(&mut self, field: impl AsRef<[u8]>) {
        let field = field.as_ref();
        self.0
            .update(&(field.len() as u64).to_le_bytes())
            .update(field);
    }

    fn add_headers(&mut self, headers: &HeaderMap, mut names: Vec<String>) {
        names.sort();
        names.dedup();
        for name in names {
            for value in headers.get_all(&name) {
                self.add(&name);
                self.add(value);
            }
        }
    }
}

pub(super) fn of_page(uri: &Uri, preview: &Preview) -> Key {
    let Preview { lease, headers, .. } = preview;
    let mut fields = Fields::default();
    fields.add(uri.to_string());
    for part in [lease.get_country(), lease.get_region(), lease.get_city()] {
        fields.add(part.unwrap_or_default());
    }
    fields.add(lease.get_asn().unwrap_or(0).to_le_bytes());
    fields.add([u8::from(lease.is_strict())]);
    let personal = headers
        .iter()
        .filter(|(name, value)| ALWAYS_VARIED.contains(name) || is_credential(name, value));
    fields.add_headers(
        headers,
        personal.map(|(name, _)| name.to_string()).collect(),
    );
    fields.0.finalize().into()
}

/// The key of the mark that a host's validators are stuck.
pub(super) fn of_host(host: &str) -> Key {
    let mut fields = Fields::default();
    fields.add(host);
    fields.0.finalize().into()
}

/// A hash of the request headers that a response varies by. `None` if it varies by anything.
pub(super) fn of_variant(response: &HeaderMap, request: &HeaderMap) -> Option<Key> {
    let mut names = Vec::new();
    for list in response.get_all(VARY) {
        names.extend(
            list.to_str()
                .ok()?
                .split(',')
                .map(|name| name.trim().to_ascii_lowercase()),
        );
    }
    if names.iter().any(|name| name == "*") {
        return None;
    }
    let mut fields = Fields::default();
    fields.add_headers(request, names);
    Some(fields.0.finalize().into())
}
