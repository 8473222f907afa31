//! Which of a host's queued requests may borrow the slot of one that waits for the gateway.
//!
//! Most requests could not use such a slot, as they would wait for the gateway too. They stay in
//! the host's queue, where its order and bounds apply. Requests that reach the gateway in the same
//! way share a *lane*. A lane may borrow if none of its requests is waiting for the gateway, and it
//! has a chance of getting through.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use http::Request;

use super::queue::Place;
use crate::{Lease, attempt::ahead::Survey, identity::chain::Chain, store::Key};

/// How many lanes a host remembers as promising, and how many borrowers may end up waiting too.
const MAX_LANES: usize = 64;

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
    /// The lanes that may get through, the most recent last.
    promising: Vec<Lane>,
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

    /// A session that the host has answered probably has a tunnel open.
    pub(super) fn on_answer(&mut self, lane: Lane) {
        if lane.is_session() {
            self.mark_promising(lane);
        }
    }

    pub(super) fn on_join(&mut self, lane: Lane, place: Place) {
        // There are few such lanes, so each can afford to find out.
        if !lane.is_session() {
            self.mark_promising(lane);
        }
        self.index(lane, place);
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
                self.index(lane, place);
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
        if self.absent() >= slots.saturating_add(MAX_LANES) {
            return None;
        }
        let queued = self.queued.as_ref()?;
        let first_of = |lane: &Lane| {
            let first = queued.get(lane)?.first()?;
            (!self.absent.contains(lane)).then_some(*first)
        };
        self.promising.iter().filter_map(first_of).min()
    }

    fn mark_promising(&mut self, lane: Lane) {
        if self.promising.last() == Some(&lane) {
            return;
        }
        self.promising.retain(|other| *other != lane);
        if self.promising.len() == MAX_LANES {
            self.promising.remove(0);
        }
        self.promising.push(lane);
    }

    fn index(&mut self, lane: Lane, place: Place) {
        if let Some(queued) = &mut self.queued {
            queued.entry(lane).or_default().insert(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{Lane, MAX_LANES, Tunnel};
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
    fn borrowers_that_wait_too_are_bounded() {
        let mut queue = Queue::default();
        queue.begin_absence(ROTATING);
        for service in 1..=2 * MAX_LANES {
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
        assert_eq!(queue.lanes.absent(), 1 + MAX_LANES);
    }
}
