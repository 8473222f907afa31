//! What the layers tell each other about one attempt.
//!
//! hyper drops a request's extensions when it sends, and a timeout drops the inner future, so
//! neither request nor response can carry these notes back up. Each layer keeps a handle instead.

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{Request, Uri};
use tokio::time::Instant;

use crate::{
    Class, Credentials, Party, SessionId, Verdict, identity::session::Stamp, util::host::Host,
    verdict::Blame,
};

/// The notes on one attempt. The topmost layer that needs them puts them in the extensions.
#[derive(Default)]
pub(crate) struct Trail {
    /// From the retry layer.
    pub(crate) attempt: Option<Attempt>,
    /// From the limiter: the request is still in its queue.
    pub(crate) queued: Flag,
    /// From the limiter: the request has been in its queue.
    pub(crate) waited: Flag,
    /// From the limiter, which saves the breaker a round trip to the fleet's store.
    pub(crate) routes: OnceLock<Box<OpenRoutes>>,
    /// From the stats layer.
    pub(crate) watch: OnceLock<Arc<dyn Watch>>,
    /// From the auth layer: another attempt can have another exit.
    pub(crate) rotates: Flag,
    /// From the auth layer: the session that the request went out under.
    pub(crate) stamp: OnceLock<Box<Stamp>>,
    /// From the auth layer or the transport: the request has yet to reach the gateway.
    pub(crate) held_up: Flag,
    /// From the transport: it took the credentials. Cleared while they are read again.
    pub(crate) claimed: Flag,
    /// From the transport: it counts the bytes on the gateway connection.
    #[cfg(any(feature = "hyper", feature = "stats"))]
    pub(crate) metered: Flag,
    charged: Flag,
}

pub(crate) struct Attempt {
    /// When the request, or its flow, first arrived.
    pub(crate) arrival: Instant,
    /// It is a retry or a flow's later step: work that was accepted before.
    pub(crate) resumed: bool,
    /// The class of the failure that this attempt retries.
    #[cfg_attr(not(feature = "stats"), allow(dead_code))]
    pub(crate) cause: Option<Class>,
    /// From the request's start to its deadline, if it has one.
    pub(crate) deadline: Option<Range<Instant>>,
    pub(crate) number: u32,
    pub(crate) blocks_to_retire: u32,
    pub(crate) failures_to_retire: u32,
}

/// The host's routes that the fleet has open, at a time on the fleet's clock.
pub(crate) struct OpenRoutes {
    /// Which handle heard it.
    pub(crate) fleet: usize,
    pub(crate) at: f64,
    pub(crate) countries: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Flag(AtomicBool);

impl Flag {
    #[inline]
    pub(crate) fn set(&self, on: bool) {
        self.0.store(on, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// What the layers keep in a request's extensions. One entry is cheaper than several.
#[derive(Clone)]
pub(crate) struct Tag {
    pub(crate) trail: Arc<Trail>,
    /// The host, when the tag was made.
    host: Host,
    /// Holds the request's URI while the request has only a path, which no client can send.
    pub(crate) envelope: Option<(Credentials, Uri)>,
}

impl Trail {
    /// The request's trail, which is added if it has none, and its host.
    #[inline]
    pub(crate) fn of<B>(request: &mut Request<B>) -> (Arc<Self>, Host) {
        let Some(Tag { trail, host, .. }) = request.extensions().get() else {
            let host = Host::of(request);
            return (Self::start(request, host.clone(), None), host);
        };
        // A layer of the user's may have sent the request elsewhere.
        let host = match request.uri().authority() {
            Some(authority) if authority.as_str() == host.as_str() => host.clone(),
            _ => Host::of(request),
        };
        (trail.clone(), host)
    }

    pub(crate) fn start<B>(
        request: &mut Request<B>,
        host: Host,
        attempt: Option<Attempt>,
    ) -> Arc<Self> {
        let trail = Arc::new(Self {
            attempt,
            ..Self::default()
        });
        request.extensions_mut().insert(Tag {
            trail: trail.clone(),
            host,
            envelope: None,
        });
        trail
    }

    /// A time shortly before now, which spares a first attempt another reading of the clock.
    /// It will do for noting that an entry was used, but not for keeping a schedule.
    #[inline]
    pub(crate) fn lately(&self) -> Instant {
        match &self.attempt {
            Some(attempt) if !attempt.resumed && !self.waited.get() => attempt.arrival,
            _ => Instant::now(),
        }
    }

    #[inline]
    pub(crate) fn session(&self) -> Option<SessionId> {
        self.stamp.get().map(|stamp| stamp.id)
    }

    /// Writes which attempt and session this was into its verdict.
    #[inline]
    pub(crate) fn sign(&self, verdict: &mut Verdict) {
        verdict.attempt = self.attempt.as_ref().map_or(1, |attempt| attempt.number);
        verdict.session = self.session();
    }

    /// Holds the verdict for or against the session, once, by the retry layer's policy.
    ///
    /// The limiter calls this for failures before it frees the slot, so that the next request in
    /// its queue cannot go out on an exit that is about to be retired.
    pub(crate) fn charge_session(&self, verdict: &Verdict) {
        let (Some(stamp), Some(policy)) = (self.stamp.get(), &self.attempt) else {
            return;
        };
        if self.charged.0.swap(true, Relaxed) {
            return;
        }
        match (verdict.class, verdict.blame) {
            (Class::Identity, _) => stamp.blocked(policy.blocks_to_retire, verdict),
            (_, Blame::Exit) => stamp.failed(policy.failures_to_retire, verdict),
            (class, _) if verdict.party == Party::Site => stamp.answered(class == Class::Ok),
            _ => {}
        }
    }
}

/// Marks a canary's request: it is tried once, passes an open route, and is never parked.
#[derive(Clone, Copy)]
pub(crate) struct CanaryMark;

impl CanaryMark {
    pub(crate) fn is_on<B>(request: &Request<B>) -> bool {
        request.extensions().get::<Self>().is_some()
    }
}

/// Set once a redirect shows that the site acted on the original request.
#[derive(Clone, Default)]
pub(crate) struct Answered(pub(crate) Arc<Flag>);

/// Receives the figures that only other layers know.
pub(crate) trait Watch: Send + Sync {
    fn route(&self, state: RouteState);
    fn pace(&self, pace: Option<f64>);
    #[cfg_attr(not(any(feature = "hyper", feature = "stats")), allow(dead_code))]
    fn bytes(&self, count: u64);
}

/// What a circuit breaker makes of a route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum RouteState {
    /// Requests pass, and enough of them succeed.
    #[default]
    Healthy,
    /// Requests pass, but too many of them fail.
    Degraded,
    /// Only probes pass.
    Open,
}

impl RouteState {
    /// The name in snake case, as events give it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Open => "open",
        }
    }
}

impl fmt::Display for RouteState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
