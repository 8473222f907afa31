//! A body that fetches its own rest.

use std::{
    hash::Hasher,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CONTENT_RANGE, ETAG, IF_RANGE, RANGE},
    response::Parts,
};
use http_body::{Body, Frame, SizeHint};
use siphasher::sip::SipHasher13;

use crate::{
    Class, Error, Party, Verdict,
    attempt::marks::{BodyEnd, HasStreamedRules},
    gateway::meter::{EncodedBytes, content_length},
    text::charset::media_type,
    util::{BoxFuture, opaque_debug},
    verdict::Defect,
};

const MAX_TRIES: u32 = 10;
const MAX_FRUITLESS_TRIES: u32 = 2;

/// Sends the request again, with more headers.
pub(super) type Fetch<B> = Box<dyn FnMut(HeaderMap) -> Fetching<B> + Send>;
type Fetching<B> = BoxFuture<Result<Response<B>, Error>>;

/// The body of a response from [`Resume`](super::Resume).
pub struct ResponseBody<B> {
    body: Pin<Box<B>>,
    download: Option<Box<Download<B>>>,
}

opaque_debug!(ResponseBody<B>);

struct Download<B> {
    fetch: Fetch<B>,
    fetching: Option<Fetching<B>>,
    length: Option<u64>,
    etag: Option<HeaderValue>,
    can_ask_for_range: bool,
    delivered: Digest,
    /// The start of a second copy, while it is shorter than what has been delivered.
    repeated: Option<Digest>,
    tries: u32,
    fruitless_tries: u32,
    /// Nothing follows an error, since it could be from another version.
    has_failed: bool,
    end: BodyEnd,
}

#[derive(Default)]
struct Digest {
    length: u64,
    hasher: SipHasher13,
}

impl Digest {
    fn add(&mut self, chunk: &[u8]) {
        self.length += chunk.len() as u64;
        self.hasher.write(chunk);
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn new(head: &mut Parts, body: B, fetch: Option<Fetch<B>>) -> Self {
        let is_streamed = head.extensions.get::<BodyEnd>().is_some();
        let is_live = || media_type(&head.headers).is_some_and(|it| it == "text/event-stream");
        let fetch = fetch.filter(|_| is_streamed && head.status == StatusCode::OK && !is_live());
        Self {
            body: Box::pin(body),
            download: fetch.map(|fetch| Box::new(Download::new(head, fetch))),
        }
    }
}

impl<B> Download<B> {
    fn new(head: &mut Parts, fetch: Fetch<B>) -> Self {
        // The layers above hear how the whole download ends, and not its first part.
        let end = BodyEnd::default();
        forward(&end, head);
        head.extensions.insert(end.clone());
        let etag = head.headers.get(ETAG).cloned();
        let is_as_sent = head.extensions.get::<EncodedBytes>().is_none();
        let has_rules = head.extensions.get::<HasStreamedRules>().is_some();
        Self {
            fetch,
            fetching: None,
            length: content_length(&head.headers),
            can_ask_for_range: is_as_sent
                && !has_rules
                && etag
                    .as_ref()
                    .is_some_and(|it| it.as_bytes().starts_with(b"\"")),
            etag,
            delivered: Digest::default(),
            repeated: None,
            tries: 0,
            fruitless_tries: 0,
            has_failed: false,
            end,
        }
    }

    /// The `Content-Range` of the rest, if it can be asked for.
    fn rest(&self) -> Option<String> {
        let length = self.length.filter(|_| self.can_ask_for_range)?;
        let last = length.checked_sub(1)?;
        Some(format!("bytes {}-{last}/{length}", self.delivered.length))
    }

    /// Starts another request after `error`, or returns the error.
    fn try_again(&mut self, error: Error) -> Result<(), Error> {
        let verdict = error.verdict();
        let is_broken = verdict.class == Class::Transient
            && verdict.party == Party::Site
            && verdict.defect != Some(Defect::TimedOut);
        if !is_broken || self.tries >= MAX_TRIES || self.fruitless_tries >= MAX_FRUITLESS_TRIES {
            return Err(error);
        }
        self.tries += 1;
        self.fruitless_tries += 1;
        let from = self.delivered.length;
        tracing::info!(target: "tower_egress", event = "download_resumed", from, cause = %error, "continuing a download");
        let mut headers = HeaderMap::new();
        if let Some(etag) = self.etag.clone().filter(|_| self.rest().is_some()) {
            headers.extend(HeaderValue::try_from(format!("bytes={from}-")).map(|it| (RANGE, it)));
            headers.insert(IF_RANGE, etag);
        }
        self.fetching = Some((self.fetch)(headers));
        Ok(())
    }

