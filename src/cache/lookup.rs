//! One request's way through the cache.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode,
    header::{self, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, SET_COOKIE},
    response::Parts,
};
use http_body::Body;
use tower_egress::{Bill, Class, ClassifyLayer, Party, Verdict, attempt::Saving, auth::Preview};

use super::{
    Cached, Shared, Source,
    audit::Revisit,
    check::Check,
    entry::{self, Entry},
    flights::{Flight, Joined},
    key::{self, Key},
};

/// A permanent redirect is followed for this long with nothing sent.
const REDIRECT_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Stored redirects are followed for this many hops of a request.
const STORED_HOPS: u32 = 3;

/// A request with one of these asks for something other than the page.
const NOT_CACHED: [HeaderName; 4] = [
    header::RANGE,
    header::IF_NONE_MATCH,
    header::IF_MODIFIED_SINCE,
    header::UPGRADE,
];

pub(super) struct Lookup {
    shared: Arc<Shared>,
    key: Key,
    host: String,
    preview: Preview,
    max_age: Duration,
    check: Option<Check>,
}

pub(super) enum Begun {
    Hit(Response<Bytes>),
    Miss(Box<Miss>),
}

/// A request that is sent to the site.
pub(super) struct Miss {
    lookup: Lookup,
    stored: Option<Entry>,
    revisit: Option<Revisit>,
    flight: Option<Flight>,
}

impl Lookup {
    pub(super) fn new<B: Body>(
        shared: &Arc<Shared>,
        request: &Request<B>,
        preview: Preview,
        max_age: Duration,
        classify: Option<&ClassifyLayer>,
    ) -> Option<Self> {
        let is_cached = request.method() == Method::GET
            && request.body().size_hint().exact() == Some(0)
            && !preview.has_cookie_jar
            && !preview.has_identity_headers
            && !NOT_CACHED
                .iter()
                .any(|name| preview.headers.contains_key(name));
        let host = request.uri().host().filter(|_| is_cached)?;
        Some(Self {
            shared: shared.clone(),
            key: key::of_page(request.uri(), &preview),
            host: host.to_ascii_lowercase(),
            preview,
            max_age,
            check: classify.map(|layer| Check::new(layer, request)),
        })
    }

    pub(super) async fn begin(self) -> Begun {
        let Shared {
            store,
            audits,
            flights,
        } = &*self.shared;
        let flight = match flights.join(self.key).await {
            Joined::Leader(flight) => Some(flight),
            Joined::Follower(entry) => match self.usable(entry).await {
                Some(entry) => return hit(entry),
                None => None,
            },
        };
        let stored = store
            .get(self.key)
            .await
            .and_then(|bytes| Entry::decode(&bytes, self.key));
        let stored = self.usable(stored).await;
        let mut revisit = None;
        if let Some(entry) = &stored {
            if self.is_fresh(entry) {
                flight.into_iter().for_each(|it| it.land(entry.clone()));
                return hit(entry.clone());
            }
            if entry.status == StatusCode::OK {
                revisit = audits.revisit(&self.host, entry, store).await;
            }
        }
        Begun::Miss(Box::new(Miss {
            lookup: self,
            stored,
            revisit,
            flight,
        }))
    }

    /// Returns the entry if it can be this request's answer.
    async fn usable(&self, entry: Option<Entry>) -> Option<Entry> {
        let entry = entry?;
        let variant = key::of_variant(&entry.headers, &self.preview.headers);
        // A stored redirect may have been a block, or be a part of a loop that the site has undone.
        let doubts_redirects = self.preview.is_restarted || self.preview.redirects >= STORED_HOPS;
        if variant != Some(entry.origin.variant)
            || doubts_redirects && entry.status.is_redirection()
        {
            return None;
        }
        match &self.check {
            Some(check) => check.passes(&entry).await.then_some(entry),
            None => Some(entry),
        }
    }

    fn is_fresh(&self, entry: &Entry) -> bool {
        let forbids_it = |value: &HeaderValue| {
            value
                .to_str()
                .is_ok_and(|it| it.contains("no-store") || it.contains("no-cache"))
        };
        let is_permanent = matches!(entry.status.as_u16(), 301 | 308)
            && !entry
                .headers
                .get_all(header::CACHE_CONTROL)
                .iter()
                .any(forbids_it);
        entry.age() < self.max_age || (is_permanent && entry.age() < REDIRECT_LIFETIME)
    }

