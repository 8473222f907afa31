//! The CONNECT exchange. hyper-util's own drops a refusal's status and headers, which we need.

use std::{future::poll_fn, io, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tower_service::Service;

use crate::{BoxError, Error, Verdict};

/// The most that the gateway may send before its final head has ended.
const LONGEST_REPLY: usize = 32 * 1024;
/// As many as hyper takes by default.
const MAX_HEADERS: usize = 100;
/// Enough for a usual reply in one read.
const READ_SIZE: usize = 512;
pub(super) const HTTPS_PORT: u16 = 443;

/// The gateway's reply to the CONNECT that opened a response's tunnel. It is in the response's
/// extensions.
///
/// Some gateways name the exit in it. An `http://` request has no tunnel, and so no reply.
///
/// ```
/// use tower_egress::client::ConnectReply;
///
/// # let response = http::Response::new(());
/// let reply = response.extensions().get::<ConnectReply>();
/// let address = reply.and_then(|reply| reply.headers().get("x-proxy-exit-ip"));
/// ```
#[derive(Clone, Debug)]
pub struct ConnectReply(pub(super) Arc<HeaderMap>);

impl ConnectReply {
    /// The reply's headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.0
    }
}

/// Makes a connector ready, and calls it.
pub(super) async fn reach<C>(connector: &mut C, target: Uri) -> Result<C::Response, BoxError>
where
    C: Service<Uri, Error: Into<BoxError>>,
{
    let ready = poll_fn(|cx| connector.poll_ready(cx).map_err(Into::into));
    ready.await?;
    connector.call(target).await.map_err(Into::into)
}

/// Opens a tunnel to `target`. Returns the headers of the gateway's reply, and whatever followed it.
pub(super) async fn connect<T>(
    io: &mut T,
    target: &Uri,
    authorization: Option<&HeaderValue>,
) -> Result<(HeaderMap, Bytes), Error>
where
    T: AsyncRead + AsyncWrite + Unpin,
{
    let host = target.host().unwrap_or_default();
    let port = target.port_u16().unwrap_or(HTTPS_PORT);
    let mut request =
        format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n").into_bytes();
    if let Some(login) = authorization {
        request.extend([b"Proxy-Authorization: ", login.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    io.write_all(&request).await.map_err(broken)?;
    io.flush().await.map_err(broken)?;

    let mut buffer = BytesMut::new();
    let mut received = 0;
    loop {
        match read_reply(&mut buffer)? {
            Some(Reply::Open(headers)) => return Ok((headers, buffer.freeze())),
            Some(Reply::Refused(error)) => return Err(error),
            None if received > LONGEST_REPLY => {
                return Err(failed("the reply to CONNECT has no end".into()));
            }
            None => buffer.reserve(READ_SIZE),
        }
        match io.read_buf(&mut buffer).await.map_err(broken)? {
            0 => {
                return Err(failed(
                    "the gateway hung up before it had replied to CONNECT".into(),
                ));
            }
            count => received += count,
        }
    }
}

enum Reply {
    Open(HeaderMap),
    Refused(Error),
}

/// Takes the final head off the front of `buffer`, if it is all there. Interim heads are dropped.
fn read_reply(buffer: &mut BytesMut) -> Result<Option<Reply>, Error> {
    // The reply is never quoted: a confused server may have echoed the credentials.
    let malformed =
        |why: &dyn std::fmt::Display| failed(format!("the reply to CONNECT is not HTTP: {why}"));
    loop {
        let mut fields = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut reply = httparse::Response::new(&mut fields);
        let parsed = httparse::ParserConfig::default()
            .allow_multiple_spaces_in_response_status_delimiters(true)
            .ignore_invalid_headers_in_responses(true)
            .parse_response(&mut reply, buffer);
        let httparse::Status::Complete(length) = parsed.map_err(|why| malformed(&why))? else {
            return Ok(None);
        };
        let status =
            StatusCode::from_u16(reply.code.unwrap_or_default()).map_err(|why| malformed(&why))?;
        let field = |field: &httparse::Header<'_>| {
            Some((
                HeaderName::try_from(field.name).ok()?,
                HeaderValue::try_from(field.value).ok()?,
            ))
        };
        let headers = reply.headers.iter().filter_map(field).collect();
        if status.as_u16() >= 300 {
            let phrase = reply.reason.unwrap_or_default().trim();
            let error = Error::connect_refused(status, headers).with_reason_phrase(phrase);
            return Ok(Some(Reply::Refused(error)));
        }
        buffer.advance(length);
        if status.is_success() {
            return Ok(Some(Reply::Open(headers)));
        }
    }
}

pub(super) fn broken(error: io::Error) -> Error {
    match error.downcast::<Error>() {
        // The stream knows the cause. No request has been written to it yet.
        Ok(mut error) => {
            error.verdict_mut().sent = false;
            error
        }
        Err(error) => {
            failed(format!("the gateway failed during CONNECT: {error}")).caused_by(error)
        }
    }
}

/// The gateway was reached, but opened no tunnel.
pub(super) fn failed(why: String) -> Error {
    Error::judged(Verdict::no_tunnel(why))
}
