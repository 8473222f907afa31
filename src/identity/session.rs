//! The table of sticky sessions, their generations, and the failures that retire them.

use std::{fmt, sync::Arc, time::Duration};

use smol_str::{SmolStr, format_smolstr};
use tokio::time::Instant;

use super::exit_state::ExitState;
use crate::{
    Class, Error, Party, Scope, SessionId, Verdict,
    store::{Call, Entry, Fleet, KeyType, Retention, Script, Table},
    util::time::later,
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

    /// Whether a fleet shares them, so that [`Session::sync`] must come before a send.
    pub(crate) fn are_shared(&self) -> bool {
        self.fleet.is_some()
    }
}

struct State {
    generation: Generation,
    /// One ttl after the last send.
    forget_at: Instant,
    strikes: Strikes,
    /// The first place that the name was used in.
    place: SmolStr,
    /// `None` until something is sent under the generation.
    exit: Option<(SessionId, Arc<ExitState>)>,
}

/// What a request that is about to be sent is sent under.
pub(super) struct Current {
    pub(super) generation: Generation,
    pub(super) id: SessionId,
    pub(super) exit: Arc<ExitState>,
}

/// Why a session has no exit to use as it is.
enum Obstacle {
    /// Another place owns its name.
    OtherPlace,
    Ending {
        generation: u64,
        why: &'static str,
    },
}

/// One exit of a session. Retiring the session starts the next.
#[derive(Clone, Copy)]
pub(crate) struct Generation {
    pub(crate) number: u64,
    /// When the exit expires: one ttl after the first send.
    pub(crate) expires: Instant,
}

impl State {
    fn new(place: SmolStr, now: Instant) -> Self {
        Self {
            generation: Generation {
                number: 0,
                expires: now,
            },
            forget_at: now,
            strikes: Strikes::default(),
            place,
            exit: None,
        }
    }

    /// Starts a generation under which nothing has been sent yet.
    fn advance_to(&mut self, number: u64, now: Instant) {
        self.generation = Generation {
            number,
            expires: now,
        };
        self.strikes = Strikes::default();
        if let Some((_, exit)) = self.exit.take() {
            exit.end();
        }
    }

    /// The generation and its exit, which is a new one if the last has expired.
    fn current(
        &mut self,
        session: &Session,
        idle_expiry: Duration,
        now: Instant,
    ) -> Result<Current, Obstacle> {
        if self.place != session.place && !session.has_moved {
            return Err(Obstacle::OtherPlace);
        }
        let generation = self.generation.number;
        if let Some((_, exit)) = &self.exit {
            let expires = (exit.has_jar() && exit.closes_by(now)).then_some("its ttl is expiring");
            if let Some(why) = exit.swap(idle_expiry, now).or(expires) {
                return Err(Obstacle::Ending { generation, why });
            }
        }
        if now >= self.generation.expires {
            self.generation.expires = later(now, session.ttl);
            self.exit = None;
        }
        let expires = self.generation.expires;
        let start = || {
            (
                session.id(generation),
                ExitState::until(expires, session.ttl),
            )
        };
        let (id, exit) = self.exit.get_or_insert_with(start).clone();
        Ok(Current {
            generation: self.generation,
            id,
            exit,
        })
    }

    /// Notes a use of the session. One that has been forgotten starts again.
    fn renew(&mut self, session: &Session, now: Instant) {
        if now >= self.forget_at {
            *self = Self::new(session.place.clone(), now);
        }
        self.forget_at = self.forget_at.max(later(now, session.ttl));
    }

    fn has_jar(&self) -> bool {
        self.exit.as_ref().is_some_and(|(_, exit)| exit.has_jar())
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
            troubled: !self.strikes.is_clean() || self.has_jar(),
            used: self.forget_at,
        }
    }
}

/// A handle to one session.
pub(crate) struct Session {
    sessions: Arc<Sessions>,
    name: SmolStr,
    place: SmolStr,
    ttl: Duration,
    /// Another place owns the lease's name, so `name` includes the place.
    has_moved: bool,
}

impl Session {
    /// A handle to the session of a name in a place.
    ///
    /// Gateways identify a session by its id alone, so each place needs its own. The handle moves to
    /// that one if it finds that another place owns the name.
    pub(crate) fn new(sessions: &Arc<Sessions>, name: &str, place: SmolStr, ttl: Duration) -> Self {
        Self {
            sessions: sessions.clone(),
            name: name.into(),
            place,
            ttl,
            has_moved: false,
        }
    }

    fn move_elsewhere(&mut self) {
        self.name = format_smolstr!("{}\0{}", self.name, self.place);
        self.has_moved = true;
    }

    /// Brings the session up to date with the fleet, and the fleet with it.
    pub(crate) async fn sync(mut self) -> Result<(), Error> {
        let is_ours = self.with(|state, _| state.place == self.place);
        if !is_ours || !self.sync_name().await? {
            self.move_elsewhere();
            self.sync_name().await?;
        }
        Ok(())
    }

