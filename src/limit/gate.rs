//! Enforces when a host's next request may be sent: slots, spacing, pauses and the quota.
//!
//! This is a pure function of events and of time in seconds, and does not decide the pace.
//! `fleet/gate.lua` enforces the same on Redis, and a property test compares the two.

use std::time::Duration;

use super::settings::LimitValues;

/// The gate's record of one request, made when it is admitted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Ticket {
    /// Its place among the host's requests, from 1.
    pub(super) number: u64,
    /// When it was due to be sent, in seconds.
    pub(super) at: f64,
    /// How many others had a slot.
    pub(super) beside: usize,
    /// The allowance that was in force.
    pub(super) allowance: Allowance,
}

impl Ticket {
    /// Takes out of `beside` the requests that have a slot only to wait for their time, as this one
    /// does for `wait`. Their number grows with the pace, so a limit on the rate would otherwise look
    /// like a limit on requests at once.
    pub(super) fn discount_bookings(&mut self, wait: Duration, rate: f64) {
        if rate.is_finite() {
            let waiting = (wait.as_secs_f64() * rate) as usize;
            self.beside = self.beside.saturating_sub(waiting);
        }
    }
}

/// What the pace controller allows a host, within the user's own limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Allowance {
    /// Requests per second.
    pub(super) rate: Option<f64>,
    /// Concurrent requests.
    pub(super) slots: Option<usize>,
}

impl Allowance {
    pub(super) fn is_unlimited(self) -> bool {
        self.rate.is_none() && self.slots.is_none()
    }

    /// The rate in force, given the one that the user has set. It is infinite if there is none.
    pub(super) fn rate_within(self, set_rate: f64) -> f64 {
        self.rate.unwrap_or(f64::INFINITY).min(set_rate)
    }
}

/// Timers fire a little late. A send this soon after its time keeps the schedule, or else each send
/// would add its delay to the interval.
const LATENESS: f64 = 0.005;
/// Allows for rounding between seconds and instants.
const ROUNDING: f64 = 1e-6;

#[derive(Debug, Default)]
pub(super) struct Gate {
    allowance: Allowance,
    /// How many tickets it has issued.
    sent: u64,
    due: Due,
    /// The value of `due` before the latest send, so that the send can be undone.
    due_before: Due,
    /// The interval of the configured rate that `due` was computed with.
    interval: f64,
    paused_until: f64,
    refused_until: f64,
    /// When a request that is refused should retry.
    come_back: f64,
    quota: Option<Quota>,
}

/// When the next request is due, on each of two GCRA schedules.
#[derive(Clone, Copy, Debug, Default)]
struct Due {
    set_rate: f64,
    allowance: f64,
}

/// The quota that the site last reported.
#[derive(Debug)]
struct Quota {
    left: u32,
    resets: f64,
    /// The most that a window has been seen to hold.
    size: u32,
    /// Requests up to this ticket number were in flight when the quota was reported.
    heard_at: u64,
}

