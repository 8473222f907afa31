//! A response's body as the text that a browser would show.
//!
//! ```
//! use bytes::Bytes;
//! use http_body_util::Full;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let response = http::Response::builder()
//!     .header("content-type", "text/html; charset=windows-1252")
//!     .body(Full::new(Bytes::from_static(b"9 \x80")))?;
//! assert_eq!(tower_egress::text::read(response).await?, "9 €");
//! # Ok(()) }
//! ```
//!
//! The first of these decides: a byte order mark, the `Content-Type` header, a `meta` tag in the
//! head of an HTML page, and an XML declaration. The charset of HTML or plain text that declares none
//! is detected, as Firefox does it. Any other body is UTF-8. Bytes that are invalid in the charset
//! become U+FFFD.

pub(crate) mod charset;

use std::{borrow::Cow, future::poll_fn, pin::pin};

use bytes::{Buf, BufMut};
use http::{HeaderMap, Response};
use http_body::Body;

use crate::{BoxError, Class, Error, Party, Verdict};

/// Far above any page. It holds even with no `ClassifyLayer` to enforce `max_response`.
const MAX_LENGTH: usize = 256 << 20;

/// Reads a response's whole body, and returns it as text.
///
/// # Errors
///
/// The body's own, if it fails before its end. [`Terminal`](crate::ErrorKind::Terminal) if it has
/// more than 256 MiB.
pub async fn read<B>(response: Response<B>) -> Result<String, Error>
where
    B: Body<Error: Into<BoxError>>,
{
    let (head, body) = response.into_parts();
    let mut body = pin!(body);
    let mut bytes = Vec::new();
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx).map_err(Error::new)).await {
        if let Ok(data) = frame?.into_data() {
            if bytes.len().saturating_add(data.remaining()) > MAX_LENGTH {
                let why = format!("`text::read` takes at most {} MiB", MAX_LENGTH >> 20);
                return Err(Error::judged(Verdict::new(
                    Class::Terminal,
                    Party::Site,
                    why,
                )));
            }
            bytes.put(data);
        }
    }
    Ok(decode(&head.headers, &bytes).into_owned())
}

/// Returns a body that has been read as text. One that is UTF-8 already is not copied.
///
/// ```
/// use tower_egress::{Rejection, Rules, text};
///
/// let rules = Rules::new().validate(|head, body| {
///     if text::decode(&head.headers, body).contains("Цена") {
///         return Ok(());
///     }
///     Err(Rejection::blocked("no price"))
/// });
/// ```
pub fn decode<'a>(headers: &HeaderMap, body: &'a [u8]) -> Cow<'a, str> {
    let (text, _) = charset::of(headers, body).decode_with_bom_removal(body);
    text
}
