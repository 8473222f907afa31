//! Tells one future's wake-ups from the others of its task.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker, ready},
};

use parking_lot::Mutex;

/// A waker that wakes a task, and remembers having done so.
pub(crate) struct Signal(Mutex<Wakeup>);

struct Wakeup {
    task: Waker,
    was_woken: bool,
}

impl Signal {
    pub(crate) fn new(task: &Waker) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Wakeup {
            task: task.clone(),
            was_woken: false,
        })))
    }

    /// Ready from the first wake-up on.
    pub(crate) fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        self.0.lock().poll(cx)
    }

    /// Ready once for each wake-up, or for several that come together.
    fn poll_next(&self, cx: &Context<'_>) -> Poll<()> {
        let mut wakeup = self.0.lock();
        let polled = wakeup.poll(cx);
        wakeup.was_woken = false;
        polled
    }
}

impl Wakeup {
    fn poll(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.task.clone_from(cx.waker());
        if self.was_woken {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let mut wakeup = self.0.lock();
        wakeup.was_woken = true;
        let task = wakeup.task.clone();
        drop(wakeup);
        task.wake();
    }
}

/// Lets a future be polled only when it has been woken itself.
///
/// `join!`, `join_all` and `select!` poll all of their futures whenever one is woken. For a request,
/// such a poll would pass through every layer, and through its dial.
#[derive(Default)]
#[cfg_attr(not(feature = "tower-http"), allow(dead_code))]
pub(crate) struct PollFilter(Option<(Arc<Signal>, Waker)>);

#[cfg_attr(not(feature = "tower-http"), allow(dead_code))]
impl PollFilter {
    pub(crate) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        if let Some((signal, _)) = &self.0 {
            ready!(signal.poll_next(cx));
        }
        let (_, waker) = self.0.get_or_insert_with(|| {
            let signal = Signal::new(cx.waker());
            (signal.clone(), Waker::from(signal))
        });
        let polled = poll(&mut Context::from_waker(waker));
        if polled.is_ready() {
            self.0 = None;
        }
        polled
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::poll_fn, pin::Pin};

    use tokio::sync::mpsc;
    use tokio_test::{assert_pending, assert_ready, task};

    use super::*;

    #[test]
    fn a_future_is_polled_only_when_woken_and_wakes_the_task_that_polled_it_last() {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let polls = Cell::new(0);
        let mut filter = PollFilter::default();
        let mut second_message = poll_fn(|cx| {
            filter.poll(cx, |cx| {
                polls.set(polls.get() + 1);
                while ready!(receiver.poll_recv(cx)) != Some(2) {}
                Poll::Ready(())
            })
        });
        let mut poll_in =
            |task: &mut task::Spawn<()>| task.enter(|cx, _| Pin::new(&mut second_message).poll(cx));
        let [mut first, mut second] = [(); 2].map(task::spawn);

        assert_pending!(poll_in(&mut first));
        assert_pending!(poll_in(&mut first));
        assert_eq!(polls.get(), 1);

        sender.send(1).unwrap();
        assert!(first.is_woken());
        assert_pending!(poll_in(&mut second));
        assert_pending!(poll_in(&mut second));
        assert_eq!(polls.get(), 2);

        sender.send(2).unwrap();
        assert!(second.is_woken());
        assert_ready!(poll_in(&mut second));
    }
}
