//! Reads the responses that the layer refuses, and shows them to the user.

use std::{
    io::Write,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use aho_corasick::{AhoCorasick, MatchKind};
use bytes::{BufMut, Bytes, BytesMut};
use http::{
    HeaderMap, HeaderValue, Uri,
    header::{CONTENT_LOCATION, LOCATION, REFRESH},
};
use http_body::Body;
use percent_encoding::percent_decode;
use tokio::time::Instant;

use super::{policy::Failure, progress::Progress};
use crate::{
    Verdict,
    attempt::Exit,
    lookalike::Question,
    util::{
        opaque_debug,
        secret::is_credential,
        time::Timer,
        url::{REDACTED, redact_urls, write_redacted},
    },
};

/// No more is read once this much has come. `ClassifyLayer` passes all that it has in one frame.
const ENOUGH: usize = 256 << 10;
/// The body is only an aid, so it must not hold up the retry for long.
const MAX_WAIT: Duration = Duration::from_millis(250);
/// A shorter value, such as a page number, is no secret, and would match ordinary text.
const SHORTEST_SECRET: usize = 7;

/// A response that [`IdentityRetryLayer`](super::IdentityRetryLayer) has refused. See
/// [`on_refused`](super::IdentityRetryLayer::on_refused).
pub struct Refused<'a> {
    uri: &'a Uri,
    failure: &'a Failure,
}

impl std::fmt::Debug for Refused<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Refused")
            .field("verdict", self.verdict())
            .finish_non_exhaustive()
    }
}

impl Refused<'_> {
    /// The URL that was requested.
    pub fn uri(&self) -> &Uri {
        self.uri
    }

    /// The exit that it came through, if `GatewayAuthLayer` is below.
    pub fn exit(&self) -> Option<Exit> {
        self.failure.attempt.exit()
    }

    /// Why it was refused, and its status.
    pub fn verdict(&self) -> &Verdict {
        self.failure.error.verdict()
    }

    /// Its headers.
    pub fn headers(&self) -> Option<&HeaderMap> {
        self.failure.error.headers()
    }

    /// Its body, as [`Error::body`](crate::Error::body) has it.
    pub fn body(&self) -> &[u8] {
        self.failure.error.body()
    }

    /// All of the above as text and then the body, fit to be saved or shared.
    ///
    /// The values of cookies, credentials and the URL's query are left out, also where the page
    /// quotes them.
    pub fn redacted(&self) -> Vec<u8> {
        let verdict = self.verdict();
        let session = verdict
            .session()
            .map_or("none".to_owned(), |it| it.to_string());
        let class = verdict.class();
        let mut head = format!(
            "url: {}\nverdict: {class}: {verdict}\nsession: {session}\n\n",
            self.uri
        )
        .into_bytes();
        let mut secrets = self.failure.attempt.secrets();
        for (name, value) in self.headers().into_iter().flatten() {
            let mut shown = String::from_utf8_lossy(value.as_bytes());
            if is_credential(name, value) {
                secrets.extend(HeaderValue::from_str(
                    shown.split(';').next().unwrap_or_default(),
                ));
                shown = REDACTED.into();
            } else if [LOCATION, CONTENT_LOCATION, REFRESH].contains(name) {
                let mut url = String::new();
                write_redacted(&mut url, &shown, |_| false).ok();
                shown = url.into();
            }
            // Writing to a `Vec` cannot fail.
            writeln!(head, "{name}: {shown}").ok();
        }
        let head = redact_urls(String::from_utf8_lossy(&head).into_owned());
        let whole = [head.as_bytes(), b"\n", self.body()].concat();

        let query = self.uri.query().unwrap_or_default().as_bytes();
        let texts = secrets.iter().map(HeaderValue::as_bytes).chain([query]);
        let values = texts.flat_map(secret_values);
        let values = values.flat_map(|value| [value.to_vec(), percent_decode(value).collect()]);
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(values.filter(|value| value.len() >= SHORTEST_SECRET));
        // Building fails only if the automaton would be too large.
        finder.map_or_else(
            |_| Vec::new(),
            |it| it.replace_all_bytes(&whole, &vec![REDACTED; it.patterns_len()]),
        )
    }
}

/// The values in a query, or in a header such as `Cookie` or `Authorization`.
fn secret_values(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let pairs = text.split(|byte| b"&; ".contains(byte));
    pairs.map(|pair| {
        let unpadded = pair
            .iter()
            .rposition(|byte| *byte != b'=')
            .map_or(0, |at| at + 1);
        let pair = &pair[..unpadded];
        let value = pair.splitn(2, |byte| *byte == b'=').last().unwrap_or(pair);
        let unquoted = value
            .strip_prefix(b"\"")
            .and_then(|it| it.strip_suffix(b"\""));
        unquoted.unwrap_or(value)
    })
}

#[derive(Clone)]
pub(super) struct Hook(pub(super) Arc<dyn Fn(&Refused<'_>) + Send + Sync>);

opaque_debug!(Hook);

impl Hook {
    pub(super) fn call(&self, progress: &Progress, failure: &Failure) {
        let uri = match &progress.question {
            Some(Question::Control(uri)) => uri,
            _ => &progress.uri,
        };
        (self.0)(&Refused { uri, failure });
    }
}

pub(super) struct RefusedBody<B> {
    body: Pin<Box<B>>,
    read: BytesMut,
    until: Instant,
    timer: Timer,
}

impl<B: Body> RefusedBody<B> {
    pub(super) fn new(body: B) -> Self {
        Self {
            body: Box::pin(body),
            read: BytesMut::new(),
            until: Instant::now() + MAX_WAIT,
            timer: Timer::default(),
        }
    }

    /// Returns the body, or as much of it as has come in time.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        // Each frame counts as at least a byte, so that empty ones cannot go on for ever.
        for _ in self.read.len()..ENOUGH {
            let Poll::Ready(frame) = self.body.as_mut().poll_frame(cx) else {
                ready!(self.timer.poll_until(self.until, cx));
                break;
            };
            match frame.and_then(|frame| frame.ok()?.into_data().ok()) {
                Some(chunk) => self.read.put(chunk),
                None => break,
            }
            if self.read.len() >= ENOUGH {
                break;
            }
        }
        Poll::Ready(self.read.split().freeze())
    }
}
