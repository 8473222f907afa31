use std::time::Duration;

use crate::{
    identity::session::Retirement,
    settings::{ensure, settings},
};

settings! {
    /// How [`IdentityRetryLayer`](super::IdentityRetryLayer) retries a host's requests.
    pub struct Retries => #[derive(PartialEq)] RetryValues {
        /// How many attempts a request gets, including the first. The default is 4.
        ///
        /// Some failures are not the request's, and do not count: a spent quota, a cheaper tier's
        /// block, a dead address and a slow exit. With 1, nothing is sent twice.
        max_attempts: u32 = 4,
        /// The base of the backoff. The wait before retry `n`, from 0, is uniform up to
        /// `backoff * 2^n`, or twice that after a Rate verdict. The default is 1 s.
        backoff: Duration = Duration::from_secs(1),
        /// The most that the backoff grows to. The default is 60 s.
        max_backoff: Duration = Duration::from_secs(60),
        /// The longest `Retry-After` that is waited out. The default is 300 s.
        max_retry_after: Duration = Duration::from_secs(300),
        /// How long all attempts and waits together may take, time in queues included.
        /// The default, `Duration::MAX`, sets no bound.
        deadline: Duration = Duration::MAX,
        /// Transient retries that each first attempt earns. The default is 0.1.
        transient_budget: f64 = 0.1,
        /// Identity retries that each first attempt earns. The default is 0.3, since it is normal
        /// for a fifth of exits to be blocked.
        identity_budget: f64 = 0.3,
        /// How many first attempts' earnings a budget can hold. The default is 1,000.
        budget_window: u32 = 1000,
        /// Retries that each budget has besides its earnings. The default is 20.
        reserve: u32 = 20,
        /// How many reserve retries are restored each second. The default is 1.
        reserve_refill: f64 = 1.0,
        /// How many blocks, with no Ok between them, retire a session. The default is 1.
        blocks_to_retire: u32 = Retirement::default().blocks,
        /// How many transport failures in a row retire a session. The default is 3.
        failures_to_retire: u32 = Retirement::default().failures,
        /// Declares that the inner service uses a new exit for each attempt by itself, so that
        /// blocks are retried without `GatewayAuthLayer`. Off by default.
        inner_rotates: bool = false,
        /// Whether the site's Terminal statuses, such as 404, are returned as responses and not
        /// as errors. Off by default.
        terminal_as_response: bool = false,
    }
    manual {
        wait_when_open: Option<Duration>,
    }
}

impl Retries {
    /// How long a request may wait for a route that is open. Waiting spends no attempt.
    ///
    /// By default, requests wait until nothing has passed on the route for 5 minutes, and after that
    /// they fail at once.
    pub fn wait_when_open(mut self, wait_when_open: Duration) -> Self {
        self.wait_when_open = Some(Some(wait_when_open));
        self
    }
}

impl RetryValues {
    fn check(&self) -> Result<(), String> {
        let sane = |number: f64| number.is_finite() && number >= 0.0;
        ensure(self.max_attempts > 0, "`max_attempts` must be at least 1")?;
        ensure(!self.deadline.is_zero(), "`deadline` must be above zero")?;
        ensure(
            sane(self.transient_budget),
            "`transient_budget` must be a number, 0 or more",
        )?;
        ensure(
            sane(self.identity_budget),
            "`identity_budget` must be a number, 0 or more",
        )?;
        ensure(
            sane(self.reserve_refill),
            "`reserve_refill` must be a number, 0 or more",
        )?;
        ensure(
            self.blocks_to_retire > 0,
            "`blocks_to_retire` must be at least 1",
        )?;
        ensure(
            self.failures_to_retire > 0,
            "`failures_to_retire` must be at least 1",
        )
    }
}
