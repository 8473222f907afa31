//! The rows of statistics, bounded in number.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard, RwLock};
use tokio::time::Instant;

use super::{
    figures::{Figures, Outcome, Sample},
    gateways::Gateways,
    metrics::{Labels, Meters},
    snapshot::{OTHER, Row},
};
use crate::{
    RouteState,
    attempt::{DialReport, LookalikeEvent, Observer, Pace, Saving},
    gateway::status::GatewayStatus,
    settings::LayerConfig,
    util::time::later,
};

/// How often a busy route sets the gauges that seldom change. An exporter with an idle timeout
/// drops a series that is not set.
const GAUGE_REFRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub(super) max_routes: usize,
    pub(super) window: Duration,
}

pub(super) struct Registry {
    options: Options,
    routes: RwLock<Routes>,
    other: Arc<Tally>,
    labels: Labels,
    pub(super) gateway: Arc<Gateways>,
}

crate::util::opaque_debug!(Registry);

struct Routes {
    by_host: HashMap<Box<str>, Vec<Arc<Tally>>>,
    count: usize,
    next_sweep: Instant,
}

/// The statistics of one route.
pub(super) struct Tally {
    host: Box<str>,
    country: Box<str>,
    half_window: Duration,
    counts: Mutex<Counts>,
    meters: Meters,
    gateway: Arc<Gateways>,
}

struct Counts {
    /// All that came before the two halves of the window.
    older: Figures,
    previous: Figures,
    current: Figures,
    turns_at: Instant,
    refresh_at: Instant,
    queued: usize,
    state: Option<RouteState>,
    /// The tier of the latest page.
    tier: Option<Arc<str>>,
    /// The host's pace, and when that was reported.
    pace: Option<(Instant, Pace)>,
}

impl crate::settings::LayerState<Options> for Registry {}

impl From<&LayerConfig<Options>> for Registry {
    fn from(config: &LayerConfig<Options>) -> Self {
        let options = config.settings;
        let labels = Labels::new(options.max_routes);
        let gateway = Arc::default();
        Self {
            options,
            routes: RwLock::new(Routes {
                by_host: HashMap::default(),
                count: 0,
                next_sweep: Instant::now(),
            }),
            other: Tally::new(OTHER, "", options, &labels, &gateway),
            labels,
            gateway,
        }
    }
}

impl Routes {
    fn find(&self, host: &str, country: &str) -> Option<Arc<Tally>> {
        self.by_host
            .get(host)?
            .iter()
            .find(|tally| *tally.country == *country)
            .cloned()
    }
}

impl Registry {
    pub(super) fn tally(&self, host: &str, country: &str) -> Arc<Tally> {
        let is_full = |routes: &Routes| routes.count >= self.options.max_routes;
        let routes = self.routes.read();
        if let Some(tally) = routes.find(host, country) {
            return tally;
        }
        let now = Instant::now();
        if is_full(&routes) && now < routes.next_sweep {
            return self.other.clone();
        }
        drop(routes);
        let mut routes = self.routes.write();
        if is_full(&routes) && now >= routes.next_sweep {
            self.sweep(&mut routes, now);
        }
        match routes.find(host, country) {
            Some(tally) => tally,
            None if is_full(&routes) => self.other.clone(),
            None => {
                let tally = Tally::new(host, country, self.options, &self.labels, &self.gateway);
                routes
                    .by_host
                    .entry(host.into())
                    .or_default()
                    .push(tally.clone());
                routes.count += 1;
                tally
            }
        }
    }

    /// Makes room by moving the totals of idle routes to the last row.
    fn sweep(&self, routes: &mut Routes, now: Instant) {
        routes.by_host.retain(|_, tallies| {
            tallies.retain(|tally| {
                // A request or a connection that holds the tally has more to add to it.
                let unheld = Arc::strong_count(tally) == 1;
                let counts = tally.counts(now);
                let is_quiet = |half: &Figures| half.attempts() + half.requests() == 0;
                let idle = unheld && is_quiet(&counts.previous) && is_quiet(&counts.current);
                if idle {
                    let mut other = self.other.counts.lock();
                    for figures in [&counts.older, &counts.previous, &counts.current] {
                        other.older.add(figures);
                    }
                }
                !idle
            });
            !tallies.is_empty()
        });
        routes.count = routes.by_host.values().map(Vec::len).sum();
        routes.next_sweep = later(now, self.options.window / 2);
    }

    pub(super) fn rows(&self) -> Vec<Row> {
        let routes = self.routes.read();
        let now = Instant::now();
        let tallies = routes.by_host.values().flatten().chain([&self.other]);
        tallies
            .map(|tally| tally.row(now))
            .filter(|row| !row.is_empty())
            .collect()
    }
}

