//! Runs one simulated crawl of one site.

use std::{collections::HashSet, io, sync::Arc, time::Duration};

use fastrand::Rng;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneService};
use tower_egress::*;

use crate::site::{Arrival, Rule, on_paused_clock};

pub const SEEDS: std::ops::Range<u64> = 0..8;

/// How a rule of the site turns a request away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Status(u16),
    /// A 429 that says how long to wait.
    RetryAfter,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stack {
    LimiterAlone,
    /// All five layers, with rotating exits.
    Rotating,
    /// All five layers, on one sticky lease.
    Sticky,
}

/// When work arrives.
#[derive(Clone, Debug)]
pub enum Work {
    /// There is always more.
    Endless,
    /// One page at each of these times.
    At(Vec<f64>),
}

#[derive(Clone, Debug)]
pub struct Crawl {
    pub seed: u64,
    pub stack: Stack,
    pub concurrency: usize,
    /// The mean seconds that a page takes.
    pub latency: f64,
    /// The share of that which is spent on the way. A refusal takes only this.
    pub on_the_way: f64,
    /// Each part of the latency varies by up to this share.
    pub jitter: f64,
    pub seconds: f64,
    pub work: Work,
}

#[derive(Debug, Default)]
pub struct Tally {
    /// When the site served each page.
    pub served: Vec<f64>,
    pub requests: usize,
    /// Pages that the stack returned, and those that it gave up on.
    pub delivered: usize,
    pub lost: usize,
    /// The most seconds from a page's arrival to its result, and the time of the last result.
    pub longest_wait: f64,
    pub finished: f64,
    pub exits: HashSet<String>,
    serving: usize,
}

impl Tally {
    /// Pages a second, between two times.
    pub fn pace(&self, start: f64, end: f64) -> f64 {
        let served = self.served.iter().filter(|at| (start..end).contains(at));
        served.count() as f64 / (end - start)
    }

    pub fn requests_a_page(&self) -> f64 {
        self.requests as f64 / self.served.len() as f64
    }
}

struct World {
    crawl: Crawl,
    start: Instant,
    rules: Mutex<Vec<(Rule, Refusal)>>,
    dice: Mutex<Rng>,
    tally: Mutex<Tally>,
}

type Client = BoxCloneService<Request<String>, bool, Error>;

impl Crawl {
    /// Ten minutes of all five layers at their defaults, against a site 150 ms away.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            stack: Stack::Rotating,
            concurrency: 8,
            latency: 0.15,
            on_the_way: 0.1,
            jitter: 0.3,
            seconds: 600.0,
            work: Work::Endless,
        }
    }

    /// Pages a second with every slot busy.
    pub fn unpaced(&self) -> f64 {
        self.concurrency as f64 / self.latency
    }

    /// The site applies its rules in order, and the first that refuses a request answers it.
    pub fn run(&self, rules: impl IntoIterator<Item = (Rule, Refusal)>) -> Tally {
        on_paused_clock(self.seed, async {
            let world = Arc::new(World {
                crawl: self.clone(),
                start: Instant::now(),
                rules: Mutex::new(rules.into_iter().collect()),
                dice: Mutex::new(Rng::with_seed(!self.seed)),
                tally: Mutex::default(),
            });

            self.start_work(&world);
            sleep(self.seconds).await;
            std::mem::take(&mut *world.tally.lock())
        })
    }

    fn start_work(&self, world: &Arc<World>) {
        /// How many pages are under way at once, so that retries never leave the queue empty.
        const UNDER_WAY: u64 = 1000;
        let client = self.client(world);
        let world = world.clone();
        match self.work.clone() {
            Work::Endless => {
                for first in 0..UNDER_WAY {
                    let (world, client) = (world.clone(), client.clone());
                    tokio::spawn(async move {
                        for page in (first..).step_by(UNDER_WAY as usize) {
                            world.clone().fetch(client.clone(), page).await;
                        }
                    });
                }
            }
            Work::At(times) => {
                tokio::spawn(async move {
                    for (at, page) in times.into_iter().zip(0..) {
                        tokio::time::sleep_until(world.start + Duration::from_secs_f64(at)).await;
                        tokio::spawn(world.clone().fetch(client.clone(), page));
                    }
                });
            }
        }
    }

    fn client(&self, world: &Arc<World>) -> Client {
        let world = world.clone();
        let transport = service_fn(move |request| world.clone().serve(request));
        let limit = Limit::new()
            .concurrency(self.concurrency)
            .max_queue(usize::MAX);
        let limiter = HostLimitLayer::new().defaults(limit);
        let lease = match self.stack {
            Stack::LimiterAlone => {
                let client = limiter.layer(transport);
                return BoxCloneService::new(client.map_response(|it| it.status() == 200));
            }
            Stack::Rotating => Lease::rotating(),
            Stack::Sticky => Lease::sticky("one").ttl(Duration::from_secs(86_400)),
        };
        let gateway = Gateway::new("http://127.0.0.1:1", "account", "password").unwrap();
        let client = ServiceBuilder::new()
            .layer(IdentityRetryLayer::new())
            .layer(limiter)
            .layer(CircuitBreakerLayer::new())
            .layer(ClassifyLayer::new())
            .layer(GatewayAuthLayer::new(gateway).default_lease(lease))
            .service(transport);
        BoxCloneService::new(client.map_response(|_| true))
    }
}

