//! Decides what caused a failed dial, and finds runs of failures among dials that end out of order.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    Failure, FailureAction, Health, SHORTAGE, Ticket,
    prober::{Diagnosis, Prober},
};
use crate::gateway::{cause::Cause, recent::Key};

/// How many failures it takes to blame a target. Twice as many are needed at a connection limit,
/// where any dial can be refused.
const STRIKES: u32 = 3;
/// They must continue for this long, since one burst proves little...
const SUSPECT_FOR: Duration = Duration::from_secs(1);
/// ...unless it is this large, and others are being served.
const MANY_STRIKES: u32 = 24;
/// After this many hosts in a row were barred with no success between, the account is in doubt.
const MAX_BARS_IN_A_ROW: u32 = 8;
/// When file descriptors run out, one in this many is left for the rest of the program.
const SPARE_SOCKETS: usize = 16;

impl Health {
    /// Counts a dial that has failed, and decides what happens to its request.
    pub(crate) fn on_failure(
        &mut self,
        ticket: Ticket,
        failure: &Failure<'_>,
        now: Instant,
    ) -> FailureAction {
        self.end(ticket);
        self.failures += 1;
        let cause = failure.cause;
        let key = failure.target.key(cause);
        let light = ticket.load <= ticket.proven.min(self.proven) || !cause.can_mean_full();
        if !light {
            // A dial of the same burst may have overtaken this one, and counted it as open.
            self.proven = self.proven.min(ticket.proven.max(failure.others));
        }
        if cause.can_mean_full() && !self.targets.is_faulty(key) {
            self.capacity.on_refused(ticket.load, self.next_number, now);
        }
        match cause {
            Cause::Account => self.refuse(failure, now),
            Cause::Barred => self.blame_target(failure, now),
            Cause::OutOfSockets => self.on_out_of_sockets(failure.others, now),
            Cause::NoExit => self.on_no_exit(ticket),
            Cause::Unavailable if self.is_no_sign_of_a_limit(key, light) => self.on_no_exit(ticket),
            Cause::Unreachable if !self.worked => {
                self.never_reached |= self.runs.fail(ticket.number);
                FailureAction::Failed
            }
            Cause::Unreachable => self.weigh(ticket, failure, light, now),
            _ if self.targets.is_faulty(key) => {
                self.prober
                    .take_if(|it| it.is_ended_by_any_answer(ticket.number));
                self.blame_target(failure, now)
            }
            _ if self.is_first_login_refused(failure) => self.refuse(failure, now),
            _ if light && self.strike(ticket, key, cause, now) => {
                self.bars_in_a_row += u32::from(cause.is_refusal());
                self.runs.clear();
                self.prober.take_if(|prober| prober.is_about(key));
                self.capacity.undo_cuts();
                self.blame_target(failure, now)
            }
            _ if light && self.is_singled_out(key) => {
                self.runs.skip(ticket.number);
                self.unexplained(cause)
            }
            _ => self.weigh(ticket, failure, light, now),
        }
    }

    /// Counts a failure against the gateway as a whole.
    fn weigh(
        &mut self,
        ticket: Ticket,
        failure: &Failure<'_>,
        light: bool,
        now: Instant,
    ) -> FailureAction {
        let cause = failure.cause;
        let is_run = self.runs.fail(ticket.number) || self.prober.is_some();
        if is_run && cause.can_mean_full() {
            let floor = if light { 0 } else { self.proven };
            let level = failure.others.max(floor);
            self.capacity.cut(level, self.next_number, now);
        }
        let key = failure.target.key(cause);
        let may_be_barred = cause != Cause::Unreachable && self.may_be_barred_unseen(key, cause);
        let Some(prober) = &mut self.prober else {
            if (is_run && light) || (cause == Cause::Login && !self.worked) {
                self.prober = Some(Prober::new(self.next_number, key, now));
                return FailureAction::Wait;
            }
            return match (light, self.capacity.is_limited()) {
                (false, true) => FailureAction::Wait,
                (false, false) => FailureAction::Unexplained,
                (true, _) => self.unexplained(cause),
            };
        };

        // While other connections are open, the gateway may really be full.
        let telling = light && (cause != Cause::Busy || failure.others == 0);
        if prober.is_probe(ticket.number) {
            prober.on_failed_probe(cause, key, telling, may_be_barred, now);
        }
        if prober.diagnosis() == Diagnosis::NoExits {
            self.no_exits_in_a_row = SHORTAGE;
            self.stop_probing();
            return FailureAction::Failed;
        }
        match prober.stops_at(self.wait_for_gateway) {
            Some(stop) if now >= stop => FailureAction::Stop,
            _ => FailureAction::Wait,
        }
    }

    /// Counts a failure against its target, and returns whether the target is at fault.
    fn strike(&mut self, ticket: Ticket, key: Key, cause: Cause, now: Instant) -> bool {
        let needed = match self.capacity.confirmed() {
            Some(_) if cause.can_mean_full() => 2 * STRIKES,
            _ => STRIKES,
        };
        // Dials finish out of order, so a later one may succeed just as the plan runs out. For a
        // target that was served until then, only one that began after the failure counts.
        let since = if self.targets.was_served(key) {
            self.next_number
        } else {
            ticket.number
        };
        let suspect = self.targets.strike(key, since, now);
        let is_persistent =
            suspect.strikes >= needed && suspect.last - suspect.first >= SUSPECT_FOR;
        let is_overwhelming = suspect.strikes >= MANY_STRIKES;
        if self.is_singled_out(key) {
            return is_persistent || is_overwhelming;
        }
        is_persistent && self.may_be_barred_unseen(key, cause)
    }

