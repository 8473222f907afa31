//! What a failure of the gateway may mean.

use http::StatusCode;

/// What one of the gateway's statuses means, for [`Gateway::status`](crate::Gateway::status).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Meaning {
    /// The account is refused, or its plan is spent.
    Account,
    /// The account has too many connections open.
    Full,
    /// The gateway does not serve this host or lease.
    Barred,
    /// The gateway has no exit for this lease, or the exit has gone.
    NoExit,
}

/// A failure, as far as it can be interpreted without other evidence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The gateway did not answer.
    Unreachable,
    /// This process has no file descriptor or port left.
    OutOfSockets,
    /// Too many connections.
    Busy,
    /// 503: too many connections, or no exit.
    Unavailable,
    NoExit,
    /// 401 or 407: a wrong login, a lease that is not allowed, or too many connections.
    Login,
    /// 402 or 509: a spent plan, or a barred host.
    Payment,
    /// 403: a barred host, or a refused account.
    Forbidden,
    /// A vendor's own status, which can mean anything.
    Unknown,
    /// The user has said that this status refuses the account.
    Account,
    /// The user has said that this status bars a host or lease.
    Barred,
}

impl Cause {
    pub(crate) fn of_status(status: StatusCode, stated: Option<Meaning>) -> Self {
        match (stated, status.as_u16()) {
            (Some(Meaning::Account), _) => Self::Account,
            (Some(Meaning::Barred), _) => Self::Barred,
            (Some(Meaning::Full), _) | (None, 429) => Self::Busy,
            (Some(Meaning::NoExit), _) => Self::NoExit,
            (None, 401 | 407) => Self::Login,
            (None, 402 | 509) => Self::Payment,
            (None, 403) => Self::Forbidden,
            (None, 503) => Self::Unavailable,
            // IPRoyal, Geonode and NetNut say that an exit has gone with 410, 465 and 490.
            (None, 408 | 410 | 465 | 490 | 500..=599) => Self::NoExit,
            (None, _) => Self::Unknown,
        }
    }

    /// Whether the gateway refused the request, as opposed to being unable to serve it.
    pub(crate) fn is_refusal(self) -> bool {
        !matches!(
            self,
            Self::Unreachable | Self::OutOfSockets | Self::Busy | Self::Unavailable | Self::NoExit
        )
    }

    /// Whether a gateway might fail in this way because too many connections are open.
    pub(super) fn can_mean_full(self) -> bool {
        !matches!(
            self,
            Self::Forbidden | Self::NoExit | Self::Account | Self::Barred
        )
    }
}
