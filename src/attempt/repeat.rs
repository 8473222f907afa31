//! Whether a request may be sent twice, and how its body is copied.

use http::{Method, Request};

/// A request extension which says that the request is safe to send twice, whatever its method.
///
/// Requests with an idempotent method do not need it. Nor do those with an `Idempotency-Key` header,
/// unless a [`flow`](crate::flow()) is to restart after them.
///
/// ```
/// let search = http::Request::post("https://shop.example/search")
///     .extension(tower_egress::Repeatable::new())
///     .body("q=tea")?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repeatable;

impl Repeatable {
    /// The marker.
    pub fn new() -> Self {
        Self
    }
}

/// Whether this exact request may be sent again.
pub(crate) fn is_repeatable<B>(request: &Request<B>) -> bool {
    is_idempotent(request) || request.headers().contains_key("idempotency-key")
}

/// Whether its method, or the caller, says that doing it twice is harmless.
pub(crate) fn is_idempotent<B>(request: &Request<B>) -> bool {
    use Method as M;
    matches!(
        *request.method(),
        M::GET | M::HEAD | M::OPTIONS | M::TRACE | M::PUT | M::DELETE
    ) || request.extensions().get::<Repeatable>().is_some()
}

/// A way to copy a request body, for retries, redirects and dead letters.
///
/// [`CloneBody`] does it for bodies that are `Clone`. So does any `Fn(&B) -> Option<B>`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot copy a request body of type `{B}`",
    note = "for a body that is not `Clone`, call `.copy_body(..)` on the layer with a \
            `fn(&Body) -> Option<Body>`; the service's last type parameter is then `CopyFn<Body>`"
)]
pub trait CopyBody<B>: Clone {
    /// A body with the same content, or `None` if this one can be sent only once.
    fn copy_body(&self, body: &B) -> Option<B>;
}

/// Copies request bodies with `Clone`.
///
/// For a body that is not `Clone`, such as `BoxBody`, pass a function to the layer's `copy_body`
/// method.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CloneBody;

#[diagnostic::do_not_recommend]
impl<B: Clone> CopyBody<B> for CloneBody {
    fn copy_body(&self, body: &B) -> Option<B> {
        Some(body.clone())
    }
}

/// A function that copies a request body, or returns `None` if it can be sent only once.
pub type CopyFn<B> = fn(&B) -> Option<B>;

impl<B, F: Fn(&B) -> Option<B> + Clone> CopyBody<B> for F {
    fn copy_body(&self, body: &B) -> Option<B> {
        self(body)
    }
}

/// Copies the whole request, if its body can be copied.
pub(crate) fn copy_request<B>(request: &Request<B>, copy: &impl CopyBody<B>) -> Option<Request<B>> {
    let mut copied = Request::new(copy.copy_body(request.body())?);
    *copied.method_mut() = request.method().clone();
    *copied.uri_mut() = request.uri().clone();
    *copied.version_mut() = request.version();
    *copied.headers_mut() = request.headers().clone();
    *copied.extensions_mut() = request.extensions().clone();
    Some(copied)
}
