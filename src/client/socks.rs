//! Opens a tunnel through a SOCKS5 gateway, which resolves the site's name.

use http::{HeaderMap, StatusCode, Uri};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_socks::{Error as SocksError, tcp::Socks5Stream};

use super::connect::{broken, failed};
use crate::{Credentials, Error, util::host::default_port};

pub(super) async fn connect<T>(
    io: &mut T,
    target: &Uri,
    credentials: &Credentials,
) -> Result<(), Error>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    let host = target.host().unwrap_or_default().trim_matches(['[', ']']);
    let target = (
        host,
        target.port_u16().unwrap_or_else(|| default_port(target)),
    );
    let opened = match credentials.username() {
        "" => Socks5Stream::connect_with_socket(io, target).await,
        username => {
            let password = credentials.expose_password();
            Socks5Stream::connect_with_password_and_socket(io, target, username, password).await
        }
    };
    opened.map(drop).map_err(judge)
}

/// A refusal gets the status that an HTTP gateway would give for the same cause.
fn judge(error: SocksError) -> Error {
    use SocksError::*;

    let status = match error {
        Io(error) => return broken(error),
        InvalidAuthValues(why) | InvalidTargetAddress(why) => {
            return Error::config(format!("SOCKS5: {why}"));
        }
        NoAcceptableAuthMethods | PasswordAuthFailure(_) | AuthorizationRequired => {
            StatusCode::PROXY_AUTHENTICATION_REQUIRED
        }
        ConnectionNotAllowedByRuleset => StatusCode::FORBIDDEN,
        GeneralSocksServerFailure
        | NetworkUnreachable
        | HostUnreachable
        | ConnectionRefused
        | TtlExpired => StatusCode::BAD_GATEWAY,
        _ => return failed(format!("the gateway's reply is not SOCKS5: {error}")),
    };
    Error::connect_refused(status, HeaderMap::new()).with_reason_phrase(format!("SOCKS5: {error}"))
}
