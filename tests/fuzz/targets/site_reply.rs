//! Waits, quotas, codings, charsets and HTML: whatever a site sends, two requests in a row end in time.
//!
//! The input is one byte for the status, header lines, a blank line and the body. A `url` line
//! is the request's URL.
#![no_main]

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::{ClassifyLayer, Error, HostLimitLayer, Rules, normalize_encoding, text};

thread_local! {
    static CLASSIFY: ClassifyLayer = ClassifyLayer::new().defaults(
        Rules::new().reject("é").except_path("/*a*%C3%A9").content_type("*/*ml"),
    );
}

fn response(input: &[u8]) -> Option<Response<Bytes>> {
    let (status, rest) = input.split_first()?;
    let blank_line = rest.windows(2).position(|pair| pair == b"\n\n");
    let (head, body) = rest.split_at(blank_line.map_or(rest.len(), |at| at + 2));
    let mut response = Response::new(Bytes::copy_from_slice(body));
    *response.status_mut() =
        StatusCode::from_u16([200, 302, 403, 429, 503][usize::from(*status) % 5]).ok()?;
    let header = |line: &[u8]| {
        let colon = line.iter().position(|byte| *byte == b':')?;
        let name = HeaderName::try_from(&line[..colon]).ok()?;
        Some((name, HeaderValue::try_from(&line[colon + 1..]).ok()?))
    };
    let lines = head.split(|byte| *byte == b'\n');
    response.headers_mut().extend(lines.filter_map(header));
    Some(normalize_encoding(response))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(response) = response(input) else {
        return;
    };
    let text = text::decode(response.headers(), response.body());
    // An error redacts the URLs in its message.
    drop(Error::new(text.into_owned()));
    let url = response.headers().get("url");
    let url = url.and_then(|url| Uri::try_from(url.as_bytes()).ok());
    let url = url.unwrap_or_else(|| Uri::from_static("https://shop.test/"));
    let response = response.map(Full::new);
    let client = ServiceBuilder::new()
        .layer(HostLimitLayer::new())
        .layer(CLASSIFY.with(Clone::clone))
        .service_fn(|_| std::future::ready(Ok::<_, Infallible>(response.clone())));
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        for _ in 0..2 {
            let request = Request::get(&url).body(()).unwrap();
            // The longest pause, and one interval of the slowest pace.
            let bound = Duration::from_secs(315);
            let ended = tokio::time::timeout(bound, client.clone().oneshot(request)).await;
            assert!(ended.is_ok());
        }
    });
});
