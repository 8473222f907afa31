//! Sticky sessions: their ids, generations and strikes.

use std::{fmt, time::Duration};

use siphasher::sip128::SipHasher24;
use smol_str::SmolStr;
use tokio::time::Instant;

use crate::{
    Credentials, Error, Lease, Verdict,
    identity::credentials::Sticky,
    store::{Call, Entry, Fleet, Key, Retention, Script, Table},
    util::Handle,
    util::time::later,
};

/// What the gateway knows a session by: 24 lower-case hex digits.
///
/// It depends on the session's name and generation alone, so it is the same in every process and
/// every release. Retiring a session raises its generation, which makes a new id and a new exit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SessionId([u8; 12]);

impl SessionId {
    /// The id of a session's `generation`, counted from 0.
    ///
    /// It is the first 12 bytes of SipHash-2-4-128 over the name, keyed with `(generation, 0)`.
    pub fn new(name: &str, generation: u64) -> Self {
        let hash = SipHasher24::new_with_keys(generation, 0)
            .hash(name.as_bytes())
            .as_bytes();
        Self(std::array::from_fn(|at| hash[at]))
    }

    /// The id's first 16 digits as a number, for gateways that want a numeric id.
    pub fn to_u64(self) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|at| self.0[at]))
    }
}

/// A precision shortens the id: `{:.8}` gives eight characters.
impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self
            .0
            .iter()
            .fold(0_u128, |number, byte| number << 8 | u128::from(*byte));
        f.pad(&format!("{number:024x}"))
    }
}

impl fmt::Debug for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SessionId({self})")
    }
}

pub(crate) struct Sessions {
    table: Table<Session>,
    pub(crate) fleet: Option<Fleet>,
}

struct Session {
    generation: u64,
    /// When the gateway lets go of the exit: one ttl after the first send.
    expires: Instant,
    /// One ttl after the last send.
    forgotten: Instant,
    blocks: u32,
    failures: u32,
    /// What its requests were last sent with, kept once it has had more than one.
    credentials: Option<Credentials>,
}

impl Session {
    fn new(generation: u64, now: Instant, forgotten: Instant) -> Self {
        Self {
            generation,
            expires: now,
            forgotten,
            blocks: 0,
            failures: 0,
            credentials: None,
        }
    }
}

impl Entry for Session {
    fn retention(&self, now: Instant) -> Retention {
        match self.generation {
            _ if now >= self.forgotten => Retention::Expired,
            0 => Retention::Evictable {
                troubled: self.blocks + self.failures > 0,
                used: self.forgotten,
            },
            // Forgetting this would send the session back to an exit that is blocked.
            _ => Retention::Pinned,
        }
    }
}

static GENERATION: Script = Script::new(&["generation"], include_str!("session.lua"));

fn generation_call(name: &str, at_least: u64, ttl: Duration) -> Call {
    let tag = format!("session:{}", SessionId::new(name, 0));
    GENERATION.call(&tag).arg(at_least).arg(ttl.as_secs_f64())
}

impl Sessions {
    pub(crate) fn new(fleet: Option<Fleet>) -> Self {
        Self {
            table: Table::default(),
            fleet,
        }
    }

    fn with<R>(
        &self,
        name: &str,
        ttl: Duration,
        act: impl FnOnce(&mut Session, Instant) -> R,
    ) -> R {
        let now = Instant::now();
        let fresh = || Session::new(0, now, now);
        self.table.with(Key::new(name), now, fresh, |session| {
            if now >= session.forgotten {
                *session = fresh();
            }
            session.forgotten = session.forgotten.max(later(now, ttl));
            act(session, now)
        })
    }

