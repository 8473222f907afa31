//! Fetches a list of URLs through a gateway, and writes one JSON line for each.
//!
//! ```sh
//! export EGRESS_GATEWAY=http://gateway.example:8000 EGRESS_USERNAME=acme EGRESS_PASSWORD=...
//! cargo run --release --example crawl -- --jobs urls.txt --out pages.jsonl
//! ```
//!
//! To copy it, take `jobs.rs` and `page.rs` too.
//!
//! ```toml
//! [dependencies]
//! base64 = "0.23"
//! bytes = "1"
//! clap = { version = "4", features = ["derive"] }
//! encoding_rs = "0.8"
//! futures-util = "0.3"
//! http = "1"
//! http-body-util = "0.1"
//! indicatif = "0.18"
//! rustls = { version = "0.23", default-features = false }
//! serde = { version = "1", features = ["derive"] }
//! serde_json = "1"
//! tokio = { version = "1", features = ["full"] }
//! tower = { version = "0.5", features = ["util"] }
//! tower-egress = { version = "0.1.1", features = ["dead-letter", "redis", "serde"] }
//! tracing = "0.1"
//! tracing-subscriber = "0.3"
//! url = "2"
//! ```

mod jobs;
mod page;

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use bytes::Bytes;
use clap::Parser;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Request, header::USER_AGENT};
use http_body_util::{BodyExt, Full, Limited};
use indicatif::ProgressBar;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::sync::watch;
use tower::{Layer, ServiceExt};
use tower_egress::{
    Bill, BoxError, Config, DeadLetterLayer, DeadLetterQueue, Egress, EgressLayer, Error,
    ErrorKind, GatewayAuthLayer, GatewayClient, Profile, Redis, client::RustlsClient,
};

use self::jobs::Job;

/// Many sites refuse a request with no `User-Agent`. A config's or a job's `headers` replace this.
const NAME: HeaderValue =
    HeaderValue::from_static(concat!("tower-egress-crawl/", env!("CARGO_PKG_VERSION")));
/// The layers do the limiting. This only bounds memory.
const MAX_IN_FLIGHT: usize = 1000;
/// A longer body fails its job, so that one endless download cannot exhaust memory.
const MAX_PAGE_SIZE: usize = 64 << 20;

type Transport = GatewayClient<RustlsClient<Full<Bytes>>>;
type Fetched = Result<http::Response<Bytes>, Error>;

