//! A response's body as text, in the charset that it declares.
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
//! head of an HTML page, and an XML declaration. Nothing is guessed, so a body that declares no
//! charset is read as UTF-8. Bytes that are invalid in the charset become U+FFFD.

pub(crate) mod charset;

use std::{borrow::Cow, future::poll_fn, pin::pin};

use bytes::BufMut;
use http::{HeaderMap, Response};
use http_body::Body;

use crate::{BoxError, Error};

/// Reads a response's whole body, and returns it as text.
///
/// [`Rules::max_response`](crate::Rules::max_response) bounds how much that can be.
///
/// # Errors
///
/// The body's own, if it fails before its end.
pub async fn read<B>(response: Response<B>) -> Result<String, Error>
where
    B: Body<Error: Into<BoxError>>,
{
    let (head, body) = response.into_parts();
    let mut body = pin!(body);
    let mut bytes = Vec::new();
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx).map_err(Error::new)).await {
        if let Ok(data) = frame?.into_data() {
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
