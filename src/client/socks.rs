//! Opens a tunnel through a SOCKS5 gateway, which resolves the site's name.

use std::{
    io,
    pin::{Pin, pin},
    sync::OnceLock,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, StatusCode, Uri};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::timeout,
};
use tokio_socks::{Error as SocksError, tcp::Socks5Stream};

use super::connect::{broken, failed};
use crate::{Credentials, Error, util::host::default_port};

const VERSION: u8 = 5;
/// The gateway answers the greeting itself, with no exit. An HTTP gateway may wait for more instead.
const GREETING_TIMEOUT: Duration = Duration::from_secs(3);

/// For a gateway that has never worked, and so may not speak SOCKS5. That counts as a refused login.
pub(super) async fn connect_first<T>(
    io: &mut T,
    target: &Uri,
    credentials: &Credentials,
) -> Result<(), Error>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    let first_byte = OnceLock::new();
    let (reader, writer) = tokio::io::split(io);
    let mut io = tokio::io::join(Watched(reader, &first_byte), writer);
    let mut opening = pin!(connect(&mut io, target, credentials));
    let early = timeout(GREETING_TIMEOUT, &mut opening).await;
    match (early, first_byte.get().copied()) {
        (Ok(result), None | Some(VERSION)) => result,
        (Err(_), Some(VERSION)) => opening.await,
        _ => {
            let why = "it does not speak SOCKS5; for an HTTP gateway, use http://";
            let status = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            Err(Error::connect_refused(status, HeaderMap::new()).with_reason_phrase(why.to_owned()))
        }
    }
}

/// Notes the first byte that is read.
struct Watched<'a, R>(R, &'a OnceLock<u8>);

impl<R: AsyncRead + Unpin> AsyncRead for Watched<'_, R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.0).poll_read(cx, buffer));
        if let Some(byte) = buffer.filled().first() {
            self.1.get_or_init(|| *byte);
        }
        Poll::Ready(result)
    }
}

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
