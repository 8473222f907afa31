//! What is set on reqwest's builder before the user's closure, and after it.

use std::any::{Any, TypeId};

use reqwest::{Client, ClientBuilder, Proxy, redirect, retry};

use super::connector::DialLayer;
use crate::{
    Credentials,
    client::heads::{MAX_HEADER_LINES, NAME},
    gateway::endpoints::Protocol,
    util::secret::names_credential,
    verdict::failure::root_cause,
};

// These settings cannot be unset, and only the builder's `Debug` shows them.
const UNIX_SOCKET: &str = "unix_socket: ";
const COOKIE_STORE: &str = "cookie_store: ";

const DEFAULT_HEADERS: &str = "default_headers: {";

/// Returns the defaults, which the closure may change.
pub(super) fn start() -> ClientBuilder {
    Client::builder()
        .user_agent(NAME)
        .http1_title_case_headers()
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_HEADER_LINES)
}

/// Fails if no client for the gateway can be built from these settings.
pub(super) fn check(builder: ClientBuilder) -> Result<(), String> {
    let settings = format!("{builder:?}");
    if settings.contains(UNIX_SOCKET) {
        return Err("reqwest's `unix_socket` would bypass the gateway".to_owned());
    }
    if settings.contains(COOKIE_STORE) {
        let why = "reqwest's cookie store would lose cookies with each exit, or send one exit's \
            from another: set `Profile::cookies` instead";
        return Err(why.to_owned());
    }
    if let Some(name) = default_header_names(&settings).find(|name| names_credential(name)) {
        return Err(format!(
            "reqwest would send the default header `{name}` to every host, after a redirect too: \
             set it with `Profile::header` instead"
        ));
    }
    builder.no_proxy().build().map(drop).map_err(rejected)
}

/// Reads the names from the builder's `Debug`, which has each header as `"name": value`.
fn default_header_names(settings: &str) -> impl Iterator<Item = &str> {
    let (_, rest) = settings.split_once(DEFAULT_HEADERS).unwrap_or_default();
    let headers = rest.split("}, ").next().unwrap_or_default();
    let ends = headers.match_indices("\": ").map(|(end, _)| end);
    ends.filter_map(|end| headers[..end].rsplit('"').next())
}

/// Overrides the settings that would bypass the gateway or the layers, and builds the client.
pub(super) fn finish(
    builder: ClientBuilder,
    credentials: &Credentials,
    dials: DialLayer,
) -> Result<Client, String> {
    if credentials.endpoint().protocol != Protocol::Http {
        let why = "`GatewayClient::reqwest` needs an http:// or https:// gateway: for SOCKS5 or direct \
            requests, use `GatewayClient::rustls` or `from_fn`";
        return Err(why.to_owned());
    }
    // `Proxy::all` fails on a bad URL, where `Proxy::custom` would go direct.
    let mut proxy = Proxy::all(credentials.gateway().to_string()).map_err(rejected)?;
    if let Some(login) = credentials.login_header() {
        proxy = proxy.custom_http_auth(login.clone());
    }
    builder
        .no_proxy()
        .proxy(proxy)
        .redirect(redirect::Policy::none())
        .retry(retry::never())
        // reqwest would return only the first member of a multi-member gzip body.
        .no_gzip()
        .no_deflate()
        .no_brotli()
        .no_zstd()
        .connector_layer(dials)
        .build()
        .map_err(rejected)
}

fn rejected(error: reqwest::Error) -> String {
    format!("reqwest cannot build a client: {}", root_cause(&error))
}

/// Whether reqwest was compiled with a TLS backend. Without one, it hands an `https://` request to
/// the proxy in the clear.
pub(super) fn has_tls() -> bool {
    // A crate cannot see another's features. But the builder has a `tls_info` method only with
    // TLS, and the compiler prefers that method to a trait's.
    #[allow(dead_code, reason = "it is called only if reqwest has no TLS")]
    trait WithoutTls: Sized {
        fn tls_info(self, _: bool) -> NoTls {
            NoTls
        }
    }
    struct NoTls;
    impl WithoutTls for ClientBuilder {}

    fn returns_a_builder<T: Any>(_: fn(ClientBuilder, bool) -> T) -> bool {
        TypeId::of::<T>() == TypeId::of::<ClientBuilder>()
    }
    returns_a_builder(ClientBuilder::tls_info)
}
