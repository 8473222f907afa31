//! What is known of each origin's robots.txt.

use std::{sync::Arc, time::Duration};

use http::Uri;
use quick_cache::{Weighter, sync::Cache};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};
use tower_egress::{Error, ErrorKind};

use super::{fetch::Fetched, file::File};

const LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// A file that could not be had is asked for again after this long.
const RETRY_AFTER: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 64 << 20;
/// About what an origin with an empty file takes.
const ORIGIN_BYTES: u64 = 512;
/// The cache is sized for this many at first.
const USUAL_ORIGINS: usize = 1000;

pub(super) struct Origins(Cache<String, Origin, BySize>);

#[derive(Clone)]
pub(super) struct Origin {
    /// The file, or why there is none.
    file: Result<Arc<File>, Arc<str>>,
    expires: Instant,
    /// When a request was last passed on, if the layer keeps to the delay itself.
    last_sent: Arc<Mutex<Option<Instant>>>,
}

#[derive(Clone)]
struct BySize;

impl Weighter<String, Origin> for BySize {
    fn weight(&self, _: &String, origin: &Origin) -> u64 {
        ORIGIN_BYTES + origin.file.as_ref().map_or(0, |file| file.size() as u64)
    }
}

impl Default for Origins {
    fn default() -> Self {
        Self(Cache::with_weighter(USUAL_ORIGINS, MAX_BYTES, BySize))
    }
}

impl Origins {
    /// Returns a page's origin. Of the requests that need its file, one awaits its `fetch`.
    pub(super) async fn get(
        &self,
        page: &Uri,
        fetch: impl Future<Output = Result<Fetched, Error>>,
    ) -> Result<Origin, Error> {
        let key = key_of(page);
        let expired = self
            .0
            .remove_if(&key, |origin| origin.expires <= Instant::now());
        let earlier = expired.map(|(_, origin)| origin);
        let refresh = async { Ok(Origin::new(fetch.await?, earlier, &key)) };
        self.0.get_or_insert_async(&key, refresh).await
    }
}

fn key_of(uri: &Uri) -> String {
    let scheme = uri.scheme_str().unwrap_or_default().to_ascii_lowercase();
    let port = uri
        .port_u16()
        .unwrap_or(if scheme == "http" { 80 } else { 443 });
    format!(
        "{scheme}://{}:{port}",
        uri.host().unwrap_or_default().to_ascii_lowercase()
    )
}

impl Origin {
    fn new(fetched: Fetched, earlier: Option<Self>, origin: &str) -> Self {
        let (file, lifetime) = match fetched {
            Fetched::File(file) => (Ok(Arc::new(file)), LIFETIME),
            Fetched::Unavailable(cause) => {
                tracing::warn!(target: "tower_egress", event = "robots_unavailable", origin, cause, "robots.txt cannot be had");
                let older = earlier.as_ref().and_then(|it| it.file.clone().ok());
                (older.ok_or_else(|| cause.into()), RETRY_AFTER)
            }
        };
        Self {
            file,
            expires: Instant::now() + lifetime,
            last_sent: earlier.map(|it| it.last_sent).unwrap_or_default(),
        }
    }

    pub(super) fn file(&self) -> Result<&File, Error> {
        self.file.as_deref().map_err(|cause| {
            let why = format!("robots.txt cannot be had, so nothing may be fetched: {cause}");
            let wait = self.expires.saturating_duration_since(Instant::now());
            Error::refused(ErrorKind::RouteUnavailable, why).come_back_in(wait)
        })
    }

    pub(super) async fn wait_for_turn(&self, delay: Duration) {
        let mut last_sent = self.last_sent.lock().await;
        if let Some(at) = last_sent.filter(|at| at.elapsed() < delay) {
            sleep(delay.saturating_sub(at.elapsed())).await;
        }
        *last_sent = Some(Instant::now());
    }

    pub(super) fn take_turn_now(&self, delay: Duration) -> Result<(), Error> {
        let mut wait = delay;
        if let Ok(mut last_sent) = self.last_sent.try_lock() {
            wait = last_sent.map_or(Duration::ZERO, |at| delay.saturating_sub(at.elapsed()));
            if wait.is_zero() {
                *last_sent = Some(Instant::now());
                return Ok(());
            }
        }
        let why =
            format!("robots.txt has a Crawl-delay of {delay:?}, which is too long to wait for");
        Err(Error::refused(ErrorKind::Overloaded, why).come_back_in(wait))
    }
}