/// What the gate needs to know of a result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Report {
    /// The site answered, and perhaps stated its quota.
    Answered(Option<StatedQuota>),
    /// The host is to be paused for `wait` seconds, and its requests refused for `refuse_for`.
    Pause {
        wait: f64,
        refuse_for: f64,
    },
    /// A layer below refused the request.
    Unsent,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct StatedQuota {
    pub(super) left: u32,
    /// Seconds until it resets.
    pub(super) reset: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decision {
    Go,
    WaitUntil(f64),
    WaitForSlot,
    PausedUntil(f64),
    Refuse { come_back: f64 },
}

impl Gate {
    /// The decision that a pause or a refusal imposes on every request, if one is in force.
    pub(super) fn stop(&self, now: f64) -> Option<Decision> {
        if now + ROUNDING < self.refused_until {
            let come_back = self.come_back;
            return Some(Decision::Refuse { come_back });
        }
        (now + ROUNDING < self.paused_until).then_some(Decision::PausedUntil(self.paused_until))
    }

    /// How many requests may be in flight.
    fn slots(&self, limit: &LimitValues) -> usize {
        let allowed = self.allowance.slots.unwrap_or(usize::MAX);
        limit.concurrency.min(allowed)
    }

    /// How many requests the site last said it would take. One can always wait for the reset.
    pub(super) fn quota_left(&self) -> usize {
        let left = |quota: &Quota| quota.left.max(1) as usize;
        self.quota.as_ref().map_or(usize::MAX, left)
    }

    /// Whether a request may be sent, with `open` others in flight.
    pub(super) fn decide(&mut self, limit: &LimitValues, open: usize, now: f64) -> Decision {
        self.adjust(limit, now);
        if let Some(stop) = self.stop(now) {
            return stop;
        }
        if open >= self.slots(limit) {
            return Decision::WaitForSlot;
        }
        let burst = f64::from(limit.burst - 1) * self.interval;
        let mut due = (self.due.set_rate - burst).max(self.due.allowance);
        if let Some(quota) = &self.quota {
            if now < quota.resets && open >= quota.left as usize {
                due = due.max(quota.resets);
            } else if open >= quota.size as usize {
                return Decision::WaitForSlot;
            }
        }
        if due > now + ROUNDING {
            Decision::WaitUntil(due)
        } else {
            Decision::Go
        }
    }

    /// Counts a request that is sent at the time `at`, with `open` others in flight.
    pub(super) fn send(&mut self, open: usize, at: f64) -> Ticket {
        let next = |due: f64, interval: f64| {
            if interval == 0.0 {
                return 0.0;
            }
            let from = if at - due <= LATENESS { due } else { at };
            from + interval
        };
        self.due_before = self.due;
        self.due = Due {
            set_rate: next(self.due.set_rate, self.interval),
            allowance: next(self.due.allowance, interval_of(self.allowance)),
        };
        self.sent += 1;
        Ticket {
            number: self.sent,
            at,
            beside: open,
            allowance: self.allowance,
        }
    }

    /// Applies the pace controller's allowance, and reschedules the next send to match.
    pub(super) fn allow(&mut self, allowance: Allowance, now: f64) {
        let old = interval_of(self.allowance);
        let new = interval_of(allowance);
        self.allowance = allowance;
        let moved = self.due.allowance + new - old;
        self.due.allowance = if new == 0.0 {
            0.0
        } else if new > old {
            moved.max(now + new)
        } else {
            moved
        };
    }

    /// Counts the result of the request with this ticket number. If that starts a pause, and does
    /// not just lengthen one, returns its seconds.
    pub(super) fn settle(
        &mut self,
        limit: &LimitValues,
        number: u64,
        report: Report,
        now: f64,
    ) -> Option<f64> {
        match report {
            Report::Answered(Some(stated)) => {
                self.hear_quota(limit, number, stated, now);
                let wait = if stated.left == 0 { stated.reset } else { 0.0 };
                return self.pause(limit, wait, now);
            }
            Report::Answered(None) => {
                self.quota.take_if(|quota| now >= quota.resets);
                if let Some(quota) = &mut self.quota {
                    quota.left = quota.left.saturating_sub(1);
                }
            }
            Report::Pause { wait, refuse_for } => {
                if refuse_for > 0.0 {
                    self.refuse(refuse_for, wait.max(refuse_for), now);
                }
                return self.pause(limit, wait, now);
            }
            // Only the latest send can be undone.
            Report::Unsent if number == self.sent => {
                self.due = self.due_before;
                self.sent = self.sent.saturating_sub(1);
            }
            Report::Unsent | Report::Nothing => {}
        }
        None
    }

    /// A wait that is longer than `max_pause` refuses requests for that long instead.
    pub(super) fn pause(&mut self, limit: &LimitValues, wait: f64, now: f64) -> Option<f64> {
        let longest = limit.max_pause.as_secs_f64();
        let starts = wait > 0.0 && now >= self.paused_until.max(self.refused_until);
        if wait > longest {
            self.refuse(longest, wait, now);
        } else {
            self.paused_until = self.paused_until.max(now + wait);
        }
        starts.then_some(wait)
    }

    /// Refuses requests for `lasts` seconds, and tells them to retry in `wait`.
    pub(super) fn refuse(&mut self, lasts: f64, wait: f64, now: f64) {
        if now >= self.refused_until {
            // The retry time of an earlier refusal expired with that refusal.
            self.come_back = 0.0;
        }
        self.refused_until = self.refused_until.max(now + lasts);
        self.come_back = self.come_back.max(now + wait);
    }

    /// The time until which this state must be kept, or a request could be sent too early.
    pub(super) fn binds_until(&self) -> f64 {
        let stopped_until = self.paused_until.max(self.refused_until);
        stopped_until.max(self.due.set_rate).max(self.due.allowance)
    }

    pub(super) fn has_quota(&self) -> bool {
        self.quota.is_some()
    }

    fn hear_quota(&mut self, limit: &LimitValues, number: u64, stated: StatedQuota, now: f64) {
        let size_before = self.quota.as_ref().map_or(0, |quota| quota.size);
        let size = size_before.max(stated.left.saturating_add(1));
        match &mut self.quota {
            // Responses arrive out of order, so among overlapping requests the lowest remaining
            // count wins.
            Some(quota) if number <= quota.heard_at && now < quota.resets => {
                quota.left = quota.left.min(stated.left);
                quota.size = size;
            }
            quota => {
                *quota = Some(Quota {
                    left: stated.left,
                    resets: now + stated.reset.min(limit.max_pause.as_secs_f64()),
                    size,
                    heard_at: self.sent,
                });
            }
        }
    }

    /// Applies a change of `limit`.
    fn adjust(&mut self, limit: &LimitValues, now: f64) {
        let debt = self.due.set_rate - now;
        let old = self.interval;
        self.interval = limit.rate.recip();
        if old > 0.0 {
            self.due.set_rate += self.interval - old;
        }
        if debt > 0.0 && self.interval < old {
            // A burst is paid off at the new rate.
            self.due.set_rate = self.due.set_rate.min(now + debt * self.interval / old);
        }
        if !limit.adaptive {
            self.allow(Allowance::default(), now);
        }
        if !limit.follow_quota {
            self.quota = None;
        }
    }
}

/// Seconds between requests, or 0 for no limit.
fn interval_of(allowance: Allowance) -> f64 {
    allowance.rate.map_or(0.0, f64::recip)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Limit, settings::Settings};

    #[test]
    fn the_stricter_of_the_set_rate_and_the_allowance_holds() {
        let limit = Limit::new().rate(1.0).resolve().unwrap();
        let mut gate = Gate::default();
        assert_eq!(gate.decide(&limit, 0, 1.0), Decision::Go);
        gate.send(0, 1.0);
        assert_eq!(gate.decide(&limit, 1, 1.0), Decision::WaitUntil(2.0));

        let allowance = Allowance {
            rate: Some(0.25),
            slots: Some(2),
        };
        gate.allow(allowance, 1.0);
        assert_eq!(gate.decide(&limit, 1, 1.0), Decision::WaitUntil(5.0));
        assert_eq!(gate.decide(&limit, 2, 5.0), Decision::WaitForSlot);
    }

    #[test]
    fn a_refusal_that_has_ended_does_not_lengthen_the_next() {
        let limit = Limit::new().resolve().unwrap();
        let mut gate = Gate::default();
        gate.pause(&limit, 86_400.0, 1.0);
        gate.pause(&limit, 301.0, 4000.0);
        let come_back = 4301.0;
        assert_eq!(gate.stop(4000.0), Some(Decision::Refuse { come_back }));
    }

    #[test]
    fn requests_that_wait_for_their_time_are_not_beside_it() {
        let beside = [5.0, 50.0, 500.0, f64::INFINITY].map(|rate| {
            let mut ticket = Ticket {
                beside: 7,
                ..Ticket::default()
            };
            ticket.discount_bookings(Duration::from_millis(90), rate);
            ticket.beside
        });
        assert_eq!(beside, [7, 3, 0, 7]);
    }
}
