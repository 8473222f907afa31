//! Orders a tunnel for the placeholder of a queued request.

use std::{sync::Arc, time::Duration};

use http::Request;
use tokio::time::Instant;

use super::{
    cache::{Cache, Origin},
    opener::Dial,
    spares::Orders,
};
use crate::{
    Attempt, Credentials,
    attempt::ahead::{Planner, Supplier},
    identity::member::Member,
    util::host::is_plain,
};

pub(super) struct Ahead<C> {
    pub(super) orders: Arc<Orders>,
    pub(super) cache: Arc<Cache<C>>,
    pub(super) connect_timeout: Duration,
}

impl<C: Send> Planner for Ahead<C> {
    fn plan(&self, stand_in: &mut Request<()>) -> bool {
        let Some((credentials, pass)) = Credentials::take_with_pass(stand_in) else {
            return false;
        };
        // For `http://`, the gateway chooses the exit when it gets the request.
        if is_plain(stand_in) {
            return false;
        }
        if self.cache.http1.contains(stand_in) {
            return false;
        }
        if let Some(sticky) = credentials.sticky()
            && (self.cache).is_warm(&credentials, sticky, Origin::of(stand_in))
        {
            return true;
        }
        let order = self.orders.place(Dial {
            credentials,
            target: stand_in.uri().clone(),
            timeout: self.connect_timeout,
            pass,
            observers: Attempt::of(stand_in).observers(),
        });
        let extensions = stand_in.extensions_mut();
        match (order, extensions.remove::<Arc<Member>>()) {
            (Some(order), Some(member)) => member.set_warmup(order),
            (Some(order), None) => drop(extensions.insert(Arc::new(order))),
            (None, _) => {}
        }
        true
    }
}

impl<C: Send> Supplier for Ahead<C> {
    fn lead_time(&self, now: Instant) -> Duration {
        self.orders.lead_time(now)
    }
}
