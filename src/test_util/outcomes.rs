//! Ready-made verdicts and errors.

use http::{HeaderMap, HeaderValue, StatusCode, header::RETRY_AFTER};

use crate::{Class, Error, ErrorKind, Party, Reason, Verdict};

/// Returns a typical verdict of this class, to put in a response's extensions.
///
/// | class | the site answered |
/// | --- | --- |
/// | `Ok` | 200 |
/// | `Transient` | 503 |
/// | `Rate` | 429, with `Retry-After: 1` |
/// | `Identity` | 403 |
/// | `Terminal` | 404 |
pub fn verdict(class: Class) -> Verdict {
    let mut headers = HeaderMap::new();
    let status = match class {
        Class::Ok => StatusCode::OK,
        Class::Transient => StatusCode::SERVICE_UNAVAILABLE,
        Class::Rate => {
            headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
            StatusCode::TOO_MANY_REQUESTS
        }
        Class::Identity => StatusCode::FORBIDDEN,
        Class::Terminal => StatusCode::NOT_FOUND,
    };
    Verdict::of_head(status, &headers)
}

/// Returns a typical error of this kind.
///
/// `Terminal` is a 404, `Gateway` a 407 and `Transport` a reset connection. `Exhausted` has
/// [`Reason::Attempts`]; [`exhausted`] takes any reason. The others are local refusals.
///
/// ```
/// use tower_egress::{ErrorKind, test_util};
///
/// assert_eq!(test_util::error(ErrorKind::Overloaded).kind(), ErrorKind::Overloaded);
/// ```
pub fn error(kind: ErrorKind) -> Error {
    match kind {
        ErrorKind::Terminal => Error::judged(verdict(Class::Terminal)),
        ErrorKind::Gateway => {
            let status = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            Error::judged(Verdict::of_gateway(status, &HeaderMap::new(), false))
        }
        ErrorKind::Transport => Error::judged(Verdict::new(
            Class::Transient,
            Party::Site,
            "connection reset",
        )),
        ErrorKind::Exhausted => exhausted(Reason::Attempts),
        ErrorKind::RouteUnavailable => Error::local(kind, "the route's circuit breaker is open"),
        ErrorKind::Overloaded => Error::local(kind, "the host's queue is full"),
        ErrorKind::SessionRetired => Error::local(kind, "the flow's session was retired"),
        ErrorKind::Config => Error::local(kind, "a setting is invalid"),
        ErrorKind::Storage => Error::local(kind, "the dead-letter queue cannot be written"),
        ErrorKind::Disallowed => Error::local(kind, "robots.txt disallows the URL"),
        ErrorKind::Shutdown => Error::local(kind, "shutting down: no new request is taken"),
    }
}

/// Returns an [`ErrorKind::Exhausted`] error with this reason, and a verdict that fits it.
///
/// No attempts were made, so [`Error::attempts`] is empty.
pub fn exhausted(reason: Reason) -> Error {
    let class = match reason {
        Reason::Barred => {
            let refusal = Verdict::of_gateway(StatusCode::FORBIDDEN, &HeaderMap::new(), false);
            return Error::barred(refusal);
        }
        Reason::WaitTooLong => Class::Rate,
        Reason::FixedIdentity => Class::Identity,
        _ => Class::Transient,
    };
    Error::judged(verdict(class)).exhausted(reason)
}
