//! The exit that an attempt is sent from.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

use super::{
    exit_state::ExitState,
    pool::{Loan, Member},
    session::{Generation, Retirement, Session},
};
use crate::{Class, Error, SessionId, Verdict, gateway::standing::CheapTier};

/// The exit that `GatewayAuthLayer` chose for one attempt.
///
/// Get it from [`Attempt::exit`](crate::Attempt::exit). A sticky or pooled one is in the response's
/// extensions too.
#[derive(Clone)]
pub struct Exit {
    kind: Kind,
    /// How long the gateway keeps it unused.
    idle_expiry: Duration,
    origin: Origin,
}

/// The gateway that an exit belongs to.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(crate) tier: Option<Arc<str>>,
    pub(crate) cheap_tier: Option<CheapTier>,
    /// The exit is this machine.
    pub(crate) is_direct: bool,
}

#[derive(Clone)]
enum Kind {
    Rotating,
    Sticky(Arc<Sticky>),
    Pooled(Arc<Member>),
}

struct Sticky {
    session: Session,
    generation: Generation,
    id: SessionId,
    state: Arc<ExitState>,
    retirement: Retirement,
    /// A failure has been counted.
    has_failed: AtomicBool,
}

impl Exit {
    /// The id of the session's generation. `None` for a rotating exit.
    pub fn session(&self) -> Option<SessionId> {
        match &self.kind {
            Kind::Rotating => None,
            Kind::Sticky(sticky) => Some(sticky.id),
            Kind::Pooled(member) => Some(member.id),
        }
    }

    /// How many times the session has been retired. `None` for a rotating exit.
    pub fn generation(&self) -> Option<u64> {
        Some(self.session_generation()?.number)
    }

    /// When the exit expires at the gateway. `None` for a rotating exit.
    pub fn expires(&self) -> Option<Instant> {
        Some(self.session_generation()?.expires)
    }

    /// The name of its [tier](crate::GatewayAuthLayer::tier), if there are tiers.
    pub fn tier(&self) -> Option<&str> {
        self.origin.tier.as_deref()
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    pub(crate) fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }

    pub(crate) fn cheap_tier(&self) -> Option<&CheapTier> {
        self.origin.cheap_tier.as_ref()
    }

    /// Whether the next attempt would have the same exit, whatever its lease.
    pub(crate) fn is_fixed(&self) -> bool {
        self.origin.is_direct && self.origin.cheap_tier.is_none()
    }

    /// Records a verdict on the exit, and retires its session if it has failed too often.
    ///
    /// One attempt's failure counts once. A session is retired once, however many of its requests were
    /// blocked together.
    pub(crate) fn report(&self, verdict: &Verdict) {
        let is_failure = verdict.class != Class::Ok;
        match &self.kind {
            Kind::Sticky(sticky) if !sticky.has_failed.fetch_or(is_failure, Relaxed) => {
                let generation = sticky.generation.number;
                (sticky.session).record(generation, verdict, sticky.retirement);
            }
            Kind::Pooled(member) => member.judge(verdict),
            _ => {}
        }
    }

    /// Fails if the session has lost this exit since it was chosen. If it has only expired, that
    /// matters to a request with cookies alone.
    pub(crate) fn check_unchanged(&self) -> Result<(), Error> {
        let (Some(state), Some(expires)) = (self.state(), self.expires()) else {
            return Ok(());
        };
        let now = Instant::now();
        let has_expired = state.has_jar() && now >= expires;
        if state.has_ended() || has_expired || state.swap(self.idle_expiry, now).is_some() {
            let why = "the session lost its exit while the request waited";
            return Err(Error::judged(Verdict::to_resend(why)));
        }
        Ok(())
    }

    /// An exit that is used once.
    pub(crate) fn rotating() -> Self {
        Self {
            kind: Kind::Rotating,
            idle_expiry: Duration::MAX,
            origin: Origin::default(),
        }
    }

    /// The exit that `session` has now.
    pub(crate) fn sticky(
        mut session: Session,
        retirement: Retirement,
        idle_expiry: Duration,
    ) -> Self {
        let current = session.current(idle_expiry);
        let kind = Kind::Sticky(Arc::new(Sticky {
            session,
            generation: current.generation,
            id: current.id,
            state: current.exit,
            retirement,
            has_failed: AtomicBool::new(false),
        }));
        Self {
            kind,
            idle_expiry,
            origin: Origin::default(),
        }
    }

    pub(crate) fn pooled(loan: &Loan) -> Self {
        Self {
            kind: Kind::Pooled(loan.member.clone()),
            idle_expiry: loan.limits.idle_expiry,
            origin: Origin::default(),
        }
    }

    /// The name of its session, if a pool generated it.
    pub(crate) fn pooled_name(&self) -> Option<&str> {
        match &self.kind {
            Kind::Pooled(member) => Some(&member.name),
            _ => None,
        }
    }

    /// Whether it is a pooled session that has not served a page yet, while others in its pool
    /// have.
    pub(crate) fn is_on_trial(&self) -> bool {
        matches!(&self.kind, Kind::Pooled(member) if member.is_on_trial())
    }

    /// Whether another attempt can have another exit, at no cost to the caller's identity.
    pub(crate) fn is_replaceable(&self) -> bool {
        !matches!(self.kind, Kind::Sticky(_)) && !self.is_fixed()
    }

    /// Whether this attempt is certainly its first, but for those that met an outage. A sticky
    /// session's name may have been used by another process.
    pub(crate) fn is_new(&self) -> bool {
        match &self.kind {
            _ if self.origin.is_direct => false,
            Kind::Rotating => true,
            Kind::Sticky(_) => false,
            Kind::Pooled(member) => member.counted_uses() <= 1,
        }
    }

    pub(crate) fn state(&self) -> Option<&Arc<ExitState>> {
        match &self.kind {
            Kind::Rotating => None,
            Kind::Sticky(sticky) => Some(&sticky.state),
            Kind::Pooled(member) => Some(&member.exit),
        }
    }

    pub(crate) fn session_generation(&self) -> Option<Generation> {
        match &self.kind {
            Kind::Rotating => None,
            Kind::Sticky(sticky) => Some(sticky.generation),
            Kind::Pooled(member) => Some(Generation {
                number: 0,
                expires: member.expires,
            }),
        }
    }

    pub(crate) fn retire(&self, why: &str) {
        match &self.kind {
            Kind::Rotating => {}
            Kind::Sticky(sticky) => sticky.session.retire(sticky.generation.number, why),
            Kind::Pooled(member) => member.retire(&why),
        }
    }
}

impl fmt::Debug for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exit")
            .field("session", &self.session())
            .field("generation", &self.generation())
            .finish_non_exhaustive()
    }
}
