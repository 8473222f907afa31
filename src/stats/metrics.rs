//! Exports the statistics through the `metrics` facade.

use std::{collections::HashSet, sync::OnceLock};

use metrics::{Counter, Gauge, Histogram, Label, Unit, counter, gauge, histogram};
use parking_lot::Mutex;

use super::{figures::Sample, snapshot::OTHER};
use crate::{
    Class, RouteState,
    attempt::{DialOutcome, DialReport},
    gateway::status::{GatewayState, GatewayStatus},
};

const ATTEMPTS: &str = "egress_attempts_total";
const RETRIES: &str = "egress_retries_total";
const PAGES: &str = "egress_pages_total";
const BYTES: &str = "egress_transferred_bytes_total";
const DURATION: &str = "egress_attempt_duration_seconds";
const SITE_DURATION: &str = "egress_site_duration_seconds";
const SETUP_DURATION: &str = "egress_setup_duration_seconds";
const DIALS: &str = "egress_dials_total";
const RACED_DIALS: &str = "egress_raced_dials_total";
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
            labels,
            series: OnceLock::new(),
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
pub(super) struct Meters {
    /// Whether the labels name this route. Gauges are not set on the shared `other` series.
    own: bool,
    labels: [Label; 2],
    /// Registered on first use, by when the recorder is installed.
    series: OnceLock<Series>,
}

struct Series {
    attempts: [Counter; Class::ALL.len()],
    retries: [Counter; Class::ALL.len()],
    pages: Counter,
    bytes: Counter,
    duration: Histogram,
    site_duration: OnceLock<Histogram>,
    dials: OnceLock<DialSeries>,
    state: OnceLock<Gauge>,
    pace: OnceLock<Gauge>,
}

struct DialSeries {
    outcomes: [Counter; DialOutcome::ALL.len()],
    raced: Counter,
    setup_duration: Histogram,
}

impl Meters {
    fn series(&self) -> &Series {
        self.series.get_or_init(|| {
            describe();
            let route = || self.labels.to_vec();
            let by_class = |name: &'static str, class: Class| {
                counter!(
                    name,
                    [route(), vec![Label::new("class", class.as_str())]].concat()
                )
            };
            Series {
                attempts: Class::ALL.map(|class| by_class(ATTEMPTS, class)),
                retries: Class::ALL.map(|class| match class {
                    Class::Ok | Class::Terminal => Counter::noop(),
                    class => by_class(RETRIES, class),
                }),
                pages: counter!(PAGES, route()),
                bytes: counter!(BYTES, route()),
                duration: histogram!(DURATION, route()),
                site_duration: OnceLock::new(),
                dials: OnceLock::new(),
                state: OnceLock::new(),
                pace: OnceLock::new(),
            }
        })
    }

    pub(super) fn count(&self, sample: &Sample) {
        let series = self.series();
        series.attempts[sample.class as usize].increment(1);
        if let Some(class) = sample.retried {
            series.retries[class as usize].increment(1);
        }
        if sample.page {
            series.pages.increment(1);
        }
        series.duration.record(sample.latency);
        if let Some(time) = sample.site_time {
            let register = || histogram!(SITE_DURATION, self.labels.to_vec());
            series.site_duration.get_or_init(register).record(time);
        }
    }

    pub(super) fn dial(&self, dial: &DialReport) {
        let series = self.series().dials.get_or_init(|| {
            let route = || self.labels.to_vec();
            let by_outcome = |outcome: DialOutcome| {
                let label = Label::new("outcome", outcome.as_str());
                counter!(DIALS, [route(), vec![label]].concat())
            };
            DialSeries {
                outcomes: DialOutcome::ALL.map(by_outcome),
                raced: counter!(RACED_DIALS, route()),
                setup_duration: histogram!(SETUP_DURATION, route()),
            }
        });
        series.outcomes[dial.outcome() as usize].increment(1);
        if dial.is_rival() {
            series.raced.increment(1);
        }
        if let Some(time) = dial.setup_time() {
            series.setup_duration.record(time);
        }
    }

    pub(super) fn route(&self, state: RouteState) {
        if self.own {
            self.series()
                .state
                .get_or_init(|| gauge!(STATE, self.labels.to_vec()))
                .set(state as u8);
        }
    }

    pub(super) fn pace(&self, pace: Option<f64>) {
        if self.own {
            // The pace belongs to the host, whatever the country.
            let [host, _country] = &self.labels;
            let gauge = self
                .series()
                .pace
                .get_or_init(|| gauge!(PACE, vec![host.clone()]));
            gauge.set(pace.unwrap_or(0.0));
        }
    }

    pub(super) fn bytes(&self, count: u64) {
        self.series().bytes.increment(count);
    }
}

fn describe() {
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
