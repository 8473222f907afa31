//! Small pieces of plumbing that the layers have in common.

pub(crate) mod cookies;
pub(crate) mod framing;
pub(crate) mod host;
pub(crate) mod html;
pub(crate) mod metrics;
pub(crate) mod secret;
#[cfg(feature = "dead-letter")]
pub(crate) mod stored_bytes;
pub(crate) mod text;
pub(crate) mod time;
pub(crate) mod url;

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use tower_service::Service;

use crate::{BoxError, Error};

pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// What a future of this crate returns when it is polled after it has ended.
pub(crate) fn polled_after_completion() -> Error {
    Error::config("a response future was polled after it ended")
}

/// Unwraps a part of a future's state, which is missing only once the future has ended.
pub(crate) fn required<T>(part: Option<T>) -> Result<T, Error> {
    part.ok_or_else(polled_after_completion)
}

/// `poll_ready`, with the inner error as this crate's.
pub(crate) fn poll_ready<S, R>(inner: &mut S, cx: &mut Context<'_>) -> Poll<Result<(), Error>>
where
    S: Service<R, Error: Into<BoxError>>,
{
    inner
        .poll_ready(cx)
        .map_err(|error| Error::new(error).unsent())
}

/// Implements `Debug` as the type's name alone.
macro_rules! opaque_debug {
    ($name:ident $(<$($param:ident),*>)?) => {
        impl$(<$($param),*>)? std::fmt::Debug for $name$(<$($param),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use opaque_debug;

/// Writes the accessors that tower's services have, for a service with an `inner: S` field.
macro_rules! inner_accessors {
    () => {
        /// The inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// The inner service, mutably.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// Unwraps the inner service.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}
pub(crate) use inner_accessors;