    /// Checks that a response is the rest of the file, or all of a file that may be the same.
    fn accept(&mut self, head: &Parts) -> Result<(), Error> {
        let range = head
            .headers
            .get(CONTENT_RANGE)
            .and_then(|it| it.to_str().ok());
        let is_rest = range.is_some()
            && range == self.rest().as_deref()
            && head.headers.get(ETAG) == self.etag.as_ref();
        let has_same_length = self.length.is_none() || content_length(&head.headers) == self.length;
        let has_passed = head
            .extensions
            .get()
            .is_none_or(|it: &Verdict| it.class == Class::Ok);
        self.repeated = match head.status {
            StatusCode::PARTIAL_CONTENT if has_passed && is_rest => None,
            StatusCode::OK if has_passed && has_same_length => Some(Digest::default()),
            _ => return Err(changed()),
        };
        self.repeated.take_if(|_| self.delivered.length == 0);
        forward(&self.end, head);
        Ok(())
    }

    /// Returns the part of a chunk that has not been delivered yet.
    fn take_new(&mut self, mut chunk: Bytes) -> Result<Bytes, Error> {
        if let Some(repeated) = &mut self.repeated {
            let missing = self.delivered.length - repeated.length;
            repeated.add(&chunk.split_to(missing.min(chunk.len() as u64) as usize));
            if repeated.length < self.delivered.length {
                return Ok(chunk);
            }
            if repeated.hasher.finish() != self.delivered.hasher.finish() {
                return Err(changed());
            }
            self.repeated = None;
        }
        if !chunk.is_empty() {
            self.fruitless_tries = 0;
        }
        self.delivered.add(&chunk);
        Ok(chunk)
    }
}

impl<B: Body<Data = Bytes, Error = Error>> Download<B> {
    fn poll_frame(
        &mut self,
        body: &mut Pin<Box<B>>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        loop {
            if let Some(fetching) = &mut self.fetching {
                let fetched = ready!(fetching.as_mut().poll(cx));
                self.fetching = None;
                let (head, rest) = fetched?.into_parts();
                self.accept(&head)?;
                *body = Box::pin(rest);
            }
            match ready!(body.as_mut().poll_frame(cx)).map(|it| it.map(Frame::into_data)) {
                Some(Ok(Ok(chunk))) => match self.take_new(chunk)? {
                    chunk if chunk.is_empty() => {}
                    chunk => return Poll::Ready(Some(Ok(Frame::data(chunk)))),
                },
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                Some(Err(error)) => self.try_again(error)?,
                None if self.is_short() => return Poll::Ready(Some(Err(changed()))),
                None => return Poll::Ready(None),
            }
        }
    }

    /// Whether a later request has brought less than the file has.
    fn is_short(&self) -> bool {
        let lacks_bytes = self
            .length
            .is_some_and(|length| self.delivered.length < length);
        self.repeated.is_some() || (self.tries > 0 && lacks_bytes)
    }
}

impl<B> Drop for Download<B> {
    fn drop(&mut self) {
        self.end.report(None);
    }
}

/// Tells the layers below if one above ends the download during this part.
fn forward(end: &BodyEnd, part: &Parts) {
    if let Some(below) = part.extensions.get::<BodyEnd>().cloned() {
        end.listen(move |error| below.report(error));
    }
}

fn changed() -> Error {
    let why = "the download broke, and the site no longer sends the same file";
    Error::judged(Verdict::transport(why))
}

impl<B: Body<Data = Bytes, Error = Error>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { body, download } = self.get_mut();
        let Some(download) = download else {
            return body.as_mut().poll_frame(cx);
        };
        if download.has_failed {
            return Poll::Ready(None);
        }
        let frame = ready!(download.poll_frame(body, cx));
        match &frame {
            Some(Ok(_)) => {}
            Some(Err(error)) => {
                download.has_failed = true;
                download.end.report(Some(error));
            }
            None => download.end.report(None),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.download.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.download.as_ref().filter(|it| it.tries > 0) {
            Some(_) => SizeHint::new(),
            None => self.body.size_hint(),
        }
    }
}
