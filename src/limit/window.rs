//! How many of a host's requests are passed on before they have a slot.
//!
//! By Little's law, the slots stay busy if as many requests are dialling as take a slot in the time
//! of one dial. That is a pure function of the times that are measured here, in seconds.
//!
//! A request is *early* if it dials before it has a slot, and *ahead* if as many as there are slots
//! were released before it. The tunnel of one that is ahead is a *spare*.

use crate::attempt::gate::MAX_IDLE;

/// Dial times vary widely, so this many times the mean number are released...
const MARGIN: f64 = 1.3;
/// ...and this many more.
const EXTRA: f64 = 2.0;
/// No request is released early if its tunnel is expected to wait this long. It would be closed
/// unused too often.
const LONGEST_WAIT: f64 = MAX_IDLE.as_secs_f64() / 2.0;
/// The usual set-up time of a residential exit.
const USUAL_SETUP: f64 = 1.0;
/// A pool dials for few of its requests, and its sessions tend to end together. So its mean set-up time is
/// taken to be at least this.
const LEAST_POOLED_SETUP: f64 = 0.1;
/// About how many samples a mean remembers. Slow dials are rare, so it takes many.
const SAMPLES: f64 = 64.0;
/// For how long requests get their slots first, after one was answered without a slot.
const DISTRUST: f64 = 60.0;

/// Requests that reach a host in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    /// Services that share limits may have different gateways, or none.
    pub(super) service: u64,
    pub(super) kind: LaneKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LaneKind {
    /// `http://` needs no tunnel.
    Plain,
    /// Most of these find a session with its tunnel open.
    Pooled,
    /// Requests in the other lanes wait for these.
    First,
    Other,
}

/// What a host allows at present.
#[derive(Clone, Copy)]
pub(super) struct Supply {
    pub(super) slots: usize,
    /// Requests per second. It is infinite if there is no limit.
    pub(super) rate: f64,
    /// How many workers share the slots and the rate.
    pub(super) workers: usize,
    pub(super) dial_ahead: usize,
}

/// The state of one lane.
pub(super) struct Window {
    /// The requests that have been passed on, and have no slot.
    pub(super) pending: usize,
    /// The requests that have one.
    pub(super) open: usize,
    /// The transport has promised to ask for the slot, and has room for more tunnels.
    is_deferred: bool,
    distrusted_until: f64,
    /// A tunnel has waited in vain, and no request has ended since.
    is_stalled: bool,
    /// From a request's release until it is ready to be sent.
    setup: Mean,
    least_setup: f64,
    /// From then until it frees its slot.
    hold: Mean,
    /// Between two requests that free their slots.
    gap: Mean,
    last_end: Option<f64>,
}

/// The mean of the first samples, and then an exponentially weighted one.
#[derive(Default)]
struct Mean {
    value: f64,
    samples: f64,
}

impl Mean {
    fn add(&mut self, sample: f64) {
        self.samples = SAMPLES.min(self.samples + 1.0);
        self.value += (sample - self.value) / self.samples;
    }

    fn get(&self) -> Option<f64> {
        (self.samples > 0.0).then_some(self.value)
    }
}

impl Window {
    pub(super) fn new(lane: Lane) -> Self {
        // Each request that is released takes a session. A pool that is assumed to be warm does not
        // start more sessions than it will need.
        let (value, samples, least_setup) = match lane.kind {
            LaneKind::Pooled => (0.0, SAMPLES, LEAST_POOLED_SETUP),
            LaneKind::Plain | LaneKind::First | LaneKind::Other => (USUAL_SETUP, 1.0, 0.0),
        };
        Self {
            pending: 0,
            open: 0,
            is_deferred: false,
            distrusted_until: 0.0,
            is_stalled: false,
            setup: Mean { value, samples },
            least_setup,
            hold: Mean::default(),
            gap: Mean::default(),
            last_end: None,
        }
    }

    /// Whether the lane's requests wait for room here, and not for a slot. That is so while they are
    /// released early, or while some have left their slots to wait for the gateway.
    pub(super) fn is_in_use(&self, supply: Supply, now: f64) -> bool {
        self.pending > 0 || self.is_early(supply, now)
    }

    /// Whether a request that is released dials before it takes its slot.
    pub(super) fn is_early(&self, supply: Supply, now: f64) -> bool {
        let Some(hold) = self.hold.get() else {
            return false;
        };
        let wait = self.needed(supply) / self.throughput(supply) - self.setup.value;
        self.is_deferred
            && now >= self.distrusted_until
            && supply.dial_ahead > 0
            // The requests of a slow site end in waves, which a mean wait does not show.
            && hold < MAX_IDLE.as_secs_f64()
            && wait < LONGEST_WAIT
    }

