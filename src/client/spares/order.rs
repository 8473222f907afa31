//! The demand of a request that is still in its host's queue.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    key::Key,
    stock::Kind,
    store::{Recipe, Spares},
};
use crate::{
    attempt::ahead::MAX_IDLE,
    client::opener::Dial,
    identity::member::{Progress, Warmup},
};

/// After this many requests in a row have needed a different tunnel from the one that was ordered
/// for them, some layer is changing their URL or lease, or the username is never the same.
const MAX_MISSES: u32 = 8;
/// Nothing is then ordered for this long. The cause may have been a new password.
const SUSPENSION: Duration = Duration::from_secs(60);

/// Takes the orders of one limiter's service.
pub(in crate::client) struct Orders {
    spares: Arc<Spares>,
    misses: Mutex<Misses>,
}

#[derive(Default)]
struct Misses {
    in_a_row: u32,
    suspended_until: Option<Instant>,
}

/// Dropping it withdraws the demand.
pub(in crate::client) struct Order {
    orders: Arc<Orders>,
    recipe: Arc<Recipe>,
    id: u64,
}

impl Orders {
    pub(in crate::client) fn new(spares: Arc<Spares>) -> Arc<Self> {
        Arc::new(Self {
            spares,
            misses: Mutex::default(),
        })
    }

    pub(in crate::client) fn lead_time(&self, now: Instant) -> Duration {
        self.spares.racing.estimate(now).lead_time
    }

    pub(in crate::client) fn place(self: &Arc<Self>, dial: Dial) -> Option<Order> {
        let now = Instant::now();
        if self.misses.lock().suspended_until > Some(now) {
            return None;
        }
        let opener = self.spares.opener(dial.credentials.gateway())?;
        let kind = match dial.credentials.session() {
            Some(_) => Kind::Cold,
            None => Kind::Rotating,
        };
        tracing::trace!(target: "tower_egress", host = dial.pass.host(), "a tunnel is ordered ahead");
        let key = Key::new(&dial, opener.kind);
        let recipe = Arc::new(Recipe { key, opener, dial });
        let id = self.spares.new_id();
        self.spares.edit(&recipe, Some(kind), |it| {
            it.stock.add_order(id, now + MAX_IDLE);
            it.top_up();
        });
        Some(Order {
            orders: self.clone(),
            recipe,
            id,
        })
    }
}

impl Order {
    /// Returns the order's id, if it is for the tunnel that its request turns out to need.
    pub(super) fn id_for(&self, spares: &Arc<Spares>, needed: &Recipe) -> Option<u64> {
        let ordered = &self.recipe;
        let mut misses = self.orders.misses.lock();
        if Arc::ptr_eq(spares, &self.orders.spares) && ordered.key == needed.key {
            misses.in_a_row = 0;
            return Some(self.id);
        }
        let sessions = (ordered.dial.credentials.sticky()).zip(needed.dial.credentials.sticky());
        let was_retired = sessions.is_some_and(|(old, new)| old.lease == new.lease)
            && ordered.key.has_same_origin(&needed.key);
        if was_retired {
            return None;
        }
        misses.in_a_row = misses.in_a_row.saturating_add(1);
        if misses.in_a_row >= MAX_MISSES {
            misses.suspended_until = Some(Instant::now() + SUSPENSION);
            drop(misses);
            tracing::debug!(target: "tower_egress", "requests change below the limiter, so none is dialled ahead");
        }
        None
    }
}

impl Warmup for Order {
    fn progress(&self) -> Progress {
        self.orders.spares.progress(&self.recipe.key)
    }
}

impl Drop for Order {
    fn drop(&mut self) {
        let spares = &self.orders.spares;
        spares.edit(&self.recipe, None, |it| it.stock.withdraw(self.id));
    }
}
