//! All that the limiter keeps for one host.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    checkpoints::Checkpoints,
    detour::Pick,
    failing_routes::FailingRoutes,
    fleet::Witness,
    gate::{Decision, Gate},
    lookahead::{HORIZON, Lookahead},
    news::{News, Reported},
    pace::{Controller, Effect, Observation, Outcome},
    queue::{Place, Queue, Room},
    settings::LimitValues,
    ticket::Ticket,
};
use crate::{
    attempt::WeakObservers,
    store::{
        Census, Entry, Fleet, Retention,
        replica::{Machine, Replica},
    },
    util::time::Clock,
};

/// How long a host's pace and quota are remembered once it is no longer used.
pub(super) const MEMORY: Duration = Duration::from_secs(600);

pub(super) struct HostState {
    pub(super) limit: LimitValues,
    /// In a fleet it only mirrors pauses, until Redis is lost.
    pub(super) gate: Gate,
    pub(super) checkpoints: Checkpoints,
    pub(super) controller: Replica<Controller>,
    pub(super) failing_routes: FailingRoutes,
    pub(super) queue: Queue,
    lookahead: Lookahead,
    /// How many of this process's requests have a slot.
    pub(super) open: usize,
    pub(super) clock: Clock,
    pub(super) used: Instant,
    reported: Reported,
    member: Option<Box<Member>>,
}

/// The extra state of a worker in a fleet.
#[derive(Default)]
pub(super) struct Member {
    /// The workers that use the host.
    pub(super) census: Census,
    /// When Redis last counted them.
    pub(super) counted_at: Option<Instant>,
    pub(super) witness: Option<Witness>,
    /// Notified when the fleet changes the pace.
    pub(super) observers: WeakObservers,
    share: Option<Share>,
}

/// A worker's part of a host's limits, while Redis is lost.
struct Share {
    limit: LimitValues,
    workers: usize,
    controller: Controller,
}

impl HostState {
    pub(super) fn new(limit: LimitValues, now: Instant) -> Self {
        Self {
            limit,
            gate: Gate::default(),
            checkpoints: Checkpoints::default(),
            controller: Replica::default(),
            failing_routes: FailingRoutes::default(),
            queue: Queue::default(),
            lookahead: Lookahead::default(),
            open: 0,
            clock: Clock::starting_at(now),
            used: now,
            reported: Reported::default(),
            member: None,
        }
    }

    pub(super) fn set_limit(&mut self, limit: LimitValues) {
        if limit == self.limit {
            return;
        }
        if let Some(share) = self.share() {
            share.limit = limit.divided_by(share.workers);
        }
        self.limit = limit;
        self.checkpoints = Checkpoints::default();
    }

    pub(super) fn member(&mut self) -> &mut Member {
        self.member.get_or_insert_default()
    }

    /// Why the request at `place` is the next in turn, if it is.
    pub(super) fn turn_of(&self, place: Place) -> Option<Pick> {
        self.queue.turn_of(place, self.room())
    }

    pub(super) fn room(&self) -> Room {
        let absent = self.queue.lanes.absent();
        if absent > 0 && self.open + absent >= self.slots() {
            return Room::ToLend {
                slots: self.slots(),
            };
        }
        Room::Any
    }

    /// How many requests this process's own gate, and the site's quota, let be in flight.
    pub(super) fn slots(&self) -> usize {
        let share = self.member.as_ref().and_then(|it| it.share.as_ref());
        let limit = share.map_or(&self.limit, |share| &share.limit);
        self.gate.slots(limit).min(self.gate.quota_left())
    }

    /// Decides with this process's own gate.
    pub(super) fn decide_alone(&mut self, now: f64) -> Decision {
        let taken = match self.room() {
            // Absent requests keep their share of the quota, unless their slots are lent.
            Room::Any => self.open + self.queue.lanes.absent(),
            Room::ToLend { .. } => self.open,
        };
        let share = self.member.as_ref().and_then(|it| it.share.as_ref());
        let limit = share.map_or(&self.limit, |share| &share.limit);
        self.gate.decide(limit, taken, now)
    }

    /// Decides whether Redis is worth asking.
    pub(super) fn decide_in_fleet(&self, now: f64) -> Decision {
        match self.gate.stop(now) {
            Some(stop) => stop,
            None if self.open >= self.limit.concurrency => Decision::WaitForSlot,
            None => Decision::Go,
        }
    }

    /// Takes a slot, and a turn on this process's own schedule.
    pub(super) fn admit_alone(&mut self, now: f64) -> Ticket {
        let ticket = self.gate.send(self.open, now);
        self.open += 1;
        ticket
    }

    /// Counts a request that has got its slot, and whose transport can dial ahead.
    pub(super) fn count_departure(&mut self, waited: Duration, lead_time: Duration, now: f64) {
        let slots = self.limit.concurrency;
        (self.lookahead).depart(waited.as_secs_f64(), lead_time.as_secs_f64(), slots, now);
    }

