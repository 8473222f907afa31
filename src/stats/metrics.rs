//! Exports the statistics through the `metrics` facade.

use std::{collections::HashSet, sync::OnceLock, time::Duration};

use metrics::{Key, Label, Level, Metadata, Unit, counter, gauge, with_recorder};
use parking_lot::Mutex;

use super::{
    figures::{Outcome, Sample},
    snapshot::OTHER,
};
use crate::{
    Class, RouteState,
    attempt::{DialOutcome, DialReport, LookalikeEvent, Saving},
    gateway::status::{GatewayState, GatewayStatus},
};

static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

const REQUESTS: &str = "egress_requests_total";
const QUEUED: &str = "egress_queued_requests";
const NOT_MODIFIED: &str = "egress_not_modified_total";
const ESTIMATED_BYTES: &str = "egress_estimated_bytes_total";
const ATTEMPTS: &str = "egress_attempts_total";
const RETRIES: &str = "egress_retries_total";
const PAGES: &str = "egress_pages_total";
const BYTES: &str = "egress_transferred_bytes_total";
const DURATION: &str = "egress_attempt_duration_seconds";
const SITE_DURATION: &str = "egress_site_duration_seconds";
const SETUP_DURATION: &str = "egress_setup_duration_seconds";
const DIALS: &str = "egress_dials_total";
const RACED_DIALS: &str = "egress_raced_dials_total";
const LOOKALIKES: &str = "egress_lookalikes_total";
const TIER_PAGES: &str = "egress_tier_pages_total";
const TIER_BYTES: &str = "egress_tier_bytes_total";
const TIER_PRICE: &str = "egress_tier_price_per_gigabyte";
const CACHED: &str = "egress_cached_responses_total";
const SAVED_BYTES: &str = "egress_saved_bytes_total";
const STATE: &str = "egress_route_state";
const PACE: &str = "egress_host_pace_per_second";
const GATEWAY_STATE: &str = "egress_gateway_state";
const CONNECTION_LIMIT: &str = "egress_gateway_connection_limit";
const BARRED: &str = "egress_gateway_barred_targets";

pub(super) fn gateway(status: &GatewayStatus) {
    describe();
    let state = match status.state() {
        GatewayState::Up => 0,
        GatewayState::Barring => 1,
        GatewayState::Full => 2,
        GatewayState::NoExits => 3,
        GatewayState::Down => 4,
        GatewayState::Refused => 5,
        GatewayState::Spent => 6,
    };
    let limit = status.connection_limit().unwrap_or(0);
    let labels = || vec![Label::new("gateway", status.address().to_owned())];
    gauge!(GATEWAY_STATE, labels()).set(state);
    gauge!(CONNECTION_LIMIT, labels()).set(limit as f64);
    gauge!(BARRED, labels()).set(status.barred() as f64);
    if let Some((tier, price)) = status.tier.as_deref().zip(status.price_per_gigabyte) {
        gauge!(TIER_PRICE, "tier" => tier.to_owned()).set(price);
    }
}

pub(super) fn tier(name: &str, pages: u64, bytes: u64) {
    counter!(TIER_PAGES, "tier" => name.to_owned()).increment(pages);
    counter!(TIER_BYTES, "tier" => name.to_owned()).increment(bytes);
}

/// The routes that have labels of their own. A series cannot be unregistered, so none is evicted.
pub(super) struct Labels {
    max_routes: usize,
    routes: Mutex<HashSet<(String, String)>>,
}

impl Labels {
    pub(super) fn new(max_routes: usize) -> Self {
        Self {
            max_routes,
            routes: Mutex::default(),
        }
    }

    pub(super) fn meters(&self, host: &str, country: &str) -> Meters {
        let own = host != OTHER && self.admit(host, country);
        let labels = if own {
            route_labels(host, country)
        } else {
            route_labels(OTHER, "")
        };
        Meters {
            own,
            is_other: host == OTHER,
            labels,
            series: OnceLock::new(),
            requests: OnceLock::new(),
            dials: OnceLock::new(),
        }
    }

    /// Returns whether a route has, or can still get, labels of its own.
    fn admit(&self, host: &str, country: &str) -> bool {
        let route = (host.to_owned(), country.to_owned());
        let mut routes = self.routes.lock();
        if routes.len() < self.max_routes {
            routes.insert(route);
            return true;
        }
        routes.contains(&route)
    }
}

