//! Decides whether a body is complete, when its connection ended with no TLS close_notify.
//!
//! Many servers close that way. But with no declared length, it looks the same as an exit that goes
//! offline.

use http::response::Parts;
use memchr::memmem;

use crate::{
    Error, gateway::meter::EncodedLength, text::charset::media_type,
    util::framing::ends_with_connection, verdict::failure::lacks_close_notify,
};

/// How much of a body's end is kept. Caches add comments after a page.
const TAIL_LENGTH: usize = 2048;

const END_TAG: &[u8] = b"</html>";

/// What is known of a body that ends with its connection.
pub(super) struct Ending {
    trust_eof: bool,
    is_html: bool,
    tail: Vec<u8>,
}

impl Ending {
    /// Returns `None` if the head says where the body ends, since any other end is then a
    /// truncation.
    pub(super) fn new(head: &Parts, trust_eof: bool, read: &[u8]) -> Option<Self> {
        if !ends_with_connection(head) || head.extensions.get::<EncodedLength>().is_some() {
            return None;
        }
        let mut ending = Self {
            trust_eof,
            is_html: media_type(&head.headers).is_none_or(|it| it.contains("html")),
            tail: Vec::new(),
        };
        ending.push(read);
        Some(ending)
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        let chunk = &chunk[chunk.len().saturating_sub(TAIL_LENGTH)..];
        self.tail.extend_from_slice(chunk);
        self.tail
            .drain(..self.tail.len().saturating_sub(TAIL_LENGTH));
    }

    /// Returns `Ok` if `error` only marks the end of a complete body.
    pub(super) fn excuse(&self, mut error: Error) -> Result<(), Error> {
        if !lacks_close_notify(&error) {
            return Err(error);
        }
        let is_whole = self.trust_eof || (self.is_html && ends_page(&self.tail));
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
