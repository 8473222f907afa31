//! Lets identical requests share one fetch.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{entry::Entry, key::Key};

#[derive(Clone, Default)]
pub(super) struct Flights(Arc<Mutex<HashMap<Key, watch::Receiver<Option<Entry>>>>>);

pub(super) enum Joined {
    Leader(Flight),
    /// What the leader has fetched, if it could be stored.
    Follower(Option<Entry>),
}

/// Dropping it lets the followers go on.
pub(super) struct Flight {
    flights: Flights,
    key: Key,
    result: watch::Sender<Option<Entry>>,
}

impl Flights {
    pub(super) async fn join(&self, key: Key) -> Joined {
        let (result, receiver) = watch::channel(None);
        let mut leaders = self.0.lock().entry(key).or_insert(receiver).clone();
        if leaders.same_channel(&result.subscribe()) {
            let flights = self.clone();
            return Joined::Leader(Flight {
                flights,
                key,
                result,
            });
        }
        let fetched = leaders.wait_for(Option::is_some).await;
        Joined::Follower(fetched.ok().and_then(|entry| entry.clone()))
    }
}

impl Flight {
    pub(super) fn land(self, entry: Entry) {
        self.result.send_replace(Some(entry));
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.flights.0.lock().remove(&self.key);
    }
}
