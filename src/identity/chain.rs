//! What the hops of one request's redirects share.
//!
//! A cookie is only ever sent from the exit that received it, and none is left out. So a hop that
//! carries cookies, and can no longer get that exit, is refused. The redirect layer then *restarts*
//! the request from its first URL, and a rotating one gets a session of its own.
#![cfg_attr(
    not(feature = "tower-http"),
    allow(dead_code, reason = "no layer makes a chain")
)]

use std::{any::Any, sync::Arc};

use http::{
    HeaderMap, Request, Response, Uri,
    header::{LOCATION, SET_COOKIE},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{exit_state::ExitState, jar::Jar, pool::Loan};
use crate::{Bill, Verdict};

/// A request extension, which the redirect layer adds. Clones share it.
#[derive(Clone)]
pub(crate) struct Chain(Arc<Shared>);

struct Shared {
    bill: Bill,
    first_uri: Uri,
    began: Instant,
    /// Whether the first request can be sent again.
    can_restart: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When the first hop arrived. The others keep its place in a queue.
    arrival: Option<Instant>,
    deadline: Option<Instant>,
    /// The failed attempts that have led to restarts. They count towards `max_attempts`.
    failures: Vec<Verdict>,
    /// A rotating request must keep one exit for all hops.
    needs_session: bool,
    /// A hop has been to a host that keeps cookies.
    has_cookie_session: bool,
    /// The session that the next hop is sent under, if it is pooled or the request's own.
    loan: Option<Arc<Loan>>,
    /// The index of the latest hop's tier.
    tier: Option<usize>,
    /// The tier of the hop that could not keep its exit, and the latest that a `via` has named.
    restart_tier: usize,
    via: Option<usize>,
    progress: Progress,
}

/// What a restart discards.
#[derive(Default)]
struct Progress {
    hop: Hop,
    jar: Jar,
    /// The exits that have received cookies.
    cookie_exits: Vec<Arc<ExitState>>,
    /// The exit of the latest redirect, and its tunnel.
    exit: Option<Arc<ExitState>>,
    tunnel: Option<Arc<dyn KeptTunnel>>,
}

/// The hop that is being sent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hop {
    /// How many redirects have led to it.
    pub(crate) redirects: u32,
    /// It goes to another origin than the first URL's.
    pub(crate) is_cross_origin: bool,
    /// It has cookies that an earlier hop has received.
    pub(crate) carries_cookies: bool,
}

impl Hop {
    pub(crate) fn is_redirected(self) -> bool {
        self.redirects > 0
    }
}

/// The tunnel of a rotating request, kept for its next hop. Dropping it closes the tunnel.
pub(crate) trait KeptTunnel: Any + Send + Sync {
    /// Whether it is still open, and leads to the origin of `uri`.
    fn leads_to(&self, uri: &Uri) -> bool;
}

/// An extension of a redirect, in which a transport offers its tunnel, and of the hop that is to
/// be sent through it.
#[derive(Clone)]
pub(crate) struct Kept(pub(crate) Arc<dyn KeptTunnel>);

pub(crate) fn is_redirect<B>(response: &Response<B>) -> bool {
    response.status().is_redirection() && response.headers().contains_key(LOCATION)
}

/// For the redirect layer.
impl Chain {
    /// Each hop adds to `bill`. A request that cannot restart has its session from the start.
    pub(crate) fn new(bill: Bill, first_uri: Uri, can_restart: bool) -> Self {
        let state = State {
            needs_session: !can_restart,
            ..State::default()
        };
        Self(Arc::new(Shared {
            bill,
            first_uri,
            began: Instant::now(),
            can_restart,
            state: Mutex::new(state),
        }))
    }

    /// Keeps the cookies that a redirect from `uri` sets.
    pub(crate) fn store_cookies(&self, uri: &Uri, headers: &HeaderMap) {
        let progress = &mut self.0.state.lock().progress;
        if headers.contains_key(SET_COOKIE) {
            progress.jar.store(uri, headers);
            progress.cookie_exits.extend(progress.exit.clone());
        }
    }

    /// Moves on to the hop for `uri`, and returns the cookies that it must carry.
    pub(crate) fn begin_hop(&self, uri: &Uri, is_cross_origin: bool) -> Vec<u8> {
        let progress = &mut self.0.state.lock().progress;
        let cookies = progress.jar.cookies_for(uri);
        progress.hop = Hop {
            redirects: progress.hop.redirects.saturating_add(1),
            is_cross_origin,
            carries_cookies: !cookies.is_empty(),
        };
        cookies
    }

    /// Goes back to the first hop. `failures` are all attempts that count so far.
    pub(crate) fn restart(&self, failures: Vec<Verdict>) {
        let mut state = self.0.state.lock();
        state.failures = failures;
        let discarded = std::mem::take(&mut state.progress);
        // Closing its tunnel takes other locks.
        drop(state);
        drop(discarded);
    }
}

/// For the layers below it.
impl Chain {
    pub(crate) fn of<B>(request: &Request<B>) -> Option<&Self> {
        request.extensions().get()
    }

    pub(crate) fn bill(&self) -> &Bill {
        &self.0.bill
    }

    pub(crate) fn first_uri(&self) -> &Uri {
        &self.0.first_uri
    }

    /// When the request was made. It can wait for a cache or for robots.txt before its first hop arrives.
    pub(crate) fn began(&self) -> Instant {
        self.0.began
    }

    pub(crate) fn can_restart(&self) -> bool {
        self.0.can_restart
    }

