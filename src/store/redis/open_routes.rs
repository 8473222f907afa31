//! Which of a host's routes are open, as Redis said in passing.
//!
//! The script that grants a slot sends the list along, which spares a request on a closed route a
//! round trip of its own.

use std::time::Duration;

use tokio::time::Instant;

use super::Redis;
use crate::{
    store::{Entry, Reply, Retention},
    util::host::Host,
};

/// How long a list is believed.
const LIFETIME: Duration = Duration::from_millis(250);

pub(super) struct OpenRoutes {
    heard: Instant,
    countries: Vec<String>,
}

impl Entry for OpenRoutes {
    fn retention(&self, now: Instant) -> Retention {
        if now - self.heard < LIFETIME {
            Retention::Pinned
        } else {
            Retention::Expired
        }
    }
}

impl Redis {
    /// Keeps the list that came with a reply.
    pub(crate) fn note_open_routes(&self, host: &Host, reply: &Reply) {
        let heard = Instant::now();
        let empty = || OpenRoutes {
            heard,
            countries: Vec::new(),
        };
        self.0.open_routes.with(host.key(), heard, empty, |list| {
            list.heard = heard;
            list.countries = reply.texts("open_route").map(str::to_owned).collect();
        });
    }

    /// Whether a route is open, if Redis said so or otherwise a moment ago.
    pub(crate) fn heard_open(&self, host: &Host, country: &str) -> Option<bool> {
        self.0.open_routes.get(host.key(), |list| {
            let open = list.countries.iter().any(|open| open == country);
            (list.heard.elapsed() < LIFETIME).then_some(open)
        })?
    }
}
