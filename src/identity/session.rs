//! The table of sticky sessions, and their generations.

use std::{fmt, time::Duration};

use smol_str::SmolStr;
use tokio::time::Instant;

use super::strikes::{Retirement, Strikes};
use crate::{
    Error, SessionId, Verdict,
    store::{Call, Entry, Fleet, Key, KeyType, Retention, Script, Table},
    util::{Handle, time::later},
};

static GENERATION: Script = Script::new(
    &[("generation", KeyType::State)],
    include_str!("session.lua"),
);

/// The sessions of one auth layer.
pub(crate) struct Sessions {
    table: Table<State>,
    fleet: Option<Fleet>,
}

impl Sessions {
    pub(crate) fn new(fleet: Option<Fleet>) -> Self {
        Self {
            table: Table::default(),
            fleet,
        }
    }
}

struct State {
    generation: Generation,
    /// One ttl after the last send.
    forget_at: Instant,
    strikes: Strikes,
}

/// One exit of a session. Retiring the session starts the next.
#[derive(Clone, Copy)]
pub(crate) struct Generation {
    pub(crate) number: u64,
    /// When the gateway lets go of the exit: one ttl after the first send.
    pub(crate) expires: Instant,
}

impl State {
    /// A generation under which nothing has been sent yet.
    fn unused(number: u64, now: Instant, forget_at: Instant) -> Self {
        Self {
            generation: Generation {
                number,
                expires: now,
            },
            forget_at,
            strikes: Strikes::default(),
        }
    }
}

impl Entry for State {
    fn retention(&self, now: Instant) -> Retention {
        if now >= self.forget_at {
            return Retention::Expired;
        }
        if self.generation.number > 0 {
            // Forgetting this would send the session back to an exit that is blocked.
            return Retention::Pinned;
        }
        Retention::Evictable {
            troubled: !self.strikes.is_clean(),
            used: self.forget_at,
        }
    }
}

/// A handle to one session.
pub(crate) struct Session {
    sessions: Handle<Sessions>,
    name: SmolStr,
    ttl: Duration,
}

impl Session {
    pub(crate) fn new(sessions: &Handle<Sessions>, name: &str, ttl: Duration) -> Self {
        Self {
            sessions: sessions.clone(),
            name: name.into(),
            ttl,
        }
    }

    /// Whether a fleet shares the session, so that [`sync`](Self::sync) must come before a send.
    pub(crate) fn is_shared(&self) -> bool {
        self.sessions.fleet.is_some()
    }

    /// Brings the session up to date with the fleet, and the fleet with it.
    pub(crate) async fn sync(&self) -> Result<(), Error> {
        let Some(fleet) = &self.sessions.fleet else {
            return Ok(());
        };
        let ours = self.with(|state, _| state.generation.number);
        let Some(reply) = fleet.run(self.raise_to(ours)).await else {
            return fleet.allow_fallback();
        };
        let theirs = reply.number("generation") as u64;
        self.with(|state, now| {
            if theirs > state.generation.number {
                *state = State::unused(theirs, now, state.forget_at);
            }
            if theirs == state.generation.number {
                state.generation.expires = later(now, reply.span("expires_in"));
            }
        });
        Ok(())
    }

    pub(super) fn id(&self, generation: u64) -> SessionId {
        SessionId::new(&self.name, generation)
    }

    /// The generation for a request that is about to be sent.
    pub(super) fn current(&self) -> Generation {
        self.with(|state, now| {
            if now >= state.generation.expires {
                state.generation.expires = later(now, self.ttl);
            }
            state.generation
        })
    }

    pub(super) fn record(&self, generation: u64, verdict: &Verdict, retirement: Retirement) {
        self.retire_if(generation, verdict, |strikes| {
            strikes.record(verdict, retirement)
        });
    }

    pub(super) fn retire(&self, generation: u64, why: &str) {
        self.retire_if(generation, &why, |_| true);
    }

    /// Does nothing if `generation` is no longer the current one.
    fn retire_if(
        &self,
        generation: u64,
        why: &dyn fmt::Display,
        decide: impl FnOnce(&mut Strikes) -> bool,
    ) {
        let next = generation.wrapping_add(1);
        let retired = self.with(|state, now| {
            let retired = state.generation.number == generation && decide(&mut state.strikes);
            if retired {
                *state = State::unused(next, now, state.forget_at);
            }
            retired
        });
        if !retired {
            return;
        }
        tracing::info!(
            target: "tower_egress",
            event = "session_retired",
            session = %self.id(generation),
            generation,
            cause = %why,
            "session retired"
        );
        if let Some(fleet) = &self.sessions.fleet {
            fleet.post(self.raise_to(next), None, drop);
        }
    }

    fn with<R>(&self, act: impl FnOnce(&mut State, Instant) -> R) -> R {
        let now = Instant::now();
        let fresh = || State::unused(0, now, now);
        let key = Key::new(&self.name);
        self.sessions.table.with(key, now, fresh, |state| {
            if now >= state.forget_at {
                *state = fresh();
            }
            state.forget_at = state.forget_at.max(later(now, self.ttl));
            act(state, now)
        })
    }

    /// The call that raises the fleet's generation to at least this one.
    fn raise_to(&self, generation: u64) -> Call {
        let tag = format!("session:{}", self.id(0));
        GENERATION
            .call(&tag)
            .arg("at_least", generation)
            .arg("ttl", self.ttl.as_secs_f64())
    }
}
