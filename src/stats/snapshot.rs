use std::{fmt, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Figures, TierRow};
use crate::{
    Class, RouteState,
    attempt::{DialOutcome, LearnedLimit, LookalikeEvent, Pace},
    gateway::status::{GatewayState, GatewayStatus},
};

/// The host of the row that takes all routes past the bound. No real host has this name.
pub(super) const OTHER: &str = "(other)";

/// The columns of the printed table.
const TITLES: [&str; 18] = [
    "host", "from", "sent", "pages", "ok", "recent", "retries", "recent", "t/r/i", "p50", "p95",
    "kB/req", "kB/page", "done", "failed", "queued", "pace", "state",
];

/// The statistics of a [`StatsLayer`](super::StatsLayer) at one moment. It prints as a table.
///
/// With the `serde` feature it is `Serialize`.
#[derive(Clone, Debug)]
pub struct Snapshot {
    hosts: Vec<Row>,
    routes: Vec<Row>,
    gateway: Option<GatewayStatus>,
    tiers: Vec<TierRow>,
}

/// The statistics of one host or route.
#[derive(Clone, Debug)]
pub struct Row {
    pub(super) host: String,
    pub(super) country: Option<String>,
    pub(super) total: Figures,
    pub(super) recent: Figures,
    pub(super) queued: usize,
    pub(super) state: Option<RouteState>,
    pub(super) tier: Option<Arc<str>>,
    pub(super) pace: Option<(Instant, Pace)>,
}

impl Snapshot {
    pub(super) fn new(
        mut routes: Vec<Row>,
        gateway: Option<GatewayStatus>,
        tiers: Vec<TierRow>,
    ) -> Self {
        routes.sort_by(|a, b| (&a.host, &a.country).cmp(&(&b.host, &b.country)));
        let mut hosts = Vec::new();
        for routes in routes.chunk_by_mut(|a, b| a.host == b.host) {
            let Some(mut host) = routes.iter().cloned().reduce(Row::merge) else {
                continue;
            };
            for route in routes {
                route.pace = host.pace;
            }
            host.country = None;
            hosts.push(host);
        }
        Self {
            hosts,
            routes,
            gateway,
            tiers,
        }
    }

    /// One row per host, by name.
    pub fn hosts(&self) -> &[Row] {
        &self.hosts
    }

    /// One row per route, by host and country.
    pub fn routes(&self) -> &[Row] {
        &self.routes
    }

    /// The gateway's status, once a request has been to a `GatewayAuthLayer` below.
    pub fn gateway(&self) -> Option<&GatewayStatus> {
        self.gateway.as_ref()
    }

    /// One row for each tier that has been used, by name. There are none if the gateway has no tiers.
    pub fn tiers(&self) -> &[TierRow] {
        &self.tiers
    }

    /// What all requests have cost, given [`price_per_gigabyte`](crate::Gateway::price_per_gigabyte).
    pub fn cost(&self) -> Option<f64> {
        if !self.tiers.is_empty() {
            return self.tiers.iter().map(TierRow::cost).sum();
        }
        let bytes = self.hosts.iter().map(|it| it.total.bytes() as f64).sum();
        self.gateway.as_ref()?.cost_of(bytes)
    }

    /// What a thousand validated pages have cost, failures and cached pages included. See
    /// [`cost`](Self::cost).
    pub fn cost_per_thousand_pages(&self) -> Option<f64> {
        let cost = self.cost()?;
        let pages = |host: &Row| {
            host.total.pages() + host.total.cache_hits() + host.total.cache_revalidations()
        };
        let pages: u64 = self.hosts.iter().map(pages).sum();
        (pages > 0).then(|| cost / pages as f64 * 1000.0)
    }
}

impl Row {
    /// The host, or `(other)` for all routes past [`max_routes`](super::StatsLayer::max_routes).
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The route's country. A host's row has none.
    pub fn country(&self) -> Option<&str> {
        self.country.as_deref()
    }

    /// The statistics since the start.
    pub fn total(&self) -> &Figures {
        &self.total
    }

