//! SIGINT and SIGTERM stop the crawl, and SIGHUP reloads its config.

use std::{io, process, time::Duration};

#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout_at};
use tower_egress::ShutdownLayer;

/// Requests on the wire have this long to finish. Docker kills a process 10 s after SIGTERM.
pub const GRACE: Duration = Duration::from_secs(8);
/// Signals that come this soon after one another count as one. `timeout`, for example, signals the
/// process and then its group.
const ECHO: Duration = Duration::from_secs(1);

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
        let mut next_signal = async || {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        for grace in [GRACE, Duration::ZERO] {
            next_signal().await;
            shutdown.begin(grace);
            let echoes_end = Instant::now() + ECHO;
            while timeout_at(echoes_end, next_signal()).await.is_ok() {}
        }
        next_signal().await;
        process::exit(1);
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
