//! The gateway's reply to CONNECT means the same however it is split into reads.
#![no_main]

use std::{
    convert::Infallible,
    io::{self, Cursor},
};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_egress::{BoxError, Gateway, GatewayAuthLayer, GatewayClient};

/// What comes through the tunnel, or the status of the refusal.
async fn open(first: &[u8], second: &[u8]) -> Result<Vec<u8>, Option<StatusCode>> {
    let parts = (first.to_vec(), second.to_vec());
    let dialer = service_fn(move |_| {
        let reader = Cursor::new(parts.0.clone()).chain(Cursor::new(parts.1.clone()));
        let socket = TokioIo::new(tokio::io::join(reader, tokio::io::sink()));
        std::future::ready(Ok::<_, Infallible>(socket))
    });
    let transport = GatewayClient::from_fn(move |tunnel| {
        let tunnel = tunnel.over(dialer.clone());
        service_fn(move |request: Request<()>| {
            let opening = tunnel.clone().oneshot(request.uri().clone());
            async move {
                let mut rest = Vec::new();
                let read: io::Result<_> = TokioIo::new(opening.await?).read_to_end(&mut rest).await;
                read.map(|_| Response::new(Full::new(Bytes::from(rest))))
                    .map_err(BoxError::from)
            }
        })
    });
    let gateway = Gateway::new("http://127.0.0.1:1", "acme", "secret").unwrap();
    let request = Request::get("https://shop.test/").body(()).unwrap();
    let client = GatewayAuthLayer::new(gateway).layer(transport);
    let response = client.oneshot(request).await.map_err(|e| e.status())?;
    Ok(response.collect().await.unwrap().to_bytes().into())
}

libfuzzer_sys::fuzz_target!(|reply: &[u8]| {
    let split = reply.last().map_or(0, |at| usize::from(*at) % reply.len());
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().build().unwrap().block_on(async {
        let whole = open(reply, &[]).await;
        assert_eq!(whole, open(&reply[..split], &reply[split..]).await);
        assert!(whole.iter().all(|rest| reply.ends_with(rest)));
    });
});
