//! When a host's next request may leave: the rate, the pace, pauses and stated quotas.
//!
//! This is a pure function of events and of time in seconds. `gate.lua` is its twin for a fleet.

use super::{
    pace::{Pace, Ticket},
    settings::LimitValues,
};

/// Timers fire a little late. A send this soon after its time keeps the schedule, or every one
/// would add its delay to the interval.
const LATENESS: f64 = 0.005;
/// How long a host that has answered nothing but Rate is refused.
const HOPELESS_FOR: f64 = 30.0;

#[derive(Debug, Default)]
pub(super) struct Gate {
    pub(super) pace: Pace,
    /// When the next request is due under the set rate, and under the adaptive pace.
    due: (f64, f64),
    /// The same before the latest send, which can be taken back.
    due_before: (f64, f64),
    pub(super) paused_until: f64,
    refused_until: f64,
    come_back: f64,
    only_rate_since: Option<f64>,
    quota: Option<Quota>,
}

/// What the site last said of its quota.
#[derive(Debug)]
struct Quota {
    left: u32,
    resets: f64,
    /// The most that a window has been seen to hold.
    size: u32,
    /// Sends up to this number were under way when it said so.
    heard_at: u64,
}

/// What came of a request.
#[derive(Clone, Copy, Debug)]
pub(super) enum Outcome {
    /// The site answered, perhaps with how many requests remain, and for how many seconds.
    Answered {
        quota: Option<(u32, f64)>,
    },
    /// The site asked to slow down, and perhaps to wait.
    Rate {
        wait: f64,
    },
    /// A layer below refused it.
    Unsent,
    Unknown,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Go,
    WaitUntil(f64),
    WaitForSlot,
    Refuse { come_back: f64 },
}

/// What an outcome changed.
#[derive(Debug, Default)]
pub(super) struct Change {
    /// A pause of so many seconds began.
    pub(super) pause: Option<f64>,
    pub(super) slowed: bool,
}

impl Gate {
    pub(super) fn refusal(&self, now: f64) -> Option<f64> {
        (now < self.refused_until).then_some(self.come_back)
    }

    /// `open` requests are under way. In a fleet, Redis keeps the schedule, so it is not `paced`.
    pub(super) fn decide(
        &self,
        limit: &LimitValues,
        open: usize,
        paced: bool,
        now: f64,
    ) -> Decision {
        if let Some(come_back) = self.refusal(now) {
            return Decision::Refuse { come_back };
        }
        if open >= limit.concurrency {
            return Decision::WaitForSlot;
        }
        let mut due = self.paused_until;
        if paced {
            due = due
                .max(self.due.0 - f64::from(limit.burst - 1) / limit.rate)
                .max(self.due.1);
            match &self.quota {
                Some(quota) if now < quota.resets && open >= quota.left as usize => {
                    due = due.max(quota.resets);
                }
                Some(quota) if open >= quota.size as usize => return Decision::WaitForSlot,
                _ => {}
            }
        }
        // The margin is for rounding between seconds and instants.
        if due > now + 1e-6 {
            Decision::WaitUntil(due)
        } else {
            Decision::Go
        }
    }

    pub(super) fn send(&mut self, limit: &LimitValues, now: f64) -> Ticket {
        let next = |due: f64, rate: f64| match rate.is_finite() {
            true if now - due <= LATENESS => due + 1.0 / rate,
            true => now + 1.0 / rate,
            false => 0.0,
        };
        self.due_before = self.due;
        self.due = (
            next(self.due.0, limit.rate),
            next(self.due.1, self.pace.pace.unwrap_or(f64::INFINITY)),
        );
        self.pace.send(now)
    }

    /// A request left under the fleet's schedule, which leaves this one no debt to run up.
    pub(super) fn send_unpaced(&mut self, limit: &LimitValues, now: f64) -> Ticket {
        self.due = (f64::MIN, f64::MIN);
        self.send(limit, now)
    }

