//! Sites with several troubles at once, drawn at random, and a crawl of one with and without adapting.
//!
//! `benches/adapting.rs` uses it too.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use fastrand::Rng;
use http::Request;
use tokio::{task::JoinSet, time::Instant};
use tower::{ServiceBuilder, ServiceExt};
use tower_egress::{
    test_util::{Hit, Mock, Reply},
    *,
};

use crate::site::*;

/// Bounds the cost of a fast site.
const MOST_PAGES: f64 = 6000.0;
const FEWEST_PAGES: f64 = 300.0;

/// A slow exit takes this many times as long as the site, over this many chunks.
const SLOWNESS: f64 = 20.0;
const CHUNKS: usize = 10;

#[derive(Clone, Copy, Debug)]
enum Failure {
    Status(u16),
    Reset,
    Hang,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exits {
    Rotating,
    Pooled,
    Sticky,
}

#[derive(Clone, Debug)]
pub struct TroubledSite {
    seed: u64,
    pages: u64,
    /// How many requests the program has under way.
    callers: u64,
    concurrency: usize,
    exits: Exits,
    latency: f64,
    timeout: f64,
    /// The share of URLs that always fail.
    broken: Option<(f64, Failure)>,
    /// Its start and its end.
    outage: Option<(f64, f64, Failure)>,
    /// Requests queue for these, which work off abandoned ones too.
    workers: Option<usize>,
    /// Requests a second, in all and for each address.
    limit: Option<(f64, Failure)>,
    address_limit: Option<f64>,
    /// The shares of exits that are blocked, that other customers have used up, and that are slow.
    blocked_exits: f64,
    spent_exits: f64,
    slow_exits: f64,
}

pub struct Run {
    pub delivered: u64,
    pub seconds: f64,
    refused_for_pace: bool,
}

/// How adapting compares with fixed settings.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    /// Of the pages that the best fixed setting delivers.
    pub pages: f64,
    /// Of the time with `adaptive = false`, if that loses no page and is never refused for its pace.
    pub time: Option<f64>,
}

/// With the probability `chance`, what `draw` gives.
fn maybe<T>(dice: &mut Rng, chance: f64, draw: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (dice.f64() < chance).then(|| draw(dice))
}

/// A number from 0 to 1 that depends on `key` alone.
fn lot(key: impl Hash) -> f64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    Rng::with_seed(hasher.finish()).f64()
}

fn log_loss(page: u64, error: &Error) {
    let attempts: Vec<_> = error.attempts().iter().map(Verdict::to_string).collect();
    tracing::debug!(page, reason = ?error.reason(), ?attempts, "a good page is lost");
}

impl Failure {
    fn reply(self, after: f64) -> Reply {
        match self {
            Self::Status(status) => Reply::status(status).after(after),
            Self::Reset => Reply::reset().after(after),
            Self::Hang => Reply::page().after(f64::MAX),
        }
    }
}

