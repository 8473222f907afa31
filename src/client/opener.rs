//! One dial, and the code that carries it out, with the types of the user's connector erased.

use std::{
    any::{Any, TypeId},
    sync::Arc,
    time::Duration,
};

use http::Uri;
use hyper::rt::Read;

use super::stream::{Link, TunnelStream};
use crate::{
    BoxError, Credentials,
    attempt::Observers,
    gateway::{account::Slot, pass::Pass},
    util::BoxFuture,
};

/// A dial's target and credentials, and its observers.
#[derive(Clone)]
pub(super) struct Dial {
    pub(super) credentials: Credentials,
    pub(super) target: Uri,
    /// For reaching the gateway and its reply to CONNECT.
    pub(super) timeout: Duration,
    pub(super) pass: Pass,
    pub(super) observers: Observers,
}

/// A connection that has carried no request yet.
pub(super) trait Opened: Any + Send {
    fn link(&mut self) -> &mut Link;

    /// Whether the other end has closed the connection. This does not wait.
    fn is_closed(&mut self) -> bool;
}

impl<T: Read + Unpin + Send + 'static> Opened for TunnelStream<T> {
    fn link(&mut self) -> &mut Link {
        &mut self.io().link
    }

    fn is_closed(&mut self) -> bool {
        // In HTTP and in TLS the client speaks first, so any data that has arrived means that the
        // peer is closing.
        let io = self.io();
        let known = io.unread.len();
        io.read_ahead() || io.unread.len() > known
    }
}

pub(super) type Opening = BoxFuture<Result<Box<dyn Opened>, BoxError>>;

/// Opens connections of one type.
#[derive(Clone)]
pub(super) struct Opener {
    pub(super) kind: TypeId,
    open: Arc<dyn Fn(Dial, Arc<Slot>) -> Opening + Send + Sync>,
}

impl Opener {
    pub(super) fn new<T, E, F>(open: impl Fn(Dial, Arc<Slot>) -> F + Send + Sync + 'static) -> Self
    where
        T: Opened,
        E: Into<BoxError>,
        F: Future<Output = Result<T, E>> + Send + 'static,
    {
        let open = Arc::new(open);
        let erased = move |dial, slot| -> Opening {
            let open = open.clone();
            Box::pin(async move {
                let stream = open(dial, slot).await.map_err(Into::into)?;
                Ok(Box::new(stream) as Box<dyn Opened>)
            })
        };
        Self {
            kind: TypeId::of::<T>(),
            open: Arc::new(erased),
        }
    }

    /// None of the user's code runs until the future is polled.
    pub(super) fn open(&self, dial: Dial, slot: Arc<Slot>) -> Opening {
        (self.open)(dial, slot)
    }
}