    /// The statistics of the last [`window`](super::StatsLayer::window).
    pub fn recent(&self) -> &Figures {
        &self.recent
    }

    /// How many requests wait in `HostLimitLayer`'s queue. This needs
    /// [`StatsLayer::requests`](super::StatsLayer::requests).
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// The route's state, or the worst among a host's routes. `None` with no breaker above.
    pub fn state(&self) -> Option<RouteState> {
        self.state
    }

    /// The tier that served its latest page, if there are tiers.
    pub fn tier(&self) -> Option<&str> {
        self.tier.as_deref()
    }

    /// The host's limit in requests per second, if it is paced.
    pub fn pace(&self) -> Option<f64> {
        self.pace?.1.rate()
    }

    /// The limit that the host was found to have, if any.
    pub fn learned_limit(&self) -> Option<LearnedLimit> {
        self.pace?.1.learned()
    }

    pub(super) fn is_empty(&self) -> bool {
        let total = &self.total;
        total.attempts() == 0 && total.requests() == 0 && total.bytes() == 0 && self.queued == 0
    }

    fn merge(mut self, other: Self) -> Self {
        self.total.add(&other.total);
        self.recent.add(&other.recent);
        self.queued += other.queued;
        self.state = self.state.max(other.state);
        self.tier = self.tier.or(other.tier);
        self.pace = self
            .pace
            .into_iter()
            .chain(other.pace)
            .max_by_key(|(heard, _)| *heard);
        self
    }

    /// Sums up the dials and the site's time, once a request has been answered on a new connection.
    fn dialling(&self) -> Option<String> {
        let total = &self.total;
        Some(format!(
            "set-up {} ms and site {} ms at the median; {} dials, {} raced, {} wasted, {} failed",
            total.setup_time(0.5)?.as_millis(),
            total.site_time(0.5)?.as_millis(),
            total.dials(),
            total.raced_dials(),
            total.dials_of(DialOutcome::Wasted),
            total.dials_of(DialOutcome::Failed),
        ))
    }

    fn cache(&self) -> Option<String> {
        let (hits, revalidations) = (self.total.cache_hits(), self.total.cache_revalidations());
        let megabytes = self.total.saved_bytes() as f64 / 1e6;
        let cost = self
            .total
            .saved_cost()
            .map_or(String::new(), |cost| format!(", worth {cost:.4}"));
        (hits + revalidations > 0).then(|| {
            format!("{hits} hits, {revalidations} not modified; saved {megabytes:.1} MB{cost}")
        })
    }

    fn lookalikes(&self) -> Option<String> {
        let counts = LookalikeEvent::ALL.map(|event| self.total.lookalikes(event));
        let [asked, marked, blocked, learned] = counts;
        counts.iter().any(|count| *count > 0).then(|| {
        format!("lookalikes: {learned} learned, {blocked} blocked, {marked} marked; {asked} extra requests")
    })
    }

    fn cells(&self, country: &str) -> [String; TITLES.len()] {
        fn or_dash<T>(value: Option<T>, write: impl FnOnce(T) -> String) -> String {
            value.map_or_else(|| "-".to_owned(), write)
        }
        let percent = |share| or_dash(share, |share: f64| format!("{:.1}%", share * 100.0));
        let millis = |time| or_dash(time, |time: Duration| format!("{} ms", time.as_millis()));
        let Self { total, recent, .. } = self;
        let about = if total.estimated_bytes() > 0 { "~" } else { "" };
        let size = |bytes| or_dash(bytes, |bytes: f64| format!("{about}{:.1}", bytes / 1000.0));
        let requests =
            |count: u64| or_dash((total.requests() > 0).then_some(count), |it| it.to_string());
        let retries = [Class::Transient, Class::Rate, Class::Identity].map(|class| {
            or_dash(total.retry_ratio_of(class), |share| {
                format!("{:.0}", share * 100.0)
            })
        });
        [
            self.host.clone(),
            country.to_owned(),
            total.attempts().to_string(),
            total.pages().to_string(),
            percent(total.success_rate()),
            percent(recent.success_rate()),
            percent(total.retry_ratio()),
            percent(recent.retry_ratio()),
            retries.join("/"),
            millis(total.p50()),
            millis(total.p95()),
            size(total.bytes_per_request()),
            size(total.bytes_per_page()),
            requests(total.requests_ok()),
            requests(total.requests_failed()),
            self.queued.to_string(),
            or_dash(self.pace(), |pace| format!("{pace:.1}/s")),
            or_dash(self.state, |state| state.to_string()),
        ]
    }
}