    /// Whether the gateway has served others since this target began to fail.
    fn is_singled_out(&self, key: Key) -> bool {
        let since = self.targets.failing_since(key);
        since.is_some() && self.last_accepted >= since
    }

    /// Decides on a light failure that is not part of a run.
    fn unexplained(&self, cause: Cause) -> FailureAction {
        if cause == Cause::Unavailable && !self.capacity.is_limited() {
            return FailureAction::Failed;
        }
        FailureAction::Unexplained
    }

    /// Whether a target has never been served, by an account that seems to be in order.
    ///
    /// A plan seldom runs out just as a new host comes up, so this does not require another host to
    /// succeed.
    fn may_be_barred_unseen(&self, key: Key, cause: Cause) -> bool {
        (self.worked || cause == Cause::Forbidden)
            && !self.targets.was_served(key)
            && self.bars_in_a_row < MAX_BARS_IN_A_ROW
    }

    fn blame_target(&mut self, failure: &Failure<'_>, now: Instant) -> FailureAction {
        let is_refusal = failure.cause.is_refusal();
        let refusal = is_refusal.then(|| failure.verdict.clone());
        let key = failure.target.key(failure.cause);
        self.targets.mark_faulty(key, refusal, now);
        if is_refusal {
            FailureAction::Barred
        } else {
            FailureAction::Failed
        }
    }

    /// Whether the login has never worked, and nothing that is under way could show that it does.
    fn is_first_login_refused(&self, failure: &Failure<'_>) -> bool {
        let is_about_the_account = match failure.cause {
            Cause::Login => true,
            Cause::Payment => !failure.has_waiters && self.next_number == 1,
            _ => false,
        };
        is_about_the_account && !self.worked && self.pending == 0
    }

    fn refuse(&mut self, failure: &Failure<'_>, now: Instant) -> FailureAction {
        let key = failure.target.key(failure.cause);
        let prober = Prober::new(self.next_number, key, now);
        self.prober.get_or_insert(prober).conclude_refused(now);
        FailureAction::Stop
    }

    fn on_out_of_sockets(&mut self, others: usize, now: Instant) -> FailureAction {
        if others == 0 {
            return FailureAction::Failed;
        }
        let level = others - others / SPARE_SOCKETS;
        self.capacity.cut(level, self.next_number, now);
        FailureAction::Wait
    }

    /// Whether a 503 is best read as a missing exit, or a site that the exit cannot reach.
    fn is_no_sign_of_a_limit(&self, key: Key, light: bool) -> bool {
        let is_new_host = light && !self.capacity.is_limited() && !self.targets.was_served(key);
        is_new_host || self.is_short_of_exits()
    }

    fn on_no_exit(&mut self, ticket: Ticket) -> FailureAction {
        self.on_answered(ticket);
        self.no_exits_in_a_row = self.no_exits_in_a_row.saturating_add(1);
        FailureAction::Failed
    }
}

/// How many failures make a run. If a tenth of dials fail at random, one in 10,000 ends a run.
const RUN: usize = 4;
/// How many dials are remembered.
const KEPT: usize = 64;

/// The latest dials that did not succeed, by number.
#[derive(Default)]
pub(super) struct Runs(BTreeMap<u64, Ending>);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Failed,
    /// It neither adds to a run nor breaks one.
    Abandoned,
}

impl Runs {
    /// Notes a failure, and returns whether it is part of a run.
    pub(super) fn fail(&mut self, dial: u64) -> bool {
        self.insert(dial, Ending::Failed);
        let before = (0..dial).rev().map_while(|number| self.0.get(&number));
        let from_here = (dial..).map_while(|number| self.0.get(&number));
        let failures = before.chain(from_here).filter(|it| **it == Ending::Failed);
        failures.count() >= RUN
    }

    pub(super) fn skip(&mut self, dial: u64) {
        self.insert(dial, Ending::Abandoned);
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    fn insert(&mut self, dial: u64, ending: Ending) {
        if self.0.len() == KEPT {
            self.0.pop_first();
        }
        self.0.insert(dial, ending);
    }
}

#[cfg(test)]
mod tests {
    use super::Runs;

    #[test]
    fn a_run_goes_by_the_order_in_which_dials_began() {
        let mut runs = Runs::default();
        let found = [1, 3, 5, 7, 9, 2, 4].map(|dial| runs.fail(dial));
        assert_eq!(found, [false, false, false, false, false, false, true]);
    }

    #[test]
    fn an_abandoned_dial_neither_breaks_a_run_nor_adds_to_it() {
        let mut runs = Runs::default();
        runs.skip(2);
        let found = [0, 1, 3, 4].map(|dial| runs.fail(dial));
        assert_eq!(found, [false, false, false, true]);
    }
}