fn route_labels(host: &str, country: &str) -> [Label; 2] {
    [
        Label::new("host", host.to_owned()),
        Label::new("country", country.to_owned()),
    ]
}

/// The series of one route.
///
/// These are keys, and not handles. An exporter with an idle timeout forgets a quiet series, and
/// would never see what is added to its old handle.
pub(super) struct Meters {
    /// Whether the labels name this route. Gauges are not set on the shared `other` series.
    own: bool,
    /// Whether this is the row of all routes that have none of their own.
    is_other: bool,
    labels: [Label; 2],
    // Each group is registered on first use, by when the recorder is installed.
    series: OnceLock<Box<Series>>,
    requests: OnceLock<Vec<Key>>,
    dials: OnceLock<Box<DialSeries>>,
}

struct Series {
    attempts: [Key; Class::ALL.len()],
    retries: [Option<Key>; Class::ALL.len()],
    pages: Key,
    not_modified: Key,
    bytes: Key,
    estimated_bytes: Key,
    duration: Key,
    site_duration: Key,
    state: Key,
    pace: Key,
    queued: Key,
}

struct DialSeries {
    outcomes: [Key; DialOutcome::ALL.len()],
    raced: Key,
    setup_duration: Key,
}

impl Meters {
    fn key(&self, name: &'static str) -> Key {
        Key::from_parts(name, self.labels.to_vec())
    }

    /// Starts a counter at zero, so that Prometheus sees its first increase.
    fn counter(&self, name: &'static str, label: Option<(&'static str, &'static str)>) -> Key {
        let label = label.map(|(name, value)| Label::new(name, value));
        let key = self.key(name).with_extra_labels(Vec::from_iter(label));
        increment(&key, 0);
        key
    }

    fn series(&self) -> &Series {
        self.series.get_or_init(|| {
            describe();
            let by_class = |name, class: Class| self.counter(name, Some(("class", class.as_str())));
            // The pace belongs to the host, whatever the country.
            let [host, _country] = &self.labels;
            Box::new(Series {
                attempts: Class::ALL.map(|class| by_class(ATTEMPTS, class)),
                retries: Class::ALL.map(|class| match class {
                    Class::Ok | Class::Terminal => None,
                    class => Some(by_class(RETRIES, class)),
                }),
                pages: self.counter(PAGES, None),
                not_modified: self.counter(NOT_MODIFIED, None),
                bytes: self.counter(BYTES, None),
                estimated_bytes: self.key(ESTIMATED_BYTES),
                duration: self.key(DURATION),
                site_duration: self.key(SITE_DURATION),
                state: self.key(STATE),
                pace: Key::from_parts(PACE, vec![host.clone()]),
                queued: self.key(QUEUED),
            })
        })
    }

    pub(super) fn count(&self, sample: &Sample) {
        let series = self.series();
        increment(&series.attempts[sample.class as usize], 1);
        if let Some(class) = sample.retried
            && let Some(retries) = &series.retries[class as usize]
        {
            increment(retries, 1);
        }
        if sample.page {
            increment(&series.pages, 1);
        }
        if sample.not_modified {
            increment(&series.not_modified, 1);
        }
        record(&series.duration, sample.latency);
        if let Some(time) = sample.site_time {
            record(&series.site_duration, time);
        }
    }

    pub(super) fn request(&self, outcome: Outcome) {
        let requests = self.requests.get_or_init(|| {
            describe();
            let register = |it: Outcome| self.counter(REQUESTS, Some(("outcome", it.as_str())));
            Outcome::all().map(register).collect()
        });
        increment(&requests[outcome.index()], 1);
    }

    pub(super) fn dial(&self, dial: &DialReport) {
        let series = self.dials.get_or_init(|| {
            describe();
            let register = |it: DialOutcome| self.counter(DIALS, Some(("outcome", it.as_str())));
            Box::new(DialSeries {
                outcomes: DialOutcome::ALL.map(register),
                raced: self.counter(RACED_DIALS, None),
                setup_duration: self.key(SETUP_DURATION),
            })
        });
        increment(&series.outcomes[dial.outcome() as usize], 1);
        if dial.is_rival() {
            increment(&series.raced, 1);
        }
        if let Some(time) = dial.setup_time() {
            record(&series.setup_duration, time);
        }
    }

    pub(super) fn lookalike(&self, event: LookalikeEvent) {
        increment(
            &self.counter(LOOKALIKES, Some(("event", event.as_str()))),
            1,
        );
    }