impl World {
    async fn fetch(self: Arc<Self>, client: Client, page: u64) {
        let arrived = self.now();
        let request = Request::get(format!("https://shop.test/{page}"));
        let result = client.oneshot(request.body(String::new()).unwrap()).await;
        {
            let mut tally = self.tally.lock();
            tally.finished = self.now();
            tally.longest_wait = tally.longest_wait.max(self.now() - arrived);
            match result {
                Ok(true) => tally.delivered += 1,
                Ok(false) | Err(_) => tally.lost += 1,
            }
        }
        // An open route refuses at once, and the clock must still move.
        if let Some(wait) = result.err().and_then(|error| error.retry_after()) {
            tokio::time::sleep(wait).await;
        }
    }

    async fn serve(self: Arc<Self>, mut request: Request<String>) -> io::Result<Response<String>> {
        let credentials = Credentials::take(&mut request);
        let one_way = self.crawl.on_the_way / 2.0;
        self.spend(one_way).await;
        let mut arrival = Arrival {
            now: self.now(),
            serving: 0,
            page: request.uri().path()[1..].parse().unwrap(),
        };
        {
            let mut tally = self.tally.lock();
            arrival.serving = tally.serving;
            tally.requests += 1;
            if let Some(credentials) = credentials.filter(|_| self.crawl.stack == Stack::Sticky) {
                tally.exits.insert(credentials.username().to_owned());
            }
        }
        let refused = (self.rules.lock().iter_mut())
            .find_map(|(rule, refusal)| Some((rule(arrival).err()?, *refusal)));
        if refused.is_none() {
            self.tally.lock().served.push(arrival.now);
            self.tally.lock().serving += 1;
            self.spend(1.0 - self.crawl.on_the_way).await;
            self.tally.lock().serving -= 1;
        }
        self.spend(one_way).await;

        let response = Response::builder();
        let response = match refused {
            None => response,
            Some((_, Refusal::Status(status))) => response.status(status),
            Some((wait, Refusal::RetryAfter)) => {
                let wait = wait.ceil() as u64;
                response.status(429).header("retry-after", wait)
            }
            Some((_, Refusal::Reset)) => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        Ok(response.body(String::new()).unwrap())
    }

    /// Sleeps for about this share of the latency.
    async fn spend(&self, share: f64) {
        let spread = self.crawl.jitter * (2.0 * self.dice.lock().f64() - 1.0);
        let milliseconds = 1000.0 * self.crawl.latency * share * (1.0 + spread);
        // tokio would round every sleep up to a millisecond.
        let rounded = (milliseconds + self.dice.lock().f64()).floor();
        if rounded > 0.0 {
            tokio::time::sleep(Duration::from_millis(rounded as u64)).await;
        }
    }

    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }
}

async fn sleep(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

/// The lowest share of the tolerated pace, and the highest cost, among several runs.
#[derive(Clone, Copy, Debug)]
pub struct Worst {
    pub share: f64,
    pub cost: f64,
}

impl Worst {
    pub fn of(runs: impl IntoIterator<Item = Self>) -> Self {
        let worse = |one: Self, other: Self| Self {
            share: one.share.min(other.share),
            cost: one.cost.max(other.cost),
        };
        runs.into_iter().reduce(worse).unwrap()
    }

    pub fn reaches(self, share: f64, cost: f64) -> bool {
        self.share >= share && self.cost <= cost
    }
}

impl std::fmt::Display for Worst {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0}%, {:.3}", 100.0 * self.share, self.cost)
    }
}
