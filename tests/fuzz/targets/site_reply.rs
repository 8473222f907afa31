//! Waits, quota headers and HTML: whatever a site sends, two requests in a row end in time.
//!
//! The input is one byte for the status, header lines, a blank line and the body.
#![no_main]

use std::{convert::Infallible, time::Duration};

use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::{ClassifyLayer, HostLimitLayer};

thread_local! {
    static CLASSIFY: ClassifyLayer = ClassifyLayer::new();
}

fn response(input: &[u8]) -> Option<Response<String>> {
    let (status, rest) = input.split_first()?;
    let text = String::from_utf8_lossy(rest);
    let (head, body) = text.split_once("\n\n").unwrap_or((&text, ""));
    let mut response = Response::new(body.to_owned());
    *response.status_mut() =
        StatusCode::from_u16([200, 302, 403, 429, 503][usize::from(*status) % 5]).ok()?;
    response
        .headers_mut()
        .extend(head.lines().filter_map(|line| {
            let (name, value) = line.split_once(':')?;
            let name = HeaderName::try_from(name).ok()?;
            Some((name, HeaderValue::try_from(value).ok()?))
        }));
    Some(response)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(response) = response(input) else {
        return;
    };
    let client = ServiceBuilder::new()
        .layer(HostLimitLayer::new())
        .layer(CLASSIFY.with(Clone::clone))
        .service_fn(|_| std::future::ready(Ok::<_, Infallible>(response.clone())));
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        for _ in 0..2 {
            let request = Request::get("https://shop.test/").body(()).unwrap();
            // The longest pause, and one interval of the slowest pace.
            let bound = Duration::from_secs(315);
            let ended = tokio::time::timeout(bound, client.clone().oneshot(request)).await;
            assert!(ended.is_ok());
        }
    });
});
