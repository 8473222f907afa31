//! The queues of one host, and whose turn it is.
//!
//! ```text
//!            ┌ Line::Slot ──────────────────────────────────┐
//! arrival ───┤                                              ├── slot
//!            └ Line::Release ── dials ── Line::Ready ───────┘
//! ```
//!
//! A request takes the upper way, and has its slot before it goes down the stack, unless its lane's
//! [`Window`](super::window::Window) is in use.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use tokio::{sync::Notify, time::Instant};

use super::{
    detour::{Detour, Pick},
    window::Lane,
};
use crate::{Priority, gateway::recent::Key};

/// How many retries at the front can be skipped.
const MAX_SKIPPED: usize = 256;

/// A request's rank among its host's. It is the same in every queue that the request joins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) priority: Reverse<Priority>,
    pub(super) arrival: Instant,
    /// Among equal arrivals, retries go first, and then other work that was accepted before.
    pub(super) is_first_attempt: bool,
    pub(super) is_new: bool,
    pub(super) number: u64,
    /// How many attempts at the same request have failed.
    pub(super) retries: u32,
}

/// Only the request that is next may leave, so only it has a timer.
#[derive(Default)]
struct Queue(BTreeMap<Place, Arc<Notify>>);

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn join(&mut self, place: Place, wake: Arc<Notify>) {
        let earlier = self.0.insert(place, wake);
        debug_assert!(earlier.is_none(), "a request waits in one place at a time");
    }

    pub(super) fn leave(&mut self, place: Place) {
        self.0.remove(&place);
    }

    pub(super) fn front(&self) -> Option<Place> {
        self.0.keys().next().copied()
    }

    fn first_fit(&self, most_retries: Option<u32>) -> Option<Place> {
        find_fit(self.0.keys(), most_retries)
    }

    /// The request that is next: the one at the front, unless there is a detour.
    pub(super) fn next(&self, detour: &Detour) -> Option<(Place, Pick)> {
        let pick = detour.pick();
        let most_retries = detour.most_retries(pick);
        let place = match pick {
            Pick::Back => find_fit(self.0.keys().rev(), most_retries),
            _ => self.first_fit(most_retries),
        };
        Some((place?, pick))
    }

    pub(super) fn waker_of(&self, place: Place) -> Option<Arc<Notify>> {
        self.0.get(&place).cloned()
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Arc<Notify>> {
        self.0.values().cloned()
    }
}

/// The first request that has failed at most so many times, or else the one that has failed least.
fn find_fit<'a>(
    places: impl Iterator<Item = &'a Place> + Clone,
    most_retries: Option<u32>,
) -> Option<Place> {
    let is_fit = |place: &Place| most_retries.is_none_or(|most| place.retries <= most);
    let places = places.take(MAX_SKIPPED).copied();
    let fit = places.clone().find(is_fit);
    fit.or_else(|| places.min_by_key(|place| place.retries))
}

/// What a request waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Line {
    /// A slot, before it is passed on.
    Slot,
    /// Room in its lane's window, to be passed on with no slot.
    Release(Lane),
    /// A slot, after it has been released.
    Ready,
}

#[derive(Default)]
pub(super) struct Lines {
    slot: Queue,
    /// A lane has an entry only while its queue has requests.
    release: BTreeMap<Lane, Queue>,
    ready: Queue,
    /// The one request that is asking the fleet for a slot. Nothing may overtake it.
    asking: Option<(Place, Pick)>,
    pub(super) detour: Detour,
}

impl Lines {
    /// How many requests have not been passed on yet.
    pub(super) fn queued(&self) -> usize {
        self.slot.len() + self.release.values().map(Queue::len).sum::<usize>()
    }

    pub(super) fn awaits_release(&self, lane: Lane) -> bool {
        self.release.contains_key(&lane)
    }

    pub(super) fn join(&mut self, line: Line, place: Place, wake: Arc<Notify>) {
        self.queue(line).join(place, wake);
    }

    pub(super) fn leave(&mut self, line: Line, place: Place) {
        self.asking.take_if(|(asking, _)| *asking == place);
        self.queue(line).leave(place);
        self.release.retain(|_, queue| !queue.is_empty());
        // A map that has been emptied keeps its allocation, and most hosts are idle.
        if self.slot.is_empty() && self.ready.is_empty() && self.release.is_empty() {
            self.slot = Queue::default();
            self.ready = Queue::default();
            self.release = BTreeMap::new();
        }
    }

    /// Keeps the turn for the request at `place`, until it leaves.
    pub(super) fn keep_turn(&mut self, place: Place, pick: Pick) {
        self.asking = Some((place, pick));
    }

    /// The request that gets the next slot.
    pub(super) fn next_for_slot(&self) -> Option<(Place, Pick)> {
        let ready = self.ready.first_fit(self.detour.most_retries(Pick::Front));
        let ready = ready.map(|place| (place, Pick::Front));
        let candidates = ready.into_iter().chain(self.slot.next(&self.detour));
        self.asking
            .or_else(|| candidates.min_by_key(|(place, _)| *place))
    }

    /// The request of `lane` that is released next. None is while an older one waits for a slot,
    /// since its tunnel would wait for all of those.
    pub(super) fn next_for_release(&self, lane: Lane) -> Option<(Place, Pick)> {
        let queue = self.release.get(&lane)?;
        let is_behind = (self.slot.front()).is_some_and(|other| Some(other) < queue.front());
        queue.next(&self.detour).filter(|_| !is_behind)
    }

    /// The request that is next in each queue. No other can have anything to do.
    pub(super) fn next_wakers(&self) -> Vec<Arc<Notify>> {
        let of_next = |queue: &Queue| queue.waker_of(queue.next(&self.detour)?.0);
        let of_place = |place| (self.ready.waker_of(place)).or_else(|| self.slot.waker_of(place));
        let for_slot = self.next_for_slot().and_then(|(place, _)| of_place(place));
        let unreleased = self.release.values().chain([&self.slot]);
        unreleased.filter_map(of_next).chain(for_slot).collect()
    }

    pub(super) fn all_wakers(&self) -> Vec<Arc<Notify>> {
        let queues = self.release.values().chain([&self.slot, &self.ready]);
        queues.flat_map(Queue::wakers).collect()
    }

    fn queue(&mut self, line: Line) -> &mut Queue {
        match line {
            Line::Slot => &mut self.slot,
            Line::Release(lane) => self.release.entry(lane).or_default(),
            Line::Ready => &mut self.ready,
        }
    }
}

/// What the limiter knows of a request from its arrival.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) place: Place,
    pub(super) lane: Lane,
    pub(super) connection: Connection,
}

/// Whether a request is likely to find a tunnel open.
#[derive(Clone, Copy)]
pub(super) enum Connection {
    Unknown,
    /// The redirect that led to it has left one.
    Kept,
    /// If the host has lately answered the session whose name has this hash.
    OfSession(Key),
}