    /// Whether one more request may be released.
    pub(super) fn has_room(&self, supply: Supply, now: f64) -> bool {
        if !self.is_early(supply, now) {
            return !self.fills(supply.slots);
        }
        let needed = self.needed(supply) as usize;
        let ahead = match self.is_stalled {
            true => 0,
            false => needed.min(supply.dial_ahead),
        };
        // A free slot is of no use without a turn at the rate, or if it is another worker's.
        let is_rationed = supply.rate.is_finite() || supply.workers > 1;
        let has_enough = is_rationed && self.pending >= needed;
        !has_enough && !self.fills(supply.slots.saturating_add(ahead))
    }

    /// Whether at least `count` of its requests have been passed on, and have not ended.
    pub(super) fn fills(&self, count: usize) -> bool {
        self.pending + self.open >= count
    }

    pub(super) fn defer(&mut self, has_room: bool) {
        self.is_deferred = has_room;
    }

    /// A request that was released early has been answered, and never asked for its slot.
    pub(super) fn on_broken_promise(&mut self, now: f64) {
        self.distrusted_until = now + DISTRUST;
    }

    pub(super) fn on_ready(&mut self, setup: f64) {
        // A longer one has waited for the gateway, which releasing more requests cannot help.
        self.setup.add(setup.min(MAX_IDLE.as_secs_f64()));
    }

    pub(super) fn on_stall(&mut self) {
        self.is_stalled = true;
    }

    pub(super) fn on_end(&mut self, hold: f64, now: f64) {
        self.is_stalled = false;
        self.hold.add(hold);
        if let Some(last) = self.last_end.replace(now) {
            self.gap.add(now - last);
        }
    }

    /// How many requests should be dialling.
    fn needed(&self, supply: Supply) -> f64 {
        MARGIN * self.throughput(supply) * self.setup.value.max(self.least_setup) + EXTRA
    }

    /// The requests per second that this worker can expect to send: its share of what the host
    /// allows, or more if the other workers leave it more. It is finite, and above zero.
    fn throughput(&self, supply: Supply) -> f64 {
        const SHORTEST: f64 = 1e-6;
        let allowed = (supply.slots as f64 / self.hold.value.max(SHORTEST)).min(supply.rate);
        let share = allowed / supply.workers as f64;
        let seen = self.gap.get().map_or(0.0, |gap| gap.max(SHORTEST).recip());
        share.max(seen).min(allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUPPLY: Supply = Supply {
        slots: 8,
        rate: f64::INFINITY,
        workers: 1,
        dial_ahead: 64,
    };

    /// A lane whose transport defers, and whose one request has held its slot for `hold`.
    fn after_one(kind: LaneKind, hold: f64) -> Window {
        let mut window = Window::new(Lane { service: 0, kind });
        window.defer(true);
        window.on_end(hold, 0.0);
        window
    }

    fn released(mut window: Window, supply: Supply) -> usize {
        while window.has_room(supply, 1.0) {
            window.pending += 1;
        }
        window.pending
    }

    #[test]
    fn as_many_are_ahead_as_take_a_slot_during_a_dial() {
        assert_eq!(released(after_one(LaneKind::Other, 0.5), SUPPLY), 8 + 22);
        assert_eq!(released(after_one(LaneKind::Other, 0.01), SUPPLY), 8 + 64);
    }

    #[test]
    fn a_pool_starts_with_few_ahead() {
        assert_eq!(released(after_one(LaneKind::Pooled, 0.5), SUPPLY), 8 + 4);
    }

    #[test]
    fn under_a_rate_free_slots_draw_no_dials() {
        let supply = Supply {
            rate: 1.0,
            ..SUPPLY
        };
        assert_eq!(released(after_one(LaneKind::Other, 0.1), supply), 3);
    }

    #[test]
    fn nothing_is_early_if_its_turn_is_far_off() {
        let rate = 0.1;
        let workers = 100;
        for (hold, supply) in [
            (30.0, SUPPLY),
            (0.5, Supply { rate, ..SUPPLY }),
            (0.5, Supply { workers, ..SUPPLY }),
        ] {
            assert!(!after_one(LaneKind::Other, hold).is_early(supply, 1.0));
        }
    }

    #[test]
    fn a_broken_promise_is_forgotten_after_a_minute() {
        let mut window = after_one(LaneKind::Other, 0.5);
        window.on_broken_promise(0.0);
        let is_early = [59.0, 60.0].map(|now| window.is_early(SUPPLY, now));
        assert_eq!(is_early, [false, true]);
    }
}
