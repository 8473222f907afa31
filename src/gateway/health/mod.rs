//! Infers the account's state from the outcomes of its dials.
//!
//! No two gateways agree on statuses, so a failure alone proves little. The evidence is:
//!
//! - **A run**: several dials in a row have failed. Dials are ordered by when they began, since
//!   refusals come back sooner than successes.
//! - **The load**: a dial is *light* if the gateway has had as many connections open before. A
//!   run that is not light lowers the [`Capacity`]. A light one starts a [`Prober`].
//! - **The target**: failures of one host or lease, while others are served, are attributed to that
//!   target.

mod failures;
mod prober;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::time::Instant;

use self::{
    failures::Runs,
    prober::{Diagnosis, Prober},
};
use super::{
    capacity::Capacity,
    cause::Cause,
    status::GatewayState,
    targets::{Target, Targets},
};
use crate::Verdict;

/// Until the login has worked, a wrong password costs only this many refusals.
const STARTING_DIALS: usize = 8;
/// Exits can be slow, so the limit on dials at the start is lifted after this long.
const STARTING_TIME: Duration = Duration::from_secs(2);
/// This many failures to find an exit, with no success between, are a shortage.
const SHORTAGE: u32 = 20;

/// One dial that was let through.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    number: u64,
    /// The connections that were open or being opened when it began, itself included. It is 0
    /// for a request on a connection that was open already.
    load: usize,
    /// How many earlier dials had not ended when it began.
    pending: usize,
    /// How many dials had succeeded when it began.
    successes: u64,
    /// How many dials had failed when it began.
    failures: u64,
    /// The highest load that the gateway was known to allow when it began.
    proven: usize,
}

/// A dial's failure.
pub(crate) struct Failure<'a> {
    pub(super) cause: Cause,
    pub(super) target: &'a Target,
    pub(super) verdict: &'a Verdict,
    /// The other connections that are open or being opened.
    pub(super) others: usize,
    /// Other requests are waiting to dial.
    pub(super) has_waiters: bool,
}

/// What happens to a request whose dial has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureAction {
    /// It is an ordinary failed attempt.
    Failed,
    /// Nothing is known yet. It may be sent again at no cost, a few times.
    Unexplained,
    /// The gateway is down, full or in doubt. The request may wait for it, at no cost.
    Wait,
    /// Its host or lease is barred.
    Barred,
    /// The account is refused, or the gateway has been down for too long.
    Stop,
}

/// Whether a dial may begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Open,
    /// One dial may begin, as a probe of the gateway's state.
    Probe,
    /// Not before a connection closes, or until this time.
    NoRoom(Option<Instant>),
    /// Not before a dial ends, or until this time.
    Closed(Instant),
    /// Requests fail at once.
    Stopped,
}

pub(crate) struct Health {
    capacity: Capacity,
    targets: Targets,
    prober: Option<Prober>,
    wait_for_gateway: Duration,
    first_dial: Option<Instant>,
    /// The gateway has accepted the login.
    worked: bool,
    /// It has never worked, and a run of dials got no answer.
    never_reached: bool,
    /// The most connections that it is known to allow.
    proven: usize,
    next_number: u64,
    /// The dials that have not ended.
    pending: usize,
    successes: u64,
    failures: u64,
    /// The highest number among the dials that succeeded.
    last_accepted: Option<u64>,
    runs: Runs,
    bars_in_a_row: u32,
    no_exits_in_a_row: u32,
}

impl Health {
    pub(super) fn new(max_connections: usize, wait_for_gateway: Duration) -> Self {
        Self {
            capacity: Capacity::new(max_connections),
            targets: Targets::default(),
            prober: None,
            wait_for_gateway,
            first_dial: None,
            worked: false,
            never_reached: false,
            proven: 1,
            next_number: 0,
            pending: 0,
            successes: 0,
            failures: 0,
            last_accepted: None,
            runs: Runs::default(),
            bars_in_a_row: 0,
            no_exits_in_a_row: 0,
        }
    }

    pub(super) fn state(&self) -> GatewayState {
        match self.prober.as_ref().map(Prober::diagnosis) {
            Some(Diagnosis::Refused) => GatewayState::Refused,
            Some(Diagnosis::Down) => GatewayState::Down,
            Some(Diagnosis::Full) => GatewayState::Full,
            _ if self.never_reached => GatewayState::Down,
            _ if self.is_short_of_exits() => GatewayState::NoExits,
            _ if self.capacity.confirmed().is_some() => GatewayState::Full,
            _ if self.targets.barred() > 0 => GatewayState::Barring,
            _ => GatewayState::Up,
        }
    }

    pub(super) fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub(super) fn targets(&self) -> &Targets {
        &self.targets
    }

    #[cfg(feature = "hyper")]
    pub(super) fn has_worked(&self) -> bool {
        self.worked
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.prober.is_some()
    }

    /// Advances the state to the current time.
    pub(super) fn advance(&mut self, now: Instant) {
        self.capacity.advance(now);
        self.targets.sweep(now);
    }

