//! Probes a gateway that has failed a run of dials, one request at a time.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    gateway::{cause::Cause, recent::Key},
    util::time::later,
};

/// The wait before the first probe. It lets the dials that are under way end.
const FIRST_DELAY: Duration = Duration::from_millis(50);
/// The wait after a failed probe. It doubles with each one that counts as evidence against the
/// gateway.
const MIN_DELAY: Duration = Duration::from_millis(250);
/// The end of an outage is noticed within this long.
const MAX_DELAY: Duration = Duration::from_secs(2);
/// The wait between probes of a refused account grows from [`MAX_DELAY`] to this, since gateways ban
/// clients that keep trying a login.
const MAX_REFUSED_DELAY: Duration = Duration::from_secs(15);
/// A probe that hangs holds up the next for no longer than this.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// The evidence that confirms a refusal: four probes, over about four seconds.
const CONFIRMED: u32 = 4 * WEIGHT;
/// The weight of a failed probe as evidence. A probe to a host that may be barred weighs 1.
const WEIGHT: u32 = 4;

/// What the probes have shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Diagnosis {
    Undecided,
    Down,
    /// It has no connection to spare, although this process has none open.
    Full,
    NoExits,
    Refused,
}

pub(super) struct Prober {
    began: Instant,
    /// Dials from this number on are probes.
    first_probe: u64,
    /// The latest probe, and when it times out.
    under_way: Option<(u64, Instant)>,
    next_probe: Instant,
    delay: Duration,
    evidence: u32,
    diagnosis: Diagnosis,
    /// The target that has failed, as long as there is only one.
    only_target: Option<Key>,
}

impl Prober {
    pub(super) fn new(first_probe: u64, target: Key, now: Instant) -> Self {
        Self {
            began: now,
            first_probe,
            under_way: None,
            next_probe: now + FIRST_DELAY,
            delay: MIN_DELAY,
            evidence: 0,
            diagnosis: Diagnosis::Undecided,
            only_target: Some(target),
        }
    }

    pub(super) fn diagnosis(&self) -> Diagnosis {
        self.diagnosis
    }

    pub(super) fn is_probe(&self, dial: u64) -> bool {
        dial >= self.first_probe
    }

    /// Whether any answer at all to this dial shows that the trouble is over.
    pub(super) fn is_ended_by_any_answer(&self, dial: u64) -> bool {
        self.diagnosis == Diagnosis::Down && self.is_probe(dial)
    }

    /// Whether all of the evidence comes from this target.
    pub(super) fn is_about(&self, target: Key) -> bool {
        self.only_target == Some(target) && self.diagnosis != Diagnosis::Down
    }

    /// Whether a success would show that the gateway was only full.
    pub(super) fn is_explained_by_load(&self) -> bool {
        match self.diagnosis {
            Diagnosis::Full => true,
            // The first probe can come before the gateway has noticed that connections have closed.
            Diagnosis::Undecided => self.evidence <= WEIGHT,
            Diagnosis::Down | Diagnosis::NoExits | Diagnosis::Refused => false,
        }
    }

    pub(super) fn next_probe(&self) -> Instant {
        match self.under_way {
            Some((_, times_out)) => times_out.max(self.next_probe),
            None => self.next_probe,
        }
    }

    /// When requests start to fail instead of waiting.
    pub(super) fn stops_at(&self, wait_for_gateway: Duration) -> Option<Instant> {
        match self.diagnosis {
            Diagnosis::Refused => Some(self.began),
            Diagnosis::Down | Diagnosis::Full => Some(later(self.began, wait_for_gateway)),
            Diagnosis::Undecided | Diagnosis::NoExits => None,
        }
    }

    pub(super) fn begin_probe(&mut self, dial: u64, now: Instant) {
        self.under_way = Some((dial, now + PROBE_TIMEOUT));
    }

    pub(super) fn end_probe(&mut self, dial: u64) {
        self.under_way.take_if(|(latest, _)| *latest == dial);
    }

    /// Counts a probe's failure. It is `telling` if too many connections cannot explain it.
    pub(super) fn on_failed_probe(
        &mut self,
        cause: Cause,
        target: Key,
        telling: bool,
        may_be_barred: bool,
        now: Instant,
    ) {
        self.only_target.take_if(|only| *only != target);
        if self.diagnosis == Diagnosis::Refused && cause.is_refusal() {
            self.delay = (self.delay * 2).min(MAX_REFUSED_DELAY);
            self.next_probe = now + self.delay;
            return;
        }
        if telling && !may_be_barred {
            self.evidence = self.evidence.saturating_add(WEIGHT);
            self.delay = (self.delay * 2).min(MAX_DELAY);
        } else if telling {
            self.evidence = self.evidence.saturating_add(1);
        }
        self.next_probe = now + self.delay;
        if !telling {
            return;
        }
        if cause.is_refusal() && matches!(self.diagnosis, Diagnosis::Down | Diagnosis::Full) {
            // The gateway is reachable again. Evidence from the outage does not count towards
            // confirming a refusal.
            self.diagnosis = Diagnosis::Undecided;
            self.evidence = WEIGHT;
        }
        match cause {
            Cause::Unreachable => self.diagnosis = Diagnosis::Down,
            Cause::Busy => self.diagnosis = Diagnosis::Full,
            _ if self.evidence < CONFIRMED => {}
            Cause::Unavailable => self.diagnosis = Diagnosis::NoExits,
            _ => self.conclude_refused(now),
        }
    }

    pub(super) fn conclude_refused(&mut self, now: Instant) {
        self.diagnosis = Diagnosis::Refused;
        self.evidence = CONFIRMED;
        self.delay = self.delay.max(MAX_DELAY);
        self.next_probe = now + self.delay;
    }
}
