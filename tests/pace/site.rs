//! Models of how sites limit their clients, and the clock that they run on.

use std::collections::VecDeque;

use fastrand::Rng;
use tokio::time::Instant;

/// A request as a site sees it.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// Seconds since the crawl began.
    pub now: f64,
    /// How many others the site is serving.
    pub serving: usize,
    /// The number in its URL.
    pub page: u64,
}

/// Accepts a request, or returns the seconds until it would.
pub type Rule = Box<dyn FnMut(Arrival) -> Result<(), f64> + Send>;

pub fn bucket(rate: f64, burst: f64) -> Rule {
    changing_bucket(move |_| rate, burst)
}

/// A token bucket whose rate depends on the time.
pub fn changing_bucket(rate: impl Fn(f64) -> f64 + Send + 'static, burst: f64) -> Rule {
    let mut tokens = burst;
    let mut last = 0.0;
    Box::new(move |Arrival { now, .. }| {
        tokens = burst.min(tokens + (now - last) * rate(now));
        last = now;
        if tokens < 1.0 {
            return Err((1.0 - tokens) / rate(now));
        }
        tokens -= 1.0;
        Ok(())
    })
}

pub fn fixed_window(most: u32, length: f64) -> Rule {
    let mut ends = 0.0;
    let mut count = 0;
    Box::new(move |Arrival { now, .. }| {
        if now >= ends {
            ends = ((now / length).floor() + 1.0) * length;
            count = 0;
        }
        count += 1;
        if count > most {
            return Err(ends - now);
        }
        Ok(())
    })
}

pub fn sliding_window(most: usize, length: f64) -> Rule {
    let mut accepted = VecDeque::new();
    Box::new(move |Arrival { now, .. }| {
        while accepted.front().is_some_and(|at| at + length <= now) {
            accepted.pop_front();
        }
        if accepted.len() >= most {
            return Err(accepted[0] + length - now);
        }
        accepted.push_back(now);
        Ok(())
    })
}

pub fn at_once(most: usize) -> Rule {
    refusing(move |arrival| arrival.serving >= most)
}

/// Going over earns a ban of two seconds, which each request during it starts again.
pub fn penalty_box(mut inner: Rule) -> Rule {
    const BAN: f64 = 2.0;
    let mut banned_until = 0.0;
    Box::new(move |arrival| {
        if arrival.now >= banned_until && inner(arrival).is_ok() {
            return Ok(());
        }
        banned_until = arrival.now + BAN;
        Err(BAN)
    })
}

pub fn noise(share: f64, seed: u64) -> Rule {
    let mut dice = Rng::with_seed(seed);
    refusing(move |_| dice.f64() < share)
}

pub fn refusing(mut refuses: impl FnMut(Arrival) -> bool + Send + 'static) -> Rule {
    Box::new(move |arrival| if refuses(arrival) { Err(1.0) } else { Ok(()) })
}

/// Applies `rule` only from `start` to `end`.
pub fn during(start: f64, end: f64, mut rule: Rule) -> Rule {
    Box::new(move |arrival| {
        if (start..end).contains(&arrival.now) {
            return rule(arrival);
        }
        Ok(())
    })
}

/// Between `low` and `high`, with each doubling as likely as any other.
pub fn spread(dice: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(dice.f64())
}

pub fn on_paused_clock<T>(seed: u64, work: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let _log = std::env::var_os("PACE_LOG").map(|_| log(seed));
        work.await
    })
}

/// Prints this thread's events, each with its seed and its simulated time.
fn log(seed: u64) -> tracing::subscriber::DefaultGuard {
    let start = Instant::now();
    let writer = move || {
        eprint!("seed {seed} {:.2}", start.elapsed().as_secs_f64());
        std::io::stderr()
    };
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_ansi(false)
        .without_time()
        .with_writer(writer);
    tracing::subscriber::set_default(subscriber.finish())
}
