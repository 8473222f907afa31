//! Adds an exit's headers and cookies to a request, and stores the cookies that its response sets.

use std::sync::Arc;

use http::{
    HeaderMap, Request, Response, Uri,
    header::{ACCEPT_ENCODING, COOKIE},
};

use super::{
    chooser::Choice,
    profile::{ProfileValues, add_missing},
};
use crate::{
    Lease, SessionId,
    attempt::marks::SetUpMark,
    identity::{
        chain::{Chain, is_redirect},
        exit_state::ExitState,
        jar::Jar,
        pool::Loan,
    },
    util::{
        cookies,
        framing::ALL_CODINGS,
        host::{is_plain, is_plain_uri},
        opaque_debug,
        secret::is_credential,
    },
};

type MakeHeaders = dyn Fn(&Lease, Option<SessionId>) -> HeaderMap + Send + Sync;

/// The user's closure that makes each identity's headers.
#[derive(Clone)]
pub(crate) struct IdentityHeaders(pub(super) Arc<MakeHeaders>);

opaque_debug!(IdentityHeaders);

/// A request extension, for a layer that follows redirects itself: the request has left its first URL's
/// origin, so it gets none of the credentials that are set for all hosts.
#[derive(Clone, Copy, Debug)]
pub struct CrossOrigin;

/// A request whose response may update its exit's state.
pub(super) struct Visit {
    uri: Uri,
    state: Option<Arc<ExitState>>,
    /// The exit's own jar, in a flow or if the host has cookies turned on.
    jar: Option<Arc<Jar>>,
    chain: Option<Chain>,
}

impl Visit {
    /// Adds the headers and cookies that the request lacks.
    pub(super) fn begin<B>(
        request: &mut Request<B>,
        lease: &Lease,
        choice: &Choice,
        profile: &ProfileValues,
        identity_headers: Option<&IdentityHeaders>,
    ) -> Self {
        let chain = Chain::of(request).cloned();
        let is_cross_origin = chain.as_ref().is_some_and(|it| it.hop().is_cross_origin)
            || request.extensions().get::<CrossOrigin>().is_some();
        let session = choice.exit.session();
        let mut state = choice.state.clone();

        let mut added = HeaderMap::new();
        let mut add = |source: &HeaderMap, with_credentials: bool| {
            let allowed = source
                .iter()
                .filter(|(name, value)| with_credentials || !is_credential(name, value));
            let allowed = allowed.map(|(name, value)| (name.clone(), value.clone()));
            add_missing(&mut added, &allowed.collect());
        };
        if let Some(IdentityHeaders(make)) = identity_headers {
            let state = state.get_or_insert_default();
            add(state.headers(|| make(lease, session)), !is_cross_origin);
        }
        add(&profile.headers, !(is_cross_origin && is_plain(request)));
        add(&profile.default_headers, !is_cross_origin);
        add_headers(request.headers_mut(), &added);

        let keeps_cookies = session.is_some()
            && (profile.cookies || lease.run.is_some() || SetUpMark::is_on(request));
        let jar = state.as_ref().filter(|_| keeps_cookies).map(|it| it.jar());
        if let Some(jar) = &jar {
            let stored = jar.cookies_for(request.uri());
            cookies::add_missing(request.headers_mut(), &stored);
        }
        Self {
            uri: request.uri().clone(),
            state,
            jar,
            chain,
        }
    }

    pub(super) fn is_over_tls(&self) -> bool {
        !is_plain_uri(&self.uri)
    }

    /// Notes that the response came through another exit than the one that was asked for.
    pub(super) fn swapped(&mut self) {
        self.state = None;
        self.jar = None;
    }

    /// Stores the response's cookies. After a redirect, also keeps its exit for the next hop.
    pub(super) fn end<B>(&self, response: &mut Response<B>, loan: Option<Arc<Loan>>) {
        if let Some(jar) = &self.jar {
            jar.store(&self.uri, response.headers());
        }
        if let Some(chain) = &self.chain
            && is_redirect(response)
        {
            let exit = self.state.clone().unwrap_or_default();
            chain.keep_exit(exit, loan, response.extensions_mut().remove());
        }
    }
}

/// Adds the headers that a request lacks, and the cookies. The codings that a decoder asks for are
/// only a default.
fn add_headers(headers: &mut HeaderMap, extra: &HeaderMap) {
    if extra.contains_key(ACCEPT_ENCODING) && headers.get(ACCEPT_ENCODING) == Some(&ALL_CODINGS) {
        headers.remove(ACCEPT_ENCODING);
    }
    for line in extra.get_all(COOKIE) {
        cookies::add_missing(headers, line.as_bytes());
    }
    add_missing(headers, extra);
}