/// Fetches URLs through the gateway in EGRESS_GATEWAY, as EGRESS_USERNAME, with EGRESS_PASSWORD or
/// EGRESS_PASSWORD_FILE. A [gateway] table in the config can take the place of each.
#[derive(Parser)]
struct Args {
    /// One job a line: a URL, or JSON with url, country, city, session or pool, method, headers and body
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "replay",
        conflicts_with = "replay"
    )]
    jobs: Option<PathBuf>,
    /// The layers' settings, as TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where results go; a replay adds to it [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// PEM roots to trust for the sites and an https:// gateway, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Where work that is given up is parked
    #[arg(long, value_name = "FILE")]
    dead_letters: Option<PathBuf>,
    /// Take the jobs from the dead letters that are due
    #[arg(long, requires = "dead_letters")]
    replay: bool,
    /// Share limits with other processes
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Stop once the gateway has billed this many bytes, in place of the config's max_bytes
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
    if let Some(bytes) = args.max_bytes {
        config = config.max_bytes(bytes);
    }
    let profile = Profile::new().header(USER_AGENT, NAME);
    let auth = GatewayAuthLayer::new(config.gateway()?).defaults(profile);
    let mut egress = EgressLayer::with_auth(auth).config(&config);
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
    let client = egress.layer(config.transport(transport));

    let (total, jobs) = match (&args.jobs, &queue) {
        (Some(path), _) => {
            let jobs = jobs::read(path, &config.lease()).map_err(in_file(path))?;
            (jobs.len(), stream::iter(jobs).map(Ok).boxed())
        }
        (None, Some(queue)) => (queue.len().await?, jobs::replay(queue).boxed()),
        (None, None) => return Err("give --jobs or --replay".into()),
    };
    let mut out: Box<dyn Write> = match &args.out {
        Some(path) => {
            let mut options = File::options();
            options
                .create(true)
                .write(true)
                .append(args.replay)
                .truncate(!args.replay);
            Box::new(options.open(path).map_err(in_file(path))?)
        }
        None => Box::new(io::stdout()),
    };

    let progress = ProgressBar::new(total as u64);
    let work = async {
        let stop = watch::Sender::new(false);
        let spawn = async |job| {
            let task = unless_stopped(stop.clone(), fetch(client.clone(), job));
            Ok::<_, BoxError>(tokio::spawn(task).await?)
        };
        let mut results = jobs.map_ok(spawn).try_buffer_unordered(MAX_IN_FLIGHT);
        while let Some((job, result)) = results.try_next().await? {
            let line = result_line(&job, &result);
            out.write_all(format!("{line}\n").as_bytes())?;
            if line["outcome"] == "config"
                && let Some(why) = line["error"].as_str()
            {
                progress.suspend(|| eprintln!("crawl: {}: {why}", job.source));
            }
            progress.inc(1);
            // The result is written first, so that a crash here repeats work and loses none.
            let finished = result
                .as_ref()
                .err()
                .is_none_or(|error| error.kind() == ErrorKind::Terminal);
            if finished
                && let Some(queue) = &queue
                && let Some(letter) = &job.letter
            {
                queue.ack(letter).await?;
            }
            if ends_the_run(&result) {
                result?;
            }
        }
        Ok(())
    };
    let ended = work.await;
    progress.finish_and_clear();
    if let Some(redis) = redis {
        redis.flush().await;
    }
    eprintln!("{}", egress.snapshot());
    ended
}

fn ends_the_run(result: &Fetched) -> bool {
    matches!(result, Err(error) if error.kind() == ErrorKind::Gateway)
}

/// Runs a job, unless the gateway has refused another.
///
/// The refused job stops the others itself. Otherwise they would keep trying the login until the
/// output loop reached its result.
async fn unless_stopped(
    stop: watch::Sender<bool>,
    job: impl Future<Output = (Job, Fetched)>,
) -> (Job, Fetched) {
    let stopped = async { drop(stop.subscribe().wait_for(|stop| *stop).await) };
    let (job, result) = tokio::select! {
        biased;
        () = stopped => std::future::pending().await,
        done = job => done,
    };
    if ends_the_run(&result) {
        stop.send_replace(true);
    }
    (job, result)
}

async fn fetch(client: Egress<Transport>, job: Job) -> (Job, Fetched) {
    let page = async |request: Request<Bytes>| {
        let (head, body) = client.oneshot(request.map(Full::new)).await?.into_parts();
        let body = Limited::new(body, MAX_PAGE_SIZE)
            .collect()
            .await
            .map_err(Error::new)?;
        Ok(http::Response::from_parts(head, body.to_bytes()))
    };
    let result = match job.request.clone() {
        Ok(request) => page(request).await,
        Err(why) => Err(Error::new(why)),
    };
    (job, result)
}

fn result_line(job: &Job, result: &Fetched) -> Value {
    match (result, &job.request) {
        (_, Err(why)) => json!({"url": job.url, "outcome": "config", "error": why}),
        (Err(error), _) => json!({
            "url": job.url,
            "outcome": error.kind().as_str(),
            "status": error.status().map(u16::from),
            "error": error.to_string(),
            "parked": error.is_parked(),
            "billed": error.billed_bytes(),
        }),
        (Ok(page), _) => {
            let mut line = json!({
                "url": job.url,
                // A redirect that could not be followed is no page.
                "outcome": if page.status().is_success() { "ok" } else { "terminal" },
                "status": page.status().as_u16(),
                "billed": page.extensions().get().map(Bill::bytes),
            });
            page::add_body(&mut line, page);
            line
        }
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
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?;
    Ok(GatewayClient::rustls_with(
        tls.with_root_certificates(roots).with_no_client_auth(),
    ))
}

fn in_file<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> String {
    move |error| format!("{}: {error}", path.display())
}
