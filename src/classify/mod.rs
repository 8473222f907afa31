//! Assigns a [`Verdict`](crate::Verdict) to each response and error.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_egress::{Class, ClassifyLayer, Rules, Verdict};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let client = ServiceBuilder::new()
//!     .layer(ClassifyLayer::new().host("shop.example", Rules::new().require("<article")))
//!     .service_fn(async |_: http::Request<()>| {
//!         Ok::<_, std::io::Error>(http::Response::new(String::from("One moment, please")))
//!     });
//!
//! let response = client.oneshot(http::Request::get("https://shop.example/").body(())?).await?;
//! let verdict: &Verdict = response.extensions().get().ok_or("no verdict")?;
//! assert_eq!(verdict.class(), Class::Identity);
//! assert_eq!(verdict.rule(), r#"require "<article""#);
//! # Ok(()) }
//! ```
//!
//! The status and headers decide first, then the challenge [`Signature`]s, then the host's
//! [`Rules`]. Where they disagree, Rate wins, then Identity.
//!
//! An HTML page with no `require` or validator is then compared with its host's others. One that
//! looks like them is [marked](crate::Verdict::is_lookalike), and `IdentityRetryLayer` asks another
//! exit about it. See [`Rules::lookalikes`].
//!
//! This layer returns a refused response as a response, with its verdict in the extensions.
//! `IdentityRetryLayer`, above it, is what turns one into an error.
//!
//! # The body
//!
//! The layer reads the body, up to [`Rules::body_limit`], and then returns all of it unchanged,
//! including trailers. So a download that is cut short is a Transient error, which can be retried.
//! The rest of a longer body is streamed, and fails if it does not pass the rules. Event streams,
//! upgrades and
//! requests with [`Rules::head_only`] are judged by the head alone.
//!
//! A body over [`Rules::max_response`] is a Terminal error, and the rest of it is not downloaded.
//!
//! A compressed body cannot be judged: put `DecodeLayer`, or tower-http's `DecompressionLayer`,
//! below this layer. A request with `Range` asks for no compression, since part of a compressed
//! stream cannot be decoded.
//!
//! A body with no declared length, whose connection ends with no TLS close_notify, is complete only
//! if it ends with `</html>` or [`Rules::trust_eof`] is on. On `http://`, where every
//! such body ends like that, HTML or JSON that is visibly unfinished is Transient, unless the attempt
//! before ended in the same place. The body of a redirect is never judged, and cannot fail it.
//!
//! A body that arrives at under a quarter of its host's usual speed is fetched again from another
//! exit, if the request is safe to repeat and its lease is rotating or pooled. That happens once for a
//! request, and to at most a tenth of a host's.
//!
//! # The timeout
//!
//! An attempt that has no verdict after [`Rules::timeout`] is Transient. The clock starts when
//! the request gets here, so time in `HostLimitLayer`'s queue does not count. Nor does any later
//! time in [`Phase::Queued`](crate::attempt::Phase::Queued), such as a pause that begins meanwhile.
//! A long body that keeps arriving gets the time again.
//!
//! # A reply that cannot be read
//!
//! A 200 or 206 to a request with no `Range` is unreadable if its `Content-Range` shows that a part of the
//! page is missing, and so is a 206 with none.
//!
//! An exit can garble a reply, so the request is tried once more on another exit, with no backoff or
//! budget. That retires a sticky session. If the second reply is unreadable too, the error is
//! `Terminal`, and says what is wrong. Neither attempt counts against the route or the pace.
//!
//! A TLS handshake that the site refuses is treated the same, unless the host has completed one before.
//! Then it is Transient, so that an outage drops no URL.
//!
//! # Waits and quotas
//!
//! `Retry-After` can be seconds, with a fraction, or an HTTP date, which is measured against the
//! response's own `Date`. Zero, a past date or unreadable text falls back to the backoff. The answer is
//! still Rate, since a limiter can round its wait down to zero. For a site that puts the header on its
//! block pages, give 403 the class Identity with a `status` rule.
//!
//! `retry-after-ms` is read too, and any header whose name ends in `-ms` counts in milliseconds. With neither header, a Rate verdict waits for the reset in the
//! `RateLimit` or `X-RateLimit-*` headers, if the quota is exhausted or they do not say what remains.
//! A reset can be seconds, an epoch time, a duration such as `6m0s`, or a date in HTTP's form or ISO
//! 8601. A response with an `Age` is from a cache, so its quota is ignored.
//!
//! # Signatures
//!
//! A false block costs money and pages, so a marker in the body counts only in an HTML page with at
//! most 1,500 bytes of visible text. Text is hidden by the `hidden` attribute, an inline style, the
//! classes `hidden` and `d-none`, `template` and `noscript`. So is a class or id that the page's own
//! `style` element hides.

mod allowance;
mod api_limit;
mod body;
mod ending;
mod future;
mod history;
mod hosts;
mod html;
mod judge;
mod likeness;
mod matching;
mod page;
mod rulebook;
mod rules;
mod service;
mod signature;
mod slow_body;
mod speeds;
mod timeout;

#[cfg(feature = "dead-letter")]
pub(crate) use self::rules::stored::StoredRules;
pub use self::{
    body::ResponseBody,
    future::ResponseFuture,
    rules::{Rejection, Rules},
    service::{Classify, ClassifyLayer},
    signature::Signature,
};
