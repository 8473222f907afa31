//! Decides whether a body is complete, when only the end of its connection marks its own.
//!
//! With no TLS close_notify, or no TLS at all, that looks the same as an exit that goes offline.

use std::hash::{DefaultHasher, Hasher};

use http::response::Parts;
use memchr::memmem;

use crate::{
    Error,
    gateway::meter::{EncodedBytes, EncodedLength},
    text::charset::media_type,
    util::framing::ends_with_connection,
    verdict::{Unfinished, failure::lacks_close_notify},
};

/// How much of a body's start and end is looked at. Caches add comments after a page.
const TAIL_LENGTH: usize = 2048;
/// Two bodies end in the same place if this many of their last bytes are the same...
const COMPARED_LENGTH: usize = 64;
/// ...and their lengths differ by at most one part in this many. A page can show the time.
const LENGTH_TOLERANCE: u64 = 100;

const END_TAG: &[u8] = b"</html>";

pub(super) const LOOKS_CUT_SHORT: &str = "the body has no length, and ends in the middle";

/// What is known of a body that ends with its connection.
pub(super) struct Ending {
    trust_eof: bool,
    /// The URL is `http://`, so even a clean end may be the exit's.
    is_plain: bool,
    format: Format,
    length: u64,
    tail: Vec<u8>,
}

enum Format {
    /// A document starts with the `html` element, and a fragment does not.
    Html {
        is_document: bool,
    },
    Json(Nesting),
    Other,
}

/// How deep inside arrays, objects and a string some JSON ends.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    fn push(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = self.in_string,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

impl Ending {
    /// Returns `None` if the head or a compression says where the body ends, since any other end is
    /// then a truncation.
    pub(super) fn new(head: &Parts, trust_eof: bool, is_plain: bool, read: &[u8]) -> Option<Self> {
        let extensions = &head.extensions;
        let is_decoded = extensions.get::<EncodedLength>().is_some()
            || extensions.get::<EncodedBytes>().is_some();
        if !ends_with_connection(head) || is_decoded {
            return None;
        }
        let format = match media_type(&head.headers) {
            Some(name) if name.contains("json") => Format::Json(Nesting::default()),
            Some(name) if !name.contains("html") => Format::Other,
            _ => {
                let start = &read[..read.len().min(TAIL_LENGTH)];
                let is_document = has_any(start, &["<html", "<!doctype html"]);
                Format::Html { is_document }
            }
        };
        let mut ending = Self {
            trust_eof,
            is_plain,
            format,
            length: 0,
            tail: Vec::new(),
        };
        ending.push(read);
        Some(ending)
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        self.length += chunk.len() as u64;
        if let Format::Json(nesting) = &mut self.format {
            chunk.iter().for_each(|byte| nesting.push(*byte));
        }
        let chunk = &chunk[chunk.len().saturating_sub(TAIL_LENGTH)..];
        self.tail.extend_from_slice(chunk);
        self.tail
            .drain(..self.tail.len().saturating_sub(TAIL_LENGTH));
    }

    /// Where the body ends, if its connection ended cleanly and yet it is visibly unfinished.
    pub(super) fn unfinished(&self) -> Option<Unfinished> {
        let is_unfinished = match &self.format {
            Format::Html { is_document } => {
                *is_document && !has_any(&self.tail, &["</html>", "</body>"])
            }
            Format::Json(nesting) => nesting.depth > 0 || nesting.in_string,
            Format::Other => false,
        };
        let mut tail = DefaultHasher::new();
        tail.write(&self.tail[self.tail.len().saturating_sub(COMPARED_LENGTH)..]);
        (is_unfinished && self.is_plain && !self.trust_eof).then(|| Unfinished {
            length: self.length,
            tail: tail.finish(),
        })
    }

    /// Returns `Ok` if `error` only marks the end of a complete body.
    pub(super) fn excuse(&self, mut error: Error) -> Result<(), Error> {
        if !lacks_close_notify(&error) {
            return Err(error);
        }
        let is_html = matches!(self.format, Format::Html { .. });
        let is_whole = self.trust_eof || (is_html && ends_page(&self.tail));
        tracing::debug!(target: "tower_egress", is_whole, "a body ended with no close_notify");
        if is_whole {
            return Ok(());
        }
        error.verdict_mut().rule = "it has no length, and ended with no TLS close_notify, so it \
            may be cut short; `trust_eof` accepts it"
            .into();
        Err(error)
    }
}

pub(super) fn end_in_the_same_place(a: Unfinished, b: Unfinished) -> bool {
    a.tail == b.tail && a.length.abs_diff(b.length) <= a.length / LENGTH_TOLERANCE
}

/// Whether `html` has any of these lower-case `texts`, in either case.
fn has_any(html: &[u8], texts: &[&str]) -> bool {
    let html = html.to_ascii_lowercase();
    texts
        .iter()
        .any(|text| memmem::find(&html, text.as_bytes()).is_some())
}

/// Whether `</html>` is at the end, ignoring whitespace and comments.
fn ends_page(tail: &[u8]) -> bool {
    let mut tail = tail.trim_ascii_end();
    while tail.ends_with(b"-->")
        && let Some(start) = memmem::rfind(tail, b"<!--")
    {
        tail = tail[..start].trim_ascii_end();
    }
    tail[tail.len().saturating_sub(END_TAG.len())..].eq_ignore_ascii_case(END_TAG)
}

#[cfg(test)]
mod tests {
    use super::ends_page;

    #[test]
    fn only_comments_and_whitespace_may_follow_the_end_tag() {
        for whole in ["x</HTML>", "</html>\r\n<!-- a --> <!-- b -->\n"] {
            assert!(ends_page(whole.as_bytes()), "{whole}");
        }
        for cut in ["", "</html", "</html><p>more", "<!-- </html> -->", "-->"] {
            assert!(!ends_page(cut.as_bytes()), "{cut}");
        }
    }
}