    pub(super) fn saving(&self, saving: &Saving) {
        let source = if saving.was_revalidated {
            "revalidated"
        } else {
            "hit"
        };
        increment(&self.counter(CACHED, Some(("source", source))), 1);
        increment(&self.key(SAVED_BYTES), saving.bytes);
    }

    pub(super) fn route(&self, state: RouteState) {
        if self.own {
            set(&self.series().state, f64::from(state as u8));
        }
    }

    pub(super) fn pace(&self, pace: Option<f64>) {
        if self.own {
            set(&self.series().pace, pace.unwrap_or(0.0));
        }
    }

    pub(super) fn queued(&self, count: usize) {
        if self.own || self.is_other {
            set(&self.series().queued, count as f64);
        }
    }

    pub(super) fn bytes(&self, count: u64) {
        increment(&self.series().bytes, count);
    }

    pub(super) fn estimated_bytes(&self, count: u64) {
        increment(&self.series().estimated_bytes, count);
    }
}

fn increment(key: &Key, count: u64) {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(count);
}

fn set(key: &Key, value: f64) {
    with_recorder(|recorder| recorder.register_gauge(key, &METADATA)).set(value);
}

fn record(key: &Key, time: Duration) {
    with_recorder(|recorder| recorder.register_histogram(key, &METADATA)).record(time);
}

/// Describes every series, and registers the one that no route has.
fn describe() {
    #[cfg(feature = "dead-letter")]
    crate::util::metrics::count_not_parked(0);
    metrics::describe_counter!(REQUESTS, "Requests, by how they ended after all attempts.");
    metrics::describe_gauge!(QUEUED, "Requests that wait in their host's queue.");
    metrics::describe_counter!(NOT_MODIFIED, "Responses with the status 304.");
    metrics::describe_counter!(
        ESTIMATED_BYTES,
        Unit::Bytes,
        "The part of the transferred bytes that is an estimate."
    );
    metrics::describe_counter!(ATTEMPTS, "Attempts, by the class of their verdict.");
    metrics::describe_counter!(
        RETRIES,
        "Attempts that were retries, by the class of the failure before."
    );
    metrics::describe_counter!(PAGES, "Validated 2xx responses.");
    metrics::describe_counter!(
        BYTES,
        Unit::Bytes,
        "Bytes on the gateway connection, both ways."
    );
    metrics::describe_histogram!(
        DURATION,
        Unit::Seconds,
        "Time from an attempt's start to its verdict."
    );
    metrics::describe_histogram!(
        SITE_DURATION,
        Unit::Seconds,
        "Time from sending a request on an open connection to the verdict on the site's answer."
    );
    metrics::describe_histogram!(
        SETUP_DURATION,
        Unit::Seconds,
        "Time from the start of a dial until its connection is ready."
    );
    metrics::describe_counter!(DIALS, "Dials to the gateway: used, wasted or failed.");
    metrics::describe_counter!(
        RACED_DIALS,
        "Dials that were so slow that they got a rival."
    );
    metrics::describe_counter!(
        LOOKALIKES,
        "Steps in finding unnamed block pages: asked, marked, blocked or learned."
    );
    metrics::describe_counter!(
        TIER_PAGES,
        "Validated 2xx responses, by the tier that served them."
    );
    metrics::describe_counter!(TIER_BYTES, Unit::Bytes, "Billed bytes, by tier.");
    metrics::describe_gauge!(TIER_PRICE, "The price of a tier's gigabyte.");
    metrics::describe_counter!(CACHED, "Responses from the cache: hit or revalidated.");
    metrics::describe_counter!(SAVED_BYTES, Unit::Bytes, "Bytes that the cache has saved.");
    metrics::describe_gauge!(STATE, "The route's state: 0 healthy, 1 degraded, 2 open.");
    metrics::describe_gauge!(
        PACE,
        "Requests a second that the host is held to, or 0 for no limit."
    );
    metrics::describe_gauge!(
        GATEWAY_STATE,
        "The gateway's state: 0 up, 1 barring, 2 full, 3 no exits, 4 down, 5 refused, 6 spent."
    );
    metrics::describe_gauge!(
        CONNECTION_LIMIT,
        "The most connections that are opened to the gateway at once, or 0 for no limit."
    );
    metrics::describe_gauge!(
        BARRED,
        "Hosts or leases that the gateway has barred lately."
    );
}
