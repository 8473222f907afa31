//! The password, and where it comes from.

use std::{
    borrow::Cow,
    env, fs,
    io::Read,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::RwLock;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::Instant;

use crate::{
    BoxError, Error, ErrorKind,
    util::{BoxFuture, opaque_debug},
};

/// The least time between reads, so that a burst of 407s does not flood a secret manager.
const READ_INTERVAL: Duration = Duration::from_secs(1);
/// Far longer than any password. It stops a wrong path from being read into memory whole.
const MAX_FILE_SIZE: u64 = 64 * 1024;

/// The gateway's password: a value, made with `From`, or a source that can change.
///
/// A source is read for the first request, and again after a 407, at most once a second. If it
/// cannot be read at first, requests fail with [`ErrorKind::Gateway`].
#[derive(Clone)]
pub struct Password(Kind);

opaque_debug!(Password);

#[derive(Clone)]
enum Kind {
    Fixed(Secret),
    Changing(Arc<Source>),
}

pub(crate) type Secret = Arc<SecretString>;

struct Source {
    read: Box<dyn Fn() -> BoxFuture<Result<String, BoxError>> + Send + Sync>,
    current: RwLock<Option<Secret>>,
    reads_begun: AtomicU64,
    /// Locked during a read, so that concurrent callers share it.
    last: tokio::sync::Mutex<Option<LastRead>>,
}

struct LastRead {
    number: u64,
    began: Instant,
    /// `None` if the read was cancelled.
    outcome: Option<Result<Secret, String>>,
}

impl Password {
    /// Reads the password from an environment variable.
    pub fn env(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::from_fn(move || {
            // `VarError` would print a value that is not UTF-8.
            std::future::ready(env::var(&name).map_err(|_| format!("{name} is not set to text")))
        })
    }

    /// Reads the password from a one-line file, such as a mounted secret. It is UTF-8, or UTF-16
    /// with a BOM. Surrounding whitespace is ignored.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        let path: Arc<Path> = path.into().into();
        Self::from_fn(move || {
            let path = path.clone();
            let read = move || read_file(&path).map_err(|why| format!("{}: {why}", path.display()));
            async { Ok::<_, BoxError>(tokio::task::spawn_blocking(read).await??) }
        })
    }

    /// Reads the password with an async function, for example from a secret manager.
    pub fn from_fn<F, Fut, E>(read: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Kind::Changing(Arc::new(Source {
            read: Box::new(move || {
                let reading = read();
                Box::pin(async { reading.await.map_err(Into::into) })
            }),
            current: RwLock::default(),
            reads_begun: AtomicU64::default(),
            last: tokio::sync::Mutex::default(),
        })))
    }

    pub(crate) fn fixed(&self) -> Option<&Secret> {
        match &self.0 {
            Kind::Fixed(secret) => Some(secret),
            Kind::Changing(_) => None,
        }
    }

    /// Returns the password, if it is available without waiting.
    pub(crate) fn known(&self) -> Option<Cow<'_, Secret>> {
        match &self.0 {
            Kind::Fixed(secret) => Some(Cow::Borrowed(secret)),
            Kind::Changing(source) => source.current.read().clone().map(Cow::Owned),
        }
    }

    /// Returns the password, reading the source if none is known or the known one was `refused`.
    pub(crate) async fn load(&self, refused: Option<&Secret>) -> Result<Secret, Error> {
        let outcome = match &self.0 {
            Kind::Fixed(secret) => Ok(secret.clone()),
            Kind::Changing(source) => source.load(refused).await,
        };
        outcome.map_err(|why| {
            Error::local(
                ErrorKind::Gateway,
                format!("cannot read the gateway password: {why}"),
            )
        })
    }
}

impl Source {
    async fn load(&self, refused: Option<&Secret>) -> Result<Secret, String> {
        let begun_before = self.reads_begun.load(SeqCst);
        let mut last = self.last.lock().await;
        let current = self.current.read().clone();
        if let Some(current) = current
            && !refused.is_some_and(|refused| same(refused, &current))
        {
            return Ok(current);
        }
        if let Some(last) = &*last {
            // Only a read that began after the refusal can show that the password has not changed.
            let began_since = last.number > begun_before;
            let recent = refused.is_none() && last.began.elapsed() < READ_INTERVAL;
            if let Some(outcome) = &last.outcome
                && (began_since || recent)
            {
                tracing::trace!(target: "tower_egress", "reusing the last read of the gateway password");
                return outcome.clone();
            }
            tokio::time::sleep_until(last.began + READ_INTERVAL).await;
        }
        tracing::debug!(target: "tower_egress", after_refusal = refused.is_some(), "reading the gateway password");
        let number = self.reads_begun.fetch_add(1, SeqCst) + 1;
        let read = last.insert(LastRead {
            number,
            began: Instant::now(),
            outcome: None,
        });
        let outcome = match (self.read)().await {
            Ok(text) if text.contains(char::is_control) => {
                Err("it holds a line break or control character".to_owned())
            }
            Ok(text) => {
                let secret: Secret = Arc::new(text.into());
                *self.current.write() = Some(secret.clone());
                Ok(secret)
            }
            Err(error) => Err(error.to_string()),
        };
        read.outcome = Some(outcome.clone());
        outcome
    }
}

pub(crate) fn same(a: &Secret, b: &Secret) -> bool {
    a.expose_secret() == b.expose_secret()
}

fn read_file(path: &Path) -> Result<String, BoxError> {
    let mut bytes = Vec::new();
    fs::File::open(path)?
        .take(MAX_FILE_SIZE + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err("the file is too long to be a password".into());
    }
    let text = crate::util::text::decode(&bytes)?;
    let mut lines = text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty());
    match (lines.next(), lines.next()) {
        (Some(password), None) => Ok(password.to_owned()),
        (Some(_), Some(_)) => {
            Err("the file has a second line; it must hold the password alone".into())
        }
        (None, _) => Err("the file is empty".into()),
    }
}

impl From<String> for Password {
    fn from(value: String) -> Self {
        Self(Kind::Fixed(Arc::new(value.into())))
    }
}

impl From<&str> for Password {
    fn from(value: &str) -> Self {
        value.to_owned().into()
    }
}
