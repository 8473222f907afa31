//! Compressed bodies: how the bytes are split into chunks never changes what they decode to.
//!
//! The input is one byte for the codings, one for the size of a chunk, and the body.
#![no_main]

use std::{
    convert::Infallible,
    future::ready,
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Limited, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_egress::DecodeLayer;

const CODINGS: [&str; 8] = [
    "gzip",
    "deflate",
    "br",
    "zstd",
    "gzip, gzip",
    "deflate, deflate",
    "zstd, deflate",
    "br, deflate, deflate",
];
const MAX_CONTENT: usize = 256 << 10;
/// The body is always ready, so it yields only when it inflates to a great many empty streams.
const MAX_POLLS: usize = 2000;

/// Returns `None` if it gave up, and `Some(None)` for an error.
fn decode(coding: &str, body: &[u8], chunk_size: usize) -> Option<Option<Bytes>> {
    let site = service_fn(|_| {
        let frame = |chunk| Ok::<_, Infallible>(Frame::data(chunk));
        let frames = futures_util::stream::iter(body.chunks(chunk_size).map(frame));
        let head = Response::builder().header("content-encoding", coding);
        ready(head.body(StreamBody::new(frames)))
    });
    let mut content = pin!(async {
        let client = DecodeLayer::new().layer(site);
        let body = client.oneshot(Request::new(())).await.unwrap().into_body();
        let collected = Limited::new(body, MAX_CONTENT).collect().await;
        Some(collected.ok()?.to_bytes())
    });
    let mut cx = Context::from_waker(Waker::noop());
    (0..MAX_POLLS).find_map(|_| match content.as_mut().poll(&mut cx) {
        Poll::Ready(content) => Some(content),
        Poll::Pending => None,
    })
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [coding, size, body @ ..] = input else {
        return;
    };
    let coding = CODINGS[usize::from(*coding) % CODINGS.len()];
    let whole = decode(coding, body, usize::MAX);
    let split = decode(coding, body, usize::from(*size) + 1);
    // A codec may check a stream more strictly on one of its paths, so only contents are compared.
    if let (Some(Some(whole)), Some(Some(split))) = (whole, split) {
        assert_eq!(whole, split);
    }
});