impl Tally {
    fn new(
        host: &str,
        country: &str,
        options: Options,
        labels: &Labels,
        gateway: &Arc<Gateways>,
    ) -> Arc<Self> {
        let half_window = options.window / 2;
        let turns_at = later(Instant::now(), half_window);
        let counts = Mutex::new(Counts {
            older: Figures::default(),
            previous: Figures::default(),
            current: Figures::default(),
            turns_at,
            refresh_at: Instant::now(),
            queued: 0,
            state: None,
            tier: None,
            pace: None,
        });
        Arc::new(Self {
            host: host.into(),
            country: country.into(),
            half_window,
            counts,
            meters: labels.meters(host, country),
            gateway: gateway.clone(),
        })
    }

    fn counts(&self, now: Instant) -> MutexGuard<'_, Counts> {
        let mut guard = self.counts.lock();
        let counts = &mut *guard;
        for _ in 0..2 {
            if now >= counts.turns_at {
                let oldest =
                    std::mem::replace(&mut counts.previous, std::mem::take(&mut counts.current));
                counts.older.add(&oldest);
                counts.turns_at = later(counts.turns_at, self.half_window);
            }
        }
        if now >= counts.turns_at {
            counts.turns_at = later(now, self.half_window);
        }
        guard
    }

    pub(super) fn count(&self, sample: &Sample, now: Instant) {
        let mut counts = self.counts(now);
        counts.current.count(sample);
        if let Some(tier) = sample.tier.as_ref().filter(|_| sample.page) {
            counts.tier = Some(tier.clone());
            self.gateway.count(tier, 1, 0);
        }
        self.refresh_gauges(counts, now);
        self.meters.count(sample);
    }

    pub(super) fn count_request(&self, outcome: Outcome) {
        let now = Instant::now();
        let mut counts = self.counts(now);
        counts.current.requests[outcome.index()] += 1;
        self.refresh_gauges(counts, now);
        self.meters.request(outcome);
    }

    pub(super) fn count_saving(&self, saving: &Saving) {
        self.counts(Instant::now()).current.count_saving(saving);
        self.meters.saving(saving);
    }

    /// Counts the bytes of an attempt whose transport counts none.
    pub(super) fn count_estimate(&self, bytes: u64, now: Instant) {
        let mut counts = self.counts(now);
        let current = &mut counts.current;
        current.bytes = current.bytes.saturating_add(bytes);
        current.estimated_bytes = current.estimated_bytes.saturating_add(bytes);
        drop(counts);
        self.meters.bytes(bytes);
        self.meters.estimated_bytes(bytes);
    }

    pub(super) fn add_queued(&self, change: isize) {
        let mut counts = self.counts.lock();
        counts.queued = counts.queued.saturating_add_signed(change);
        self.meters.queued(counts.queued);
    }

    fn refresh_gauges(&self, mut counts: MutexGuard<'_, Counts>, now: Instant) {
        if now < counts.refresh_at {
            return;
        }
        counts.refresh_at = now + GAUGE_REFRESH;
        self.meters.queued(counts.queued);
        if let Some(state) = counts.state {
            self.meters.route(state);
        }
        drop(counts);
        self.gateway.refresh();
    }

    fn row(&self, now: Instant) -> Row {
        let counts = self.counts(now);
        let mut recent = counts.previous.clone();
        recent.add(&counts.current);
        let mut total = counts.older.clone();
        total.add(&recent);
        let country = (!self.country.is_empty()).then(|| self.country.to_string());
        Row {
            host: self.host.to_string(),
            country,
            total,
            recent,
            queued: counts.queued,
            state: counts.state,
            tier: counts.tier.clone(),
            pace: counts.pace,
        }
    }
}

impl Observer for Tally {
    fn on_route_state(&self, state: RouteState) {
        if *self.host == *OTHER {
            return;
        }
        // The gauge is set under the lock, so that it cannot disagree with the snapshot.
        let mut counts = self.counts.lock();
        if counts.state.replace(state) != Some(state) {
            self.meters.route(state);
        }
    }

    fn on_pace(&self, pace: &Pace) {
        if *self.host != *OTHER {
            self.counts.lock().pace = Some((Instant::now(), *pace));
            self.meters.pace(pace.rate());
        }
    }

    fn on_gateway(&self, status: &GatewayStatus) {
        self.gateway.set(status);
    }

    fn on_tier_bytes(&self, tier: &str, count: u64) {
        self.gateway.count(tier, 0, count);
    }

    fn on_lookalike(&self, event: LookalikeEvent) {
        self.counts(Instant::now()).current.lookalikes[event as usize] += 1;
        self.meters.lookalike(event);
    }

    fn on_dial(&self, dial: &DialReport) {
        self.counts(Instant::now()).current.count_dial(dial);
        self.meters.dial(dial);
    }

    fn on_bytes(&self, count: u64) {
        let mut counts = self.counts(Instant::now());
        counts.current.bytes = counts.current.bytes.saturating_add(count);
        drop(counts);
        self.meters.bytes(count);
    }
}
