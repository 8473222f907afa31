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
    member::Member,
    session::{Generation, Session},
    strikes::Retirement,
};
use crate::{SessionId, Verdict};

/// The exit that `GatewayAuthLayer` chose for one attempt.
///
/// Get it from [`Attempt::exit`](crate::Attempt::exit). A sticky or pooled one is in the response's
/// extensions too.
#[derive(Clone)]
pub struct Exit(Kind);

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
    reported: AtomicBool,
}

impl Exit {
    /// The id of the session's generation. `None` for a rotating exit.
    pub fn session(&self) -> Option<SessionId> {
        match &self.0 {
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

    /// Records a verdict on the exit, and retires its session if it has failed too often.
    ///
    /// On a sticky lease, only the first report on an attempt counts. A session is retired once, however many of its
    /// requests were blocked together.
    pub fn report(&self, verdict: &Verdict) {
        match &self.0 {
            Kind::Sticky(sticky) if !sticky.reported.swap(true, Relaxed) => {
                let generation = sticky.generation.number;
                (sticky.session).record(generation, verdict, sticky.retirement);
            }
            Kind::Pooled(member) => member.judge(verdict),
            _ => {}
        }
    }

    /// An exit that is used once.
    pub(crate) fn rotating() -> Self {
        Self(Kind::Rotating)
    }

    /// The exit that `session` has now.
    pub(crate) fn sticky(
        mut session: Session,
        retirement: Retirement,
        idle_expiry: Duration,
    ) -> Self {
        let current = session.current(idle_expiry);
        Self(Kind::Sticky(Arc::new(Sticky {
            session,
            generation: current.generation,
            id: current.id,
            state: current.exit,
            retirement,
            reported: AtomicBool::new(false),
        })))
    }

    pub(crate) fn pooled(member: Arc<Member>) -> Self {
        Self(Kind::Pooled(member))
    }

    /// The name of its session, if a pool generated it.
    pub(crate) fn pooled_name(&self) -> Option<&str> {
        match &self.0 {
            Kind::Pooled(member) => Some(&member.name),
            _ => None,
        }
    }

    /// Whether it is a pooled session that has not served a page yet, while others in its pool
    /// have.
    pub(crate) fn is_on_trial(&self) -> bool {
        matches!(&self.0, Kind::Pooled(member) if member.is_on_trial())
    }

    pub(crate) fn state(&self) -> Option<&Arc<ExitState>> {
        match &self.0 {
            Kind::Rotating => None,
            Kind::Sticky(sticky) => Some(&sticky.state),
            Kind::Pooled(member) => Some(&member.exit),
        }
    }

    pub(crate) fn session_generation(&self) -> Option<Generation> {
        match &self.0 {
            Kind::Rotating => None,
            Kind::Sticky(sticky) => Some(sticky.generation),
            Kind::Pooled(member) => Some(Generation {
                number: 0,
                expires: member.expires,
            }),
        }
    }

    pub(crate) fn retire(&self, why: &str) {
        match &self.0 {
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