    /// Returns false if the fleet has assigned the name to another place.
    async fn sync_name(&self) -> Result<bool, Error> {
        let Some(fleet) = &self.sessions.fleet else {
            return Ok(true);
        };
        let ours = self.with(|state, _| state.generation.number);
        let Some(reply) = fleet.run(self.raise_to(ours)).await else {
            return fleet.allow_fallback().map(|()| true);
        };
        let theirs = reply.number("generation") as u64;
        let place = reply.text("place");
        self.with(|state, now| {
            if theirs > state.generation.number || state.place != place {
                state.advance_to(theirs, now);
                state.place = place.into();
            }
            if theirs == state.generation.number {
                state.generation.expires = later(now, reply.span("expires_in"));
            }
        });
        Ok(self.place == place)
    }

    pub(super) fn id(&self, generation: u64) -> SessionId {
        SessionId::new(&self.name, generation)
    }

    /// The generation and the exit for a request that is about to be sent.
    ///
    /// A session whose exit has been swapped is retired first. So is one with cookies whose ttl is
    /// about to expire: under the same id, nobody could tell which exit a request gets.
    pub(super) fn current(&mut self, idle_expiry: Duration) -> Current {
        loop {
            match self.with(|state, now| state.current(self, idle_expiry, now)) {
                Ok(current) => return current,
                Err(Obstacle::OtherPlace) => self.move_elsewhere(),
                Err(Obstacle::Ending { generation, why }) => self.retire(generation, why),
            }
        }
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
                state.advance_to(next, now);
            }
            retired
        });
        if !retired {
            return;
        }
        self.id(generation).announce_retirement(generation, why);
        if let Some(fleet) = &self.sessions.fleet {
            fleet.post(self.raise_to(next), None, drop);
        }
    }

    fn with<R>(&self, act: impl FnOnce(&mut State, Instant) -> R) -> R {
        let now = Instant::now();
        let fresh = || State::new(self.place.clone(), now);
        self.sessions.table.with(&self.name, now, fresh, |state| {
            state.renew(self, now);
            act(state, now)
        })
    }

    /// The call that raises the fleet's generation to at least this one.
    fn raise_to(&self, generation: u64) -> Call {
        let tag = format!("session:{}", self.id(0));
        GENERATION
            .call(&tag)
            .arg("at_least", generation)
            .arg("place", &self.place)
            .arg("ttl", self.ttl.as_secs_f64())
    }
}

/// How many failures retire a session.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retirement {
    /// Blocks with no Ok between them.
    pub(crate) blocks: u32,
    /// Transport failures in a row.
    pub(crate) failures: u32,
}

impl Default for Retirement {
    /// A blocked exit stays blocked, but any exit drops a connection now and then.
    fn default() -> Self {
        Self {
            blocks: 1,
            failures: 3,
        }
    }
}

/// The failures of one exit.
#[derive(Default)]
pub(super) struct Strikes {
    blocks: u32,
    failures: u32,
}

impl Strikes {
    /// Counts a verdict. Returns whether the exit is to be retired.
    pub(super) fn record(&mut self, verdict: &Verdict, retirement: Retirement) -> bool {
        match (verdict.scope, verdict.class) {
            (Scope::Exit, Class::Identity) => {
                self.blocks = self.blocks.saturating_add(1);
                self.blocks >= retirement.blocks
            }
            (Scope::Exit | Scope::Connection, _) => {
                self.failures = self.failures.saturating_add(1);
                self.failures >= retirement.failures
            }
            (_, Class::Ok) => {
                *self = Self::default();
                false
            }
            _ => {
                // The exit delivered a response, which ends a run of failures.
                if verdict.party == Party::Site && verdict.status.is_some() {
                    self.failures = 0;
                }
                false
            }
        }
    }

    pub(super) fn is_clean(&self) -> bool {
        self.blocks == 0 && self.failures == 0
    }
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::{Retirement, Strikes};
    use crate::{Scope, Verdict};

    fn answer(status: u16) -> Verdict {
        Verdict::of_head(status.try_into().unwrap(), &HeaderMap::new())
    }

    /// The position of the verdict that retires the exit.
    fn retired_by(verdicts: &[Verdict]) -> Option<usize> {
        let retirement = Retirement {
            blocks: 2,
            failures: 2,
        };
        let mut strikes = Strikes::default();
        verdicts
            .iter()
            .position(|verdict| strikes.record(verdict, retirement))
    }

    #[test]
    fn only_a_page_clears_blocks() {
        assert_eq!(retired_by(&[403, 404, 403].map(answer)), Some(2));
        assert_eq!(retired_by(&[403, 200, 403].map(answer)), None);
    }

    #[test]
    fn any_answer_ends_a_run_of_failures() {
        let reset = || Verdict::transport("reset");
        assert_eq!(retired_by(&[reset(), reset()]), Some(1));
        assert_eq!(retired_by(&[reset(), answer(503), reset()]), None);
    }

    #[test]
    fn a_block_that_is_put_down_to_the_pace_is_no_strike() {
        let paced = || answer(403).with_scope(Scope::Pace);
        assert_eq!(retired_by(&[paced(), paced(), paced()]), None);
    }
}
