//! The account's state, as it is reported to observers.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::Verdict;

static VERSIONS: AtomicU64 = AtomicU64::new(1);

/// What `GatewayAuthLayer` has concluded about the gateway and the account.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GatewayState {
    /// It serves requests.
    #[default]
    Up,
    /// It refuses some host or lease, and serves the others.
    Barring,
    /// It allows no more connections, so requests queue for one.
    Full,
    /// It answers, but finds no exit.
    NoExits,
    /// It cannot be reached.
    Down,
    /// It refuses the account.
    Refused,
    /// A spending cap has been reached, or this worker's share of it while Redis is lost.
    Spent,
}

impl GatewayState {
    /// The name in snake case, as it appears in events.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Barring => "barring",
            Self::Full => "full",
            Self::NoExits => "no_exits",
            Self::Down => "down",
            Self::Refused => "refused",
            Self::Spent => "spent",
        }
    }
}

impl fmt::Display for GatewayState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The gateway's state at one moment, and what is known of its limits.
///
/// It prints as a summary, such as `full; at most 40 connections`.
#[derive(Clone, Debug, PartialEq)]
pub struct GatewayStatus {
    pub(crate) address: Arc<str>,
    pub(crate) tier: Option<Arc<str>>,
    pub(crate) state: GatewayState,
    pub(crate) connection_limit: Option<usize>,
    pub(crate) barred: usize,
    pub(crate) price_per_gigabyte: Option<f64>,
    /// Grows with each change, so that reports which arrive out of order can be ordered.
    pub(crate) version: u64,
}

impl GatewayStatus {
    /// The gateway's host and port.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// What has been concluded about it.
    pub fn state(&self) -> GatewayState {
        self.state
    }

    /// The most connections that are opened to it at once: the limit that was set or learned.
    pub fn connection_limit(&self) -> Option<usize> {
        self.connection_limit
    }

    /// How many hosts or leases it has barred recently.
    pub fn barred(&self) -> usize {
        self.barred
    }

    #[cfg(feature = "stats")]
    pub(crate) fn cost_of(&self, bytes: f64) -> Option<f64> {
        Some(bytes / 1e9 * self.price_per_gigabyte?)
    }

    pub(super) fn new(
        address: &str,
        tier: Option<Arc<str>>,
        price_per_gigabyte: Option<f64>,
    ) -> Self {
        Self {
            address: address.into(),
            tier,
            state: GatewayState::Up,
            connection_limit: None,
            barred: 0,
            price_per_gigabyte,
            version: VERSIONS.fetch_add(1, Relaxed),
        }
    }

    pub(super) fn update(&mut self, state: GatewayState, limit: Option<usize>, barred: usize) {
        if (state, limit, barred) != (self.state, self.connection_limit, self.barred) {
            self.state = state;
            self.connection_limit = limit;
            self.barred = barred;
            self.version = VERSIONS.fetch_add(1, Relaxed);
        }
    }

    /// Logs a change of state. `trouble` is the gateway's latest failure.
    pub(super) fn announce(&self, from: GatewayState, trouble: Option<Verdict>) {
        macro_rules! changed {
            ($level:ident, $cause:expr) => {
                tracing::$level!(
                    target: "tower_egress",
                    event = "gateway_changed",
                    gateway = &*self.address,
                    %from,
                    state = %self.state,
                    connection_limit = self.connection_limit,
                    cause = $cause,
                    "the gateway's state has changed"
                )
            };
        }
        match self.state {
            GatewayState::Up => changed!(info, None::<&str>),
            GatewayState::Spent => {
                changed!(warn, "a spending cap, or this worker's share, is reached")
            }
            _ => changed!(warn, trouble.map(tracing::field::display)),
        }
    }
}

impl fmt::Display for GatewayStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state)?;
        if let Some(limit) = self.connection_limit {
            write!(f, "; at most {limit} connections")?;
        }
        if self.barred > 0 {
            write!(f, "; hosts or leases barred: {}", self.barred)?;
        }
        Ok(())
    }
}
