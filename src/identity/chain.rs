//! What the hops of one request's redirects share.

use std::{any::Any, sync::Arc, time::Duration};

use http::{HeaderMap, Response, Uri, header::LOCATION};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    exit_state::ExitState,
    jar::Jar,
    pool::{Loan, Pool},
};
use crate::Bill;

/// A request extension, which the redirect policy adds. Clones share it.
#[derive(Clone)]
pub(crate) struct Chain(Arc<Shared>);

struct Shared {
    bill: Bill,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When the first hop arrived. The others keep its place in a queue.
    arrival: Option<Instant>,
    /// `None` before the first redirect.
    history: Option<Box<History>>,
}

struct History {
    /// The URLs that have redirected.
    visited: Vec<Uri>,
    /// The exit of the latest of them, and the cookies that it has received.
    exit: Arc<ExitState>,
    jar: Arc<Jar>,
    loan: Option<Arc<Loan>>,
    tunnel: Option<Arc<dyn KeptTunnel>>,
    /// Lends a rotating request a session, once its redirects have turned out to need one.
    own_pool: Option<Arc<Pool>>,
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

/// A hop that was answered with a redirect.
pub(crate) struct Hop {
    pub(crate) uri: Uri,
    pub(crate) exit: Arc<ExitState>,
    pub(crate) loan: Option<Arc<Loan>>,
    pub(crate) tunnel: Option<Kept>,
}

#[inline]
pub(crate) fn is_redirect<B>(response: &Response<B>) -> bool {
    response.status().is_redirection() && response.headers().contains_key(LOCATION)
}

impl Chain {
    /// Each hop adds to `bill`.
    #[cfg(feature = "tower-http")]
    #[inline]
    pub(crate) fn new(bill: Bill) -> Self {
        let state = Mutex::default();
        Self(Arc::new(Shared { bill, state }))
    }

    pub(crate) fn bill(&self) -> &Bill {
        &self.0.bill
    }

    /// Returns when an earlier hop arrived, if one did.
    #[inline]
    pub(crate) fn arrive(&self, now: Instant) -> Option<Instant> {
        let mut state = self.0.state.lock();
        let earlier = state.arrival;
        state.arrival.get_or_insert(now);
        earlier
    }

    /// Keeps a hop's exit for the next, with the cookies in `headers`. Cookies of any other exit
    /// are dropped.
    pub(crate) fn follow(&self, hop: Hop, headers: &HeaderMap) {
        let mut state = self.0.state.lock();
        let mut old = state.history.take();
        let same_exit = old.as_ref().filter(|it| Arc::ptr_eq(&it.exit, &hop.exit));
        let jar = same_exit.map(|it| it.jar.clone()).unwrap_or_default();
        jar.store(&hop.uri, headers);
        let mut history = History {
            visited: Vec::new(),
            exit: hop.exit,
            jar,
            loan: hop.loan,
            tunnel: hop.tunnel.map(|Kept(tunnel)| tunnel),
            own_pool: None,
        };
        if let Some(old) = &mut old {
            history.visited = std::mem::take(&mut old.visited);
            history.own_pool = old.own_pool.take();
        }
        history.visited.push(hop.uri);
        state.history = Some(Box::new(history));
        drop(state);
        drop(old);
    }

    /// The cookies that earlier hops have received on `exit`.
    #[inline]
    pub(crate) fn jar_of(&self, exit: &Arc<ExitState>) -> Option<Arc<Jar>> {
        self.read(|history| Arc::ptr_eq(&history.exit, exit).then(|| history.jar.clone()))
    }

    /// The pooled session of the previous hop, unless it has ended.
    pub(crate) fn loan(&self) -> Option<Arc<Loan>> {
        let loan = self.read(|history| history.loan.clone())?;
        loan.is_alive().then_some(loan)
    }

    /// Whether the tunnel of the previous hop can carry a request for `uri`. If not, it is closed.
    #[inline]
    pub(crate) fn has_tunnel_to(&self, uri: &Uri) -> bool {
        let Some(tunnel) = self.read(|history| history.tunnel.clone()) else {
            return false;
        };
        let leads_there = tunnel.leads_to(uri);
        if !leads_there {
            self.take_tunnel();
        }
        leads_there
    }

    /// The rotating exit of the previous hop, if its tunnel can carry a request for `uri`.
    #[inline]
    pub(crate) fn exit_with_tunnel_to(&self, uri: &Uri) -> Option<Arc<ExitState>> {
        if !self.has_tunnel_to(uri) {
            return None;
        }
        self.read(|history| Some(history.exit.clone()))
    }

    pub(crate) fn take_tunnel(&self) -> Option<Kept> {
        self.read(|history| history.tunnel.take()).map(Kept)
    }

    /// The pool for a rotating request that was redirected back to a URL, but cannot send the
    /// cookies that were set for it. With a new exit for each hop, it would loop forever.
    #[inline]
    pub(crate) fn own_pool(&self, uri: &Uri, ttl: Duration) -> Option<Arc<Pool>> {
        self.read(|history| {
            if history.visited.contains(uri) && !history.jar.cookies_for(uri).is_empty() {
                history.own_pool.get_or_insert_with(|| Pool::new(ttl));
            }
            history.own_pool.clone()
        })
    }

    #[inline]
    fn read<R>(&self, act: impl FnOnce(&mut History) -> Option<R>) -> Option<R> {
        act(self.0.state.lock().history.as_mut()?)
    }
}
