//! How far an attempt has got, and what a failure there means.

use crate::{Class, Party, Verdict};

/// How far an attempt has got. It decides who is blamed for a timeout, and whether the request is
/// safe to send again.
///
/// Whichever layer holds the request reports the phase, and reports `Sent` before passing the
/// request on. So a transport that reports nothing counts as `Sent` from the moment that it is
/// called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// The request waits for its turn. `ClassifyLayer`'s timeout does not run meanwhile.
    Queued,
    /// Its credentials are being prepared.
    Authorizing,
    /// The gateway is being dialled.
    Connecting,
    /// The gateway has accepted the connection, and a tunnel to the site is being opened.
    Tunneling,
    /// The site may have received the request.
    Sent,
}

impl Phase {
    /// Returns the verdict for a timeout in this phase, or for a failure with no known cause.
    pub fn verdict(self, cause: &str) -> Verdict {
        let local = |why: String| Verdict::new(Class::Transient, Party::Local, why);
        match self {
            Self::Queued => local(format!("{cause}, waiting for its turn")),
            Self::Authorizing => local(format!("{cause}, waiting for credentials")),
            Self::Connecting => Verdict::unreachable(format!("{cause}, connecting to the gateway")),
            Self::Tunneling => Verdict::no_tunnel(format!("{cause}, opening a tunnel")),
            Self::Sent => Verdict::transport(cause.to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Phase;
    use crate::Scope;

    #[test]
    fn each_phase_blames_its_own_party() {
        for (phase, scope) in [
            (Phase::Queued, Scope::None),
            (Phase::Authorizing, Scope::None),
            (Phase::Connecting, Scope::Gateway),
            (Phase::Tunneling, Scope::Exit),
            (Phase::Sent, Scope::Exit),
        ] {
            let verdict = phase.verdict("timed out");
            assert_eq!(verdict.scope(), scope);
            assert_eq!(verdict.may_have_been_sent(), phase == Phase::Sent);
        }
    }
}
