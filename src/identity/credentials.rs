//! How credentials get from `GatewayAuthLayer` to a transport.

use std::{fmt, sync::Arc, sync::Weak};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::Instant;

use super::exit_state::ExitState;
use crate::{
    Error, Lease, SessionId, Verdict,
    gateway::{endpoints::Endpoint, pass::Pass, password::Secret},
};

/// The proxy credentials for one request.
///
/// `GatewayClient` handles these for you. A transport of your own calls [`take`](Self::take).
#[derive(Clone)]
pub struct Credentials(Arc<Inner>);

struct Inner {
    endpoint: Endpoint,
    username: String,
    password: SecretString,
    /// What `password` was written from. A template can add to it.
    account_password: Secret,
    header: HeaderValue,
    sticky: Option<Sticky>,
}

#[cfg_attr(not(feature = "hyper"), allow(dead_code))]
pub(crate) struct Sticky {
    pub(crate) lease: Lease,
    pub(crate) id: SessionId,
    pub(crate) expires: Instant,
    /// Weak, so that cached credentials do not keep an ended exit and its cookies in memory.
    pub(crate) exit: Weak<ExitState>,
    /// The header in which the gateway names the exit, if it does.
    pub(crate) exit_header: Option<HeaderName>,
}

/// Holds a request's URI while the request has only a path, which no client can send.
#[derive(Clone)]
struct Sealed {
    credentials: Credentials,
    target: Uri,
    pass: Pass,
}

impl Credentials {
    /// Takes the credentials that `GatewayAuthLayer` put on a request, and restores its URI.
    ///
    /// The layer leaves only the path in the URI, so that a client which knows nothing of the
    /// gateway cannot send the request from your own address. By calling this, a transport
    /// promises to send it through [`gateway`](Self::gateway), and to share connections only
    /// between requests with the same [`session`](Self::session) and username.
    pub fn take<B>(request: &mut Request<B>) -> Option<Self> {
        let (credentials, _) = Self::take_with_pass(request)?;
        Some(credentials)
    }

    /// As [`take`](Self::take), for a transport that reports its connections to the account.
    pub(crate) fn take_with_pass<B>(request: &mut Request<B>) -> Option<(Self, Pass)> {
        let sealed = request.extensions_mut().remove::<Sealed>()?;
        sealed.pass.mark_credentials_taken();
        *request.uri_mut() = sealed.target;
        Some((sealed.credentials, sealed.pass))
    }

    /// The gateway's scheme, host and port.
    ///
    /// The scheme is `http`, `https` or `socks5h`, or else `direct` for
    /// [`Gateway::direct`](crate::Gateway::direct). A transport must refuse one that it does not know.
    pub fn gateway(&self) -> &Uri {
        &self.0.endpoint.address
    }

    /// The username, with the lease written into it. It is empty if the gateway has no login.
    pub fn username(&self) -> &str {
        &self.0.username
    }

    /// The password. Keep it out of logs.
    pub fn expose_password(&self) -> &str {
        self.0.password.expose_secret()
    }

    /// The value for a `Proxy-Authorization` header, marked as sensitive. It is empty if the gateway
    /// has no login.
    pub fn proxy_authorization(&self) -> &HeaderValue {
        &self.0.header
    }

    /// The session, if the lease is sticky. Otherwise the request needs a new connection.
    pub fn session(&self) -> Option<SessionId> {
        self.sticky().map(|sticky| sticky.id)
    }

    /// Checks the headers of the gateway's reply to CONNECT, before a request is sent through the
    /// tunnel. It does nothing unless the gateway has an [`exit_header`](crate::Gateway::exit_header).
    ///
    /// # Errors
    ///
    /// If they name a different exit from the one that the session had. Close the tunnel, and
    /// return the error: the session is retired, and `IdentityRetryLayer` sends the request again.
    pub fn check_exit(&self, reply: &HeaderMap) -> Result<(), Error> {
        let Some(sticky) = self.sticky() else {
            return Ok(());
        };
        let has_moved = |address| sticky.exit.upgrade().is_some_and(|it| !it.is_at(address));
        match sticky.exit_header.as_ref().and_then(|name| reply.get(name)) {
            Some(address) if has_moved(address) => {
                let why = "the gateway has swapped the session's exit";
                Err(Error::judged(Verdict::to_resend(why)))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn new(
        endpoint: Endpoint,
        username: String,
        password: SecretString,
        account_password: Secret,
        sticky: Option<Sticky>,
    ) -> Result<Self, Error> {
        if username.contains(|c: char| c == ':' || c.is_control()) {
            return Err(Error::config(
                "the proxy username holds a colon or a control character",
            ));
        }
        if password.expose_secret().contains(char::is_control) {
            return Err(Error::config(
                "the proxy password holds a line break or control character",
            ));
        }
        let pair = SecretString::from([&username, ":", password.expose_secret()].concat());
        let mut text = String::new();
        if !username.is_empty() {
            text += "Basic ";
            STANDARD.encode_string(pair.expose_secret(), &mut text);
        }
        let mut header = HeaderValue::try_from(text).map_err(|e| Error::config(e.to_string()))?;
        header.set_sensitive(true);
        Ok(Self(Arc::new(Inner {
            endpoint,
            username,
            password,
            account_password,
            header,
            sticky,
        })))
    }

    /// Whether the request has passed `GatewayAuthLayer`, and has yet to reach a transport.
    pub(crate) fn are_on<B>(request: &Request<B>) -> bool {
        request.extensions().get::<Sealed>().is_some()
    }

    /// Whether both ask the same gateway for the same exit, with the same password.
    #[cfg(feature = "hyper")]
    pub(crate) fn is_same_login(&self, other: &Self) -> bool {
        let exit = |credentials: &Self| credentials.sticky().map(|it| it.exit.as_ptr());
        std::ptr::eq(&*self.0, &*other.0)
            || (exit(self) == exit(other)
                && self.0.header == other.0.header
                && self.gateway() == other.gateway())
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// The `Proxy-Authorization` header, if there is a login.
    pub(crate) fn login_header(&self) -> Option<&HeaderValue> {
        Some(&self.0.header).filter(|header| !header.is_empty())
    }

    pub(crate) fn account_password(&self) -> &Secret {
        &self.0.account_password
    }

    pub(crate) fn sticky(&self) -> Option<&Sticky> {
        self.0.sticky.as_ref()
    }

    /// The reverse of [`take`](Self::take).
    pub(crate) fn seal<B>(self, request: &mut Request<B>, pass: Pass) {
        let path = request
            .uri()
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();
        let target = std::mem::replace(request.uri_mut(), path);
        request.extensions_mut().insert(Sealed {
            credentials: self,
            target,
            pass,
        });
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("gateway", self.gateway())
            .field("session", &self.session())
            .finish_non_exhaustive()
    }
}
