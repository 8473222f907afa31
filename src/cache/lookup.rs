//! One request's way through the cache.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, Method, Request, Response, StatusCode,
    header::{self, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, SET_COOKIE},
    response::Parts,
};
use http_body::Body;
use tower_egress::{Bill, Class, Party, Verdict, attempt::Saving, auth::Preview};

use super::{
    Cached, Shared, Source,
    audit::Revisit,
    entry::{self, Entry},
    flights::{Flight, Joined},
    key::{self, Key},
};

/// A permanent redirect is followed for this long with nothing sent.
const REDIRECT_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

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
    ) -> Option<Self> {
        let is_cached = request.method() == Method::GET
            && request.body().size_hint().exact() == Some(0)
            && !preview.has_cookie_jar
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
            Joined::Follower(Some(entry)) if self.fits(&entry) => return hit(entry),
            Joined::Follower(_) => None,
        };
        let stored = store
            .get(self.key)
            .await
            .and_then(|bytes| Entry::decode(&bytes, self.key));
        let stored = stored.filter(|entry| self.fits(entry));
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

    /// A redirect that has led to a block may have been the block itself.
    fn fits(&self, entry: &Entry) -> bool {
        key::of_variant(&entry.headers, &self.preview.headers) == Some(entry.origin.variant)
            && !(self.preview.is_restarted && entry.status.is_redirection())
    }

    fn is_fresh(&self, entry: &Entry) -> bool {
        let is_permanent = matches!(entry.status.as_u16(), 301 | 308);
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
        let is_live = |kind: &http::HeaderValue| {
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
