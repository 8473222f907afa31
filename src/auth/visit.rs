//! Adds an exit's headers and cookies to a request, and stores the cookies that its response sets.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderValue, Request, Response, Uri,
    header::{ACCEPT_ENCODING, COOKIE},
};

use super::{
    chooser::Choice,
    profile::{ProfileValues, add_missing},
};
use crate::{
    Lease, SessionId,
    identity::{
        chain::{Chain, Hop, is_redirect},
        exit_state::ExitState,
        jar::Jar,
        pool::Loan,
    },
    util::{framing::ALL_CODINGS, opaque_debug},
};

type MakeHeaders = dyn Fn(&Lease, Option<SessionId>) -> HeaderMap + Send + Sync;

/// The user's closure that makes each identity's headers.
#[derive(Clone)]
pub(crate) struct IdentityHeaders(pub(super) Arc<MakeHeaders>);

opaque_debug!(IdentityHeaders);

/// A request whose response may update its exit's state.
pub(super) struct Visit {
    uri: Uri,
    state: Option<Arc<ExitState>>,
    /// The exit's own jar, if the host has cookies turned on.
    jar: Option<Arc<Jar>>,
    chain: Option<Chain>,
}

impl Visit {
    /// Adds the headers and cookies that the request lacks. Returns `None` if nothing from its
    /// response needs storing.
    #[inline]
    pub(super) fn begin<B>(
        request: &mut Request<B>,
        default_lease: &Lease,
        choice: &Choice,
        profile: &ProfileValues,
        identity_headers: Option<&IdentityHeaders>,
    ) -> Option<Self> {
        let session = choice.exit.session();
        let mut state = choice.state.clone();
        if let Some(IdentityHeaders(make)) = identity_headers {
            let lease = request.extensions().get().unwrap_or(default_lease);
            let headers = state
                .get_or_insert_default()
                .headers(|| make(lease, session));
            add_headers(request.headers_mut(), headers);
        }
        add_headers(request.headers_mut(), &profile.headers);

        let chain = request.extensions().get::<Chain>().cloned();
        if chain.is_none() && session.is_none() {
            return None;
        }
        let mut jar = None;
        if let Some(state) = &state {
            jar = (profile.cookies && session.is_some()).then(|| state.jar());
            // An earlier hop may have been to a host that keeps no cookies.
            let of_hops = chain.as_ref().and_then(|chain| chain.jar_of(state));
            for jar in of_hops.iter().chain(&jar) {
                add_cookies(request, jar);
            }
        }
        Some(Self {
            uri: request.uri().clone(),
            state,
            jar,
            chain,
        })
    }

    /// Stores the response's cookies. After a redirect, also keeps its exit for the next hop.
    #[inline]
    pub(super) fn end<B>(
        &self,
        response: &mut Response<B>,
        loan: impl FnOnce() -> Option<Arc<Loan>>,
    ) {
        if let Some(jar) = &self.jar {
            jar.store(&self.uri, response.headers());
        }
        if let Some(chain) = &self.chain
            && is_redirect(response)
        {
            let hop = Hop {
                uri: self.uri.clone(),
                exit: self.state.clone().unwrap_or_default(),
                loan: loan(),
                tunnel: response.extensions_mut().remove(),
            };
            chain.follow(hop, response.headers());
        }
    }
}

/// Adds the headers that a request lacks. The codings that a decoder asks for are only a default.
#[inline]
fn add_headers(headers: &mut HeaderMap, extra: &HeaderMap) {
    if extra.contains_key(ACCEPT_ENCODING) && headers.get(ACCEPT_ENCODING) == Some(&ALL_CODINGS) {
        headers.remove(ACCEPT_ENCODING);
    }
    add_missing(headers, extra);
}

/// Adds the jar's cookies after those that the request has, which keep their values.
fn add_cookies<B>(request: &mut Request<B>, jar: &Jar) {
    let own = request.headers().get_all(COOKIE).iter();
    let own: Vec<_> = own.map(HeaderValue::as_bytes).collect();
    let own = own.join(&b"; "[..]);
    let is_own = |name: &[u8]| {
        let mut pairs = own.split(|byte| *byte == b';');
        pairs.any(|pair| pair.trim_ascii().split(|byte| *byte == b'=').next() == Some(name))
    };
    let mut line = own.clone();
    for (name, value) in jar.cookies_for(request.uri()) {
        if is_own(&name) {
            continue;
        }
        if !line.is_empty() {
            line.extend(b"; ");
        }
        line.extend([name, value].join(&b'='));
    }
    if line.len() > own.len()
        && let Ok(mut value) = HeaderValue::try_from(line)
    {
        value.set_sensitive(true);
        request.headers_mut().try_insert(COOKIE, value).ok();
    }
}