/// One line per route, and one more for a host that has several. `t/r/i` splits the retry ratio, in
/// percent, into Transient, Rate and Identity. `done` and `failed` count requests, and `~` marks an
/// estimate. A line on how all requests ended follows the table, then those on each host's learned limit
/// and lookalikes, one on all dials, the gateway's status, each tier, and the cost.
impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![TITLES.map(str::to_owned)];
        for (host, routes) in self
            .hosts
            .iter()
            .zip(self.routes.chunk_by(|a, b| a.host == b.host))
        {
            lines.extend((routes.len() > 1).then(|| host.cells("all")));
            lines.extend(
                routes
                    .iter()
                    .map(|route| route.cells(route.country().unwrap_or("-"))),
            );
        }
        let width = |column: usize| {
            lines
                .iter()
                .map(|line| line[column].len())
                .max()
                .unwrap_or(0)
        };
        let widths: [usize; TITLES.len()] = std::array::from_fn(width);
        for (number, line) in lines.iter().enumerate() {
            let newline = if number == 0 { "" } else { "\n" };
            write!(f, "{newline}{:<1$}", line[0], widths[0])?;
            for (cell, width) in line.iter().zip(widths).skip(1) {
                write!(f, "  {cell:>width$}")?;
            }
        }
        let all = self.hosts.iter().cloned().reduce(Row::merge);
        if let Some(all) = all.as_ref().filter(|all| all.total.requests() > 0) {
            let outcomes = all.total.outcomes();
            let outcomes: Vec<_> = outcomes
                .map(|(name, count)| format!("{count} {name}"))
                .collect();
            write!(f, "\nrequests: {}", outcomes.join(", "))?;
        }
        for host in &self.hosts {
            if let Some(limit) = host.learned_limit() {
                write!(f, "\n{}: {limit}", host.host)?;
            }
            if let Some(lookalikes) = host.lookalikes() {
                write!(f, "\n{}: {lookalikes}", host.host)?;
            }
        }
        if let Some(dialling) = all.as_ref().and_then(Row::dialling) {
            write!(f, "\ndialling: {dialling}")?;
        }
        if let Some(cache) = all.as_ref().and_then(Row::cache) {
            write!(f, "\ncache: {cache}")?;
        }
        let is_notable =
            |it: &&GatewayStatus| it.state() != GatewayState::Up || it.connection_limit().is_some();
        if let Some(status) = self.gateway().filter(is_notable) {
            write!(f, "\ngateway: {status}")?;
        }
        for tier in &self.tiers {
            let hosts = self
                .hosts
                .iter()
                .filter(|it| it.tier() == Some(tier.name()))
                .count();
            let megabytes = tier.bytes() as f64 / 1e6;
            write!(
                f,
                "\ntier {}: {hosts} hosts, {} pages, {megabytes:.1} MB",
                tier.name(),
                tier.pages()
            )?;
            if let Some(cost) = tier.cost() {
                write!(f, ", cost {cost:.4}")?;
            }
            if let Some(status) = tier.status().filter(is_notable) {
                write!(f, "; {status}")?;
            }
        }
        if let Some(cost) = self.cost() {
            write!(f, "\ncost: {cost:.4}")?;
        }
        if let Some(cost) = self.cost_per_thousand_pages() {
            write!(f, "; {cost:.4} for a thousand pages")?;
        }
        Ok(())
    }
}
