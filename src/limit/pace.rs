//! Finds the pace that a site tolerates but does not state.
//!
//! Between two bursts of refusals, the requests that were accepted, divided by the time, are the
//! site's tolerance. So a step measures that and sits just under it, where halving and climbing
//! back would waste both requests and time. The pace then grows, slowly near the measure and
//! quickly past it.
//!
//! This is a pure function of events and of time in seconds. `pace.lua` is its twin for a fleet.

/// The pace after a step, as a share of the measured tolerance.
const MARGIN: f64 = 0.95;
/// The lowest tolerance that is believed, in requests a second.
const SLOWEST: f64 = 0.1;
/// Past this, pacing does nothing, so the host is unpaced again.
const FASTEST: f64 = 1e5;
/// A refusal after this many quiet seconds is always a step.
const QUIET: f64 = 15.0;
/// More strikes than this are a step.
const STRIKES: f64 = 4.0;

/// A send's number and time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ticket {
    pub(super) number: u64,
    pub(super) at: f64,
}

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// Requests a second. `None` until the first refusal.
    pub(super) pace: Option<f64>,
    pub(super) sent: u64,
    /// The tolerance that the last step measured.
    base: f64,
    /// The measure runs from the send that caused the last step, or from the first send.
    since: Ticket,
    refusals: f64,
    paused: f64,
    /// Sends up to this number were under way at the last step, and say nothing of the new pace.
    stepped_at: u64,
    /// The last step had little to go by, so the pace grows fast.
    unsure: bool,
    accepted: f64,
    resumes: f64,
    pause: f64,
    strikes: f64,
    last_refusal: f64,
    /// The one step that a lone refusal with a wait may cause has been taken.
    lone_step_taken: bool,
    /// The share of requests that are refused even under the measured tolerance.
    noise: f64,
    /// Sends a second, lately.
    recent: f64,
    last_send: f64,
}

impl Pace {
    pub(super) fn send(&mut self, now: f64) -> Ticket {
        if self.sent == 0 {
            self.since.at = now;
        }
        if self.pace.is_some() {
            self.recent = self.recent * (self.last_send - now).min(0.0).exp() + 1.0;
            self.last_send = now;
        }
        self.sent += 1;
        Ticket {
            number: self.sent,
            at: now,
        }
    }

    /// Takes back the latest send, which never left.
    pub(super) fn unsend(&mut self) {
        self.sent = self.sent.saturating_sub(1);
        self.recent = (self.recent - 1.0).max(0.0);
    }

    /// The host was paused for `seconds` more.
    pub(super) fn paused(&mut self, seconds: f64) {
        self.paused += seconds;
    }

    /// The site gave any answer but a refusal.
    pub(super) fn accept(&mut self, ticket: Ticket, now: f64) {
        let Some(pace) = self.pace.filter(|_| ticket.number > self.stepped_at) else {
            return;
        };
        self.strikes = (self.strikes - 0.05 - 3.0 * self.noise).max(0.0);
        self.listen(pace, 0.0);
        self.accepted += 1.0;
        let next = if self.unsure {
            pace + pace.min(0.5)
        } else {
            let x = (self.accepted / 5.0).min((now - self.resumes).max(0.0) / self.pause.max(1.0));
            self.base * (MARGIN + 0.005 * x + (x / 50.0).powi(3))
        };
        self.pace = Some(next);
        if next > FASTEST {
            let since = Ticket {
                number: self.sent,
                at: now,
            };
            *self = Self {
                sent: self.sent,
                since,
                ..Self::default()
            };
        }
    }

    /// The site refused, and asked for a `wait`, or for none with 0. Says whether that was a step.
    pub(super) fn refuse(&mut self, ticket: Ticket, wait: f64, now: f64) -> bool {
        self.refusals += 1.0;
        let quiet = now - std::mem::replace(&mut self.last_refusal, now) > QUIET;
        if let Some(pace) = self.pace {
            if ticket.number <= self.stepped_at {
                return false;
            }
            self.listen(pace, 1.0);
            self.strikes = (self.strikes + wait.max(1.0)).min(STRIKES + 1.0);
            let sure = quiet || self.strikes > STRIKES;
            if !sure && (wait == 0.0 || self.lone_step_taken) {
                return false;
            }
            self.lone_step_taken = !sure;
        }
        self.step(ticket, wait, now);
        true
    }

    /// Learns from an answer at a pace that should be safe: a refusal there is not the pace's fault.
    fn listen(&mut self, pace: f64, refused: f64) {
        if !self.unsure && pace < self.base {
            self.noise = (self.noise + (refused - self.noise) / 100.0).min(0.1);
        }
    }

    fn step(&mut self, ticket: Ticket, wait: f64, now: f64) {
        let sends = ticket.number.saturating_sub(self.since.number) as f64;
        let accepted = (sends - self.refusals).max(0.0);
        let time = ticket.at - self.since.at;
        let base = match self.pace {
            None => (accepted + 1.0) / (time + wait).max(1.0),
            Some(pace) => {
                let running = (time - 0.75 * self.paused).max(0.0);
                let measured = (accepted + 1.0) / (running + 1.0 / pace) / (1.0 - self.noise);
                // A client that was idle for part of the time measures too little.
                let floor = if accepted > 0.0 {
                    pace.min(self.recent.max(1.0)) / 2.0
                } else {
                    0.0
                };
                measured.max(floor)
            }
        };
        self.unsure = self.pace.is_none() || accepted == 0.0;
        self.base = base.max(SLOWEST);
        self.pace = Some(MARGIN * self.base);
        (self.since, self.stepped_at) = (ticket, self.sent);
        (self.refusals, self.paused, self.accepted) = (0.0, 0.0, 0.0);
        (self.resumes, self.pause) = (now + wait, wait);
    }
}
