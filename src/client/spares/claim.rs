//! The demand of a request that needs a connection now.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    order::Order,
    ready::{Dialling, Ready},
    stock::{Kind, Own},
    store::{Locked, Recipe, Spares},
};
use crate::{
    client::opener::{Dial, Opener},
    gateway::account::Slot,
};

/// A place in the queue for a stock's tunnels. Dropping it leaves the queue.
pub(in crate::client) struct Claim {
    spares: Arc<Spares>,
    recipe: Arc<Recipe>,
    id: u64,
    /// Whether a spare was ready, or being dialled, when the claim was made.
    pub(in crate::client) is_covered: bool,
}

impl Spares {
    /// Returns `None` for a sticky session that nothing was ordered for.
    pub(in crate::client) fn claim(
        self: &Arc<Self>,
        recipe: Recipe,
        order: Option<&Order>,
    ) -> Option<Claim> {
        let order = order.and_then(|order| order.id_for(self, &recipe));
        let is_rotating = recipe.dial.credentials.session().is_none();
        let recipe = Arc::new(recipe);
        let id = self.new_id();
        let own = self.edit(&recipe, is_rotating.then_some(Kind::Rotating), |it| {
            let own = it.stock.add_claim(id, order);
            it.top_up();
            own
        })?;
        Some(Claim {
            spares: self.clone(),
            recipe,
            id,
            is_covered: own == Own::None,
        })
    }

    /// Starts a request's own dial.
    pub(in crate::client) fn dial(&self, opener: &Opener, dial: Dial, slot: Arc<Slot>) -> Dialling {
        Dialling::new(opener, dial, slot, &self.racing, false)
    }
}

impl Claim {
    /// How long to wait for a spare before dialling too.
    pub(in crate::client) fn patience(&self) -> Duration {
        match self.recipe.dial.credentials.session() {
            // Another dial would go to the same exit.
            Some(_) => self.recipe.dial.timeout,
            None => self.spares.racing.estimate(Instant::now()).patience,
        }
    }

    /// Waits for a spare, with no dial of its own. Returns `None` once none is being dialled.
    pub(in crate::client) fn poll_spare(&self, cx: &mut Context<'_>) -> Poll<Option<Ready>> {
        let polled = self.edit(|it| {
            if let Some(ready) = it.stock.take(self.id) {
                return Poll::Ready(Some(ready));
            }
            if !it.stock.is_covered(self.id) {
                return Poll::Ready(None);
            }
            it.stock.set_own(self.id, Own::None);
            it.stock.set_waker(self.id, cx.waker());
            Poll::Pending
        });
        polled.unwrap_or(Poll::Ready(None))
    }

    /// Notes that the request dials for itself after all.
    pub(in crate::client) fn dial_too(&self) {
        self.edit(|it| it.stock.set_own(self.id, Own::Live));
    }

    /// Takes a spare that is ready before the request's `own` dial, which then becomes a spare.
    pub(in crate::client) fn poll_swap(
        &self,
        own: &mut Option<Dialling>,
        is_raced: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Ready> {
        let taken = self.edit(|it| {
            let Some(ready) = it.stock.take(self.id) else {
                it.stock.set_waker(self.id, cx.waker());
                return None;
            };
            if let Some(dialling) = own.take_if(|_| it.stock.has_use_for_a_dial()) {
                it.adopt(dialling, is_raced);
            }
            it.top_up();
            Some(ready)
        });
        taken.flatten().map_or(Poll::Pending, Poll::Ready)
    }

    /// Returns once the request's own dial, which has just begun, is being raced.
    pub(in crate::client) async fn race(&self) {
        let payer = Some(&self.recipe.dial);
        let start = || self.edit(|it| it.start_rival(self.id, payer)) == Some(true);
        self.spares.racing.race(Instant::now(), false, start).await;
    }

    /// Notes that the request's own dial has succeeded, and ends the claim.
    pub(in crate::client) fn succeeded(&self) {
        self.edit(|it| {
            it.stock.withdraw(self.id);
            it.stock.on_success();
            it.top_up();
        });
    }

    fn edit<R>(&self, act: impl FnOnce(&mut Locked<'_>) -> R) -> Option<R> {
        self.spares.edit(&self.recipe, None, act)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.edit(|it| it.stock.withdraw(self.id));
    }
}
