//! Stands in for the cookie jar in a build without the `cookies` feature.

use http::{HeaderMap, Uri};

#[derive(Default)]
pub(crate) struct Jar(());

impl Jar {
    pub(crate) fn store(&self, _: &Uri, _: &HeaderMap) {}

    pub(crate) fn cookies_for(&self, _: &Uri) -> Vec<u8> {
        Vec::new()
    }
}
