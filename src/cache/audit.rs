//! Decides whether a host's validators can be trusted.
//!
//! Each page that is fetched whole a second time is evidence. A validator that differs for the same page
//! may be made for one exit, and would link it to the next. One that stays the same for a page that has
//! changed would serve stale pages.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED},
};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{entry::Entry, key, store::Store};

const MAX_HOSTS: usize = 10_000;
/// A validator is trusted once it has stayed the same for this many unchanged pages in a row.
const CONFIRMATIONS: u32 = 3;
/// A host's other revisits wait for those, but for no more than this many first ones.
const MOST_FIRST_AUDITS: u32 = 12;
/// After that, one revisit in this many is sent without validators: until one has been seen to change
/// with its page, and from then on.
const EARLY_AUDIT_INTERVAL: u32 = 20;
const AUDIT_INTERVAL: u32 = 50;

const KINDS: usize = 2;
/// Each validator, and the header in which it is sent back.
const VALIDATORS: [(HeaderName, HeaderName); KINDS] =
    [(ETAG, IF_NONE_MATCH), (LAST_MODIFIED, IF_MODIFIED_SINCE)];

/// Apache appends one of these to the tag of a compressed page, and then knows only the bare tag.
const CODING_SUFFIXES: [&str; 2] = ["-gzip\"", "-br\""];

pub(super) struct Audits(Cache<String, Arc<Host>>);

struct Host {
    name: String,
    /// A permit for each of the first audits. It is closed once they are done.
    first_audits: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    revisits: u32,
    /// It is random, so that each run audits other pages.
    first_audit: u32,
    has_moved: bool,
    unchanged: u32,
    confirmations: [u32; KINDS],
    /// This is stored, since a later run may see no page change before it trusts the validator.
    is_stuck: [bool; KINDS],
}

/// A request for a page that is stored with a validator.
pub(super) struct Revisit {
    host: Arc<Host>,
    permit: Option<OwnedSemaphorePermit>,
    pub(super) conditions: HeaderMap,
}

impl Default for Audits {
    fn default() -> Self {
        Self(Cache::new(MAX_HOSTS))
    }
}

impl Audits {
    pub(super) async fn revisit(
        &self,
        host: &str,
        stored: &Entry,
        store: &Store,
    ) -> Option<Revisit> {
        VALIDATORS
            .iter()
            .find(|(name, _)| stored.headers.contains_key(name))?;
        let load = async { Ok::<_, ()>(Host::load(host, store).await) };
        let host = self.0.get_or_insert_async(host, load).await.ok()?;
        let permit = host.first_audits.clone().acquire_owned().await.ok();

        let mut state = host.state.lock();
        state.revisits = state.revisits.wrapping_add(1);
        if state.revisits >= MOST_FIRST_AUDITS {
            host.first_audits.close();
        }
        let interval = match state.has_moved {
            true => AUDIT_INTERVAL,
            false => EARLY_AUDIT_INTERVAL,
        };
        let is_audit = state.revisits % interval == state.first_audit % interval;
        let mut conditions = HeaderMap::new();
        for (index, (name, condition)) in VALIDATORS.into_iter().enumerate() {
            let is_trusted = state.confirmations[index] >= CONFIRMATIONS && !state.is_stuck[index];
            if let Some(value) = stored.headers.get(name).filter(|_| is_trusted && !is_audit) {
                conditions.insert(condition, with_bare_tag(value).unwrap_or(value.clone()));
            }
        }
        drop(state);
        Some(Revisit {
            host,
            permit,
            conditions,
        })
    }
}

impl Host {
    async fn load(name: &str, store: &Store) -> Arc<Self> {
        let mark = store.get(key::of_host(name)).await.unwrap_or_default();
        let state = State {
            is_stuck: std::array::from_fn(|index| mark.get(index) == Some(&1)),
            first_audit: fastrand::u32(..),
            ..State::default()
        };
        Arc::new(Self {
            name: name.to_owned(),
            first_audits: Arc::new(Semaphore::new(CONFIRMATIONS as usize)),
            state: Mutex::new(state),
        })
    }
}

impl Revisit {
    /// Compares the page that the site has sent whole with the one that was stored.
    pub(super) async fn compare(mut self, old: &Entry, new: &Entry, store: &Store) {
        if let Some(mark) = self.count(old, new) {
            let host = &self.host.name;
            tracing::warn!(target: "tower_egress", event = "validator_stuck", host, "a page has changed and its validator has not, so it is no longer sent");
            store.put(key::of_host(host), mark).await;
        }
    }

    /// Returns the mark to store, if a validator has just been found stuck.
    fn count(&mut self, old: &Entry, new: &Entry) -> Option<Vec<u8>> {
        let is_same_page = old.body == new.body;
        let is_same_exit = old.origin.session.is_some() && old.origin.session == new.origin.session;
        let mut state = self.host.state.lock();
        let were_stuck = state.is_stuck;
        for (index, (name, _)) in VALIDATORS.iter().enumerate() {
            let Some(before) = old.headers.get(name) else {
                continue;
            };
            let confirmations = &mut state.confirmations[index];
            match (is_same_page, new.headers.get(name) == Some(before)) {
                (true, true) if !is_same_exit => *confirmations = confirmations.saturating_add(1),
                (true, false) => *confirmations = 0,
                (false, true) => state.is_stuck[index] = true,
                (false, false) => state.has_moved = true,
                (true, true) => {}
            }
        }
        if is_same_page && let Some(permit) = self.permit.take() {
            permit.forget();
            state.unchanged += 1;
        }
        if state.unchanged >= CONFIRMATIONS {
            self.host.first_audits.close();
        }
        (state.is_stuck != were_stuck).then(|| state.is_stuck.map(u8::from).into())
    }
}

/// `"x-gzip", "x"`, for `"x-gzip"`.
fn with_bare_tag(tag: &HeaderValue) -> Option<HeaderValue> {
    let tag = tag.to_str().ok()?;
    let bare = CODING_SUFFIXES
        .iter()
        .find_map(|suffix| tag.strip_suffix(suffix))?;
    format!("{tag}, {bare}\"").try_into().ok()
}
