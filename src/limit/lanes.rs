//! Which of a host's queued requests may borrow the slot of one that waits for the gateway.
//!
//! Most requests could not use such a slot, as they would wait for the gateway too. They stay in
//! the host's queue, where its order and bounds apply. Requests that reach the gateway in the same
//! way share a *lane*. A lane may borrow if none of its requests is waiting for the gateway. A
//! session's lane also needs a reason to expect better, since there can be thousands of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    sync::Arc,
};

use http::Request;

use super::queue::Place;
use crate::{Lease, attempt::ahead::Survey, identity::chain::Chain, store::Key};

/// How many of the sessions that it has answered a host remembers.
const MAX_SESSIONS: usize = 64;
/// How many borrowers may end up waiting for the gateway too.
const MAX_ABSENT_BORROWERS: usize = 64;
/// How many services are searched for a borrower. Most programs have one.
const MAX_SERVICES: usize = 8;
/// A service's lanes are in the order of [`Tunnel`], so this many include its first session.
const FIRST_LANES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    /// Services that share limits may have different gateways, or none.
    service: usize,
    tunnel: Tunnel,
}

/// Where a lane's requests get their tunnels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tunnel {
    Dialled,
    /// From the redirect that led to them.
    Kept,
    /// From a session or a pool, whose name has this hash.
    Session(u64),
}

impl Lane {
    pub(super) fn of<B>(
        request: &Request<B>,
        lease: Option<&Lease>,
        service: &Arc<Survey>,
    ) -> Self {
        let has_tunnel = |chain: &Chain| chain.has_tunnel_to(request.uri());
        let tunnel = match lease.and_then(|lease| lease.get_session().or(lease.get_pool())) {
            Some(name) => Tunnel::Session(Key::new(name).hash),
            None if request.extensions().get().is_some_and(has_tunnel) => Tunnel::Kept,
            None => Tunnel::Dialled,
        };
        let service = Arc::as_ptr(service).addr();
        Self { service, tunnel }
    }

    fn is_session(self) -> bool {
        matches!(self.tunnel, Tunnel::Session(_))
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    /// The sessions that the host has answered, the most recent last. They may have a tunnel open.
    answered: Vec<Lane>,
    /// How many times a slot has been lent.
    pub(super) loans: u64,
    /// The lane of each request that has left its slot to wait for the gateway.
    absent: Vec<Lane>,
    /// The queued requests of each lane. Most hosts never need this.
    queued: Option<BTreeMap<Lane, BTreeSet<Place>>>,
}

impl Lanes {
    /// How many requests have left their slots.
    pub(super) fn absent(&self) -> usize {
        self.absent.len()
    }

    pub(super) fn on_answer(&mut self, lane: Lane) {
        if !lane.is_session() || self.answered.last() == Some(&lane) {
            return;
        }
        self.answered.retain(|other| *other != lane);
        if self.answered.len() == MAX_SESSIONS {
            self.answered.remove(0);
        }
        self.answered.push(lane);
    }

    pub(super) fn on_join(&mut self, lane: Lane, place: Place) {
        if let Some(queued) = &mut self.queued {
            queued.entry(lane).or_default().insert(place);
        }
    }

    pub(super) fn on_leave(&mut self, lane: Lane, place: Place) {
        if let Some(queued) = &mut self.queued
            && let Some(places) = queued.get_mut(&lane)
            && places.remove(&place)
            && places.is_empty()
        {
            queued.remove(&lane);
        }
    }

    /// Counts a request as absent. `queue` is read only the first time.
    pub(super) fn begin_absence(&mut self, lane: Lane, queue: impl Iterator<Item = (Lane, Place)>) {
        self.absent.push(lane);
        if self.queued.is_none() {
            self.queued = Some(BTreeMap::new());
            for (lane, place) in queue {
                self.on_join(lane, place);
            }
        }
    }

    pub(super) fn end_absence(&mut self, lane: Lane) {
        if let Some(at) = self.absent.iter().position(|absent| *absent == lane) {
            self.absent.swap_remove(at);
        }
    }

