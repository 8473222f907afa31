use std::time::Duration;

use smol_str::SmolStr;

use crate::settings::{ensure, settings};

settings! {
    /// The limits that [`HostLimitLayer`](super::HostLimitLayer) applies to a host.
    pub struct Limit => #[derive(PartialEq)] LimitValues {
        /// How many requests may be open at once. The default is 8.
        concurrency: usize = 8,
        /// The maximum requests per second, evenly spaced. The default, `f64::INFINITY`, sets no
        /// rate.
        rate: f64 = f64::INFINITY,
        /// How many requests may be sent together under `rate` after an idle period. The default is
        /// 1.
        burst: u32 = 1,
        /// Whether the layer finds a host's limit from its refusals. On by default.
        ///
        /// Without it, the queue keeps its order, and a Rate verdict that names no wait pauses the
        /// host for a second.
        adaptive: bool = true,
        /// Whether quotas in `RateLimit` and `X-RateLimit-*` headers are followed. On by default.
        follow_quota: bool = true,
        /// The longest pause that is waited out. The default is 300 s.
        ///
        /// If a site asks for a longer one, the layer refuses the host's requests for this long. It
        /// also refuses them once the host has answered nothing but Rate for twice this long.
        max_pause: Duration = Duration::from_secs(300),
        /// How many requests may wait. The default is 10,000. Retries and a flow's later steps were
        /// accepted before, so a full queue still accepts them.
        max_queue: usize = 10_000,
        /// How long a request may wait. The default, `Duration::MAX`, sets no bound.
        max_wait: Duration = Duration::MAX,
        /// How many requests beyond `concurrency` may be dialling, or holding a tunnel. Only those
        /// whose turn is near do. The default is 64; with 0, a request dials once it has its slot.
        dial_ahead: usize = 64,
        /// How long a body that nobody reads keeps its slot: at least this, and at most twice
        /// this. The default is 2 s.
        grace: Duration = Duration::from_secs(2),
    }
    manual {
        group: SmolStr,
    }
}

/// A group's key starts with this, which no host's name can.
pub(super) const GROUP_PREFIX: &str = "group:";

impl Limit {
    /// Hosts with the same group share one queue, limit, pace and pause, as if they were one host.
    /// Their other `Limit` settings must be the same.
    ///
    /// A name has ASCII letters, digits, `-` and `_`, and starts with a letter. The default, `""`, is
    /// no group.
    pub fn group(mut self, name: impl AsRef<str>) -> Self {
        self.group = Some(name.as_ref().into());
        self
    }
}

impl LimitValues {
    /// One worker's share, which has at least one slot.
    pub(super) fn divided_by(&self, workers: usize) -> Self {
        Self {
            concurrency: (self.concurrency / workers).max(1),
            rate: self.rate / workers as f64,
            burst: (self.burst / workers.try_into().unwrap_or(u32::MAX)).max(1),
            ..self.clone()
        }
    }

    /// The key under which its group is limited.
    pub(super) fn group_key(&self) -> Option<String> {
        (!self.group.is_empty()).then(|| format!("{GROUP_PREFIX}{}", self.group))
    }

    fn check(&self) -> Result<(), String> {
        let is_allowed = |(at, c): (usize, char)| {
            c.is_ascii_alphabetic() || (at > 0 && (c.is_ascii_digit() || "-_".contains(c)))
        };
        ensure(
            self.group.char_indices().all(is_allowed),
            "`group` must start with a letter, and have only letters, digits, - and _",
        )?;
        ensure(self.concurrency > 0, "`concurrency` must be at least 1")?;
        ensure(self.rate >= 1e-9, "`rate` must be above zero")?;
        ensure(self.burst > 0, "`burst` must be at least 1")?;
        ensure(!self.max_pause.is_zero(), "`max_pause` must be above zero")?;
        ensure(!self.grace.is_zero(), "`grace` must be above zero")
    }
}

/// How long a host's pace and quota are remembered once it is no longer used.
pub(super) const MEMORY: Duration = Duration::from_secs(600);
