//! Captures what this thread logs.

use std::{
    cell::RefCell,
    io,
    sync::{Arc, Mutex, Once},
};

use tracing_subscriber::{filter::LevelFilter, fmt::format::FmtSpan};

thread_local! {
    static LOG: RefCell<Option<Events>> = const { RefCell::new(None) };
}

#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<u8>>>);

impl Events {
    /// One subscriber serves all tests: with one for each, a callsite that another thread meets
    /// first can be cached as unwanted.
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            use tracing_subscriber::prelude::*;
            let wanted = tracing_subscriber::filter::dynamic_filter_fn(|_, _| {
                LOG.with_borrow(Option::is_some)
            });
            let writer = || LOG.with_borrow(|log| log.clone().unwrap_or_default());
            let layer = tracing_subscriber::fmt::layer()
                .with_ansi(false)
                .with_span_events(FmtSpan::NEW)
                .with_writer(writer);
            tracing_subscriber::registry()
                .with(layer.with_filter(wanted))
                .with(LevelFilter::TRACE)
                .init();
        });
        let events = Self::default();
        LOG.set(Some(events.clone()));
        events
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }

    /// The lines of the crate's events with this name.
    pub fn named(&self, event: &str) -> Vec<String> {
        let field = format!("event=\"{event}\"");
        self.text()
            .lines()
            .filter(|line| line.contains(&field))
            .map(str::to_owned)
            .collect()
    }
}

impl io::Write for Events {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