    /// The earliest of the requests that may borrow one of the host's `slots`.
    pub(super) fn next_borrower(&self, slots: usize) -> Option<Place> {
        let queued = self.queued.as_ref()?;
        let next_service = |lane: &&Lane| {
            let start = Lane {
                service: lane.service + 1,
                tunnel: Tunnel::Dialled,
            };
            queued.range(start..).map(|(lane, _)| lane).next()
        };
        let first_lanes = successors(queued.keys().next(), next_service)
            .take(MAX_SERVICES)
            .flat_map(|first| queued.range(first..).take(FIRST_LANES))
            .map(|(lane, _)| lane);
        first_lanes
            .chain(&self.answered)
            .filter_map(|lane| Some((*lane, *queued.get(lane)?.first()?)))
            .filter(|(lane, _)| self.may_borrow(*lane, slots))
            .map(|(_, place)| place)
            .min()
    }

    /// Whether a request that arrives may borrow, and would be the first in its lane.
    pub(super) fn has_way_for(&self, lane: Lane, slots: usize) -> bool {
        let is_first = (self.queued.as_ref()).is_some_and(|queued| !queued.contains_key(&lane));
        is_first && self.may_borrow(lane, slots)
    }

    fn may_borrow(&self, lane: Lane, slots: usize) -> bool {
        let has_other_gateway = || self.absent.iter().all(|it| it.service != lane.service);
        let has_chance = !lane.is_session() || self.answered.contains(&lane) || has_other_gateway();
        has_chance
            && !self.absent.contains(&lane)
            && self.absent() < slots.saturating_add(MAX_ABSENT_BORROWERS)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{Lane, MAX_ABSENT_BORROWERS, Tunnel};
    use crate::limit::queue::{Entrant, Place, Queue, Room};

    const ROTATING: Lane = Lane {
        service: 0,
        tunnel: Tunnel::Dialled,
    };

    fn session(hash: u64) -> Lane {
        let tunnel = Tunnel::Session(hash);
        Lane { tunnel, ..ROTATING }
    }

    fn join(queue: &mut Queue, lane: Lane) -> Place {
        queue.join(Instant::now(), true, 0, Entrant::Arriving(lane))
    }

    fn may_borrow(queue: &Queue, place: Place) -> bool {
        queue.turn_of(place, Room::ToLend { slots: 1 }).is_some()
    }

    #[test]
    fn a_session_borrows_once_it_has_been_answered_and_until_it_waits_too() {
        let mut queue = Queue::default();
        let [rotating, cold, warm] =
            [ROTATING, session(1), session(2)].map(|lane| join(&mut queue, lane));
        queue.begin_absence(ROTATING);
        assert!(
            ![rotating, cold, warm]
                .iter()
                .any(|it| may_borrow(&queue, *it))
        );
        queue.lanes.on_answer(session(2));
        assert!(may_borrow(&queue, warm));
        queue.begin_absence(session(2));
        assert!(!may_borrow(&queue, warm));
        queue.lanes.end_absence(ROTATING);
        assert!(may_borrow(&queue, rotating));
    }

    #[test]
    fn a_new_session_borrows_only_on_another_service() {
        let mut queue = Queue::default();
        queue.begin_absence(ROTATING);
        for hash in 0..10 {
            join(&mut queue, session(hash));
        }
        let elsewhere = Lane {
            service: 1,
            ..session(0)
        };
        assert!(queue.lanes.has_way_for(elsewhere, 1));
        let place = join(&mut queue, elsewhere);
        assert!(may_borrow(&queue, place));
        assert!(!queue.lanes.has_way_for(elsewhere, 1));
    }

    #[test]
    fn borrowers_do_not_pass_the_front_while_few_requests_wait_for_the_gateway() {
        let mut queue = Queue::default();
        let front = join(&mut queue, session(1));
        queue.begin_absence(session(2));
        let room = Room::ToLend { slots: 2 };
        assert_eq!(queue.turn_of(front, room), None);
        join(&mut queue, ROTATING);
        assert!(queue.turn_of(front, room).is_some());
    }

    #[test]
    fn borrowers_that_wait_too_are_bounded() {
        let mut queue = Queue::default();
        queue.begin_absence(ROTATING);
        for service in 1..=2 * MAX_ABSENT_BORROWERS {
            let lane = Lane {
                service,
                ..ROTATING
            };
            let place = join(&mut queue, lane);
            if may_borrow(&queue, place) {
                queue.leave(place);
                queue.begin_absence(lane);
            }
        }
        assert_eq!(queue.lanes.absent(), 1 + MAX_ABSENT_BORROWERS);
    }
}
