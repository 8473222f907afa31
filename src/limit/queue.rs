//! Requests that wait for one host, in the order of their arrival.

use std::{collections::BTreeMap, sync::Arc};

use tokio::{sync::Notify, time::Instant};

use super::detour::{Detour, Pick};

/// How many retries at the front can be skipped.
const MAX_SKIPPED: usize = 256;

/// A request's rank among its host's. It is the same in every queue that the request joins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) arrival: Instant,
    /// Among equal arrivals, work that was accepted before goes first.
    pub(super) is_new: bool,
    pub(super) number: u64,
    /// How many attempts at the same request have failed.
    pub(super) retries: u32,
}

/// Only the request that is next may leave, so only it has a timer.
#[derive(Default)]
pub(super) struct Queue(BTreeMap<Place, Arc<Notify>>);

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

    /// The request that is next: the one at the front, unless there is a detour.
    pub(super) fn next(&self, detour: &Detour) -> Option<(Place, Pick)> {
        let front = self.front()?;
        let pick = detour.pick();
        let most_retries = detour.most_retries(pick).unwrap_or(u32::MAX);
        let is_fit = |place: &Place| place.retries <= most_retries;
        let mut places = self.0.keys().copied();
        let place = match pick {
            Pick::Back => places.rev().take(MAX_SKIPPED).find(is_fit),
            _ => places.by_ref().take(MAX_SKIPPED).find(is_fit),
        };
        Some((place.unwrap_or(front), pick))
    }

    pub(super) fn waker_of(&self, place: Place) -> Option<Arc<Notify>> {
        self.0.get(&place).cloned()
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Arc<Notify>> {
        self.0.values().cloned()
    }
}
