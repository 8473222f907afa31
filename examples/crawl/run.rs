//! The loop that starts jobs, and writes their results.

use std::io::{BufWriter, Write};

use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri, header::LOCATION};
use http_body_util::Full;
use indicatif::ProgressBar;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tower::ServiceExt;
use tower_egress::{
    Backlog, Bill, BoxError, DeadLetterQueue, Egress, Error, ErrorKind, GatewayClient,
    ShutdownLayer, Verdict, cache::Cached, client::RustlsClient, redirect::RequestUri,
};

use crate::{
    download::Download,
    jobs::Job,
    page,
    signals::GRACE,
    source::{Source, Spool},
};

/// How many jobs are kept under way. The layers do the limiting; this only bounds memory.
const UNDER_WAY: usize = 1000;

pub type Transport = GatewayClient<RustlsClient<Full<Bytes>>>;
type Fetched = Result<Response<Download>, Error>;

pub struct Crawl {
    pub client: Egress<Transport>,
    pub shutdown: ShutdownLayer,
    pub queue: Option<DeadLetterQueue>,
    pub out: BufWriter<Box<dyn Write>>,
    /// What `out` is, for error messages.
    pub out_name: String,
    pub progress: ProgressBar,
    /// The first reason why the run must not exit with 0.
    pub failure: Option<String>,
}

impl Crawl {
    pub async fn run(mut self, mut source: Source, mut spool: Spool) -> Result<(), BoxError> {
        let mut backlog = Backlog::new(UNDER_WAY);
        let mut running = JoinSet::new();
        let mut has_more = true;
        while !self.shutdown.has_begun() {
            while let Some((waiting, started)) = backlog.start() {
                let job = spool.load(waiting)?;
                let fetch = fetch(self.client.clone(), self.shutdown.clone(), job);
                running.spawn(async { (fetch.await, started) });
            }
            if running.is_empty() && !has_more {
                return self.failure.map_or(Ok(()), |why| Err(why.into()));
            }
            tokio::select! {
                biased;
                Some(ended) = running.join_next() => {
                    let ((job, result), started) = ended?;
                    backlog.finish(started);
                    self.record(job, result).await?;
                }
                entry = source.recv(), if has_more && backlog.has_room() => match entry {
                    Some(entry) => match entry.map_err(BoxError::from).and_then(|it| spool.add(it, &mut backlog)) {
                        Ok(is_added) => self.progress.inc_length(is_added.into()),
                        Err(why) => self.stop(why.to_string()),
                    },
                    None => has_more = false,
                },
                () = self.shutdown.begun() => {}
            }
        }
        while let Some(ended) = running.join_next().await {
            let ((job, result), _) = ended?;
            self.record(job, result).await?;
        }
        let by_signal = || "stopped by a signal; --resume goes on from here".to_owned();
        Err(self.failure.unwrap_or_else(by_signal).into())
    }

    fn stop(&mut self, why: String) {
        self.failure.get_or_insert(why);
        self.shutdown.begin(GRACE);
    }

    async fn record(&mut self, job: Job, result: Fetched) -> Result<(), BoxError> {
        let ends_letter = result.as_ref().err().is_none_or(Error::is_permanent);
        if let Err(error) = &result {
            if let Some(why) = error.parking_failure() {
                self.failure
                    .get_or_insert(format!("{}: not parked: {why}", job.source));
            }
            if error.kind() == ErrorKind::Gateway {
                self.stop(error.to_string());
            }
            // It was never sent, so it is as if it had not been started.
            let is_untouched = !error.is_parked() && !error.verdict().may_have_been_sent();
            if error.kind() == ErrorKind::Shutdown && is_untouched {
                return Ok(());
            }
        }

        let line = result_line(&job, result).await?;
        self.write(&line)
            .map_err(|error| format!("{}: {error}", self.out_name))?;
        if line["outcome"] == "config"
            && let Some(why) = line["error"].as_str()
        {
            self.progress
                .suspend(|| eprintln!("crawl: {}: {why}", job.source));
        }
        self.progress.inc(1);

        // The result is written first, so that a crash here repeats work and loses none.
        if ends_letter
            && let Some(queue) = &self.queue
            && let Some(letter) = &job.letter
        {
            queue.ack(letter).await?;
        }
        Ok(())
    }

    fn write(&mut self, line: &Value) -> std::io::Result<()> {
        serde_json::to_writer(&mut self.out, line)?;
        self.out.write_all(b"\n")?;
        self.out.flush()
    }
}

async fn fetch(client: Egress<Transport>, shutdown: ShutdownLayer, job: Job) -> (Job, Fetched) {
    let page = async |request: Request<Bytes>| {
        let (head, body) = client.oneshot(request.map(Full::new)).await?.into_parts();
        Ok(Response::from_parts(head, Download::read(body).await?))
    };
    let result: Fetched = match job.request.clone() {
        Ok(request) => page(request).await,
        Err(why) => Err(Error::new(why)),
    };
    // This cannot wait for the output to reach the job: the others would keep trying the login.
    if matches!(&result, Err(error) if error.kind() == ErrorKind::Gateway) {
        shutdown.begin(GRACE);
    }
    (job, result)
}

async fn result_line(job: &Job, result: Fetched) -> Result<Value, BoxError> {
    let mut line = match (result, &job.request) {
        (_, Err(why)) => json!({"outcome": "config", "error": why, "applied": false}),
        (Err(error), _) => json!({
            "outcome": error.kind().as_str(),
            "status": error.status().map(u16::from),
            "error": error.to_string(),
            "final_url": error.uri().map(Uri::to_string),
            "permanent": error.is_permanent(),
            // A body that cannot be stored has arrived.
            "applied": error.may_have_been_applied() || error.kind() == ErrorKind::Storage,
            "parked": error.is_parked(),
            "billed": error.billed_bytes(),
        }),
        (Ok(page), _) => {
            let (head, body) = page.into_parts();
            let outcome = match head.status {
                StatusCode::NOT_MODIFIED => "not_modified",
                status if status.is_success() => "ok",
                // These two come only under `max_hops = 0` and `terminal_as_response`.
                status if status.is_redirection() => "redirect",
                _ => "terminal",
            };
            let location = head.headers.get(LOCATION);
            let mut line = json!({
                "outcome": outcome,
                "status": head.status.as_u16(),
                "final_url": head.extensions.get().map(|RequestUri(uri)| uri.to_string()),
                "location": location.map(|it| String::from_utf8_lossy(it.as_bytes())),
                "billed": head.extensions.get().map(Bill::bytes),
            });
            if let Some(tier) = head.extensions.get().and_then(Bill::tier) {
                line["tier"] = tier.into();
            }
            if let Some(has_changed) = head.extensions.get().and_then(Cached::has_changed) {
                line["changed"] = has_changed.into();
            }
            if head.extensions.get().is_some_and(Verdict::is_lookalike) {
                line["lookalike"] = true.into();
            }
            page::add_body(&mut line, &head.headers, &body.into_bytes().await?);
            line
        }
    };
    line["url"] = job.url.as_str().into();
    line["job"] = job.id.as_deref().into();
    Ok(line)
}
