//! Decides whether a long wait is the host's, or only that of one exit.
//!
//! Other customers use an exit's address too. So if its first request is told to wait for long, our
//! own traffic on it cannot be the cause, and one probe from another exit settles the matter.

use super::observation::Observation;

/// A wait of more seconds than this is worth a probe.
const LONG: f64 = 60.0;

/// The seconds for which the host is paused before the probe.
pub(super) const PAUSE_BEFORE_PROBE: f64 = 1.0;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct LongWait {
    state: State,
    /// An earlier probe has passed. The next may then have such an exit too, so two are allowed.
    was_an_exits: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
enum State {
    #[default]
    None,
    /// Requests that are sent after `since` are probes.
    Probing { since: f64, is_last: bool },
    /// The wait is the host's, until a request that was sent after `since` is answered.
    Confirmed { since: f64 },
}

impl LongWait {
    /// Whether requests must go one at a time.
    pub(super) fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing { .. })
    }

    pub(super) fn answer(&mut self, seen: &Observation) {
        if let State::Probing { since, .. } | State::Confirmed { since } = self.state
            && seen.ticket.at > since
        {
            self.was_an_exits |= self.is_probing();
            self.state = State::None;
        }
    }

    /// Counts a request to wait for `wait` seconds. Returns whether it may be only its exit's.
    pub(super) fn doubts(&mut self, seen: &Observation, wait: f64) -> bool {
        if wait <= LONG {
            return false;
        }
        let since = seen.now;
        self.state = match self.state {
            _ if !seen.is_new_exit => State::Confirmed { since },
            State::None => State::Probing {
                since,
                is_last: !self.was_an_exits,
            },
            State::Probing { since, .. } if seen.ticket.at <= since => self.state,
            State::Probing { is_last: false, .. } => State::Probing {
                since,
                is_last: true,
            },
            State::Probing { .. } | State::Confirmed { .. } => State::Confirmed { since },
        };
        self.is_probing()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::pace::observation::Outcome;

    /// For each request, one after another, whether its wait is doubted. 0 is an answer.
    fn doubted<const N: usize>(waits: [f64; N]) -> [bool; N] {
        let mut long_wait = LongWait::default();
        let mut now = 0.0;
        waits.map(|wait| {
            now += 1.0;
            let mut seen = Observation::example(1, now, Outcome::Answered);
            seen.is_new_exit = true;
            if wait == 0.0 {
                long_wait.answer(&seen);
            }
            long_wait.doubts(&seen, wait)
        })
    }

    #[test]
    fn a_wait_is_the_hosts_once_the_probe_is_given_it_too() {
        assert_eq!(
            doubted([60.0, 61.0, 61.0, 61.0]),
            [false, true, false, false]
        );
    }

    #[test]
    fn a_host_that_is_known_to_limit_addresses_gets_two_probes() {
        let doubted = doubted([99.0, 0.0, 99.0, 99.0, 99.0]);
        assert_eq!(doubted, [true, false, true, true, false]);
    }
}
