//! Fetches a list of URLs through a gateway, and writes one JSON line for each.
//!
//! ```sh
//! export EGRESS_GATEWAY=http://gateway.example:8000 EGRESS_USERNAME=acme EGRESS_PASSWORD=...
//! cargo run --release --example crawl -- --jobs urls.txt --out pages.jsonl
//! ```
//!
//! To copy it, take the whole folder.
//!
//! ```toml
//! [dependencies]
//! base64 = "0.23"
//! bytes = "1"
//! clap = { version = "4", features = ["derive"] }
//! encoding_rs = "0.8"
//! encoding_rs_io = "0.1"
//! http = "1"
//! http-body-util = "0.1"
//! indicatif = "0.18"
//! rustls = { version = "0.23", default-features = false }
//! serde = { version = "1", features = ["derive"] }
//! serde_json = "1"
//! siphasher = "1"
//! tempfile = "3"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.2", features = ["cache", "dead-letter", "redis", "robots", "serde"] }
//! tracing = "0.1"
//! tracing-subscriber = "0.3"
//! url = "2"
//! ```

mod download;
mod jobs;
mod page;
mod refused;
mod resume;
mod run;
mod signals;
mod source;

use std::{
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::Parser;
use http::{HeaderValue, header::USER_AGENT};
use indicatif::ProgressBar;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tower::Layer;
use tower_egress::{
    BoxError, ClassifyLayer, Config, DeadLetterLayer, DeadLetterQueue, EgressLayer,
    GatewayAuthLayer, GatewayClient, IdentityRetryLayer, Profile, Redis, Rules, ShutdownLayer,
    cache::{CacheLayer, Store},
};

use self::{
    refused::Samples,
    resume::Finished,
    run::{Crawl, Transport},
    source::Spool,
};

/// A config's or a job's `headers` replace this `User-Agent`.
const NAME: HeaderValue =
    HeaderValue::from_static(concat!("tower-egress-crawl/", env!("CARGO_PKG_VERSION")));

/// Each body is in memory while its line is written. A config's `max_response` replaces this.
const MAX_RESPONSE: u64 = 64 << 20;

const CACHE_SIZE: u64 = 10_000_000_000;
const CACHE_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Fetches URLs through the gateway in EGRESS_GATEWAY, as EGRESS_USERNAME, with EGRESS_PASSWORD or
/// EGRESS_PASSWORD_FILE. A [gateway] table in the config can take the place of each.
#[derive(Parser)]
struct Args {
    /// One job a line: a URL, or JSON with url, country, city, session or pool, method, headers, body
    /// and priority
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "replay",
        conflicts_with = "replay"
    )]
    jobs: Option<PathBuf>,
    /// The layers' settings, as TOML; SIGHUP reloads its rules, retries and limits
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where results go; it must be new or empty, unless --resume or --replay adds to it [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Add to --out, and skip the jobs that it has as fetched, as failed for good, or as unsafe to repeat
    #[arg(long, requires = "out")]
    resume: bool,
    /// PEM roots to trust for the sites and an https:// gateway, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Where work that is given up is parked
    #[arg(long, value_name = "FILE")]
    dead_letters: Option<PathBuf>,
    /// Take the jobs from the dead letters that are due
    #[arg(long, requires = "dead_letters")]
    replay: bool,
    /// Keep pages between runs, in a folder of up to 10 GB or for 30 days on a redis:// server
    #[arg(long, value_name = "DIR")]
    cache: Option<String>,
    /// Save a few refused responses for each host and rule, with secrets left out
    #[arg(long, value_name = "DIR")]
    refused: Option<PathBuf>,
    /// Share limits with other processes
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Send from this machine, with no gateway or account
    #[arg(long)]
    direct: bool,
    /// With --direct, allow loopback, private and link-local addresses
    #[arg(long, requires = "direct")]
    allow_private: bool,
    /// Stop once the gateway, or any one tier, has billed this many bytes, in place of the config's max_bytes
    #[arg(long, value_name = "N")]
    max_bytes: Option<u64>,
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(io::stderr)
        .init();
    let Err(error) = run(Args::parse()).await else {
        return ExitCode::SUCCESS;
    };
    eprintln!("crawl: {error}");
    ExitCode::FAILURE
}

