//! Which of a host's routes are open, as reported in another script's reply.
//!
//! The script that grants a slot also returns the list, which saves a round trip for a request on a
//! closed route.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    store::{Entry, Reply, Retention, Table},
    util::host::Host,
};

/// How long a list stays valid.
const LIFETIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct OpenRoutes(Table<List>);

struct List {
    heard: Instant,
    countries: Vec<String>,
}

impl Entry for List {
    fn retention(&self, now: Instant) -> Retention {
        if now - self.heard < LIFETIME {
            Retention::Pinned
        } else {
            Retention::Expired
        }
    }
}

impl OpenRoutes {
    pub(super) fn note(&self, host: &Host, reply: &Reply) {
        let heard = Instant::now();
        let empty = || List {
            heard,
            countries: Vec::new(),
        };
        self.0.with(host.key(), heard, empty, |list| {
            list.heard = heard;
            list.countries = reply.texts("open_route").map(str::to_owned).collect();
        });
    }

    pub(super) fn heard_open(&self, host: &Host, country: &str) -> Option<bool> {
        self.0.get(host.key(), |list| {
            let open = list.countries.iter().any(|open| open == country);
            (list.heard.elapsed() < LIFETIME).then_some(open)
        })?
    }
}
