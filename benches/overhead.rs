//! What the five layers cost a successful request, in memory, beside their peers.

mod common;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use common::{OK, Req, Res, drive, five_layers, interleave, runtime, urls};
use failsafe::futures::CircuitBreaker as _;
use futures_util::{FutureExt, future::Either};
use tower::{BoxError, Service, ServiceBuilder};
use tower_resilience::{bulkhead, circuitbreaker, ratelimiter, retry};

const REQUESTS: usize = 20_000;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Counts without atomics, which would slow whoever allocates most.
struct Counting;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn resilience() -> impl Service<Req, Response = Res, Error: std::fmt::Debug> {
    let limiter = ratelimiter::RateLimiterLayer::builder()
        .limit_for_period(1 << 30)
        .refresh_period(Duration::from_secs(1));
    ServiceBuilder::new()
        .layer(retry::RetryLayer::builder().max_attempts(4).build())
        .layer(
            circuitbreaker::CircuitBreakerLayer::builder()
                .sliding_window_size(50)
                .build()
                .unwrap(),
        )
        .layer(limiter.build().unwrap())
        .layer(
            bulkhead::BulkheadLayer::builder()
                .max_concurrent_calls(8)
                .build()
                .unwrap(),
        )
        .service(OK)
}

#[derive(Clone)]
struct Attempts(usize);

impl<E> tower::retry::Policy<Req, Res, E> for Attempts {
    type Future = std::future::Ready<()>;

    fn retry(&mut self, _: &mut Req, result: &mut Result<Res, E>) -> Option<Self::Future> {
        self.0 -= 1;
        let failed = !result
            .as_ref()
            .is_ok_and(|response| response.status().is_success());
        (failed && self.0 > 0).then(|| std::future::ready(()))
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

/// tower's retry and concurrency limit, a governor limiter keyed by host, and a failsafe breaker.
fn by_hand() -> impl Service<Req, Response = Res, Error: std::fmt::Debug> {
    let limiter = Arc::new(governor::RateLimiter::keyed(governor::Quota::per_second(
        NonZeroU32::new(1 << 29).unwrap(),
    )));
    let breaker = failsafe::Config::new().build();
    let guarded = tower::service_fn(move |request: Req| {
        match limiter.check_key(&request.uri().authority().cloned()) {
            Ok(()) => Either::Left(
                breaker
                    .call(OK.clone().call(request))
                    .map(|result| result.map_err(BoxError::from)),
            ),
            Err(_) => Either::Right(std::future::ready(Err("over the rate".into()))),
        }
    });
    ServiceBuilder::new()
        .retry(Attempts(4))
        .concurrency_limit(8)
        .service(guarded)
}

fn main() {
    let (runtime, urls) = (runtime(), urls(16));
    let allocations = [0; 4].map(Cell::new);
    macro_rules! contender {
        ($at:expr, $client:expr) => {{
            let (mut client, runtime, urls, allocations) = ($client, &runtime, &urls, &allocations);
            &mut move || {
                let before = ALLOCATIONS.get();
                let time = runtime.block_on(drive(&mut client, urls, REQUESTS));
                allocations[$at].set((ALLOCATIONS.get() - before) / REQUESTS);
                time
            }
        }};
    }
    let contenders: [&mut dyn FnMut() -> f64; 4] = [
        contender!(0, OK),
        contender!(1, by_hand()),
        contender!(2, resilience()),
        contender!(3, five_layers(OK)),
    ];
    let rounds = interleave(61, contenders);

    for (at, name) in [
        "no layers",
        "tower + governor + failsafe",
        "tower-resilience",
        "tower-egress",
    ]
    .iter()
    .enumerate()
    {
        println!(
            "{name:28} {:6.0} ns {:3} allocations",
            rounds.median(at) * 1e9,
            allocations[at].get()
        );
    }
    println!(
        "time relative to tower + governor + failsafe: {:.2}",
        rounds.ratio(3, 1)
    );
    println!(
        "time relative to tower-resilience: {:.2}",
        rounds.ratio(3, 2)
    );
}