impl TroubledSite {
    pub fn draw(seed: u64) -> Self {
        use Failure::*;

        let dice = &mut Rng::with_seed(seed);
        let one_of = |dice: &mut Rng, all: &[Failure]| all[dice.usize(..all.len())];
        let callers = spread(dice, 1.0, 2001.0) as u64;
        let concurrency = spread(dice, 4.0, 33.0) as usize;
        let latency = spread(dice, 0.05, 1.0);
        let workers = maybe(dice, 0.3, |dice| dice.usize(1..=concurrency / 2));
        let at_once = workers.unwrap_or(concurrency).min(callers as usize);
        let pace = at_once as f64 / latency;
        let pages = (pace * spread(dice, 60.0, 600.0)).clamp(FEWEST_PAGES, MOST_PAGES);
        let exits = [Exits::Rotating, Exits::Pooled, Exits::Sticky][dice.usize(..3)];
        Self {
            seed,
            pages: pages as u64,
            callers,
            concurrency,
            exits,
            latency,
            timeout: spread(dice, 4.0 * latency, 30.0).max(2.0),
            broken: maybe(dice, 0.6, |dice| {
                let failures = [403, 403, 500, 503, 404].map(Status);
                (0.4 * dice.f64(), one_of(dice, &failures))
            }),
            outage: maybe(dice, 0.4, |dice| {
                let start = (1.2 * dice.f64() - 0.2).max(0.0) * pages / pace;
                let failure = one_of(dice, &[Status(503), Status(502), Reset, Hang]);
                (start, start + spread(dice, 1.0, 200.0), failure)
            }),
            workers,
            limit: maybe(dice, 0.2, |dice| {
                let failure = one_of(dice, &[Status(429), Status(503), Status(403)]);
                ((pace / spread(dice, 0.5, 8.0)).max(1.0), failure)
            }),
            address_limit: maybe(dice, 0.2, |dice| spread(dice, 1.0, 10.0)),
            blocked_exits: 0.0,
            spent_exits: maybe(dice, 0.15, |dice| 0.01 * dice.f64())
                .filter(|_| exits != Exits::Sticky)
                .unwrap_or(0.0),
            slow_exits: maybe(dice, 0.3, |dice| 0.05 * dice.f64()).unwrap_or(0.0),
        }
    }

    /// The same site, but it blocks up to a quarter of exits.
    pub fn blocking_exits(self) -> Self {
        Self {
            blocked_exits: 0.25 * lot((self.seed, "b")),
            ..self
        }
    }

    /// A site with no limit, whose blocks look like its broken URLs.
    pub fn with_blocked_exits(seed: u64) -> Self {
        Self {
            seed,
            pages: 4000,
            callers: 1000,
            concurrency: 8,
            exits: Exits::Rotating,
            latency: 0.4,
            timeout: 30.0,
            broken: Some((0.2, Failure::Status(403))),
            outage: None,
            workers: None,
            limit: None,
            address_limit: None,
            blocked_exits: 0.15,
            spent_exits: 0.0,
            slow_exits: 0.0,
        }
    }

    pub fn limit(&self) -> Limit {
        Limit::new().concurrency(self.concurrency)
    }

    pub fn compare(&self) -> Comparison {
        let adapting = self.crawl(self.limit());
        let plain = self.crawl(self.limit().adaptive(false));
        let good = (0..self.pages)
            .filter(|page| !self.is_broken(*page))
            .count() as u64;
        // No setting can deliver more than all.
        let best = match adapting.delivered.max(plain.delivered) {
            most if most == good => good,
            _ => self.best_fixed().max(plain.delivered),
        };
        let is_comparable = plain.delivered == good && !plain.refused_for_pace;
        Comparison {
            pages: adapting.delivered as f64 / best.max(1) as f64,
            time: is_comparable.then(|| adapting.seconds / plain.seconds),
        }
    }

    /// The most pages that settings deliver which are chosen with knowledge of the site.
    fn best_fixed(&self) -> u64 {
        let rates = [self.limit.map(|(rate, _)| rate), self.address_limit];
        let rate = rates.into_iter().flatten().fold(f64::INFINITY, f64::min);
        let crawl = |concurrency| {
            let limit = Limit::new().concurrency(concurrency).rate(0.9 * rate);
            self.crawl(limit.adaptive(false)).delivered
        };
        crawl(1).max(crawl(self.workers.unwrap_or(self.concurrency)))
    }

    fn is_broken(&self, page: u64) -> bool {
        (self.broken).is_some_and(|(share, _)| lot((self.seed, page)) < share)
    }

