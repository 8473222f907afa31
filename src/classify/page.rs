//! A body, and its text if that is in another charset.

use std::cell::OnceCell;

use encoding_rs::{Encoding, UTF_8};
use http::HeaderMap;

use crate::text::charset;

pub(super) struct Page<'a> {
    headers: &'a HeaderMap,
    pub(super) bytes: &'a [u8],
    transcoded: OnceCell<Option<String>>,
}

impl<'a> Page<'a> {
    pub(super) fn new(headers: &'a HeaderMap, bytes: &'a [u8]) -> Self {
        Self {
            headers,
            bytes,
            transcoded: OnceCell::new(),
        }
    }

    /// Searches the page's bytes, and then its text if that could differ.
    ///
    /// The bytes count too, since a rule may be written in the page's own charset, and a page may
    /// declare the wrong one. `for_ascii` says that only ASCII is searched for.
    pub(super) fn search<T>(
        &self,
        for_ascii: bool,
        search: impl Fn(&[u8]) -> Option<T>,
    ) -> Option<T> {
        if let Some(found) = search(self.bytes) {
            return Some(found);
        }
        if for_ascii && self.is_ascii_compatible() {
            return None;
        }
        search(self.transcoded()?.as_bytes())
    }

    /// A page that declares its charset in a tag does so in ASCII.
    fn is_ascii_compatible(&self) -> bool {
        charset::of_bom_or_header(self.headers, self.bytes)
            .is_none_or(Encoding::is_ascii_compatible)
    }

    fn transcoded(&self) -> Option<&str> {
        let transcode = || {
            let encoding = charset::of(self.headers, self.bytes);
            if encoding == UTF_8 {
                return None;
            }
            tracing::trace!(target: "tower_egress", charset = encoding.name(), "judging a page's text");
            let (text, _) = encoding.decode_with_bom_removal(self.bytes);
            Some(text.into_owned())
        };
        self.transcoded.get_or_init(transcode).as_deref()
    }
}