    /// Brings a session up to date with the fleet, and the fleet with it.
    pub(crate) async fn sync(&self, name: &str, ttl: Duration) -> Result<(), Error> {
        let Some(fleet) = &self.fleet else {
            return Ok(());
        };
        let ours = self.with(name, ttl, |session, _| session.generation);
        let Some(reply) = fleet.run(generation_call(name, ours, ttl)).await else {
            return fleet.allow_fallback();
        };
        self.with(name, ttl, |session, now| {
            let theirs = reply.number(0) as u64;
            if theirs > session.generation {
                *session = Session::new(theirs, now, session.forgotten);
            }
            if theirs == session.generation {
                session.expires = later(now, reply.span(1));
            }
        });
        Ok(())
    }
}

/// The generation that a request was sent under.
pub(crate) struct Stamp {
    sessions: Handle<Sessions>,
    name: SmolStr,
    ttl: Duration,
    pub(crate) generation: u64,
    pub(crate) expires: Instant,
    pub(crate) id: SessionId,
    /// No request has used this exit before.
    first: bool,
    credentials: Option<Credentials>,
}

impl Stamp {
    /// Reads the session's generation, for a request that is about to leave.
    pub(crate) fn now(sessions: &Handle<Sessions>, name: &str, ttl: Duration) -> Self {
        sessions.with(name, ttl, |session, now| {
            let first = now >= session.expires;
            if first {
                session.expires = later(now, ttl);
            }
            Self {
                sessions: sessions.clone(),
                name: name.into(),
                ttl,
                generation: session.generation,
                expires: session.expires,
                id: SessionId::new(name, session.generation),
                first,
                credentials: session.credentials.clone(),
            }
        })
    }

    /// The credentials that were kept, if they are still those of this exit, lease and password.
    pub(crate) fn kept(&mut self, lease: &Lease, password: &str) -> Option<Credentials> {
        self.credentials.take().filter(|kept| {
            let same =
                |old: &Sticky| (old.id, old.expires, &old.lease) == (self.id, self.expires, lease);
            kept.sticky().is_some_and(same) && kept.expose_password() == password
        })
    }

    pub(crate) fn keep(&self, credentials: &Credentials) {
        // In a fleet, each request hears anew when the exit expires, so none would match.
        if !self.first && self.sessions.fleet.is_none() {
            let keep = |session: &mut Session| session.credentials = Some(credentials.clone());
            self.sessions.table.get(Key::new(&self.name), keep);
        }
    }

    pub(crate) fn blocked(&self, limit: u32, why: &Verdict) {
        self.retire_if(why, |session| {
            session.blocks = session.blocks.saturating_add(1);
            session.blocks >= limit
        });
    }

    pub(crate) fn failed(&self, limit: u32, why: &Verdict) {
        self.retire_if(why, |session| {
            session.failures = session.failures.saturating_add(1);
            session.failures >= limit
        });
    }

    /// The exit carried an answer, which ends a run of failures. An `ok` one clears blocks too.
    pub(crate) fn answered(&self, ok: bool) {
        self.retire_if(&"", |session| {
            session.failures = 0;
            session.blocks *= u32::from(!ok);
            false
        });
    }

    pub(crate) fn retire(&self, why: &dyn fmt::Display) {
        self.retire_if(why, |_| true);
    }

    /// Does nothing if the generation is no longer current, so a session is retired once however
    /// many of its requests were blocked together.
    fn retire_if(&self, why: &dyn fmt::Display, decide: impl FnOnce(&mut Session) -> bool) {
        let next = self.generation.wrapping_add(1);
        let retired = self.sessions.with(&self.name, self.ttl, |session, now| {
            let retired = session.generation == self.generation && decide(session);
            if retired {
                *session = Session::new(next, now, session.forgotten);
            }
            retired
        });
        if retired {
            tracing::info!(
                target: "tower_egress",
                event = "session_retired",
                session = %self.id,
                generation = self.generation,
                cause = %why,
                "session retired"
            );
            if let Some(fleet) = &self.sessions.fleet {
                fleet.post(generation_call(&self.name, next, self.ttl), None, |_| {});
            }
        }
    }
}
