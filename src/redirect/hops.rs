//! Decides what follows each hop of a request, and builds the next.

use http::{
    HeaderMap, HeaderName, Method, Request, Response, StatusCode, Uri, header, request::Parts,
};
use http_body::Body;
use percent_encoding::{CONTROLS, percent_encode};
use url::Url;

use super::{RedirectPolicy, RequestUri};
use crate::{
    Attempt, Class, CopyBody, Error, ErrorKind, Lease, Party, Reason, Verdict,
    attempt::{marks::Applied, repeat::is_repeatable},
    identity::chain::Chain,
    util::{
        cookies,
        host::{default_port, is_plain_uri},
        secret::is_credential,
        url::move_login_to_header,
    },
};

/// How many restarts a request gets beyond one for each failed attempt. It needs one to get a
/// session, and one whenever another request retires the session that they share.
const FREE_RESTARTS: usize = 8;

/// These describe a body, and are dropped with it.
const BODY_HEADERS: [HeaderName; 6] = [
    header::CONTENT_ENCODING,
    header::CONTENT_LANGUAGE,
    header::CONTENT_LENGTH,
    header::CONTENT_LOCATION,
    header::CONTENT_TYPE,
    header::TRANSFER_ENCODING,
];

pub(super) struct Hops<C, B> {
    policy: RedirectPolicy<C>,
    /// The request as the caller made it. Each hop is built from this.
    first: Parts,
    /// A copy of its body, if one can be made.
    body: Option<B>,
    chain: Chain,
    applied: Applied,
    restarts: usize,
    current: Position,
}

/// The hop that is being sent.
struct Position {
    uri: Uri,
    /// How many redirects have led to it.
    redirects: u32,
    /// One of them has turned the request into a GET.
    has_dropped_body: bool,
}

pub(super) enum Next<B, ResBody> {
    Send(Request<B>),
    End(Result<Response<ResBody>, Error>),
}

impl Position {
    fn first(uri: &Uri) -> Self {
        Self {
            uri: uri.clone(),
            redirects: 0,
            has_dropped_body: false,
        }
    }
}

impl<C: CopyBody<B>, B: Body + Default> Hops<C, B> {
    /// Returns the request's state, and its first hop.
    pub(super) fn start(policy: RedirectPolicy<C>, mut request: Request<B>) -> (Self, Request<B>) {
        move_login_to_header(&mut request);
        let copy = copy_body(&policy.copy, request.body());
        let can_restart = policy.max_hops == 0 || (copy.is_some() && is_repeatable(&request));
        let chain = Chain::new(
            Attempt::bill_of(&request),
            request.uri().clone(),
            can_restart,
        );

        let (mut first, body) = request.into_parts();
        first.extensions.insert(chain.clone());
        let applied = first.extensions.get_or_insert_default::<Applied>().clone();
        let request = Request::from_parts(first.clone(), body);
        let hops = Self {
            policy,
            current: Position::first(&first.uri),
            first,
            body: copy,
            chain,
            applied,
            restarts: 0,
        };
        (hops, request)
    }

    /// Takes the result of the current hop.
    pub(super) fn after<ResBody>(
        &mut self,
        result: Result<Response<ResBody>, Error>,
    ) -> Next<B, ResBody> {
        let next = match result {
            Ok(response) if self.should_follow(&response) => self.follow(response),
            Ok(mut response) => {
                let uri = RequestUri(self.current.uri.clone());
                response.extensions_mut().insert(uri);
                return Next::End(Ok(response));
            }
            Err(error) if self.asks_for_restart(&error) => self.restart(error),
            Err(error) => Err(error),
        };
        match next {
            Ok(request) => Next::Send(request),
            Err(mut error) => {
                error.set_bill(self.chain.bill().clone());
                error.set_uri(self.current.uri.clone());
                error.verdict_mut().sent |= self.applied.is_set();
                Next::End(Err(error))
            }
        }
    }

    /// With no retry layer below, a redirect that is a block arrives here, and is returned as one.
    fn should_follow<ResBody>(&self, response: &Response<ResBody>) -> bool {
        let status = response.status();
        let verdict = response.extensions().get::<Verdict>();
        self.policy.max_hops > 0
            && status.is_redirection()
            && status != StatusCode::NOT_MODIFIED
            && verdict.is_none_or(|verdict| verdict.class == Class::Ok)
    }

    /// A flow restarts as a whole, so its error is passed on.
    fn asks_for_restart(&self, error: &Error) -> bool {
        let lease = self.first.extensions.get::<Lease>();
        error.kind() == ErrorKind::SessionRetired && lease.is_none_or(|it| it.run.is_none())
    }

    fn follow<ResBody>(&mut self, response: Response<ResBody>) -> Result<Request<B>, Error> {
        let (head, _body) = response.into_parts();
        self.next_hop(head.status, &head.headers).map_err(|why| {
            let verdict = Verdict::new(Class::Terminal, Party::Site, why).with_status(head.status);
            Error::judged(verdict).with_headers(head.headers)
        })
    }