    pub fn crawl(&self, limit: Limit) -> Run {
        on_paused_clock(self.seed, async {
            let start = Instant::now();
            let refusals = Arc::<AtomicU64>::default();
            let gateway = Gateway::new("http://127.0.0.1:1", "account", "password").unwrap();
            let lease = match self.exits {
                Exits::Rotating => Lease::rotating(),
                Exits::Pooled => Lease::pooled("pool"),
                Exits::Sticky => Lease::sticky("one"),
            };
            let rules = Rules::new().timeout(Duration::from_secs_f64(self.timeout));
            let client = ServiceBuilder::new()
                .layer(IdentityRetryLayer::new())
                .layer(HostLimitLayer::new().defaults(limit))
                .layer(CircuitBreakerLayer::new())
                .layer(ClassifyLayer::new().defaults(rules))
                .layer(GatewayAuthLayer::new(gateway).default_lease(lease))
                .service(self.clone().serve(refusals.clone()));

            let pages = self.pages;
            let next = Arc::<AtomicU64>::default();
            let call = |_| {
                let (client, next, site) = (client.clone(), next.clone(), self.clone());
                async move {
                    let mut delivered = 0;
                    while let page = next.fetch_add(1, Relaxed)
                        && page < pages
                    {
                        let request = Request::get(format!("https://shop.test/{page}"));
                        let request = request.body(String::new()).unwrap();
                        match client.clone().oneshot(request).await {
                            Ok(_) => delivered += 1,
                            Err(_) if site.is_broken(page) => {}
                            Err(error) => log_loss(page, &error),
                        }
                    }
                    delivered
                }
            };
            let calls: JoinSet<u64> = (0..self.callers).map(call).collect();
            Run {
                delivered: calls.join_all().await.iter().sum(),
                seconds: start.elapsed().as_secs_f64(),
                refused_for_pace: refusals.load(Relaxed) > 0,
            }
        })
    }

    /// `refusals` counts the requests that are refused for their pace.
    fn serve(self, refusals: Arc<AtomicU64>) -> Mock {
        let start = Instant::now();
        let mut dice = Rng::with_seed(!self.seed);
        let mut limit = (self.limit).map(|(rate, failure)| (bucket(rate, rate.max(3.0)), failure));
        let mut addresses = HashMap::new();
        let mut free_at = vec![0.0_f64; self.workers.unwrap_or(0)];
        let answer = move |hit: &Hit| {
            let now = (hit.at - start).as_secs_f64();
            let arrival = Arrival {
                now,
                serving: hit.others_open,
                page: hit.path[1..].parse().unwrap(),
            };
            let mut time = self.latency * (0.7 + 0.6 * dice.f64());
            let on_the_way = 0.2 * time;
            let exit = match self.exits {
                Exits::Rotating => hit.number.to_string(),
                Exits::Pooled | Exits::Sticky => hit.exit(),
            };
            let refuse = |reply: Reply| {
                refusals.fetch_add(1, Relaxed);
                reply.after(on_the_way)
            };

            if let Some((start, end, failure)) = self.outage
                && (start..end).contains(&now)
            {
                return failure.reply(on_the_way);
            }
            if lot((self.seed, &exit, "spent")) < self.spent_exits {
                return refuse(Reply::rate("3600"));
            }
            if lot((self.seed, &exit, "blocked")) < self.blocked_exits {
                return Reply::status(403).after(time);
            }
            if let Some(rate) = self.address_limit {
                let rule = addresses.entry(exit.clone());
                if let Err(wait) = rule.or_insert_with(|| bucket(rate, 3.0))(arrival) {
                    return refuse(Reply::rate(&wait.ceil().to_string()));
                }
            }
            if let Some((rule, failure)) = &mut limit
                && rule(arrival).is_err()
            {
                return refuse(failure.reply(0.0));
            }
            if let Some(worker) = free_at.iter_mut().min_by(|a, b| a.total_cmp(b)) {
                *worker = worker.max(now) + time;
                time = *worker - now;
            }
            if let Some((_, failure)) = self.broken.filter(|_| self.is_broken(arrival.page)) {
                return failure.reply(time);
            }
            let page = (1..CHUNKS).fold(Reply::ok("a part"), |page, _| page.chunk("a part"));
            match lot((self.seed, &exit, "slow")) < self.slow_exits {
                true => page
                    .after(time)
                    .drip(SLOWNESS * self.latency / CHUNKS as f64),
                false => page.after(time),
            }
        };
        Mock::new(answer).without_log()
    }
}
