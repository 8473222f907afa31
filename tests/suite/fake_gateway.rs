//! A gateway in memory that fails as a test tells it to, behind a transport of the user's own.

use std::sync::Arc;

use parking_lot::Mutex;
use tower::{service_fn, util::BoxCloneSyncService};
use tower_egress::attempt::Phase;

use crate::prelude::*;

/// A request, as the gateway sees it.
#[derive(Clone)]
pub struct Dial {
    pub number: usize,
    /// Seconds since the start.
    pub at: f64,
    pub host: String,
    pub username: String,
    pub password: String,
    /// The other connections that are open.
    pub open: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    /// A page, after this many seconds.
    Page(f64),
    Refuse(u16),
    Unreachable,
    /// The dial hangs.
    Silent,
    OutOfSockets,
}
pub use Answer::*;

pub const QUICK: Answer = Page(0.5);

/// A gateway in memory, whose refusals come sooner than its pages.
#[derive(Clone)]
pub struct Fake {
    pub log: Arc<Mutex<Vec<(Dial, Answer)>>>,
    pub transport: BoxCloneSyncService<Req, Response<String>, Error>,
}

impl Fake {
    pub fn new(answer: impl Fn(&Dial) -> Answer + Send + Sync + 'static) -> Self {
        let log = Arc::<Mutex<Vec<(Dial, Answer)>>>::default();
        let (start, connections, dials) = (Instant::now(), Arc::new(()), log.clone());
        let connections = Arc::new(connections);
        let answer = Arc::new(answer);
        let transport = service_fn(move |mut request: Req| {
            let credentials = Credentials::take(&mut request).unwrap();
            let dial = Dial {
                number: dials.lock().len(),
                at: since(start),
                host: request.uri().host().unwrap().to_owned(),
                username: credentials.username().to_owned(),
                password: credentials.expose_password().to_owned(),
                open: Arc::strong_count(&*connections) - 1,
            };
            let answer = answer(&dial);
            dials.lock().push((dial, answer));
            let connection = matches!(answer, Page(_)).then(|| Arc::clone(&*connections));
            let attempt = Attempt::of(&mut request);
            async move {
                let _connection = connection;
                reply(answer, attempt).await
            }
        });
        Self {
            log,
            transport: BoxCloneSyncService::new(transport),
        }
    }

    pub fn dials(&self) -> Vec<Dial> {
        self.log.lock().iter().map(|it| it.0.clone()).collect()
    }

    pub fn failures(&self) -> usize {
        let log = self.log.lock();
        log.iter().filter(|it| !matches!(it.1, Page(_))).count()
    }

    pub fn peak(&self) -> usize {
        self.dials().iter().map(|it| it.open + 1).max().unwrap()
    }
}

async fn reply(answer: Answer, attempt: Attempt) -> Result<Response<String>, Error> {
    attempt.set_phase(Phase::Connecting);
    sleep(secs(0.01)).await;
    match answer {
        Page(seconds) => {
            attempt.set_phase(Phase::Sent);
            sleep(secs(seconds - 0.01)).await;
            Ok(Response::new(PAGE.to_owned()))
        }
        Refuse(status) => {
            let error = Error::connect_refused(status.try_into().unwrap(), Default::default());
            Err(error.with_reason_phrase("Not Today"))
        }
        Unreachable => Err(Error::gateway_unreachable("connection refused")),
        Silent => std::future::pending().await,
        OutOfSockets => Err(Error::new(std::io::Error::from_raw_os_error(24))),
    }
}

pub type Results = Vec<Result<Response<Bytes>, Error>>;

/// Fetches `count` pages, from `hosts` hosts in turn.
pub async fn crawl<S, B>(client: &S, hosts: usize, count: usize) -> Results
where
    S: Service<Req, Response = Response<B>, Error = Error, Future: Send> + Clone + Send + 'static,
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let page = |n| get(&format!("https://h{}.test/{n}", n % hosts));
    let tasks = (0..count).map(|n| tokio::spawn(fetch(client, page(n))));
    let results = join_all(tasks).await;
    results.into_iter().map(Result::unwrap).collect()
}

pub fn pages(results: &Results) -> usize {
    results.iter().filter(|result| result.is_ok()).count()
}

pub fn failed(results: &Results, kind: ErrorKind) -> usize {
    let errors = results.iter().filter_map(|result| result.as_ref().err());
    errors.filter(|error| error.kind() == kind).count()
}

/// A stack that would lose a page to any failure that is charged to it.
pub fn unforgiving(gateway: Gateway) -> EgressLayer {
    let retries = Retries::new().max_attempts(1).reserve(0);
    EgressLayer::new(gateway).retry(IdentityRetryLayer::new().defaults(retries))
}
