//! What the layer has learned of each host's responses.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::speeds::Speeds;
use crate::{
    lookalike::Memory,
    store::{Entry, Retention, Table},
    util::host::Host,
};

/// How long a host is remembered once it is no longer used.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Hosts(Table<Row>);

struct Row {
    learned: Learned,
    used: Instant,
}

#[derive(Default)]
pub(super) struct Learned {
    pub(super) speeds: Speeds,
    pub(super) pages: Option<Arc<Mutex<Memory>>>,
}

impl Hosts {
    pub(super) fn with<R>(&self, host: &Host, act: impl FnOnce(&mut Learned) -> R) -> R {
        let now = Instant::now();
        let new = || Row {
            learned: Learned::default(),
            used: now,
        };
        self.0.with(host.as_str(), now, new, |row| {
            if row.retention(now) == Retention::Expired {
                *row = new();
            }
            row.used = now;
            act(&mut row.learned)
        })
    }
}

impl Entry for Row {
    fn retention(&self, now: Instant) -> Retention {
        if now.saturating_duration_since(self.used) >= MEMORY {
            return Retention::Expired;
        }
        Retention::Evictable {
            troubled: false,
            used: self.used,
        }
    }
}
