//! SIGINT and SIGTERM stop the crawl, and SIGHUP reloads its config.

use std::{io, process, time::Duration};

#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};
use tower_egress::ShutdownLayer;

/// Requests on the wire have this long to finish. Docker kills a process 10 s after SIGTERM.
pub const GRACE: Duration = Duration::from_secs(8);

/// The first signal begins the shutdown, a second ends its grace period, and a third exits.
pub fn stop_on_signal(shutdown: ShutdownLayer) -> io::Result<()> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = (
        tokio::signal::windows::ctrl_c()?,
        tokio::signal::windows::ctrl_break()?,
    );
    tokio::spawn(async move {
        for grace in [Some(GRACE), Some(Duration::ZERO), None] {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            match grace {
                Some(grace) => shutdown.begin(grace),
                None => process::exit(1),
            }
        }
    });
    Ok(())
}

#[cfg(unix)]
pub fn reload_on_hangup(
    egress: tower_egress::EgressLayer,
    path: std::path::PathBuf,
) -> io::Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            let config = tower_egress::Config::from_file(&path);
            match config.and_then(|config| egress.reload(&config)) {
                Ok(()) => eprintln!("crawl: reloaded the rules, retries and limits"),
                Err(error) => eprintln!("crawl: keeping the old settings: {error}"),
            }
        }
    });
    Ok(())
}
