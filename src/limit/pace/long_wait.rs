//! Decides whether a long wait is the host's, or only that of one exit.
//!
//! Other customers use an exit's address too. So if its first request is told to wait for long, our
//! own traffic on it cannot be the cause, and one probe from another exit settles the matter.

use super::observation::Observation;

/// A wait of more seconds than this is worth a probe.
const LONG: f64 = 60.0;

/// The seconds for which the host is paused before the probe.
pub(super) const PAUSE_BEFORE_PROBE: f64 = 1.0;

/// Where one exit in 100 is told to wait, this many more probes all are about once in 10^10 waits.
const MOST_SPARE_PROBES: u32 = 4;

#[derive(Debug, Default)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "redis", serde(default))]
pub(super) struct LongWait {
    state: State,
    /// How many waits have proved to be an exit's. A probe may have such an exit too, so each time that
    /// this doubles, one more is allowed.
    exits_waits: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
enum State {
    #[default]
    None,
    /// Requests that are sent after `since` are probes. `failed` earlier ones were told to wait.
    Probing { since: f64, failed: u32 },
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
            self.exits_waits = (self.exits_waits).saturating_add(self.is_probing().into());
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
            State::None => State::Probing { since, failed: 0 },
            State::Probing { since, .. } if seen.ticket.at <= since => self.state,
            State::Probing { failed, .. } if failed < self.spare_probes() => State::Probing {
                since,
                failed: failed + 1,
            },
            State::Probing { .. } | State::Confirmed { .. } => State::Confirmed { since },
        };
        self.is_probing()
    }

    fn spare_probes(&self) -> u32 {
        let doublings = self.exits_waits.checked_ilog2().map_or(0, |it| it + 1);
        doublings.min(MOST_SPARE_PROBES)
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

    #[test]
    fn more_probes_are_allowed_as_more_waits_prove_to_be_exits() {
        let probes = |proved: usize| {
            let waits: [f64; 99] = std::array::from_fn(|index| match index < 2 * proved {
                true => [99.0, 0.0][index % 2],
                false => 99.0,
            });
            doubted(waits).iter().filter(|it| **it).count() - proved
        };
        assert_eq!([0, 1, 2, 4, 8, 40].map(probes), [1, 2, 3, 4, 5, 5]);
    }
}
