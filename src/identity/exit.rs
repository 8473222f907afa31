//! The exit that an attempt is sent from.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::time::Instant;

use super::{
    session::{Generation, Session},
    strikes::Retirement,
};
use crate::{SessionId, Verdict};

/// The exit that `GatewayAuthLayer` chose for one attempt.
///
/// Get it from [`Attempt::exit`](crate::Attempt::exit). A sticky one is in the response's
/// extensions too.
#[derive(Clone)]
pub struct Exit(Option<Arc<Sticky>>);

struct Sticky {
    session: Session,
    generation: Generation,
    id: SessionId,
    retirement: Retirement,
    reported: AtomicBool,
}

impl Exit {
    /// The id of the session's generation, if the lease is sticky.
    pub fn session(&self) -> Option<SessionId> {
        Some(self.0.as_ref()?.id)
    }

    /// How many times the session had been retired, if the lease is sticky.
    pub fn generation(&self) -> Option<u64> {
        Some(self.session_generation()?.number)
    }

    /// When the gateway lets go of the exit, if the lease is sticky.
    pub fn expires(&self) -> Option<Instant> {
        Some(self.session_generation()?.expires)
    }

    /// Holds a verdict for or against the exit, and retires its session if it has failed too often.
    ///
    /// Only the first report on an attempt counts. A session is retired once, however many of its
    /// requests were blocked together.
    pub fn report(&self, verdict: &Verdict) {
        if let Some(sticky) = &self.0
            && !sticky.reported.swap(true, Relaxed)
        {
            let generation = sticky.generation.number;
            sticky
                .session
                .record(generation, verdict, sticky.retirement);
        }
    }

    /// An exit that is used once.
    pub(crate) fn rotating() -> Self {
        Self(None)
    }

    /// The exit that `session` has now.
    pub(crate) fn sticky(session: Session, retirement: Retirement) -> Self {
        let generation = session.current();
        Self(Some(Arc::new(Sticky {
            id: session.id(generation.number),
            session,
            generation,
            retirement,
            reported: AtomicBool::new(false),
        })))
    }

    pub(crate) fn session_generation(&self) -> Option<Generation> {
        Some(self.0.as_ref()?.generation)
    }

    pub(crate) fn retire(&self, why: &str) {
        if let Some(sticky) = &self.0 {
            sticky.session.retire(sticky.generation.number, why);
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