    pub(super) fn settle(
        &mut self,
        limit: &LimitValues,
        ticket: Ticket,
        outcome: Outcome,
        now: f64,
    ) -> Change {
        match outcome {
            Outcome::Answered { quota } => {
                self.only_rate_since = None;
                let before = self.pace.pace;
                self.pace.accept(ticket, now);
                self.repace(before);
                Change {
                    pause: self.hear(limit, ticket, quota, now),
                    slowed: false,
                }
            }
            Outcome::Rate { wait } => {
                let longest = limit.max_pause.as_secs_f64();
                let slowed = limit.adaptive && self.pace.refuse(ticket, wait.min(longest), now);
                if let Some(pace) = self.pace.pace.filter(|_| slowed) {
                    self.due.1 = now + 1.0 / pace;
                }
                if now - *self.only_rate_since.get_or_insert(now) >= 2.0 * longest {
                    self.refuse(now + HOPELESS_FOR, now + wait.max(HOPELESS_FOR));
                }
                let wait = if wait == 0.0 && !limit.adaptive {
                    longest.min(1.0)
                } else {
                    wait
                };
                Change {
                    pause: self.pause(limit, wait, now),
                    slowed,
                }
            }
            Outcome::Unsent if ticket.number == self.pace.sent => {
                self.due = self.due_before;
                self.pace.unsend();
                Change::default()
            }
            Outcome::Unsent | Outcome::Unknown => Change::default(),
        }
    }

    /// Moves the next send by as much as the pace's interval has changed.
    fn repace(&mut self, before: Option<f64>) {
        if let Some(before) = before {
            self.due.1 += self.pace.pace.map_or(0.0, f64::recip) - before.recip();
        }
    }

    /// Gives the wait back if it starts a pause, and does not just lengthen one.
    pub(super) fn pause(&mut self, limit: &LimitValues, wait: f64, now: f64) -> Option<f64> {
        let longest = limit.max_pause.as_secs_f64();
        let starts = wait > 0.0 && now >= self.paused_until.max(self.refused_until);
        if wait > longest {
            self.refuse(now + longest, now + wait);
        } else if now + wait > self.paused_until {
            self.pace.paused(now + wait - self.paused_until.max(now));
            self.paused_until = now + wait;
        }
        starts.then_some(wait)
    }

    pub(super) fn refuse(&mut self, until: f64, come_back: f64) {
        self.refused_until = self.refused_until.max(until);
        self.come_back = self.come_back.max(come_back);
    }

    fn hear(
        &mut self,
        limit: &LimitValues,
        ticket: Ticket,
        stated: Option<(u32, f64)>,
        now: f64,
    ) -> Option<f64> {
        let Some((left, reset)) = stated else {
            self.quota.take_if(|quota| now >= quota.resets);
            self.quota
                .iter_mut()
                .for_each(|quota| quota.left = quota.left.saturating_sub(1));
            return None;
        };
        let resets = now + reset.min(limit.max_pause.as_secs_f64());
        let size = self
            .quota
            .as_ref()
            .map_or(0, |quota| quota.size)
            .max(left.saturating_add(1));
        match &mut self.quota {
            // Answers overtake each other, so of those under way together the lowest count holds.
            Some(quota) if ticket.number <= quota.heard_at && now < quota.resets => {
                (quota.left, quota.size) = (quota.left.min(left), size);
            }
            quota => {
                *quota = Some(Quota {
                    left,
                    resets,
                    size,
                    heard_at: self.pace.sent,
                })
            }
        }
        self.pause(limit, if left == 0 { reset } else { 0.0 }, now)
    }

    /// Until when forgetting this state would let a request leave too early.
    pub(super) fn binds_until(&self) -> f64 {
        let quota = self
            .quota
            .as_ref()
            .filter(|quota| quota.left == 0)
            .map_or(0.0, |q| q.resets);
        self.paused_until
            .max(self.refused_until)
            .max(self.due.0)
            .max(self.due.1)
            .max(quota)
    }

    pub(super) fn has_learned(&self) -> bool {
        self.pace.pace.is_some() || self.quota.is_some()
    }

    /// Drops what `limit` no longer asks for.
    pub(super) fn adjust(&mut self, old: &LimitValues, limit: &LimitValues, now: f64) {
        let debt = self.due.0 - now;
        self.due.0 += limit.rate.recip() - old.rate.recip();
        if debt > 0.0 && limit.rate > old.rate {
            // A burst is paid off at the new rate.
            self.due.0 = self.due.0.min(now + debt * old.rate / limit.rate);
        }
        if !limit.adaptive {
            (self.pace.pace, self.due.1) = (None, 0.0);
        }
        self.quota.take_if(|_| !limit.follow_quota);
    }
}
