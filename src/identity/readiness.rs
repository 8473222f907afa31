//! Whether one exit has been set up for one host.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct Readiness {
    state: Mutex<State>,
    /// It is held while the step runs.
    pub(crate) turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// How many times the step has succeeded. The number names the latest login.
    logins: u64,
    /// When that was, unless it has ended since.
    ready_at: Option<Instant>,
    has_served: bool,
}

impl Readiness {
    /// Whether it is set up, and was so after `since`.
    pub(crate) fn is_ready(&self, since: Option<Instant>) -> bool {
        let ready_at = self.state.lock().ready_at;
        ready_at.is_some() && ready_at > since
    }

    /// Whether its login is younger than `age`, and has served a page.
    pub(crate) fn has_served_within(&self, age: Duration) -> bool {
        let state = self.state.lock();
        state.has_served && state.ready_at.is_some_and(|at| at.elapsed() < age)
    }

    pub(crate) fn mark_ready(&self) {
        let mut state = self.state.lock();
        state.logins += 1;
        state.ready_at = Some(Instant::now());
        state.has_served = false;
    }

    pub(crate) fn login(&self) -> u64 {
        self.state.lock().logins
    }

    /// Returns whether this is the first page under the latest login.
    pub(crate) fn mark_served(&self, login: u64) -> bool {
        let mut state = self.state.lock();
        state.logins == login && !std::mem::replace(&mut state.has_served, true)
    }

    /// Ends a login, unless it has ended already. Returns whether it had served a page.
    pub(crate) fn end(&self, login: u64) -> Option<bool> {
        let mut state = self.state.lock();
        let is_latest = state.logins == login;
        state.ready_at.take_if(|_| is_latest)?;
        Some(state.has_served)
    }
}