    /// Whether a dial may begin, with `held` connections open or being opened.
    pub(super) fn access(&self, held: usize, now: Instant) -> Access {
        let has_room = self.capacity.has_room(held, now);
        let no_room = || Access::NoRoom(self.capacity.next_change(now));
        let Some(prober) = &self.prober else {
            if !self.worked && self.pending >= STARTING_DIALS {
                let start_ends = self.first_dial.unwrap_or(now) + STARTING_TIME;
                if now < start_ends {
                    return Access::Closed(start_ends);
                }
            }
            return if has_room { Access::Open } else { no_room() };
        };
        // A light probe does not wait for a limit that may have been cut by mistake.
        let has_room = has_room || (held < self.proven && self.capacity.is_under_stated(held));
        if has_room && now >= prober.next_probe() {
            return Access::Probe;
        }
        match prober.stops_at(self.wait_for_gateway) {
            Some(stop) if now >= stop => Access::Stopped,
            _ if !has_room => no_room(),
            Some(stop) => Access::Closed(stop.min(prober.next_probe())),
            None => Access::Closed(prober.next_probe()),
        }
    }

    /// Whether a dial that no request needs yet may begin.
    ///
    /// Dialling ahead leaves a quarter of the connection limit free. Closer to the limit, spares
    /// would only be closed again to make room for other hosts. It also has a slow start, since the
    /// gateway may have a limit that is not yet known: a spare is dialled only under twice the
    /// connections that the gateway has allowed, plus `STARTING_DIALS`. Neither rule applies to a
    /// dial that races a slow one.
    #[cfg(feature = "hyper")]
    pub(super) fn allows_spare(
        &self,
        target: &Target,
        held: usize,
        is_rival: bool,
        now: Instant,
    ) -> bool {
        let headroom = if is_rival { 0 } else { held / 3 + 1 };
        let is_within_reach = self.worked && held < 2 * self.proven + STARTING_DIALS;
        (is_within_reach || is_rival)
            && self.access(held + headroom, now) == Access::Open
            && !self.is_short_of_exits()
            && self.targets.fresh_refusal(target, now).is_none()
    }

    /// Notes that a dial begins, which makes `load` connections.
    pub(super) fn begin(&mut self, load: usize, now: Instant) -> Ticket {
        let number = self.next_number;
        let pending = self.pending;
        self.next_number += 1;
        self.pending += 1;
        self.first_dial.get_or_insert(now);
        if let Some(prober) = &mut self.prober {
            prober.begin_probe(number, now);
        }
        Ticket {
            number,
            load,
            pending,
            successes: self.successes,
            failures: self.failures,
            proven: self.proven,
        }
    }

    /// Notes that a dial has ended in a way that says nothing about the gateway.
    pub(super) fn abandon(&mut self, ticket: Ticket) {
        self.runs.skip(ticket.number);
        self.end(ticket);
    }

    fn end(&mut self, ticket: Ticket) {
        self.pending -= 1;
        if let Some(prober) = &mut self.prober {
            prober.end_probe(ticket.number);
        }
    }

    pub(super) fn on_close(&mut self, now: Instant) {
        self.capacity.on_close(now);
    }

    /// Forgets a refusal of the account, since the password has changed.
    pub(super) fn on_new_password(&mut self) {
        self.runs.clear();
        self.stop_probing();
    }

    /// Counts a dial that the gateway accepted, while `demand` connections are held or wanted.
    pub(super) fn on_accepted(
        &mut self,
        ticket: Ticket,
        target: &Target,
        demand: usize,
        now: Instant,
    ) {
        self.end(ticket);
        self.on_answered(ticket);
        self.targets.mark_served(target);
        self.last_accepted = self.last_accepted.max(Some(ticket.number));
        self.bars_in_a_row = 0;
        self.no_exits_in_a_row = 0;

        let capacity = &mut self.capacity;
        capacity.on_load_accepted(ticket.load);
        if let Some(limit) = capacity.on_accepted(ticket.number, self.next_number, demand, now) {
            self.proven = self.proven.min(limit);
        }
        self.proven = self.proven.max(self.load_proven_by(ticket));
        self.successes += 1;
    }

    /// How many connections a dial's success shows that the gateway allows.
    ///
    /// Its load includes the dials that were under way when it began. Those may have failed since,
    /// or may yet be refused, because dials reach the gateway out of order.
    fn load_proven_by(&self, ticket: Ticket) -> usize {
        let since = |then: u64, now: u64| usize::try_from(now - then).unwrap_or(usize::MAX);
        let failed = since(ticket.failures, self.failures);
        let succeeded = since(ticket.successes, self.successes);
        let overtaken = ticket.pending.saturating_sub(succeeded);
        ticket.load.saturating_sub(failed.max(overtaken))
    }

    fn is_short_of_exits(&self) -> bool {
        self.no_exits_in_a_row >= SHORTAGE
    }

    /// Notes that the gateway accepted the login, which ends the probing if this dial was a probe.
    fn on_answered(&mut self, ticket: Ticket) {
        self.worked = true;
        self.never_reached = false;
        let Some(prober) = self.prober.take_if(|it| it.is_probe(ticket.number)) else {
            return;
        };
        if !prober.is_explained_by_load() {
            self.capacity.undo_cuts();
        }
    }

    fn stop_probing(&mut self) {
        self.prober = None;
        self.capacity.undo_cuts();
    }
}
