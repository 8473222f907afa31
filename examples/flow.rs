//! Logs in and reads three pages, with no cookie handling of its own.
//!
//! The site blocks the first exit on page 2, so the flow logs in again from another.
//!
//! ```toml
//! [dependencies]
//! bytes = "1"
//! http = "1"
//! http-body-util = "0.1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["test-util"] }
//! ```

use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use tower::{Layer, ServiceExt};
use tower_egress::{
    BoxError, EgressLayer, GatewayAuthLayer, Lease, Profile, Repeatable, flow,
    test_util::{Hit, Reply, TestGateway},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = TestGateway::start(shop)?;
    let auth = GatewayAuthLayer::new(server.login()?).defaults(Profile::new().cookies(true));
    let client = &EgressLayer::with_auth(auth).layer(server.transport());

    // The token lives in the closure and the cookies with the exit, so a restart has neither.
    let orders = flow(Lease::sticky("orders").country("de"), |lease| async move {
        let read = async |mut request: Request<Full<Bytes>>| {
            request.extensions_mut().insert(lease.clone());
            let response = client.clone().oneshot(request).await?;
            let body = response.collect().await?.to_bytes();
            Ok::<_, BoxError>(String::from_utf8(body.into())?)
        };

        let form = read(Request::get("https://shop.test/login").body(Full::default())?).await?;
        let (_, token) = form.split_once("value=").ok_or("the form has no token")?;
        let token = token.trim_end_matches('>');
        let login = Request::post("https://shop.test/login")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            // Logging in twice does no harm, so the flow may restart after this POST.
            .extension(Repeatable::new())
            .body(format!("user=ada&password=secret&csrf={token}").into())?;
        read(login).await?;

        let mut orders = Vec::new();
        for page in 1..=3 {
            let url = format!("https://shop.test/orders?page={page}");
            orders.push(read(Request::get(url).body(Full::default())?).await?);
        }
        Ok::<_, BoxError>(orders)
    })
    .await?;

    println!("{orders:#?}");
    assert!(orders.iter().all(|page| page.starts_with("the contents")));
    Ok(())
}

/// A site whose tokens and logins are valid only from the address that got them.
fn shop(hit: &Hit) -> Reply {
    /// The request for page 2 of the first run.
    const BLOCKED: usize = 4;

    let exit = hit.exit();
    println!("{} {} from exit {exit:.6}", hit.method, hit.path);
    let cookies = hit.headers.get("cookie").and_then(|it| it.to_str().ok());
    let has_cookie = |name| cookies.is_some_and(|it| it.contains(&format!("{name}={exit}")));
    let has_token = hit.body.ends_with(format!("csrf=t{exit}").as_bytes());
    match (hit.method.as_str(), hit.path.as_str()) {
        _ if hit.number == BLOCKED => Reply::status(403),
        ("GET", "/login") => Reply::ok(format!("<input name=csrf value=t{exit}>"))
            .header("set-cookie", format!("visitor={exit}; Secure")),
        ("POST", "/login") if has_cookie("visitor") && has_token => Reply::status(302)
            .header("location", "/account")
            .header("set-cookie", format!("login={exit}; Secure; HttpOnly")),
        ("GET", path) if has_cookie("login") => Reply::ok(format!("the contents of {path}")),
        _ => Reply::status(303).header("location", "/login"),
    }
}
