//! All that the limiter keeps for one host.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{
    ceiling::{Ceiling, MinInterval},
    checkpoints::Checkpoints,
    failing_routes::FailingRoutes,
    fleet::Witness,
    gate::{Decision, Gate, Report, Ticket},
    lines::{Arrival, Connection, Lines},
    news::{News, Reported},
    pace::{Controller, Effect, Observation, Outcome},
    settings::{LimitValues, MEMORY},
    window::{Lane, Supply, Window},
};
use crate::{
    attempt::WeakObservers,
    gateway::recent::Key,
    store::{
        Census, Fleet, Retention,
        replica::{Machine, Replica},
    },
    util::time::Clock,
};

/// How many of the sessions that it has answered a host remembers.
const MAX_SESSIONS: usize = 64;
/// How many windows a host keeps before it drops those with no requests. Most programs need one.
const MAX_WINDOWS: usize = 8;

pub(super) struct HostState {
    pub(super) limit: LimitValues,
    /// In a fleet it only mirrors pauses, until Redis is lost.
    pub(super) gate: Gate,
    pub(super) checkpoints: Checkpoints,
    pub(super) controller: Replica<Controller>,
    pub(super) failing_routes: FailingRoutes,
    pub(super) lines: Lines,
    arrivals: u64,
    /// Boxed, since a map allocates room for eleven values, and most hosts have one.
    windows: BTreeMap<Lane, Box<Window>>,
    /// The hashes of the sessions that it has answered, the most recent last.
    answered: Vec<Key>,
    /// How many of this process's requests have a slot.
    pub(super) open: usize,
    pub(super) clock: Clock,
    pub(super) used: Instant,
    ceiling: Option<Box<Ceiling>>,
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
            lines: Lines::default(),
            arrivals: 0,
            windows: BTreeMap::new(),
            answered: Vec::new(),
            open: 0,
            clock: Clock::starting_at(now),
            used: now,
            ceiling: None,
            reported: Reported::default(),
            member: None,
        }
    }

    /// The limits that are set for the host, whatever it has asked for.
    pub(super) fn configured(&self) -> LimitValues {
        self.ceiling
            .as_ref()
            .map_or(&self.limit, |it| &it.configured)
            .clone()
    }

    pub(super) fn hold_to(&mut self, interval: MinInterval) {
        if self.ceiling.is_none() && interval.0.is_zero() {
            return;
        }
        let configured = self.configured();
        let new = || Box::new(Ceiling::new(configured.clone()));
        self.ceiling.get_or_insert_with(new).ask(interval);
        self.set_limit(configured);
    }

    pub(super) fn set_limit(&mut self, mut limit: LimitValues) {
        if let Some(ceiling) = &mut self.ceiling {
            ceiling.configured = limit;
            limit = ceiling.limit();
        }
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

    /// Returns a number for a request that arrives.
    pub(super) fn count_arrival(&mut self) -> u64 {
        self.used = Instant::now();
        self.arrivals += 1;
        self.arrivals
    }

    pub(super) fn window(&mut self, lane: Lane) -> &mut Window {
        self.windows
            .entry(lane)
            .or_insert_with(|| Box::new(Window::new(lane)))
    }

    pub(super) fn trim_windows(&mut self) {
        if self.windows.len() > MAX_WINDOWS {
            self.windows.retain(|_, window| window.fills(1));
        }
    }

    /// Whether a request waits for room in its lane's window, and not for a slot.
    pub(super) fn needs_release(&self, request: Arrival, now: Instant) -> bool {
        let is_in_use = |window: &Window| window.is_in_use(self.supply(), self.clock.read(now));
        // It must not overtake those that still wait to be released.
        let is_behind = self.lines.awaits_release(request.lane);
        !self.has_tunnel(request.connection)
            && (is_behind
                || self
                    .windows
                    .get(&request.lane)
                    .is_some_and(|it| is_in_use(it)))
    }

    /// Whether a request is likely to need no dial. It then goes on while the gateway is down.
    pub(super) fn has_tunnel(&self, connection: Connection) -> bool {
        match connection {
            Connection::Unknown => false,
            Connection::Kept => true,
            Connection::OfSession(hash) => self.answered.contains(&hash),
        }
    }

    pub(super) fn remember_tunnel(&mut self, connection: Connection) {
        self.forget_tunnel(connection);
        if let Connection::OfSession(hash) = connection {
            if self.answered.len() == MAX_SESSIONS {
                self.answered.remove(0);
            }
            self.answered.push(hash);
        }
    }

    pub(super) fn forget_tunnel(&mut self, connection: Connection) {
        if let Connection::OfSession(hash) = connection {
            self.answered.retain(|other| *other != hash);
        }
    }

    /// What the settings, the pace and the site's quota allow.
    pub(super) fn supply(&self) -> Supply {
        let member = self.member.as_deref();
        let share = member.and_then(|it| it.share.as_ref());
        let limit = share.map_or(&self.limit, |share| &share.limit);
        let allowance = Some(self.active_controller().allowance()).filter(|_| limit.adaptive);
        let allowance = allowance.unwrap_or_default();
        let slots = limit.concurrency.min(allowance.slots.unwrap_or(usize::MAX));
        // A share is this worker's alone.
        let workers = member.filter(|_| share.is_none());
        let workers = workers.and_then(|it| it.census.workers());
        Supply {
            slots: slots.min(self.gate.quota_left()),
            rate: allowance.rate_within(limit.rate),
            workers: workers.unwrap_or(1).max(1),
            dial_ahead: limit.dial_ahead,
        }
    }

    /// Decides with this process's own gate.
    pub(super) fn decide_alone(&mut self, now: f64) -> Decision {
        let share = self.member.as_ref().and_then(|it| it.share.as_ref());
        let limit = share.map_or(&self.limit, |share| &share.limit);
        self.gate.decide(limit, self.open, now)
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

    /// Tells the gate how a request ended. If that starts a pause, returns its seconds.
    pub(super) fn settle(&mut self, ticket: Ticket, report: Report, now: f64) -> Option<f64> {
        if report == Report::Unsent {
            self.checkpoints.refund(ticket.number);
        }
        self.gate.settle(&self.limit, ticket.number, report, now)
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
        (self.lines.detour).set_most_retries(controller.most_retries());
        self.reported.update(controller, limit, effect)
    }

    fn share(&mut self) -> Option<&mut Share> {
        self.member.as_mut()?.share.as_mut()
    }
    /// Whether a host with no requests is worth keeping.
    pub(super) fn retention(&self, now: Instant) -> Retention {
        if self.controller.is_busy() || self.clock.read(now) < self.gate.binds_until() {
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