    fn next_hop(&mut self, status: StatusCode, headers: &HeaderMap) -> Result<Request<B>, String> {
        let method = &self.first.method;
        let drops_body = match status.as_u16() {
            301 | 302 => method == Method::POST,
            303 => true,
            307 | 308 => false,
            _ => return Err("it is no redirect that can be followed".to_owned()),
        };
        // A POST that is redirected to a result page has already been applied.
        if status.as_u16() <= 303 && !method.is_safe() {
            self.applied.set();
        }
        if self.current.redirects >= self.policy.max_hops {
            let max_hops = self.policy.max_hops;
            return Err(format!(
                "more than {max_hops} redirects, or a redirect loop"
            ));
        }
        let uri = resolve(&self.current.uri, headers)?;
        let has_dropped_body = self.current.has_dropped_body || drops_body;
        let mut request = self.request(uri, has_dropped_body).ok_or(
            "the redirect needs the request's body again, which cannot be copied: see `copy_body`",
        )?;

        let is_cross_origin = !keeps_origin(&self.first.uri, request.uri());
        if is_cross_origin {
            remove_credentials(request.headers_mut());
        }
        if request.uri().authority() != self.first.uri.authority() {
            request.headers_mut().remove(header::HOST);
        }
        move_login_to_header(&mut request);
        self.chain.store_cookies(&self.current.uri, headers);
        let carried = self.chain.begin_hop(request.uri(), is_cross_origin);
        cookies::add_missing(request.headers_mut(), &carried);

        self.current = Position {
            uri: request.uri().clone(),
            redirects: self.current.redirects + 1,
            has_dropped_body,
        };
        Ok(request)
    }

    fn restart(&mut self, error: Error) -> Result<Request<B>, Error> {
        let Some(request) = self.request(self.first.uri.clone(), false) else {
            return Err(error.exhausted(Reason::BodyNotCopied));
        };
        if !self.chain.can_restart() {
            return Err(error.exhausted(Reason::UnsafeToRepeat));
        }
        if self.restarts >= FREE_RESTARTS + error.attempts().len() {
            return Err(error.exhausted(Reason::Attempts));
        }
        tracing::debug!(target: "tower_egress", cause = %error, "a request starts again from its first URL");
        self.restarts += 1;
        self.chain.restart(error.attempts().to_vec());
        self.current = Position::first(&self.first.uri);
        Ok(request)
    }

    /// The first request, for another URL. Returns `None` if it needs a body that cannot be copied.
    fn request(&self, uri: Uri, drops_body: bool) -> Option<Request<B>> {
        let mut head = self.first.clone();
        head.uri = uri;
        if !drops_body {
            let body = copy_body(&self.policy.copy, self.body.as_ref()?)?;
            return Some(Request::from_parts(head, body));
        }
        if head.method != Method::HEAD {
            head.method = Method::GET;
        }
        for name in BODY_HEADERS {
            head.headers.remove(name);
        }
        Some(Request::from_parts(head, B::default()))
    }
}

fn copy_body<B: Body + Default>(copy: &impl CopyBody<B>, body: &B) -> Option<B> {
    let empty = || (body.size_hint().exact() == Some(0)).then(B::default);
    copy.copy_body(body).or_else(empty)
}

/// The URL that a redirect from `base` leads to. No error quotes it, since it can hold a secret.
fn resolve(base: &Uri, headers: &HeaderMap) -> Result<Uri, String> {
    let location = headers.get(header::LOCATION);
    let location = location.ok_or("the redirect has no `Location`")?;
    let location = percent_encode(location.as_bytes(), CONTROLS).to_string();
    let unusable =
        |why: &dyn std::fmt::Display| format!("the redirect's `Location` is unusable: {why}");
    let url = Url::parse(&base.to_string()).and_then(|base| match location.as_bytes() {
        // `Url::join` fails on a third slash, which browsers skip.
        [b'/' | b'\\', b'/' | b'\\', ..] => Url::parse(&format!("{}:{location}", base.scheme())),
        _ => base.join(&location),
    });
    let mut url = url.map_err(|why| unusable(&why))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(unusable(&format_args!("its scheme is {}", url.scheme())));
    }
    url.set_fragment(None);
    url.as_str().parse().map_err(|why| unusable(&why))
}

/// Whether `to` has the origin of `from`, or is its upgrade from `http://` to `https://`.
fn keeps_origin(from: &Uri, to: &Uri) -> bool {
    let host = |uri: &Uri| uri.host().map(str::to_ascii_lowercase);
    let own_port = |uri: &Uri| uri.port_u16().filter(|port| *port != default_port(uri));
    let has_same_scheme = is_plain_uri(from) == is_plain_uri(to);
    let is_upgrade = is_plain_uri(from) && own_port(from).is_none();
    host(from) == host(to) && own_port(from) == own_port(to) && (has_same_scheme || is_upgrade)
}

fn remove_credentials(headers: &mut HeaderMap) {
    let credentials = headers
        .iter()
        .filter(|(name, value)| is_credential(name, value));
    let names: Vec<_> = credentials.map(|(name, _)| name.clone()).collect();
    for name in names {
        tracing::debug!(target: "tower_egress", %name, "a credential stays with its origin");
        headers.remove(name);
    }
}
