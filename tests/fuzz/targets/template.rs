//! A template is read or refused, and one that is read writes a login or refuses the lease.
#![no_main]

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_egress::{Credentials, Error, ErrorKind, Gateway, GatewayAuthLayer, Lease};

async fn send(gateway: Gateway, lease: Lease) -> Result<Response<()>, Error> {
    let transport = service_fn(async |mut request: Request<()>| {
        Credentials::take(&mut request).unwrap();
        Ok::<_, Error>(Response::new(()))
    });
    let request = Request::get("https://shop.test/").extension(lease);
    let client = GatewayAuthLayer::new(gateway).layer(transport);
    client.oneshot(request.body(()).unwrap()).await
}

libfuzzer_sys::fuzz_target!(|template: &str| {
    let gateway = || Gateway::new("http://127.0.0.1:1", "acme", "secret").unwrap();
    let read = [
        gateway().username_template(template),
        gateway().password_template(template),
    ];
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().build().unwrap().block_on(async {
        for gateway in read.into_iter().flatten() {
            for lease in [Lease::rotating(), Lease::sticky("s").country("br")] {
                if let Err(error) = send(gateway.clone(), lease).await {
                    assert_eq!(error.kind(), ErrorKind::Config);
                }
            }
        }
    });
});
