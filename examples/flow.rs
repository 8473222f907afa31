//! Pages through a listing with a cookie. A block on page 2 starts it again on a new exit.

#[path = "../tests/support/mod.rs"]
mod support;

use http::{Request, header};
use http_body_util::{BodyExt, Full};
use support::{Reply, TestGateway};
use tower::{Layer, ServiceExt};
use tower_egress::{BoxError, EgressLayer, Lease, flow};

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
    });
    let client = &EgressLayer::new(server.login()).layer(server.transport());

    let pages = flow(Lease::sticky("listing").country("de"), |lease| async move {
        // All state lives in here, so a restart begins with none.
        let (mut cookie, mut pages) = (None, Vec::new());
        for page in 1..=3 {
            let mut request = Request::get(format!("https://shop.test/list?page={page}"))
                .extension(lease.clone());
            if let Some(cookie) = &cookie {
                request = request.header(header::COOKIE, cookie);
            }
            let response = client
                .clone()
                .oneshot(request.body(Full::default())?)
                .await?;
            cookie = response
                .headers()
                .get(header::SET_COOKIE)
                .cloned()
                .or(cookie);
            pages.push(response.collect().await?.to_bytes());
        }
        Ok::<_, BoxError>(pages)
    })
    .await?;
    println!("{pages:?}");
    Ok(())
}
