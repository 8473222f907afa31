//! Keeps tunnels from being dialled ahead for a route that would refuse their requests.

use http::Request;

use super::{
    health::Status,
    routes::{Route, Routes},
};
use crate::{attempt::ahead::Planner, util::Handle};

pub(super) struct RouteCheck(pub(super) Handle<Routes>);

impl Planner for RouteCheck {
    fn plan(&self, stand_in: &mut Request<()>) -> bool {
        let Ok(route) = Route::of(&self.0, stand_in) else {
            return false;
        };
        let fleet = self.0.fleet.as_ref();
        let heard_open = fleet.and_then(|fleet| fleet.heard_open(&route.host, &route.country));
        let status = route.with(None, |entry, moment| {
            entry.health.state().status(moment.now)
        });
        heard_open != Some(true) && matches!(status, Ok(Status::Closed))
    }
}