async fn run(args: Args) -> Result<(), BoxError> {
    let mut config = match &args.config {
        Some(path) => Config::from_file(path)?,
        None => Config::default(),
    };
    if args.direct {
        config = config.direct(args.allow_private);
    }
    if let Some(bytes) = args.max_bytes {
        config = config.max_bytes(bytes);
    }
    let profile = Profile::new().header(USER_AGENT, NAME);
    let auth = GatewayAuthLayer::new(config.gateway()?).defaults(profile);
    let shutdown = ShutdownLayer::new();
    let mut egress = EgressLayer::with_auth(auth)
        .classify(ClassifyLayer::new().defaults(Rules::new().max_response(MAX_RESPONSE)))
        .shutdown(&shutdown)
        .config(&config);
    if let Some(path) = &args.refused {
        let samples = Samples::create(path).map_err(in_file(path))?;
        egress = egress.retry(IdentityRetryLayer::new().on_refused(move |page| samples.save(page)));
    }
    if let Some(place) = &args.cache {
        egress = egress.cache(CacheLayer::new(open_cache(place).await?));
    }
    let mut queue = None;
    if let Some(path) = &args.dead_letters {
        let opened = DeadLetterQueue::file(path).await?;
        egress = egress.dead_letter(DeadLetterLayer::new(&opened));
        queue = Some(opened);
    }
    let mut redis = None;
    if let Some(url) = &args.redis {
        let connected = Redis::connect(url).await?;
        egress = egress.share(&connected);
        redis = Some(connected);
    }
    let transport = match &args.ca {
        Some(path) => transport_trusting(path).map_err(in_file(path))?,
        None => GatewayClient::rustls()?,
    };
    let client = egress.layer(transport);

    let source = match (&args.jobs, &queue) {
        (Some(path), _) => source::file(path).map_err(in_file(path))?,
        (None, Some(queue)) => source::replay(queue),
        (None, None) => return Err("give --jobs or --replay".into()),
    };
    let (out, finished): (Box<dyn Write>, _) = match &args.out {
        Some(path) if args.resume || args.replay => {
            let (file, finished) = resume::open(path).map_err(in_file(path))?;
            (Box::new(file), finished)
        }
        Some(path) => (
            Box::new(resume::create(path).map_err(in_file(path))?),
            Finished::default(),
        ),
        None => (Box::new(io::stdout()), Finished::default()),
    };
    let spool = Spool::new(finished)?;

    signals::stop_on_signal(shutdown.clone())?;
    #[cfg(unix)]
    if let Some(path) = args.config {
        signals::reload_on_hangup(egress.clone(), path)?;
    }
    let progress = ProgressBar::new(0);
    let crawl = Crawl {
        client,
        shutdown,
        queue,
        out: BufWriter::new(out),
        out_name: args
            .out
            .map_or("standard output".into(), |path| path.display().to_string()),
        progress: progress.clone(),
        failure: None,
    };
    let ended = crawl.run(source, spool).await;
    progress.finish_and_clear();
    if let Some(redis) = redis {
        redis.flush().await;
    }
    eprintln!("{}", egress.snapshot());
    ended
}

async fn open_cache(place: &str) -> Result<Store, tower_egress::Error> {
    match place.contains("://") {
        true => Ok(Store::redis(&Redis::connect(place).await?, CACHE_LIFETIME)),
        false => Store::disk(place, CACHE_SIZE).await,
    }
}

fn transport_trusting(pem: &Path) -> Result<Transport, BoxError> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(pem)? {
        roots.add(certificate?)?;
    }
    if roots.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(GatewayClient::rustls_with_roots(roots)?)
}

fn in_file<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> String {
    move |error| format!("{}: {error}", path.display())
}