    pub(crate) fn hop(&self) -> Hop {
        self.0.state.lock().progress.hop
    }

    pub(crate) fn failures(&self) -> Vec<Verdict> {
        self.0.state.lock().failures.clone()
    }

    /// Returns when an earlier hop arrived, if one did.
    pub(crate) fn arrive(&self, now: Instant) -> Option<Instant> {
        let mut state = self.0.state.lock();
        let earlier = state.arrival;
        state.arrival.get_or_insert(now);
        earlier
    }

    /// Returns the earliest of a hop's `deadline` and those of the hops before it.
    pub(crate) fn share_deadline(&self, deadline: Option<Instant>) -> Option<Instant> {
        let mut state = self.0.state.lock();
        state.deadline = state.deadline.into_iter().chain(deadline).min();
        state.deadline
    }

    /// Keeps the exit that has received a redirect, for the next hop.
    pub(crate) fn keep_exit(
        &self,
        exit: Arc<ExitState>,
        loan: Option<Arc<Loan>>,
        tunnel: Option<Kept>,
    ) {
        let mut state = self.0.state.lock();
        state.progress.exit = Some(exit);
        let old_loan = std::mem::replace(&mut state.loan, loan);
        let tunnel = tunnel.map(|Kept(tunnel)| tunnel);
        let old_tunnel = std::mem::replace(&mut state.progress.tunnel, tunnel);
        drop(state);
        drop((old_loan, old_tunnel));
    }

    /// Whether the hop carries cookies that `exit` has not received. `None` is a new exit.
    pub(crate) fn has_cookies_of_other_exit(&self, exit: Option<&Arc<ExitState>>) -> bool {
        let progress = &self.0.state.lock().progress;
        let is_other = |receiver| exit.is_none_or(|exit| !Arc::ptr_eq(exit, receiver));
        progress.hop.carries_cookies && progress.cookie_exits.iter().any(is_other)
    }

    /// No cheaper tier will do, since the hop is tied to the exit of another.
    pub(crate) fn lowest_tier(&self) -> usize {
        let is_tied = self.hop().carries_cookies || (self.needs_session() && self.loan().is_some());
        let state = self.0.state.lock();
        let before = state.tier.filter(|_| is_tied).unwrap_or(0);
        before.max(state.restart_tier)
    }

    /// The tier that another hop's `via` has named, if this one must have the same exit.
    pub(crate) fn via_to_keep(&self) -> Option<usize> {
        let is_tied = !self.can_change_exit();
        self.0.state.lock().via.filter(|_| is_tied)
    }

    /// Notes the hop's tier. The session and the tunnel of another are of no use to it.
    pub(crate) fn use_tier(&self, index: usize, is_by_via: bool) {
        let mut state = self.0.state.lock();
        if is_by_via {
            state.via = Some(index);
        }
        if state.tier.replace(index) != Some(index) {
            let discarded = (state.loan.take(), state.progress.tunnel.take());
            drop(state);
            drop(discarded);
        }
    }

    /// Whether the hop could be sent from any exit.
    pub(crate) fn can_change_exit(&self) -> bool {
        let state = self.0.state.lock();
        !state.needs_session && !state.progress.hop.carries_cookies
    }

    pub(crate) fn needs_session(&self) -> bool {
        self.0.state.lock().needs_session
    }

    pub(crate) fn ask_for_session(&self) {
        let mut state = self.0.state.lock();
        state.needs_session = true;
        state.restart_tier = state.tier.unwrap_or(0);
    }

    /// Whether a request with no lease uses the session that keeps cookies. From the first hop to a
    /// host that keeps them, all hops do, unless changing exits would end the request.
    pub(crate) fn uses_cookie_session(&self, host_keeps_cookies: bool) -> bool {
        let mut state = self.0.state.lock();
        let may_change_exit = self.0.can_restart || !state.progress.hop.carries_cookies;
        state.has_cookie_session |= host_keeps_cookies && may_change_exit;
        state.has_cookie_session
    }

    /// The session of the previous hop, if it was borrowed and has not ended.
    pub(crate) fn loan(&self) -> Option<Arc<Loan>> {
        let loan = self.0.state.lock().loan.clone()?;
        loan.is_alive().then_some(loan)
    }

    /// As [`loan`](Self::loan), with `lend` for a request that has none.
    pub(crate) fn loan_or(&self, lend: impl FnOnce() -> Arc<Loan>) -> Arc<Loan> {
        let loan = self.loan().unwrap_or_else(lend);
        let replaced = self.0.state.lock().loan.replace(loan.clone());
        drop(replaced);
        loan
    }

    /// Whether the tunnel of the previous hop can carry a request for `uri`. If not, it is closed.
    pub(crate) fn has_tunnel_to(&self, uri: &Uri) -> bool {
        let Some(tunnel) = self.0.state.lock().progress.tunnel.clone() else {
            return false;
        };
        let leads_there = tunnel.leads_to(uri);
        if !leads_there {
            self.take_tunnel();
        }
        leads_there
    }

    /// The rotating exit of the previous hop, if its tunnel can carry a request for `uri`.
    pub(crate) fn exit_with_tunnel_to(&self, uri: &Uri) -> Option<Arc<ExitState>> {
        if !self.has_tunnel_to(uri) {
            return None;
        }
        self.0.state.lock().progress.exit.clone()
    }

    pub(crate) fn take_tunnel(&self) -> Option<Kept> {
        self.0.state.lock().progress.tunnel.take().map(Kept)
    }
}
