//! The requests that wait for one host.

use std::{
    collections::{BTreeMap, BTreeSet},
    task::Waker,
};

use tokio::time::Instant;

use super::{
    detour::{Detour, Pick},
    lanes::{Lane, Lanes},
};
use crate::attempt::ahead::MAX_IDLE;

/// How many retries at the front can be skipped.
const MAX_SKIPPED: usize = 256;

/// A place in a queue. Only the request whose turn is next may leave, and only it has a timer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    arrival: Instant,
    /// Among equal arrivals, work that was accepted before goes first.
    is_new: bool,
    number: u64,
    retries: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Entrant {
    Arriving(Lane),
    /// It left its slot to wait for the gateway, and goes before all others.
    Returning,
}

/// Who may take a slot that is free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    Any,
    /// All of the host's `slots` are in use, or belong to requests that wait for the gateway.
    ToLend {
        slots: usize,
    },
}

struct Entry {
    entrant: Entrant,
    waker: Waker,
    /// When it was last told to order a tunnel.
    cued: Option<Instant>,
    /// Whether it has yet to order that tunnel.
    is_cued: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    places: BTreeMap<Place, Entry>,
    arrivals: u64,
    /// The one request that is asking the fleet for a slot. Nothing may overtake it.
    asking: Option<(Place, Pick)>,
    /// The request that was next in turn after the latest change to the host.
    turn: Option<Place>,
    returning: BTreeSet<Place>,
    pub(super) lanes: Lanes,
    pub(super) detour: Detour,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub(super) fn join(
        &mut self,
        arrival: Instant,
        is_new: bool,
        retries: u32,
        entrant: Entrant,
    ) -> Place {
        self.arrivals += 1;
        let place = Place {
            arrival,
            is_new,
            number: self.arrivals,
            retries,
        };
        let entry = Entry {
            entrant,
            waker: Waker::noop().clone(),
            cued: None,
            is_cued: false,
        };
        self.places.insert(place, entry);
        match entrant {
            Entrant::Arriving(lane) => self.lanes.on_join(lane, place),
            Entrant::Returning => {
                self.returning.insert(place);
            }
        }
        place
    }

    /// Counts a request that has left its slot to wait for the gateway.
    pub(super) fn begin_absence(&mut self, lane: Lane) {
        let queued = self
            .places
            .iter()
            .filter_map(|(place, entry)| match entry.entrant {
                Entrant::Arriving(lane) => Some((lane, *place)),
                Entrant::Returning => None,
            });
        self.lanes.begin_absence(lane, queued);
    }

    pub(super) fn set_waker(&mut self, place: Place, waker: &Waker) {
        if let Some(entry) = self.places.get_mut(&place) {
            entry.waker.clone_from(waker);
        }
    }

    /// Tells the first `window` requests to order a tunnel, unless they already have. Returns the
    /// wakers of all but the request at `caller`.
    pub(super) fn cue(&mut self, window: usize, caller: Place, now: Instant) -> Vec<Waker> {
        let mut wakers = Vec::new();
        for (place, entry) in self.places.iter_mut().take(window) {
            if entry.cued.is_some_and(|at| now < at + MAX_IDLE) {
                continue;
            }
            entry.cued = Some(now);
            entry.is_cued = true;
            if *place != caller {
                wakers.push(entry.waker.clone());
            }
        }
        wakers
    }

    pub(super) fn take_cue(&mut self, place: Place) -> bool {
        let entry = self.places.get_mut(&place);
        entry.is_some_and(|entry| std::mem::take(&mut entry.is_cued))
    }

    /// Why the request at `place` is the next in turn, if it is.
    pub(super) fn turn_of(&self, place: Place, room: Room) -> Option<Pick> {
        let (next, pick) = self.next(room)?;
        (next == place).then_some(pick)
    }

    /// Keeps the turn for the request at `place` until it leaves.
    pub(super) fn keep_turn(&mut self, place: Place, pick: Pick) {
        self.asking = Some((place, pick));
    }

    /// Returns the request's waker, which must not be dropped under a lock.
    pub(super) fn leave(&mut self, place: Place) -> Option<Waker> {
        self.asking.take_if(|(asking, _)| *asking == place);
        let entry = self.places.remove(&place)?;
        match entry.entrant {
            Entrant::Arriving(lane) => self.lanes.on_leave(lane, place),
            Entrant::Returning => {
                self.returning.remove(&place);
            }
        }
        Some(entry.waker)
    }

    pub(super) fn next_waker(&mut self, room: Room) -> Option<Waker> {
        self.turn = None;
        self.pass_turn(room)
    }

    /// Returns the waker of the next request, if the turn has passed to it since the last call.
    pub(super) fn pass_turn(&mut self, room: Room) -> Option<Waker> {
        let next = self.next(room).map(|(place, _)| place);
        if std::mem::replace(&mut self.turn, next) == next {
            return None;
        }
        Some(self.places.get(&next?)?.waker.clone())
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.places.values().map(|entry| entry.waker.clone())
    }

    fn next(&self, room: Room) -> Option<(Place, Pick)> {
        if self.asking.is_some() {
            return self.asking;
        }
        let front = self.places.keys().next()?;
        if let Some(place) = self.returning.first() {
            return Some((*place, Pick::Front));
        }
        if let Room::ToLend { slots } = room {
            let borrower = self.lanes.next_borrower(slots)?;
            // Borrowers could otherwise keep the room full, and pass the front for ever.
            if self.lanes.absent() >= slots {
                return Some((borrower, Pick::Front));
            }
        }
        let pick = self.detour.pick();
        let most_retries = self.detour.most_retries(pick).unwrap_or(u32::MAX);
        let is_fit = |place: &&Place| place.retries <= most_retries;
        let place = match pick {
            Pick::Back => self.places.keys().rev().take(MAX_SKIPPED).find(is_fit),
            _ => self.places.keys().take(MAX_SKIPPED).find(is_fit),
        };
        Some((*place.unwrap_or(front), pick))
    }
}