    /// How many requests at the front of the queue should have a tunnel dialled ahead.
    pub(super) fn window(&self, now: f64) -> usize {
        if self.gate.binds_until() > now + HORIZON {
            return 0;
        }
        self.lookahead.window(now).min(self.limit.dial_ahead)
    }

    /// Falls back to this worker's share of the limits. A new host is assumed to have `usual`
    /// workers. Returns false if it had fallen back already.
    pub(super) fn fall_back(&mut self, usual: usize, now: f64) -> bool {
        if self.share().is_some() {
            return false;
        }
        let workers = self.member().census.workers().unwrap_or(usual).max(1);
        let mut limit = self.limit.clone();
        let allowance = self.controller.state().allowance();
        limit.concurrency = limit.concurrency.min(allowance.slots.unwrap_or(usize::MAX));
        let mut controller = Controller::default();
        if let Some(pace) = allowance.rate {
            controller.resume_at(pace / workers as f64, now);
        }
        self.gate.allow(controller.allowance(), now);
        self.member().share = Some(Share {
            limit: limit.divided_by(workers),
            workers,
            controller,
        });
        true
    }

    /// Whether this worker has seen a refusal that may be a sign of a new limit, and the fleet has
    /// not.
    pub(super) fn has_unshared_warning(&self) -> bool {
        let is_refusal = |seen: &Observation| matches!(seen.outcome, Outcome::Refused(_));
        let is_watching = self.limit.adaptive && !self.controller.state().is_noisy();
        is_watching && self.controller.pending().iter().any(is_refusal)
    }

    /// Takes a slot that Redis has granted.
    pub(super) fn admit_in_fleet(&mut self) {
        self.member().share = None;
        self.open += 1;
    }

    /// Reports to the controller the result of a request that this process's own gate admitted.
    pub(super) fn observe_alone(&mut self, seen: Observation) -> Effect {
        let (effect, allowance) = match &mut self.member {
            None => {
                let effect = self.controller.apply(seen, &self.limit, None);
                (effect, self.controller.state().allowance())
            }
            Some(member) => match &mut member.share {
                Some(share) => {
                    let effect = share.controller.apply(&seen, &share.limit);
                    (effect, share.controller.allowance())
                }
                // Redis is back, and its tickets are numbered differently.
                None => return Effect::default(),
            },
        };
        self.gate.allow(allowance, seen.now);
        effect
    }

    /// Reports to the fleet's controller the result of a request that Redis admitted.
    pub(super) fn observe_in_fleet(&mut self, seen: Observation, fleet: &Fleet) -> Effect {
        // Another worker has slowed the host, and this one has not received the cause yet.
        let is_behind = self.controller.state().allowance().is_unlimited()
            && !seen.ticket.allowance.is_unlimited();
        let mut effect = self.controller.apply(seen, &self.limit, Some(fleet));
        effect.blames_pace |= is_behind;
        effect
    }

    /// The controller that sets the pace. While Redis is lost, it is this worker's own.
    pub(super) fn active_controller(&self) -> &Controller {
        let share = self.member.as_ref().and_then(|it| it.share.as_ref());
        share.map_or(self.controller.state(), |share| &share.controller)
    }

    /// Applies the controller's latest state, and returns the changes to report.
    pub(super) fn news(&mut self, effect: Effect) -> News {
        let share = self.member.as_ref().and_then(|it| it.share.as_ref());
        let (controller, limit) = match share {
            Some(share) => (&share.controller, &share.limit),
            None => (self.controller.state(), &self.limit),
        };
        (self.queue.detour).set_most_retries(controller.most_retries());
        self.reported.update(controller, limit, effect)
    }

    /// Resets the state if the host has not been used for a long time.
    pub(super) fn forget_if_idle(&mut self, now: Instant) {
        let is_old = now >= self.used + MEMORY;
        if is_old && self.retention(now) == Retention::Expired {
            *self = Self::new(self.limit.clone(), now);
        }
    }

    fn share(&mut self) -> Option<&mut Share> {
        self.member.as_mut()?.share.as_mut()
    }
}

impl Entry for HostState {
    fn retention(&self, now: Instant) -> Retention {
        let has_requests = self.open > 0 || self.queue.lanes.absent() > 0;
        let in_use = has_requests || !self.queue.is_empty() || self.controller.is_busy();
        if in_use || self.clock.read(now) < self.gate.binds_until() {
            return Retention::Pinned;
        }
        if now.saturating_duration_since(self.used) >= MEMORY {
            return Retention::Expired;
        }
        let is_slowed = !self.controller.state().allowance().is_unlimited();
        Retention::Evictable {
            troubled: is_slowed || self.gate.has_quota(),
            used: self.used,
        }
    }
}
