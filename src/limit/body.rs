use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use http::Response;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tokio::{runtime::Handle, task::AbortHandle};

use super::admission::Admitted;
use crate::{
    identity::pool::Loan,
    util::{opaque_debug, time::FOREVER},
};

pin_project! {
    /// A response body that holds its host's slot until it ends, fails or is dropped.
    pub struct ResponseBody<B> {
        #[pin]
        inner: B,
        hold: Option<Box<Hold>>,
    }
}

opaque_debug!(ResponseBody<B>);

/// A slot, and the task that reclaims it from a body that nobody reads.
struct Hold {
    reading: Arc<Mutex<Reading>>,
    watchdog: Option<AbortHandle>,
}

struct Reading {
    /// A pooled session is busy for as long as the slot.
    slot: Option<(Admitted, Option<Arc<Loan>>)>,
    polled: bool,
    /// The reader, if it is waiting for the site.
    reader: Option<Waker>,
}

impl<B> ResponseBody<B> {
    pub(super) fn wrap(response: Response<B>, admitted: Option<Admitted>) -> Response<Self> {
        let hold = admitted.map(|it| Hold::new(it, Loan::of(response.extensions())));
        response.map(|inner| Self { inner, hold })
    }
}

impl Hold {
    fn new(admitted: Admitted, loan: Option<Arc<Loan>>) -> Box<Self> {
        let grace = admitted.grace();
        let reading = Arc::new(Mutex::new(Reading {
            slot: Some((admitted, loan)),
            polled: false,
            reader: None,
        }));
        let spawn = |runtime: Handle| runtime.spawn(watch(reading.clone(), grace)).abort_handle();
        Box::new(Self {
            watchdog: Handle::try_current().ok().map(spawn),
            reading,
        })
    }
}

async fn watch(reading: Arc<Mutex<Reading>>, grace: Duration) {
    loop {
        tokio::time::sleep(grace.min(FOREVER)).await;
        let mut state = reading.lock();
        if !std::mem::take(&mut state.polled) {
            let slot = state.slot.take();
            drop(state);
            tracing::debug!(target: "tower_egress", "a body that nobody reads loses its slot");
            drop(slot);
            return;
        }
        // A reader that is waiting for a slow site is woken, and proves that it is alive by polling
        // again.
        let reader = state.reader.take();
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(watchdog) = &self.watchdog {
            watchdog.abort();
        }
        let slot = self.reading.lock().slot.take();
        drop(slot);
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = this.inner.as_mut().poll_frame(cx);
        if let Some(hold) = this.hold {
            if matches!(frame, Poll::Ready(None | Some(Err(_)))) || this.inner.is_end_stream() {
                *this.hold = None;
            } else {
                let mut reading = hold.reading.lock();
                reading.polled = true;
                reading.reader = frame.is_pending().then(|| cx.waker().clone());
            }
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
