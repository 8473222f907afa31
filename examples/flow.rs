//! Pages through a listing with a cookie. A block on page 2 starts it again on a new exit.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.1.1", features = ["test-util"] }
//! ```

use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Empty};
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, EgressLayer, Lease, flow,
    test_util::{Reply, TestGateway},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(|hit| {
        println!(
            "the site sees {} from exit {:.6}, with cookie {:?}",
            hit.path,
            hit.exit(),
            hit.headers.get("cookie")
        );
        let page = Reply::ok(format!("items of {}", hit.path))
            .header("set-cookie", format!("visit={:.6}", hit.exit()));
        if hit.number == 1 {
            Reply::status(403)
        } else {
            page
        }
    })?;
    let client = &EgressLayer::new(server.login()?).layer(server.transport());

    let pages = flow(Lease::sticky("listing").country("de"), |lease| async move {
        // All state lives in here, so a restart begins with none.
        let mut cookie = None;
        let mut pages = Vec::new();
        for page in 1..=3 {
            let mut request = Request::get(format!("https://shop.test/list?page={page}"))
                .extension(lease.clone());
            if let Some(cookie) = &cookie {
                request = request.header(header::COOKIE, cookie);
            }
            let request = request.body(Empty::<Bytes>::new())?;
            let response = client.clone().oneshot(request).await?;
            if let Some(value) = response.headers().get(header::SET_COOKIE) {
                cookie = Some(value.clone());
            }
            pages.push(response.collect().await?.to_bytes());
        }
        Ok::<_, BoxError>(pages)
    })
    .await?;
    println!("{pages:?}");
    Ok(())
}