    async fn put(&self, entry: &Entry) {
        if let Some(bytes) = entry.encode(self.key) {
            self.shared.store.put(self.key, bytes).await;
        }
    }
}

impl Miss {
    pub(super) fn add_validators(&self, headers: &mut HeaderMap) {
        headers.extend(self.revisit.iter().flat_map(|it| it.conditions.clone()));
    }

    /// Whether the response is a page that has passed, and that can be read without waiting for long.
    pub(super) fn wants_body(&self, head: &Parts) -> bool {
        let is_live = |kind: &HeaderValue| {
            kind.as_bytes()
                .to_ascii_lowercase()
                .starts_with(b"text/event-stream")
        };
        let verdict = head.extensions.get::<Verdict>();
        head.status == StatusCode::OK
            && verdict
                .is_none_or(|it| it.class() == Class::Ok && it.is_buffered() && !it.is_lookalike())
            && !head.headers.get(CONTENT_TYPE).is_some_and(is_live)
    }

    /// Stores the response. After a 304, makes `head` that of the stored page, and returns its body.
    pub(super) async fn end(mut self, head: &mut Parts, page: Option<Bytes>) -> Option<Bytes> {
        let was_conditional = self
            .revisit
            .as_ref()
            .is_some_and(|it| !it.conditions.is_empty());
        if let Some(mut entry) = self
            .stored
            .take_if(|_| was_conditional && head.status == StatusCode::NOT_MODIFIED)
        {
            entry.origin.checked_at = entry::now();
            if !self.lookup.max_age.is_zero() {
                self.lookup.put(&entry).await;
            }
            self.flight
                .into_iter()
                .for_each(|it| it.land(entry.clone()));
            return Some(restore(entry, head, Source::Revalidated));
        }

        let body = page.or_else(|| is_plain_redirect(head).then(Bytes::new))?;
        let variant = key::of_variant(&head.headers, &self.lookup.preview.headers)?;
        let entry = Entry::new(head, body, variant);
        let has_changed = self
            .stored
            .as_ref()
            .map(|old| old.status != entry.status || old.body != entry.body);
        head.extensions.insert(Cached {
            source: Source::Site,
            has_changed,
        });
        if let Some((revisit, old)) = self
            .revisit
            .zip(self.stored)
            .filter(|_| entry.status == StatusCode::OK)
        {
            revisit
                .compare(&old, &entry, &self.lookup.shared.store)
                .await;
        }
        self.lookup.put(&entry).await;
        self.flight?.land(entry);
        None
    }
}

/// The next hop may need a cookie that a redirect sets, and cookies are not stored.
fn is_plain_redirect(head: &Parts) -> bool {
    matches!(head.status.as_u16(), 301..=303 | 307 | 308)
        && head.headers.contains_key(LOCATION)
        && !head.headers.contains_key(SET_COOKIE)
        && head
            .extensions
            .get()
            .is_none_or(|it: &Verdict| it.class() == Class::Ok)
}

fn hit(entry: Entry) -> Begun {
    let (mut head, ()) = Response::new(()).into_parts();
    let body = restore(entry, &mut head, Source::Store);
    Begun::Hit(Response::from_parts(head, body))
}

fn restore(entry: Entry, head: &mut Parts, source: Source) -> Bytes {
    let was_revalidated = source == Source::Revalidated;
    let bill = head.extensions.get::<Bill>();
    let billed = bill.map_or(0, Bill::bytes);
    let paid = bill.and_then(Bill::cost).unwrap_or_default();
    let saving = Saving {
        was_revalidated,
        bytes: entry.origin.billed.saturating_sub(billed),
        cost: entry.origin.cost.map(|cost| (cost - paid).max(0.0)),
    };

    head.status = entry.status;
    head.headers = entry.headers;
    head.headers
        .try_insert(CONTENT_LENGTH, entry.body.len().into())
        .ok();
    let verdict = head
        .extensions
        .remove()
        .unwrap_or_else(|| Verdict::new(Class::Ok, Party::Local, "cache"));
    head.extensions.insert(verdict.with_status(entry.status));
    head.extensions.insert(saving);
    head.extensions.insert(Cached {
        source,
        has_changed: was_revalidated.then_some(false),
    });
    entry.body
}
